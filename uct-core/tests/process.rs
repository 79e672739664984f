//! What the event thread does to its process. These tests look at all of it, so they take turns.

#![allow(unsafe_code)]

mod toy;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, ptr};

use toy::{eventually, open, progress, try_open};
use uct_core::{Interest, ThreadProgress};

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    wait_for_event_threads(0);
    turn
}

/// The `status` file of each event thread.
fn event_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    statuses.filter(|status| field(status, "Name") == "uct-progress").collect()
}

/// The kernel lists a thread for a moment after it is joined.
fn wait_for_event_threads(count: usize) {
    eventually("the number of event threads is right", || event_threads().len() == count);
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim()
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn in_forked_child(test: impl FnOnce()) {
    // SAFETY: the child needs no lock of another thread but malloc's, which libc resets, and it
    // leaves without returning to the test harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(test)).is_err().into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
        assert_eq!(status, 0, "the child failed");
    }
}

/// Makes `call` fail with `EPERM` in every thread of this process.
fn refuse(call: libc::c_long) {
    let op = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        op(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        op(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        op(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel copies the program, which is valid during the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::syscall(libc::SYS_seccomp, mode, flags, ptr::from_ref(&program)), 0);
    }
}

#[test]
fn one_thread_serves_all_with_signals_blocked_and_its_affinity_set() {
    let _alone = alone();
    let cpu = rustix::thread::sched_getcpu();
    let first = open(&ThreadProgress::default());
    let second = open(&ThreadProgress::with_affinity([cpu]));
    second.1.wait_until_armed();
    let [status] = &event_threads()[..] else { panic!("not exactly one event thread") };
    assert_eq!(field(status, "Cpus_allowed_list"), cpu.to_string());
    let blocked = u64::from_str_radix(field(status, "SigBlk"), 16).unwrap();
    for signal in (1..32).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        assert_eq!(blocked >> (signal - 1) & 1, 1, "signal {signal} is not blocked");
    }
    drop(first);
    second.1.send();
    eventually("the other is still served", || second.1.stats.received.get() == 1);
    drop(second);
    wait_for_event_threads(0);
}

#[test]
fn ten_thousand_cycles_leave_no_thread_or_descriptor() {
    let _alone = alone();
    let before = descriptors();
    for cycle in 0..10_000 {
        let tick = std::time::Duration::from_micros(1 + cycle % 50);
        let (mut host, peer) = try_open(&ThreadProgress::default(), tick).unwrap();
        peer.send();
        if cycle % 2 == 0 {
            host.set_after_background(Arc::new(|mut access| access.lock().queued = 0));
            let _ = host.arm(Interest::SendCompletion);
        }
        drop(host);
        assert_eq!(peer.stats.drops.get(), 1);
    }
    assert_eq!(descriptors(), before);
    wait_for_event_threads(0);
}

#[test]
fn the_last_user_may_leave_from_the_thread_itself() {
    let _alone = alone();
    let before = descriptors();
    let (mut host, peer) = open(&ThreadProgress::default());
    let slot = Arc::new(Mutex::new(None));
    let mut filling = slot.lock().unwrap();
    let shared = slot.clone();
    host.set_after_background(Arc::new(move |_| drop(shared.lock().unwrap().take())));
    *filling = Some(host);
    drop(filling);
    eventually("the engine is dropped", || peer.stats.drops.get() == 1);
    drop(peer);
    wait_for_event_threads(0);
    assert_eq!(descriptors(), before);
}

#[test]
fn a_forked_child_starts_afresh_and_leaves_the_parent_alone() {
    let _alone = alone();
    let (host, peer) = open(&ThreadProgress::default());
    peer.wait_until_armed();
    let mut host = Some(host);
    in_forked_child(|| {
        host = None;
        assert_eq!(peer.stats.drops.get(), 0);
        toy::contend(&ThreadProgress::default());
        wait_for_event_threads(0);
    });
    peer.send();
    eventually("the parent is still served", || peer.stats.received.get() == 1);
    assert_eq!(progress(&mut host.unwrap()), 1);
}

#[test]
fn the_thread_survives_an_interrupted_wait() {
    let _alone = alone();
    in_forked_child(|| {
        let (_host, peer) = open(&ThreadProgress::default());
        peer.wait_until_armed();
        eventually("the thread sleeps", || field(&event_threads()[0], "State").starts_with('S'));
        // Libc carries this out on every thread with a signal that cannot be blocked.
        // SAFETY: takes no pointer, and changes nothing.
        assert_eq!(unsafe { libc::setuid(libc::getuid()) }, 0);
        peer.send();
        eventually("the packet is received", || peer.stats.received.get() == 1);
    });
}

#[test]
fn the_lock_works_where_membarrier_is_refused() {
    let _alone = alone();
    in_forked_child(|| {
        let (mut host, peer) = open(&ThreadProgress::default());
        let mut access = host.access();
        let biased = access.lock();
        refuse(libc::SYS_membarrier);
        drop(biased);
        peer.send();
        // A bias that was granted before the filter ends with the owner's next access.
        eventually("the driver gets in", || {
            drop(host.access().lock());
            peer.stats.received.get() == 1
        });
        toy::contend(&ThreadProgress::default());
    });
}
