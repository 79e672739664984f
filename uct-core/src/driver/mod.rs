//! Who runs an engine while the application is away.

mod thread;
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod tokio;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{fmt, io};

pub use self::thread::ThreadProgress;
#[cfg(feature = "tokio")]
pub use self::tokio::TokioProgress;

/// A driver of background progress: anything that can wait for a descriptor.
pub trait AsyncProgress: Send + Sync {
    /// Starts calling [`Source::run`] whenever `source` is readable, until the attachment is
    /// dropped. `None` declares that nothing will, leaving all progress to the application.
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>>;
}

/// Keeps a [`Source`] attached to its driver.
pub struct Attachment {
    _detach_on_drop: Box<dyn Send + Sync>,
}

impl Attachment {
    /// Wraps a value whose drop detaches the source.
    ///
    /// It may be dropped on any thread, even from within [`Source::run`], but never in a forked
    /// child. It need not wait for anything: a late `run` is harmless.
    pub fn new(detach_on_drop: impl Send + Sync + 'static) -> Self {
        Self { _detach_on_drop: Box::new(detach_on_drop) }
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").finish_non_exhaustive()
    }
}

pub(crate) trait Runnable: Send + Sync {
    fn fd(&self) -> BorrowedFd<'_>;
    fn run(&self);
}

/// An engine as its driver sees it: one descriptor, which stands for packets and timers alike.
#[derive(Clone)]
pub struct Source(Arc<dyn Runnable>);

impl Source {
    pub(crate) fn new(runnable: Arc<dyn Runnable>) -> Self {
        Self(runnable)
    }

    /// Does a bounded amount of what is due. It is safe to call at any time and does not panic.
    ///
    /// What is left over makes the descriptor readable anew, so an edge-triggered driver calls
    /// this once for each edge.
    pub fn run(&self) {
        self.0.run();
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd()
    }
}

impl AsRawFd for Source {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.as_fd()).finish()
    }
}

/// No background progress: the application polls, or arms and sleeps on one descriptor.
#[derive(Clone, Copy, Debug, Default)]
pub struct ManualProgress;

impl AsyncProgress for ManualProgress {
    fn attach(&self, _: Source) -> io::Result<Option<Attachment>> {
        Ok(None)
    }
}
