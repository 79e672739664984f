//! Wake-ups, threads and globals for a library that lives in someone else's process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::{self, JoinHandle};
use std::{io, mem, process, ptr};

use rustix::event::{EventfdFlags, eventfd};

/// A descriptor that is readable from `ring` until `silence`.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell, closed on exec.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // Fails only if the counter is full, and then it is readable.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn silence(&self) {
        // Fails only if it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A global value of which a forked child gets a fresh one.
///
/// It takes no lock, since a fork could catch that lock held by a thread the child lacks.
#[derive(Debug)]
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Send + Sync> PerProcess<T> {
    /// A global without a value yet.
    #[allow(clippy::new_without_default, reason = "it is only of use in a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value. Threads that race for the first may each call `init`.
    pub fn get_or_init(&'static self, init: impl Fn() -> T) -> &'static T {
        let pid = process::id();
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: a published pointer comes from a box that is never freed.
            if let Some((owner, value)) = unsafe { current.as_ref() }
                && *owner == pid
            {
                return value;
            }
            let new = Box::into_raw(Box::new((pid, init())));
            if self.0.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: the box was never published, so it is still ours.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// Starts a thread that has all signals blocked from its first instruction.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name(name.to_owned());
    // SAFETY: signal sets are plain data, and the calls only touch these two.
    let previous = unsafe {
        let (mut all, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut previous);
        previous
    };
    let thread = builder.spawn(body);
    // SAFETY: `previous` was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const previous, ptr::null_mut()) };
    thread
}
