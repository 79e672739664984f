//! What a transport needs around its protocol: buffers, errors and background progress.

mod buf;
mod error;

pub use buf::{Buf, Region};
pub use error::{Error, Failure, SendError};
