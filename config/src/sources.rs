//! Where settings are read from.

use std::env;
use std::path::{Path, PathBuf};

use crate::{Error, Origin, file};

/// Variables and files to read settings from.
///
/// For the same name a variable beats a file, and a later file beats an earlier one. Files are
/// read when the sources are used.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// Each with its contents, if they were given.
    files: Vec<(PathBuf, Option<Vec<u8>>)>,
    variables: Vec<(String, String)>,
    prefix: String,
}

/// One `NAME=value`.
#[derive(Debug)]
pub(crate) struct Assignment {
    pub name: String,
    pub value: String,
    pub origin: Origin,
    /// Whether it is in a section that is meant only for some machines.
    pub conditional: bool,
}

impl Sources {
    /// No variables and no files.
    pub fn new() -> Self {
        Self::default()
    }

    /// This process's environment, and each `ucx.conf` in UCX's places: `/etc/ucx`, `../etc/ucx`
    /// from the program's directory, `$HOME`, `$UCX_CONFIG_DIR` and the working directory.
    pub fn process() -> Self {
        let beside_program =
            env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.join("etc/ucx")));
        let directories = [
            Some(PathBuf::from("/etc/ucx")),
            beside_program,
            env::var_os("HOME").map(PathBuf::from),
            env::var_os("UCX_CONFIG_DIR").map(PathBuf::from),
            env::current_dir().ok(),
        ];
        let paths = directories.into_iter().flatten().map(|directory| directory.join("ucx.conf"));
        let variables = env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
            .filter(|(name, _)| name.to_ascii_uppercase().contains("UCX_"))
            .map(|(name, value)| (name, value.to_string_lossy().into_owned()));
        Self {
            files: paths.filter(|path| path.exists()).map(|path| (path, None)).collect(),
            variables: variables.collect(),
            prefix: String::new(),
        }
    }

    /// Adds a variable, as if it were in the environment.
    #[must_use]
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Adds a file, which must exist.
    #[must_use]
    pub fn file(mut self, path: impl AsRef<Path>) -> Self {
        self.files.push((path.as_ref().into(), None));
        self
    }

    /// Adds the contents of a file; `path` only names it in messages.
    #[must_use]
    pub fn contents(mut self, path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) -> Self {
        self.files.push((path.as_ref().into(), Some(contents.into())));
        self
    }

    /// Sets the application's prefix: with `APP`, any `APP_UCX_` name beats any `UCX_` name.
    #[must_use]
    pub fn prefix(mut self, application: &str) -> Self {
        self.prefix = application.trim_end_matches('_').to_ascii_uppercase();
        self
    }

    /// What a name may start with, weakest first.
    pub(crate) fn roots(&self) -> Vec<String> {
        let application = (!self.prefix.is_empty()).then(|| format!("{}_UCX_", self.prefix));
        std::iter::once("UCX_".into()).chain(application).collect()
    }

    /// Everything that is set, weakest first.
    pub(crate) fn assignments(&self) -> Result<Vec<Assignment>, Error> {
        let mut all = Vec::new();
        for (path, contents) in &self.files {
            let unreadable = |cause| Error::File { path: path.clone(), cause };
            all.extend(match contents {
                Some(bytes) => file::parse(path, bytes)?,
                None => file::parse(path, &file::read(path).map_err(unreadable)?)?,
            });
        }
        all.extend(self.variables.iter().cloned().map(|(name, value)| Assignment {
            name: name.to_ascii_uppercase(),
            value,
            origin: Origin::Environment,
            conditional: false,
        }));
        Ok(all)
    }
}

impl Assignment {
    /// The value without the spaces and quotes around it.
    pub fn text(&self) -> &str {
        let text = self.value.trim();
        let unquoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        unquoted('"').or_else(|| unquoted('\'')).unwrap_or(text).trim()
    }

    /// The error that refuses this value.
    pub fn refuse(&self, allowed: String) -> Error {
        let (variable, value) = (self.name.clone(), self.value.clone());
        Error::Value { variable, value, origin: self.origin.clone(), allowed }
    }
}
