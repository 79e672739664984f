//! The descriptors on which an engine's events arrive.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::os::Poller;

/// An engine's level-triggered descriptors. Clones share one set, which may change at any time.
#[derive(Clone, Debug)]
pub struct Descriptors(Arc<Poller>);

impl Descriptors {
    /// Makes an empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Poller::new()?)))
    }

    /// Has sleepers woken while `fd` is readable.
    pub fn add(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.0.add(fd, 0)
    }

    /// Undoes [`add`](Self::add). Closing `fd` is not enough if a forked child shares it.
    pub fn remove(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.0.remove(fd)
    }

    pub(crate) fn poller(&self) -> &Poller {
        &self.0
    }
}
