//! The few system calls that the link makes beside libibverbs.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, io};

use super::status;

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and `FIONBIO` reads one integer.
    status(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &raw const on) })
}

/// Some verbs fail without setting `errno`, and an earlier call's must not pass for their reason.
pub fn clear_errno() {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = 0 };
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
    // Within a user namespace, as in a rootless container, the capability lifts no limit.
    let users = fs::read_to_string("/proc/self/uid_map");
    if users.is_ok_and(|users| !users.split_whitespace().eq(["0", "0", "4294967295"])) {
        return Some(false);
    }
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
    Some(u64::from_str_radix(effective.trim(), 16).ok()? & CAP_IPC_LOCK != 0)
}
