//! Matching names to fields.

use std::collections::BTreeMap;

use crate::error::excerpt;
use crate::sources::Assignment;
use crate::units::{Flag, Unit, one_of};
use crate::{Alias, Entry, Error, Field, Origin, Report, Sources, Warning};

/// More would only flood the log, and finding the nearest name is slow.
const MAX_WARNINGS: usize = 32;

/// The names that a struct of settings answers to.
#[derive(Debug)]
pub struct Schema<S: 'static> {
    /// The struct's `FIELDS`.
    pub fields: &'static [Field<S>],
    /// Other names for some of them.
    pub aliases: &'static [Alias],
    /// The prefixes, from general to specific, under which an unknown name draws a warning.
    pub own: &'static [&'static str],
    /// Prefixes within those that belong to someone else.
    pub foreign: &'static [&'static str],
    /// Names, without prefixes, that are accepted and have no effect.
    pub inert: &'static [&'static str],
}

/// The strongest assignment to each name.
type Winners<'a> = BTreeMap<&'a str, &'a Assignment>;

impl<S: Default> Schema<S> {
    /// Lays `sources` over `base` and validates the result. Warnings also go to `tracing`.
    ///
    /// Only the value that wins is parsed, so a user can override a bad one in a system's file.
    pub fn overlay(&self, mut base: S, sources: &Sources) -> Result<(S, Report), Error> {
        let assignments = sources.assignments()?;
        let applied = assignments.iter().filter(|assignment| !assignment.conditional);
        let winners: Winners = applied.map(|assignment| (&*assignment.name, assignment)).collect();
        let roots = sources.roots();
        let defaults = S::default();

        let mut entries = Vec::new();
        for field in self.fields {
            let source = self.overlay_field(&mut base, field, &winners, &roots)?;
            let (value, default) = ((field.show)(&base), (field.show)(&defaults));
            let unset = if value == default { Origin::Default } else { Origin::Program };
            entries.push(Entry {
                name: field.variable(),
                value,
                origin: source.map_or(unset, |source| source.origin.clone()),
                set_as: source.map(|source| source.name.clone()),
                default,
                meaning: field.meaning,
                allowed: (field.allowed)(),
            });
        }
        self.validate(&base)?;

        let mut warnings = Vec::new();
        if wants_warnings(&winners, &roots)? {
            // By name, since one file can be found in two of the places that are searched.
            let skipped = assignments.iter().filter(|assignment| assignment.conditional);
            let skipped: Winners =
                skipped.map(|assignment| (&*assignment.name, assignment)).collect();
            let all = winners.values().chain(skipped.values());
            warnings.extend(all.filter_map(|each| self.warning(each, &roots)).take(MAX_WARNINGS));
        }
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok((base, Report { entries, warnings }))
    }

    /// Sets one setting from text. The name may be in any case and may lack its prefixes.
    pub fn set(&self, settings: &mut S, name: &str, value: &str) -> Result<(), Error> {
        let assignment = Assignment {
            name: name.trim().to_ascii_uppercase(),
            value: value.into(),
            origin: Origin::Program,
            conditional: false,
        };
        let name = assignment.name.strip_prefix("UCX_").unwrap_or(&assignment.name);
        let mut known = self.is_inert(name);
        for field in self.fields {
            for spelling in self.spellings(field) {
                if name == spelling.name || is_at_level(name, field, &spelling.name) {
                    apply(settings, field, &spelling, &assignment)?;
                    known = true;
                }
            }
        }
        let unknown =
            || Error::Unknown { name: assignment.name.clone(), nearest: self.nearest(name) };
        known.then_some(()).ok_or_else(unknown)
    }

    /// Checks that every field has a value that its unit allows.
    pub fn validate(&self, settings: &S) -> Result<(), Error> {
        match self.fields.iter().find(|field| !(field.is_valid)(settings)) {
            None => Ok(()),
            Some(field) => Err(Error::Value {
                variable: field.variable(),
                value: (field.show)(settings),
                origin: Origin::Program,
                allowed: (field.allowed)(),
            }),
        }
    }

