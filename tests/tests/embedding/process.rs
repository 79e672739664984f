//! What the whole process sees of the library: threads, descriptors, memory, signals and fork.
//!
//! With `UD_TEST_FULL` set, the cycles number 10,000 and the idle iface is watched for a minute.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs, thread};

use uct_ib_ud::Token;
use uct_ib_ud::progress::{AsyncProgress, ManualProgress, ThreadProgress};
use ud_tests::station::{Station, eventually};
use ud_tests::world::{ID, pattern};

use crate::sleeping::sleep_until;
use crate::{Link, on_each_link, os};

on_each_link!(crate::in_own_process:
    one_thread_serves_every_iface_and_ends_with_the_last,
    signals_and_descriptors_stay_the_applications_own,
    a_timer_signal_disturbs_nothing,
    fork_harms_neither_side,
    open_and_close_cycles_leave_nothing_behind,
    an_idle_iface_with_many_endpoints_sleeps,
);

const EVENT_THREAD: &str = "uct-progress";

fn quick_or_full(quick: u64, full: u64) -> u64 {
    if env::var_os("UD_TEST_FULL").is_some() { full } else { quick }
}

/// Waits, since `/proc` lists a thread for a moment after it has been joined.
#[track_caller]
fn assert_threads(count: usize) {
    eventually(|| os::list("task").len() == count);
}

fn one_thread_serves_every_iface_and_ends_with_the_last(link: &Link) {
    let threads = os::list("task").len();
    let mut pairs: Vec<_> = (0..16).map(|_| link.stations()).collect();
    for [a, b] in &mut pairs {
        let ep = a.dial(b);
        eventually(|| a.try_send(ep, b"nobody polls"));
        eventually(|| a.is_flushed(ep));
    }
    // The threads that made address handles have ended too.
    assert_threads(threads + 1);
    assert_eq!(os::threads_named(EVENT_THREAD).len(), 1);
    drop(pairs);
    assert_threads(threads);
}

fn signals_and_descriptors_stay_the_applications_own(link: &Link) {
    let (dispositions, inherited) = (os::dispositions(), os::list("fdinfo"));
    let [mut a, mut b] = link.stations();
    let ep = a.connect(&mut b);
    a.transfer(ep, &mut b);
    assert_eq!(os::dispositions(), dispositions);

    eventually(|| os::threads_named(EVENT_THREAD).len() == 1);
    let blocked = os::field(os::threads_named(EVENT_THREAD)[0].join("status"), "SigBlk", 16);
    let unblocked = (1..32).filter(|signal| blocked.unwrap() >> (signal - 1) & 1 == 0);
    assert_eq!(Vec::from_iter(unblocked), [libc::SIGKILL, libc::SIGSTOP]);

    let ours = os::list("fdinfo").into_iter().filter(|fd| !inherited.contains(fd));
    let flags = Vec::from_iter(ours.filter_map(|fd| os::field(fd, "flags", 8)));
    assert!(!flags.is_empty() && flags.iter().all(|flags| flags & libc::O_CLOEXEC as u64 != 0));
    drop((a, b));
    assert_eq!(os::dispositions(), dispositions);
}

fn a_timer_signal_disturbs_nothing(link: &Link) {
    os::with_timer_signal(|| {
        while os::SIGNALS.load(Relaxed) < 500 {
            let [near, far] = link.settings();
            let (mut a, mut b) = (Station::open_with(&near, &ManualProgress), Station::open(&far));
            let ep = a.connect(&mut b);
            a.transfer(ep, &mut b);
            a.iface.tx().am_zcopy(ep, ID, &[], pattern(0, 1 << 20).into(), Token(0)).unwrap();
            sleep_until(&mut a, |a| !a.log.done.is_empty());
            b.poll();
            assert!(a.log.done[0].result.is_ok() && b.log.messages == [pattern(0, 1 << 20)]);
        }
    });
}

