//! Errors: a rich one for setting up, and `Copy` ones for the data path.

use std::io;

use ucs_util::MemoryError;

/// Why something could not be opened, connected or allocated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The device is missing, down or unfit.
    #[error("{0}")]
    Device(String),
    /// A system or verbs call failed.
    #[error("{call} failed on {device}: {cause}")]
    System {
        /// The function that was called.
        call: &'static str,
        /// What it was called on.
        device: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Memory could not be mapped or registered.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// Bytes or text that should be an address or a key are not.
    #[error("malformed {what}: {why}")]
    Malformed {
        /// What was expected.
        what: &'static str,
        /// What is wrong with it.
        why: String,
    },
    /// The peer cannot be reached from this device.
    #[error("{0}")]
    Unreachable(String),
    /// A configured limit is reached.
    #[error("the limit of {limit} {what} is reached ({setting})")]
    Limit {
        /// What there is too much of.
        what: &'static str,
        /// How many are allowed.
        limit: usize,
        /// The setting that raises the limit.
        setting: &'static str,
    },
    /// The call does not fit the state of its object.
    #[error("{0}")]
    Usage(&'static str),
}

/// Why a send, or another operation on an endpoint, did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// Back-pressure: make progress and try again, or join the endpoint's pending queue.
    #[error("no resource: make progress and try again")]
    NoResource,
    /// The data is longer than this call or this peer allows.
    #[error("{len} bytes exceed the limit of {limit}")]
    TooLarge {
        /// The length that was given.
        len: usize,
        /// The greatest length allowed.
        limit: usize,
    },
    /// The peer speaks only UCX's protocol, which lacks this operation.
    #[error("unsupported by a stock UCX peer")]
    Unsupported,
    /// The endpoint has not been given a peer.
    #[error("the endpoint is not connected")]
    NotConnected,
    /// The endpoint was closed or destroyed here.
    #[error("the endpoint is closed")]
    Closed,
    /// An earlier operation that asked for no report has failed. The endpoint still works.
    #[error("an earlier operation failed: {0}")]
    Earlier(Failure),
    /// The endpoint has failed, for good.
    #[error(transparent)]
    Failed(Failure),
}

/// Why an operation or a whole endpoint failed. Unacknowledged data may or may not have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The peer acknowledged nothing for the whole timeout.
    #[error("the peer stopped answering")]
    Timeout,
    /// The peer closed its end in good order; all that it sent was delivered first.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// The peer destroyed its end, restarted or no longer knows the connection.
    #[error("the peer reset the connection")]
    Reset,
    /// Cancelled or destroyed on this side.
    #[error("cancelled")]
    Cancelled,
    /// The deadline of a close passed before the peer confirmed delivery.
    #[error("the deadline passed before the peer confirmed delivery")]
    Deadline,
    /// No route to the peer could be made.
    #[error("the peer is unreachable")]
    Unreachable,
    /// The peer answers, but the path has begun to drop datagrams of the agreed size.
    #[error("the path drops large datagrams: lower UCX_UD_SEG_SIZE or mend the path's MTU")]
    PathMtu,
    /// The device or its queues broke.
    #[error("the device failed")]
    Device,
    /// The system had no memory for a message that the peer sent.
    #[error("no memory for an incoming message")]
    OutOfMemory,
    /// The peer sent what the protocol forbids.
    #[error("the peer broke the protocol")]
    Protocol,
    /// The peer refused the connection.
    #[error("the peer refused the connection")]
    Refused,
    /// The peer has as many endpoints as it allows, and refused one more.
    #[error("the peer is at its limit of endpoints: raise UCX_MAX_NUM_EPS there")]
    PeerFull,
    /// The peer speaks only UCX's protocol, which lacks this operation.
    #[error("unsupported by a stock UCX peer")]
    Unsupported,
    /// A queued operation turned out longer than the peer accepts.
    #[error("the data exceeds the peer's message limit")]
    TooLarge,
    /// The remote key is unknown or revoked.
    #[error("the remote key is unknown or revoked")]
    BadKey,
    /// The remote memory does not allow this kind of access.
    #[error("the remote memory does not allow this access")]
    AccessDenied,
    /// The access reaches outside the remote memory.
    #[error("the access is out of bounds")]
    OutOfBounds,
    /// The atomic's offset is not a multiple of its width.
    #[error("the atomic access is misaligned")]
    Misaligned,
}
