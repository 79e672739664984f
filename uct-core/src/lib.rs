//! What a transport needs around its protocol: buffers, errors and background progress.

mod background;
mod buf;
mod descriptors;
mod driver;
mod engine;
mod error;
mod host;
#[allow(unsafe_code)]
mod lock;
#[cfg(all(test, loom))]
mod loom_models;
mod os;
mod schedule;
mod stand_in;
mod sync;

pub use background::Hook;
pub use buf::{Buf, Region};
pub use descriptors::Descriptors;
#[cfg(feature = "tokio")]
pub use driver::TokioProgress;
pub use driver::{AsyncProgress, Attachment, ManualProgress, Source, ThreadProgress};
pub use engine::{Busy, Engine, Interest};
pub use error::{Error, Failure, SendError};
pub use host::Host;
pub use lock::{Access, Guard};
pub use stand_in::StandIn;
