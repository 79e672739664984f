//! The system calls and measurements that the tests make themselves.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, mem, panic, ptr};

pub static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);
pub static SIGNALS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Sleeps until one of `fds` is readable, and says which are. A signal counts as a wake-up.
pub fn wait<const N: usize>(fds: [BorrowedFd<'_>; N], limit: Duration) -> [bool; N] {
    let mut fds =
        fds.map(|fd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    // SAFETY: the call is given the array's length.
    let ready = unsafe { libc::poll(fds.as_mut_ptr(), N as _, limit.as_millis() as _) };
    fds.map(|fd| ready < 0 || fd.revents != 0)
}

/// The entries of a folder of `/proc/self`.
pub fn list(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new("/proc/self").join(folder)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The `/proc` folders of the threads with this name.
pub fn threads_named(name: &str) -> Vec<PathBuf> {
    let has_name =
        |task: &PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|it| it.trim() == name);
    list("task").into_iter().filter(has_name).collect()
}

/// A number from a file of `name: value` lines.
pub fn field(file: impl AsRef<Path>, name: &str, radix: u32) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
}

/// Each signal's handler and flags, and whether this thread blocks it.
pub fn dispositions() -> Vec<(usize, i32, i32)> {
    // SAFETY: these are plain structs, and calls without a new value only read.
    let describe = |signal| unsafe {
        let (mut action, mut mask): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        libc::sigaction(signal, ptr::null(), &mut action);
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        (action.sa_sigaction, action.sa_flags, libc::sigismember(&mask, signal))
    };
    (1..=libc::SIGRTMAX()).map(describe).collect()
}

/// Interrupts this thread a thousand times a second during `body`, restarting no system call.
pub fn with_timer_signal(body: impl FnOnce()) {
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    let period = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    let setting = libc::itimerspec { it_interval: period, it_value: period };
    // SAFETY: these are plain structs, and the handler only touches an atomic.
    unsafe {
        let (mut action, mut event): (libc::sigaction, libc::sigevent) = mem::zeroed();
        action.sa_sigaction = count as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, ptr::null_mut()), 0);
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
        event.sigev_notify_thread_id = libc::gettid();
        let mut timer = ptr::null_mut();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &setting, ptr::null_mut()), 0);
        body();
        libc::timer_delete(timer);
    }
}

/// Gives a forked child its copy of `inherited`, and returns ours once the child has succeeded.
pub fn fork<T>(inherited: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the only other threads are the library's, and the child never returns.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(120);
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| child(inherited)));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = 0;
        assert!(pid > 0 && libc::waitpid(pid, &mut status, 0) == pid);
        assert_eq!(status, 0, "the child failed");
    }
    inherited
}
