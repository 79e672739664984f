//! How a struct describes its fields.

/// The prefixes under which a setting is read, between `UCX_` and its own name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// From general to specific, such as `["IB_", "RC_"]`. The most specific one that is set wins.
    pub prefixes: &'static [&'static str],
    /// The one that reports and messages use.
    pub usual: &'static str,
}

/// One field of the struct `S`, as described by [`settings!`](crate::settings).
#[derive(Debug)]
pub struct Field<S> {
    /// The field's identifier.
    pub name: &'static str,
    /// The field's documentation.
    pub meaning: &'static str,
    /// Where its variable is looked for.
    pub level: Level,
    /// Sets the field from text. Returns `None`, and changes nothing, if the text is not allowed.
    pub read: fn(&mut S, &str) -> Option<()>,
    /// The field's value, as text that `read` accepts.
    pub show: fn(&S) -> String,
    /// Whether the field's value is allowed.
    pub is_valid: fn(&S) -> bool,
    /// What is allowed, in words.
    pub allowed: fn() -> String,
}

impl<S> Field<S> {
    /// The usual name of the field's variable.
    pub fn variable(&self) -> String {
        format!("UCX_{}{}", self.level.usual, self.name.to_ascii_uppercase())
    }
}

/// Another name that sets a field. It is read at the field's level.
#[derive(Clone, Copy, Debug)]
pub struct Alias {
    /// The name without prefixes, in upper case.
    pub name: &'static str,
    /// The identifier of the field.
    pub field: &'static str,
    /// Empty for a former name, which takes the field's values and yields to its present name.
    ///
    /// Otherwise the words that the alias takes, each with the value, if any, that it forces on
    /// the field.
    pub words: &'static [(&'static str, Option<&'static str>)],
}

/// Declares a struct of public fields, its [`Default`], and `FIELDS` for a [`Schema`](crate::Schema).
///
/// A field is written `name: Type = default => level, unit;` below its documentation, with a
/// [`Level`] and a [`Unit`](crate::units::Unit). The [crate's documentation](crate) has an example.
/// Fields in a `program_only` block after the struct have no variable, level or unit.
#[macro_export]
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $settings:ident {$(
            $(#[doc = $meaning:literal])+
            $name:ident: $type:ty = $default:expr => $level:expr, $unit:expr;
        )*}
        $(program_only {$(
            $(#[doc = $extra_meaning:literal])+
            $extra:ident: $extra_type:ty = $extra_default:expr;
        )*})?
    ) => {
        $(#[$attribute])*
        $visibility struct $settings {
            $($(#[doc = $meaning])+ pub $name: $type,)*
            $($($(#[doc = $extra_meaning])+ pub $extra: $extra_type,)*)?
        }

        impl Default for $settings {
            fn default() -> Self {
                Self { $($name: $default,)* $($($extra: $extra_default,)*)? }
            }
        }

        impl $settings {
            const FIELDS: &'static [$crate::Field<Self>] = &[$($crate::Field {
                name: stringify!($name),
                meaning: concat!($($meaning),+).trim_ascii(),
                level: $level,
                read: |settings, text| {
                    settings.$name = $crate::units::Unit::read(&$unit, text, $default)?;
                    Some(())
                },
                show: |settings| $crate::units::Unit::show(&$unit, &settings.$name),
                is_valid: |settings| $crate::units::Unit::allows(&$unit, &settings.$name),
                allowed: || $crate::units::Unit::<$type>::allowed(&$unit),
            },)*];
        }
    };
}
