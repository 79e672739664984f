//! Arming, waking and background progress, under every driver.

mod toy;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Wake, Waker};
use std::time::Duration;
use std::{io, thread};

use toy::{Counter, PATIENCE, TICK, eventually, open, progress, readable, start_timer, try_open};
use uct_core::{
    AsyncProgress, Attachment, Busy, Host, Interest, ManualProgress, Source, ThreadProgress,
};

const NOW: Duration = Duration::ZERO;
/// A tick that never comes.
const NEVER: Duration = Duration::from_secs(3600);

/// A driver made of the public interface alone: a thread for each source.
#[derive(Default)]
struct OwnDriver {
    runs: Arc<Counter>,
}

impl AsyncProgress for OwnDriver {
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>> {
        let attached = Arc::new(());
        let (still_attached, runs) = (Arc::downgrade(&attached), self.runs.clone());
        thread::spawn(move || {
            while still_attached.strong_count() > 0 {
                if readable(&source, 50 * TICK) {
                    runs.add(1);
                    source.run();
                }
            }
        });
        Ok(Some(Attachment::new(attached)))
    }
}

#[cfg(feature = "tokio")]
fn tokio_driver() -> uct_core::TokioProgress {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let driver = uct_core::TokioProgress::new(runtime.handle().clone());
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    driver
}

fn with_background_drivers(test: impl Fn(&dyn AsyncProgress)) {
    test(&ThreadProgress::default());
    test(&OwnDriver::default());
    #[cfg(feature = "tokio")]
    test(&tokio_driver());
}

fn with_all_drivers(test: impl Fn(&dyn AsyncProgress)) {
    test(&ManualProgress);
    with_background_drivers(test);
}

struct Notify(mpsc::Sender<()>);

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn waker() -> (Waker, mpsc::Receiver<()>) {
    let (sender, woken) = mpsc::channel();
    (Arc::new(Notify(sender)).into(), woken)
}

#[test]
fn host_is_send_and_sync_for_an_engine_that_is_only_send() {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Host<std::cell::Cell<u8>>>();
}

#[test]
fn packets_and_timers_are_served_while_the_application_is_away() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        for round in 1..=5 {
            peer.send();
            eventually("the packet is received", || peer.stats.received.get() == round);
            start_timer(&mut host);
            eventually("the timer fires", || peer.stats.timeouts.get() == round);
        }
        assert_eq!(progress(&mut host), 5);
    });
}

#[test]
fn an_idle_engine_does_not_wake_its_driver() {
    let driver = OwnDriver::default();
    let (_host, peer) = open(&driver);
    peer.wait_until_armed();
    thread::sleep(30 * TICK);
    assert_eq!(driver.runs.get(), 1);
}

/// Hands the source to the test, which then is the driver.
struct Capture(mpsc::Sender<Source>);

impl AsyncProgress for Capture {
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>> {
        self.0.send(source).unwrap();
        Ok(Some(Attachment::new(())))
    }
}

#[test]
fn the_driver_keeps_away_from_an_application_that_makes_progress() {
    let (sender, sources) = mpsc::channel();
    let (mut host, peer) = open(&Capture(sender));
    let source = sources.recv().unwrap();
    let tick = || {
        assert!(readable(&source, PATIENCE));
        source.run();
    };
    for _ in 0..10 {
        progress(&mut host);
        tick();
    }
    assert_eq!(peer.stats.passes.get(), 0);

    start_timer(&mut host);
    tick();
    assert_eq!(peer.stats.passes.get(), 1, "sending is no substitute for progress");
}

#[test]
fn packets_for_a_sleeping_application_do_not_wake_a_ticking_driver() {
    let driver = OwnDriver::default();
    let (mut host, peer) = try_open(&driver, NEVER).unwrap();
    for _ in 0..100 {
        host.arm(Interest::Receive).unwrap();
        peer.send();
        assert!(readable(&host, NOW));
        assert_eq!(progress(&mut host), 1);
    }
    assert_eq!(driver.runs.get(), 0);
}

#[test]
fn arm_is_busy_only_for_interesting_work() {
    with_all_drivers(|driver| {
        let (mut host, _peer) = open(driver);
        host.access().lock().queued = 1;
        assert_eq!(host.arm(Interest::Receive), Err(Busy));
        assert_eq!(host.arm(Interest::Both), Err(Busy));
        assert_eq!(host.arm(Interest::SendCompletion), Ok(()));
        assert!(!readable(&host, 5 * TICK));
    });
}

