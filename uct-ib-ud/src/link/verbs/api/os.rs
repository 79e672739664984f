//! The few system calls that the link makes beside libibverbs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::{ptr, thread};

use super::status;

/// A descriptor that is readable from [`ring`](Self::ring) until [`clear`](Self::clear).
pub struct Doorbell(File);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointers.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd => Ok(Self(unsafe { File::from_raw_fd(fd) })),
        }
    }

    pub fn ring(&self) {
        // This fails only if the counter is full, and so readable already.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // This fails only if it is clear already.
        let _ = (&self.0).read(&mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and `FIONBIO` reads one integer.
    status(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &raw const on) })
}

/// Starts a detached thread that none of the application's signals can land on.
pub fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `all` is filled before it is read. A new thread inherits its creator's mask.
    status(unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr())
    })?;
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    // SAFETY: the call above filled `previous`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}

/// The bytes that this process may register, if there is a limit.
pub fn memlock_limit() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`.
    status(unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) }).ok()?;
    if limit.rlim_cur == libc::RLIM_INFINITY || may_lock_freely() == Some(true) {
        return None;
    }
    limit.rlim_cur.try_into().ok()
}

fn may_lock_freely() -> Option<bool> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
    Some(u64::from_str_radix(effective.trim(), 16).ok()? & CAP_IPC_LOCK != 0)
}
