//! Threads, signals and fork.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::{self, JoinHandle};
use std::{io, mem, process, ptr};

/// A global value of which a forked child gets a fresh one.
///
/// It takes no lock, since a fork could catch that lock held by a thread the child lacks.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get_or_init(&'static self, init: impl Fn() -> T) -> &'static T {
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
pub(crate) fn spawn_without_signals(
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

pub(crate) fn set_affinity(thread: &JoinHandle<()>, cpus: &[usize]) -> io::Result<()> {
    // SAFETY: all zeroes is the empty set.
    let mut set: libc::cpu_set_t = unsafe { mem::zeroed() };
    // Like the kernel, ignore CPUs that cannot exist, and fail if that leaves none.
    for &cpu in cpus.iter().filter(|&&cpu| cpu < 8 * size_of::<libc::cpu_set_t>()) {
        // SAFETY: `cpu` is within the set.
        unsafe { libc::CPU_SET(cpu, &mut set) };
    }
    let id = thread.as_pthread_t() as libc::pthread_t;
    // SAFETY: the handle keeps the thread id valid, and the size is that of `set`.
    match unsafe { libc::pthread_setaffinity_np(id, size_of_val(&set), &raw const set) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
