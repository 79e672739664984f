//! The one error of the async API.

use std::sync::Arc;

use crate::{Buf, EpError, Error, Failure, Refusal, SendError};

/// Why an async call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AsyncError {
    /// The iface was closed, or the runtime of its background progress has shut down.
    #[error("the iface is closed")]
    IfaceClosed,
    /// The endpoint or listener was closed on this side.
    #[error("closed on this side")]
    Closed,
    /// The endpoint has ended, for good.
    #[error(transparent)]
    Ended(Arc<EpError>),
    /// The operation was started, and failed.
    #[error(transparent)]
    Failed(Failure),
    /// The operation was not started. It is never for [want of resources](SendError::NoResource).
    #[error(transparent)]
    Send(SendError),
    /// A listener has refused the connection.
    #[error("{refusal}")]
    Rejected {
        /// Why.
        refusal: Refusal,
        /// What the server rejected with.
        data: Buf,
    },
    /// Something could not be connected, bound or allocated.
    #[error(transparent)]
    Setup(Arc<Error>),
}

impl AsyncError {
    /// What made the endpoint or the operation fail, if that is what happened.
    pub fn failure(&self) -> Option<Failure> {
        match self {
            Self::Ended(error) => Some(error.cause),
            Self::Failed(cause) => Some(*cause),
            _ => None,
        }
    }
}

impl From<Error> for AsyncError {
    fn from(error: Error) -> Self {
        Self::Setup(Arc::new(error))
    }
}

impl From<SendError> for AsyncError {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Closed => Self::Closed,
            SendError::Failed(cause) | SendError::Earlier(cause) => Self::Failed(cause),
            error => Self::Send(error),
        }
    }
}

pub(super) type Result<T> = std::result::Result<T, AsyncError>;
