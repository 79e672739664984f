//! Reliable, ordered messaging over one unreliable-datagram queue pair.

mod door;
mod link;
mod settings;
mod wire;

pub use link::verbs::{ChosenPort, Gid, GidKind, Port, PortState, RdmaDevice, Survey, survey};
pub use link::udp::{UdpDevice, UdpSurvey, udp_survey};
pub use link::{DeviceEvent, LinkKind, sim};
pub use settings::{Dialect, LinkChoice, Settings};
pub use uct_core::{Buf, Error, Failure, Region, SendError};
pub use wire::address::{IfaceAddress, PathIndex};

/// Sources of [`Settings`], and reports of where their values came from.
pub mod config {
    pub use ucs_config::{Entry, Origin, Report, Sources, Warning};
}