#[test]
fn a_packet_that_the_driver_took_keeps_the_descriptor_readable_until_the_next_arm() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        host.arm(Interest::Receive).unwrap();
        peer.send();
        eventually("the driver takes the packet", || peer.stats.received.get() == 1);
        assert!(readable(&host, PATIENCE));
        assert_eq!(progress(&mut host), 1);
        host.arm(Interest::Receive).unwrap();
        assert!(!readable(&host, 5 * TICK));
    });
}

#[test]
fn timers_wake_a_sleeper_whether_started_before_or_after_arm() {
    for after in [false, true] {
        let (mut host, peer) = open(&ManualProgress);
        if after {
            host.arm(Interest::Both).unwrap();
            // Only the first access after arming is noticed, and this is not the one that sends.
            drop(host.access().lock());
        }
        start_timer(&mut host);
        if after {
            assert!(readable(&host, PATIENCE));
            progress(&mut host);
        }
        while host.arm(Interest::Both).is_ok() && peer.stats.timeouts.get() == 0 {
            assert!(readable(&host, PATIENCE));
            progress(&mut host);
        }
        assert_eq!(peer.stats.timeouts.get(), 1);
        assert!(!readable(&host, 5 * TICK));
    }
}

/// Sends each packet once the last is delivered, so that one lost wake-up stalls the test.
fn ping_pong(driver: &dyn AsyncProgress, sleep: impl Fn(&mut Host<toy::Toy>)) {
    const ROUNDS: u64 = 500;
    let (mut host, peer) = try_open(driver, Duration::from_micros(50)).unwrap();
    let (delivered, go_on) = mpsc::channel();
    let sender = thread::spawn(move || {
        for round in 0..ROUNDS {
            thread::sleep(Duration::from_micros(round % 7 * 25));
            peer.send();
            go_on.recv().unwrap();
        }
    });
    for _ in 0..ROUNDS {
        while progress(&mut host) == 0 {
            sleep(&mut host);
        }
        delivered.send(()).unwrap();
    }
    sender.join().unwrap();
}

#[test]
fn no_wake_up_of_a_sleeper_is_lost() {
    with_all_drivers(|driver| {
        ping_pong(driver, |host| {
            assert!(host.arm(Interest::Receive).is_err() || readable(&*host, PATIENCE));
        });
    });
}

#[test]
fn no_wake_up_of_a_task_is_lost() {
    let (waker, woken) = waker();
    with_background_drivers(|driver| {
        ping_pong(driver, |host| {
            let armed = host.arm_waker(Interest::Receive, &waker);
            assert!(armed.is_err() || woken.recv_timeout(PATIENCE).is_ok());
        });
    });
}

#[test]
fn a_task_is_woken_by_packet_timer_and_drop_without_a_background_pass() {
    with_background_drivers(|driver| {
        let (mut host, peer) = try_open(driver, NEVER).unwrap();
        let (waker, woken) = waker();
        host.arm_waker(Interest::Receive, &waker).unwrap();
        peer.send();
        woken.recv_timeout(PATIENCE).unwrap();
        assert_eq!(progress(&mut host), 1);

        host.arm_waker(Interest::Receive, &waker).unwrap();
        start_timer(&mut host);
        woken.recv_timeout(PATIENCE).unwrap();
        host.access().lock().timer = None;

        host.arm_waker(Interest::Receive, &waker).unwrap();
        drop(host);
        assert_eq!(woken.try_recv(), Ok(()));
        assert_eq!(peer.stats.passes.get(), 0);
    });
}

#[test]
fn the_driver_takes_over_from_a_task_that_does_not_come() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        host.arm_waker(Interest::Receive, Waker::noop()).unwrap();
        peer.send();
        eventually("the driver takes the packet", || peer.stats.received.get() == 1);
    });
}

#[test]
fn a_task_cannot_sleep_without_a_driver() {
    let (mut host, _peer) = open(&ManualProgress);
    assert!(!host.has_driver());
    assert_eq!(host.arm_waker(Interest::Both, Waker::noop()), Err(Busy));
}

#[test]
fn the_lock_loses_no_update() {
    with_background_drivers(toy::contend);
}

