//! The system calls behind locking and waiting.

mod alarm;
#[cfg_attr(all(test, loom), allow(dead_code))]
mod kernel;
#[cfg(all(test, loom))]
pub(crate) mod model;
#[allow(unsafe_code)]
pub(crate) mod process;

pub(crate) use alarm::Alarm;
pub(crate) use kernel::Poller;
#[cfg(not(all(test, loom)))]
pub(crate) use kernel::{barrier, now};
#[cfg(all(test, loom))]
pub(crate) use model::{barrier, now};
pub(crate) use ucs_util::Bell;
