//! The settings of an iface, and their overlay from the environment and `ucx.conf`.

mod fields;
mod names;
#[cfg(test)]
mod tests;

pub use fields::{Dialect, LinkChoice, Settings};
use names::SCHEMA;
use ucs_config::{Report, Sources};
use uct_core::Error;

impl Settings {
    /// The defaults, overlaid with this process's `ucx.conf` files and `UCX_` variables.
    ///
    /// # Errors
    /// As for [`overlay`](Self::overlay).
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self::default().overlay(&Sources::process())?.0)
    }

    /// These settings overlaid with `sources`, and a report of every value and its origin.
    ///
    /// Misspelt names are in the report's warnings, and are logged through `tracing`.
    ///
    /// ```
    /// use uct_ib_ud::{Settings, config::Sources};
    ///
    /// let sources = Sources::new().prefix("APP").variable("APP_UCX_IB_SEG_SIZE", "2k");
    /// let (settings, report) = Settings::default().overlay(&sources)?;
    /// assert_eq!(settings.seg_size, 2048);
    /// assert!(report.warnings.is_empty());
    /// # Ok::<(), uct_ib_ud::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Setting`] if a file cannot be read or a value is not allowed.
    pub fn overlay(self, sources: &Sources) -> Result<(Self, Report), Error> {
        SCHEMA.overlay(self, sources).map_err(setting_error)
    }

    /// Sets one setting from text. `timeout`, `UD_TIMEOUT` and `UCX_UD_TIMEOUT` name the same one.
    ///
    /// # Errors
    /// [`Error::Setting`] if the name is unknown or the value is not allowed. Nothing changes then.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        SCHEMA.set(self, name, value).map_err(setting_error)
    }

    /// Checks that every value is in range, as opening an iface does.
    ///
    /// # Errors
    /// [`Error::Setting`], naming the first value that is not.
    pub fn validate(&self) -> Result<(), Error> {
        SCHEMA.validate(self).map_err(setting_error)
    }

    /// [`max_num_eps`](Self::max_num_eps), cut to the 16,000,000 that the protocol can number.
    pub fn ep_limit(&self) -> usize {
        self.max_num_eps.min(fields::MAX_EPS)
    }
}

fn setting_error(error: ucs_config::Error) -> Error {
    Error::Setting(error.to_string())
}
