//! The system calls behind locking and waiting.

mod alarm;
#[cfg_attr(all(test, loom), path = "model.rs")]
mod kernel;
#[allow(unsafe_code)]
pub(crate) mod process;

pub(crate) use alarm::Alarm;
pub(crate) use kernel::{Bell, Poller, barrier, now};