    /// Applies the strongest assignment that has an effect on `field`, and returns it.
    fn overlay_field<'a>(
        &self,
        settings: &mut S,
        field: &Field<S>,
        winners: &Winners<'a>,
        roots: &[String],
    ) -> Result<Option<&'a Assignment>, Error> {
        let spellings = self.spellings(field);
        for root in roots.iter().rev() {
            for spelling in &spellings {
                let found = field.level.prefixes.iter().rev().find_map(|prefix| {
                    winners.get(format!("{root}{prefix}{}", spelling.name).as_str())
                });
                if let Some(&assignment) = found
                    && apply(settings, field, spelling, assignment)?
                {
                    return Ok(Some(assignment));
                }
            }
        }
        Ok(None)
    }

    /// The names of a field, strongest first.
    fn spellings(&self, field: &Field<S>) -> Vec<Spelling> {
        let aliases = self.aliases.iter().filter(|alias| alias.field == field.name);
        let aliases = aliases.map(|alias| Spelling { name: alias.name.into(), words: alias.words });
        let (former, mut all): (Vec<_>, Vec<_>) = aliases.partition(|alias| alias.words.is_empty());
        all.push(Spelling { name: field.name.to_ascii_uppercase(), words: &[] });
        all.extend(former);
        all
    }

    fn warning(&self, assignment: &Assignment, roots: &[String]) -> Option<Warning> {
        let Assignment { name: variable, origin, conditional, .. } = assignment;
        let name = match roots.iter().rev().find_map(|root| variable.strip_prefix(root)) {
            Some(name) if self.is_read(name) => {
                let (variable, origin) = (variable.clone(), origin.clone());
                return conditional.then_some(Warning::Conditional { variable, origin });
            }
            Some(name) if self.is_own(name) && !self.is_inert(name) => name,
            // Without `UCX_` a name means nothing to anyone.
            None if !variable.contains("UCX_") => variable,
            _ => return None,
        };
        let (variable, origin) = (excerpt(variable), origin.clone());
        Some(Warning::Unknown { variable, origin, nearest: self.nearest(name) })
    }

    fn is_read(&self, name: &str) -> bool {
        self.fields.iter().any(|field| {
            let aliases = self.aliases.iter().filter(|alias| alias.field == field.name);
            let mut names = aliases.map(|alias| alias.name).chain([field.name]);
            names.any(|bare| is_at_level(name, field, bare))
        })
    }

    fn is_own(&self, name: &str) -> bool {
        let under = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        under(self.own) && !under(self.foreign)
    }

    fn is_inert(&self, name: &str) -> bool {
        self.inert.contains(&self.bare(name))
    }

    /// `name` without the longest prefix that any field is read under.
    fn bare<'a>(&self, name: &'a str) -> &'a str {
        let prefixes = self.fields.iter().flat_map(|field| field.level.prefixes);
        let stripped = prefixes.filter_map(|prefix| name.strip_prefix(prefix));
        stripped.min_by_key(|rest| rest.len()).unwrap_or(name)
    }

    fn nearest(&self, name: &str) -> String {
        let name = excerpt(self.bare(name)).to_ascii_lowercase();
        let likeness = |field: &Field<S>| strsim::normalized_damerau_levenshtein(&name, field.name);
        let nearest = self.fields.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        nearest.map(Field::variable).unwrap_or_default()
    }
}

/// A field's own name or an [`Alias`], without prefixes.
struct Spelling {
    name: String,
    words: &'static [(&'static str, Option<&'static str>)],
}

/// Whether `name` is `bare` behind one of the field's prefixes.
fn is_at_level<S>(name: &str, field: &Field<S>, bare: &str) -> bool {
    let mut rests = field.level.prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix));
    rests.any(|rest| rest.eq_ignore_ascii_case(bare))
}

/// Returns whether the assignment set the field.
fn apply<S>(
    settings: &mut S,
    field: &Field<S>,
    spelling: &Spelling,
    assignment: &Assignment,
) -> Result<bool, Error> {
    let (mut text, words) = (assignment.text(), spelling.words);
    if !words.is_empty() {
        match words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)) {
            Some((_, Some(forced))) => text = forced,
            Some((_, None)) => return Ok(false),
            None => return Err(assignment.refuse(one_of(words))),
        }
    }
    (field.read)(settings, text).ok_or_else(|| assignment.refuse((field.allowed)()))?;
    Ok(true)
}

fn wants_warnings(winners: &Winners, roots: &[String]) -> Result<bool, Error> {
    let mut names = roots.iter().rev().map(|root| format!("{root}WARN_UNUSED_ENV_VARS"));
    let Some(switch) = names.find_map(|name| winners.get(name.as_str())) else { return Ok(true) };
    Flag.parse(switch.text()).ok_or_else(|| switch.refuse(Flag.allowed()))
}
