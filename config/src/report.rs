//! What was set, and by whom.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Where a value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// The program set it.
    Program,
    /// An environment variable.
    Environment,
    /// A line of a file.
    File {
        /// The file.
        path: Arc<Path>,
        /// The line, counted from 1.
        line: usize,
    },
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Program => f.write_str("set by the program"),
            Self::Environment => f.write_str("environment"),
            // Escaped, because a line break in the path would end a report's comment.
            Self::File { path, line } => {
                write!(f, "{}, line {line}", path.to_string_lossy().escape_debug())
            }
        }
    }
}

/// One setting in a [`Report`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The usual name of its variable.
    pub name: String,
    /// The value in effect.
    pub value: String,
    /// Where the value comes from.
    pub origin: Origin,
    /// The variable that set it, which may be an inherited or a former name.
    pub set_as: Option<String>,
    /// The value when nothing sets it.
    pub default: String,
    /// What it does.
    pub meaning: &'static str,
    /// The values it takes.
    pub allowed: String,
}

/// A variable that was probably meant to have an effect, and has none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// No setting has this name.
    Unknown {
        /// The name that was set.
        variable: String,
        /// Where it was set.
        origin: Origin,
        /// The setting with the most similar name.
        nearest: String,
    },
    /// It is in a section for one kind of CPU or product, and such sections are not applied.
    Conditional {
        /// The name that was set.
        variable: String,
        /// Where it was set.
        origin: Origin,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown { variable, origin, nearest } => {
                let variable = variable.escape_debug();
                write!(f, "{variable} ({origin}) is not a setting; the nearest is {nearest}")
            }
            Self::Conditional { variable, origin } => {
                write!(f, "{variable} ({origin}) is ignored: its section names a CPU or product")
            }
        }
    }
}

/// Every setting with its value and origin. It displays as a `ucx.conf` that gives the same values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The settings, in the order of their fields.
    pub entries: Vec<Entry>,
    /// Variables that had no effect.
    pub warnings: Vec<Warning>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for warning in &self.warnings {
            writeln!(f, "# Warning: {warning}\n")?;
        }
        for Entry { name, value, origin, set_as, default, meaning, allowed } in &self.entries {
            writeln!(f, "# {meaning}\n# Allowed: {allowed}")?;
            write!(f, "# Default: {default}; origin: {origin}")?;
            if let Some(other) = set_as.as_ref().filter(|&other| other != name) {
                write!(f, ", as {}", other.escape_debug())?;
            }
            writeln!(f, "\n{name}={value}\n")?;
        }
        Ok(())
    }
}
