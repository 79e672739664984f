//! Where a thread may run.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::{io, mem};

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