fn fork_harms_neither_side(link: &Link) {
    let drivers: [(&dyn AsyncProgress, _); 2] =
        [(&ManualProgress, true), (&ThreadProgress::default(), false)];
    for (driver, is_only_thread) in drivers {
        let threads = os::list("task").len();
        let [mut a, mut b] = link.settings().map(|it| Station::open_with(&it, driver));
        let ep = a.connect(&mut b);
        a.run(&mut b, |a, _| a.try_send(ep, &pattern(0, 3500)));
        a.run(&mut b, |_, b| b.log.messages.len() == 1);
        let mut region = a.iface.tx().alloc(1 << 20).unwrap();
        region.copy_from_slice(&pattern(1, 1 << 20));
        let sent = region.freeze();
        a.iface.tx().am_zcopy(ep, ID, &[], sent.clone(), Token(0)).unwrap();
        assert_threads(threads + usize::from(!is_only_thread));

        let (mut a, mut b, _) = os::fork((a, b, sent), |inherited| {
            // Another thread may have held the device's own lock at the fork.
            let fabric = link.0.as_ref().filter(|_| is_only_thread);
            let report = || format!("{:?}", fabric.map(|fabric| fabric.report()));
            let before = report();
            drop(inherited);
            assert_eq!(report(), before);
            // The software device lives in the process, so the child needs one of its own.
            if link.0.is_some() { Link::verbs() } else { Link::udp() }.run(|link| {
                let [mut a, mut b] = link.stations();
                let ep = a.connect(&mut b);
                a.transfer(ep, &mut b);
                assert!(a.try_send(ep, b"the child has its own event thread"));
                eventually(|| a.is_flushed(ep));
            });
        });
        a.run(&mut b, |a, b| !a.log.done.is_empty() && b.log.messages.len() == 2);
        assert!(b.log.messages.drain(..).eq([pattern(0, 3500), pattern(1, 1 << 20)]));
        a.transfer(ep, &mut b);
        assert!(a.log.done[0].result.is_ok() && a.log.failed.is_empty() && b.log.failed.is_empty());
    }
}

fn open_and_close_cycles_leave_nothing_behind(link: &Link) {
    let cycle = |number: u64| {
        let [mut a, mut b] = link.stations();
        let ep = a.dial(&b);
        for len in [8, 3500, 100_000] {
            let data = a.iface.tx().alloc(len).unwrap().freeze();
            a.iface.tx().am_zcopy(ep, ID, &[], data, Token(0)).unwrap();
        }
        // The close comes during the handshake, or after one message or two.
        a.run(&mut b, |_, b| b.log.messages.len() as u64 >= number % 3);
        if number.is_multiple_of(2) { drop((a, b)) } else { drop((b, a)) }
    };
    let threads = os::list("task").len();
    let measure = || {
        assert_threads(threads);
        // Pools are the only mappings that a child would not inherit.
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let pools =
            maps.lines().filter(|it| it.starts_with("VmFlags") && it.contains(" dc")).count();
        drop(maps);
        let descriptors = os::list("fd").len();
        (descriptors, pools, os::HEAP_BYTES.load(Relaxed))
    };
    let resident = || os::field("/proc/self/status", "VmRSS", 10).unwrap();
    (0..6).for_each(cycle);
    let (before, resident_before, cycles) = (measure(), resident(), quick_or_full(120, 10_000));
    (0..cycles).for_each(cycle);
    assert_eq!(measure(), before, "descriptors, pools and heap bytes");
    println!("{cycles} cycles: {before:?}, resident from {resident_before} to {} KiB", resident());
}

fn an_idle_iface_with_many_endpoints_sleeps(link: &Link) {
    const EPS: usize = 10_000;
    let [mut a, mut b] = link.stations();
    for total in (100..=EPS).step_by(100) {
        for _ in 0..100 {
            a.dial(&b);
            b.dial(&a);
        }
        a.run(&mut b, |a, b| a.log.connected.len() == total && b.log.connected.len() == total);
    }
    a.run(&mut b, |a, b| [a, b].into_iter().all(|it| it.iface.tx().usage().active_eps == 0));
    thread::sleep(Duration::from_secs(1));

    let task = os::threads_named(EVENT_THREAD).remove(0);
    let measure = || {
        let schedule = fs::read_to_string(task.join("schedstat")).unwrap_or_default();
        let nanoseconds = schedule.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0u64);
        (os::field(task.join("status"), "voluntary_ctxt_switches", 10).unwrap(), nanoseconds)
    };
    let (seconds, before) = (quick_or_full(3, 60), measure());
    thread::sleep(Duration::from_secs(seconds));
    let after = measure();
    let (wakes, nanoseconds) = (after.0 - before.0, after.1 - before.1);
    println!("two idle ifaces in {seconds} s: {wakes} wake-ups, {nanoseconds} ns of CPU");
    assert!(wakes <= seconds);
    let ep = a.log.connected[EPS / 2];
    a.transfer(ep, &mut b);
}
