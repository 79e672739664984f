//! What the application names things by, and what it is told.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use uct_core::{Buf, Error, Failure};

use crate::link::DeviceEvent;
use crate::wire::address::IfaceAddress;
use crate::wire::number::EpId;
use crate::wire::record::{Refusal, ServiceId};

/// One reliable, ordered, two-way connection of an iface.
///
/// A handle that outlives its endpoint is refused; it never names a later one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ep {
    pub(crate) id: EpId,
    pub(crate) generation: u32,
}

impl Ep {
    /// A small number that no other live endpoint of the iface has, for indexing tables.
    pub fn index(self) -> usize {
        self.id.index()
    }
}

impl fmt::Debug for Ep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ep({}.{})", self.id.0, self.generation)
    }
}

/// A number of the application's choosing, which comes back with an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Token(pub u64);

/// Counts finished operations, and can set off deferred ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counter(pub(crate) u32);

/// What a [`Counter`] has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Operations that succeeded, and what the application has added.
    pub succeeded: u64,
    /// Operations that failed.
    pub failed: u64,
}

/// How the end of an operation is reported. A [`Token`] or a [`Counter`] converts into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notify {
    /// Asks for an [`Event::Done`].
    pub token: Option<Token>,
    /// Is bumped.
    pub counter: Option<Counter>,
}

impl Notify {
    /// No report. A failure then shows in the next flush.
    pub const NONE: Self = Self { token: None, counter: None };

    #[inline]
    pub(crate) fn is_wanted(self) -> bool {
        self.token.is_some() || self.counter.is_some()
    }
}

impl From<Token> for Notify {
    #[inline]
    fn from(token: Token) -> Self {
        Self { token: Some(token), counter: None }
    }
}

impl From<Counter> for Notify {
    #[inline]
    fn from(counter: Counter) -> Self {
        Self { token: None, counter: Some(counter) }
    }
}

/// Whether a flush had anything to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// Everything was acknowledged already. Nothing further is reported.
    Done,
    /// The end will be reported as was asked.
    InProgress,
}

/// Something other than a message that a [`Handler`](crate::Handler) is told.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A connection to an iface or a listener can carry messages.
    Connected {
        /// What the connect call returned.
        ep: Ep,
        /// What the listener accepted with.
        data: Buf,
    },
    /// An operation has ended. Each ends exactly once.
    Done(Done),
    /// An endpoint has ended, after its last message. Destroy it.
    Failed(EpError),
    /// A client asks a listener for a connection.
    Request(ConnectionRequest),
    /// A listener has refused. Destroy the endpoint.
    Rejected {
        /// What the connect call returned.
        ep: Ep,
        /// Why.
        refusal: Refusal,
        /// What the server rejected with.
        data: Buf,
    },
    /// Something happened to the device.
    Device(DeviceEvent),
}

/// The end of an operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Done {
    /// The operation's endpoint.
    pub ep: Ep,
    /// The operation's token.
    pub token: Token,
    /// The value that an atomic found; zero for the other operations.
    pub result: Result<u64, Failure>,
    /// The buffer that was sent from or fetched into, which the device no longer uses.
    pub buf: Option<Buf>,
}

/// The end of an endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EpError {
    /// The endpoint.
    pub ep: Ep,
    /// Its peer, unless that was never learnt.
    pub peer: Option<IfaceAddress>,
    /// What ended it.
    pub cause: Failure,
    /// What the link said, if it could make no route.
    pub detail: Option<Arc<Error>>,
    /// What [`Tx::set_user_data`](crate::Tx::set_user_data) had stored.
    pub user_data: u64,
}

impl fmt::Display for EpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peer {
            Some(peer) => write!(f, "connection to {peer:?}: {}", self.cause)?,
            None => write!(f, "connection: {}", self.cause)?,
        }
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for EpError {}

/// Where requests go that are dropped unanswered, so that dropping never takes the engine's lock.
pub(crate) type DroppedRequests = Arc<Mutex<Vec<Ep>>>;

/// A client's wish to connect, for [`Tx::accept`](crate::Tx::accept) or
/// [`Tx::reject`](crate::Tx::reject). Dropping it refuses with [`Refusal::Dropped`].
#[derive(Debug)]
pub struct ConnectionRequest {
    /// The listener that was asked.
    pub service: ServiceId,
    /// The client's iface.
    pub client: IfaceAddress,
    /// The client's private data.
    pub data: Buf,
    pub(crate) ep: Ep,
    pub(crate) dropped: DroppedRequests,
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner).push(self.ep);
    }
}
