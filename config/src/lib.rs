//! Settings from UCX-style environment variables and `ucx.conf` files.
//!
//! [`settings!`] declares a plain struct, with each field's default, [unit](units) and meaning. A
//! [`Schema`] lays [`Sources`] over such a struct and gives a [`Report`] of where each value came
//! from.
//!
//! ```
//! use std::time::Duration;
//! use ucs_config::{Level, Schema, Sources, units::Time};
//!
//! const TCP: Level = Level { prefixes: &["", "TCP_"], usual: "TCP_" };
//!
//! ucs_config::settings! {
//!     /// The settings of a connection.
//!     #[derive(Clone)]
//!     pub struct Tcp {
//!         /// How long to wait for the peer.
//!         patience: Duration = Duration::from_secs(1) => TCP, Time::POSITIVE;
//!     }
//! }
//!
//! let schema =
//!     Schema { fields: Tcp::FIELDS, aliases: &[], own: &["TCP_"], foreign: &[], inert: &[] };
//! let sources = Sources::new().variable("UCX_TCP_PATIENCE", "250ms");
//! let (tcp, report) = schema.overlay(Tcp::default(), &sources)?;
//! assert_eq!(tcp.patience, Duration::from_millis(250));
//! assert!(report.to_string().contains("UCX_TCP_PATIENCE=250ms"));
//! # Ok::<(), ucs_config::Error>(())
//! ```

mod error;
mod field;
mod file;
mod report;
mod schema;
mod sources;
pub mod units;

pub use error::Error;
pub use field::{Alias, Field, Level};
pub use report::{Entry, Origin, Report, Warning};
pub use schema::Schema;
pub use sources::Sources;
