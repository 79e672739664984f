//! Reliable, ordered messaging over one unreliable-datagram queue pair.

mod link;
mod settings;
mod wire;

pub use link::{DeviceEvent, LinkKind, sim};
pub use settings::{Dialect, LinkChoice, Settings};
pub use uct_core::{Buf, Error, Failure, Region, SendError};
pub use wire::address::{IfaceAddress, PathIndex};
