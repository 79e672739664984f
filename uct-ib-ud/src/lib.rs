//! Reliable, ordered messaging to any number of peers over one InfiniBand/RoCE
//! unreliable-datagram queue pair, or one UDP socket. It talks to stock UCX's `ud_verbs`.
//!
//! | To | See |
//! |---|---|
//! | open a device | [`Settings`], [`Iface`] |
//! | connect, send, put, get and close | [`Tx`] |
//! | receive | [`Iface::progress`], [`Handler`], [`Message`], [`Event`] |
//! | sleep, or choose who works in the background | [`Iface::arm`], [`progress`] |
//! | use `async` | [`asynchronous`] |
//! | test your own code with virtual time and faults | [`sim`] |
//!
//! Messages on one [`Ep`] reach the peer whole, once and in order, or the sender is told that they
//! may not have. Nothing is encrypted: the fabric is trusted to keep traffic private.

pub mod asynchronous;
mod door;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod iface;
mod link;
mod proto;
mod settings;
mod wire;

pub use iface::{
    AtomicRegion, Capabilities, ConnectionRequest, Count, Counter, Counters, Done, Drops, Ep,
    EpError, EpInfo, Event, Flush, Handler, HandlerTable, Iface, Listen, MAX_PRIVATE_DATA,
    MemoryGuard, Message, Notify, Operation, Pending, Rights, Server, Token, Tx, Usage,
};
pub use link::udp::{UdpDevice, UdpSurvey, udp_survey};
pub use link::verbs::{ChosenPort, Gid, GidKind, Port, PortState, RdmaDevice, Survey, survey};
pub use link::{DeviceEvent, LinkKind, sim};
pub use proto::atomic::{AtomicOp, Width};
pub use settings::{Dialect, LinkChoice, Settings};
pub use uct_core::{Buf, Busy, Error, Failure, Interest, Region, SendError};
pub use wire::address::{IfaceAddress, PathIndex};
pub use wire::ep_address::EpAddress;
pub use wire::number::AmId;
pub use wire::record::{Refusal, ServiceId};
pub use wire::remote_key::{Place, RemoteKey};

/// What runs an iface while the application is not polling.
pub mod progress {
    #[cfg(feature = "tokio")]
    pub use uct_core::TokioProgress;
    pub use uct_core::{AsyncProgress, Attachment, ManualProgress, Source, ThreadProgress};
}

/// Sources of [`Settings`], and reports of where their values came from.
pub mod config {
    pub use ucs_config::{Entry, Origin, Report, Sources, Warning};
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