#[test]
fn a_panic_under_the_lock_leaves_it_usable() {
    let (mut host, peer) = open(&ThreadProgress::default());
    // Once on the slow path, once on the bias.
    for _ in 0..2 {
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            let mut access = host.access();
            let _guard = access.lock();
            panic!("in a pack callback");
        }));
        assert!(panicked.is_err());
    }
    peer.send();
    eventually("the driver gets in", || peer.stats.received.get() == 1);
    assert_eq!(progress(&mut host), 1);
}

#[test]
fn neither_a_panicking_hook_nor_endless_work_stops_other_sources() {
    let driver = ThreadProgress::default();
    let (mut panicky, panicky_peer) = open(&driver);
    panicky.set_after_background(Arc::new(|mut access| {
        let _guard = access.lock();
        panic!("in a handler");
    }));
    let (mut greedy, greedy_peer) = open(&driver);
    greedy.access().lock().endless_work = true;
    let (_host, peer) = open(&driver);
    for round in 1..=3 {
        for peer in [&panicky_peer, &greedy_peer, &peer] {
            peer.send();
            eventually("each is served", || peer.stats.received.get() == round);
        }
    }
}

#[test]
fn a_timer_that_a_hook_starts_is_kept() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        host.set_after_background(Arc::new(|mut access| {
            let mut toy = access.lock();
            if std::mem::take(&mut toy.queued) > 0 {
                toy.timer = Some(std::time::Instant::now() + 3 * TICK);
            }
        }));
        peer.send();
        eventually("the timer fires", || peer.stats.timeouts.get() == 1);
    });
}

#[test]
fn a_hook_may_drop_its_host_and_go_on() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        let slot = Arc::new(Mutex::new(None));
        let mut filling = slot.lock().unwrap();
        host.set_after_background(Arc::new({
            let slot = slot.clone();
            move |mut access| {
                drop(slot.lock().unwrap().take());
                access.lock().scratch += 1;
            }
        }));
        *filling = Some(host);
        drop(filling);
        eventually("the engine is dropped", || peer.stats.drops.get() == 1);
    });
}

#[test]
fn drop_does_not_hang_on_a_hook_that_waits_for_it() {
    let (mut host, peer) = open(&OwnDriver::default());
    let (gate, (entered, in_hook)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let closed = gate.lock().unwrap();
    host.set_after_background(Arc::new({
        let gate = gate.clone();
        move |_| {
            entered.send(()).unwrap();
            drop(gate.lock());
        }
    }));
    in_hook.recv_timeout(PATIENCE).unwrap();
    drop(host);
    assert_eq!(peer.stats.drops.get(), 0, "the hook may still lock the engine");
    drop(closed);
    eventually("the engine is dropped", || peer.stats.drops.get() == 1);
}

#[test]
fn bad_settings_are_named() {
    let error =
        |driver: &dyn AsyncProgress, tick| try_open(driver, tick).err().unwrap().to_string();
    assert!(error(&ManualProgress, Duration::ZERO).contains("tick"));
    assert!(error(&ThreadProgress::with_affinity([1 << 20]), TICK).contains("CPUs [1048576]"));
    #[cfg(feature = "tokio")]
    assert!(error(&uct_core::TokioProgress::default(), TICK).contains("Tokio"));
}

#[test]
fn a_stand_in_is_woken_for_undelivered_work_and_when_called() {
    with_background_drivers(|driver| {
        let (mut host, peer) = open(driver);
        let (stand_in, (waker, woken)) = (host.stand_in(), waker());
        stand_in.appoint(waker);
        for call in [uct_core::StandIn::call, uct_core::StandIn::call_later] {
            call(&stand_in);
            woken.recv_timeout(PATIENCE).unwrap();
        }
        peer.send();
        woken.recv_timeout(PATIENCE).unwrap();
        assert_eq!(progress(&mut host), 1);
    });
}

#[test]
fn a_stand_in_learns_that_the_driver_has_gone() {
    let (sender, sources) = mpsc::channel();
    let (host, _peer) = open(&Capture(sender));
    let (stand_in, (waker, woken)) = (host.stand_in(), waker());
    stand_in.appoint(waker);
    assert!(stand_in.has_driver());
    drop(sources);
    assert_eq!(woken.try_recv(), Ok(()));
    assert!(!stand_in.has_driver());
}
