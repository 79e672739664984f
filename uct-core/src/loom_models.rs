//! Interleavings of the real lock, schedule and shutdown, over real descriptors and virtual time.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p uct-core --lib loom`.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::atomic::AtomicUsize;
use loom::thread;

use crate::lock::Owner;
use crate::os::{Bell, Poller, model, now};
use crate::{AsyncProgress, Attachment, Descriptors, Engine, Host, Interest, Source};

/// So long that no real timer expires during a model.
const TICK: Duration = Duration::from_secs(600);

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(model);
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Flag {
    fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct SetOnDrop(Arc<Flag>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

/// The counter makes each use of the descriptor a point at which loom may switch threads.
struct Wire {
    packets: AtomicUsize,
    bell: Bell,
}

impl Wire {
    fn deliver(&self) {
        self.packets.fetch_add(1, Relaxed);
        self.bell.ring();
    }
}

struct Toy {
    wire: Arc<Wire>,
    queued: usize,
    unacked: bool,
    _alive: SetOnDrop,
}

impl Toy {
    fn receive(&mut self) -> bool {
        let packets = self.wire.packets.swap(0, Relaxed);
        self.wire.bell.silence();
        self.queued += packets;
        packets > 0
    }
}

impl Engine for Toy {
    fn run_in_background(&mut self) -> bool {
        self.receive();
        false
    }

    fn arm(&mut self) -> bool {
        !self.receive()
    }

    fn has_undelivered(&self, _: Interest) -> bool {
        self.queued > 0
    }

    fn next_deadline(&self) -> Option<Duration> {
        self.unacked.then_some(TICK)
    }
}

#[derive(Default)]
struct Driver {
    source: Mutex<Option<Source>>,
    detached: Arc<Flag>,
}

impl AsyncProgress for Driver {
    fn attach(&self, source: Source) -> std::io::Result<Option<Attachment>> {
        *self.source.lock().unwrap() = Some(source);
        Ok(Some(Attachment::new(SetOnDrop(self.detached.clone()))))
    }
}

/// A host whose owner holds the bias and whose driver is due to run it.
struct Rig {
    host: Host<Toy>,
    source: Source,
    wire: Arc<Wire>,
    dropped: Arc<Flag>,
    detached: Arc<Flag>,
}

impl Rig {
    fn new() -> Self {
        let wire = Arc::new(Wire { packets: AtomicUsize::new(0), bell: Bell::new().unwrap() });
        let descriptors = Descriptors::new().unwrap();
        descriptors.add(wire.bell.as_fd()).unwrap();
        let (driver, dropped) = (Driver::default(), Arc::<Flag>::default());
        let alive = SetOnDrop(dropped.clone());
        let toy = Toy { wire: wire.clone(), queued: 0, unacked: false, _alive: alive };
        let mut host = Host::new(toy, descriptors, &driver, TICK).unwrap();
        drop(host.access().lock());
        model::advance(TICK);
        let source = driver.source.into_inner().unwrap().unwrap();
        Self { host, source, wire, dropped, detached: driver.detached }
    }

    fn run_driver(&self) -> thread::JoinHandle<()> {
        let source = self.source.clone();
        thread::spawn(move || source.run())
    }

    fn deliver(&self) -> thread::JoinHandle<()> {
        let wire = self.wire.clone();
        thread::spawn(move || wire.deliver())
    }
}

fn is_readable(fd: impl AsFd) -> bool {
    let (poller, mut readable) = (Poller::new().unwrap(), false);
    poller.add(fd, 0).unwrap();
    poller.poll(false, |_| readable = true).unwrap();
    readable
}

#[test]
fn owner_and_visitors_exclude_each_other() {
    check(|| {
        let mut owner = Owner::new(0, |_| {});
        drop(owner.access().lock());
        let visitor = owner.visitor();
        let visits = thread::spawn(move || {
            let tried = visitor.try_lock().map(|mut count| *count += 1);
            *visitor.access().lock() += 1;
            1 + usize::from(tried.is_some())
        });
        *owner.access().lock() += 1;
        *owner.access().lock() += 1;
        *owner.lock_and_leave() += 1;
        let visits = visits.join().unwrap();
        assert_eq!(*owner.lock_shared(), 3 + visits);
    });
}

#[test]
fn a_packet_wakes_the_sleeper_whoever_takes_it() {
    check(|| {
        let mut rig = Rig::new();
        let others = [rig.run_driver(), rig.deliver()];
        let armed = rig.host.arm(Interest::Receive);
        others.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(armed.is_err() || is_readable(&rig.host));
    });
}

#[test]
fn a_packet_wakes_the_task_whoever_takes_it() {
    check(|| {
        let mut rig = Rig::new();
        let woken = Arc::<Flag>::default();
        let others = [rig.run_driver(), rig.deliver()];
        let armed = rig.host.arm_waker(Interest::Receive, &Waker::from(woken.clone()));
        others.into_iter().for_each(|thread| thread.join().unwrap());
        if is_readable(&rig.source) {
            rig.source.run();
        }
        assert!(armed.is_err() || woken.is_set());
    });
}

#[test]
fn a_send_that_races_with_parking_gets_its_timer() {
    check(|| {
        let mut rig = Rig::new();
        let driver = rig.run_driver();
        rig.host.access().lock().unacked = true;
        driver.join().unwrap();
        assert_eq!(rig.host.schedule.driver_due(), Some(now() + TICK));
    });
}

#[test]
fn drop_releases_everything_while_the_driver_runs() {
    check(|| {
        let mut rig = Rig::new();
        rig.host.set_after_background(Arc::new(|mut access| access.lock().queued = 0));
        let driver = rig.run_driver();
        drop(rig.host);
        assert!(rig.dropped.is_set() && rig.detached.is_set());
        driver.join().unwrap();
    });
}

#[test]
fn hook_and_application_race_to_drop() {
    check(|| {
        let mut rig = Rig::new();
        let slot = Arc::new(loom::sync::Mutex::new(None));
        rig.host.set_after_background(Arc::new({
            let slot = slot.clone();
            move |mut access| {
                let host = slot.lock().unwrap().take();
                drop(host);
                access.lock().queued = 0;
            }
        }));
        *slot.lock().unwrap() = Some(rig.host);
        let driver = thread::spawn(move || rig.source.run());
        let host = slot.lock().unwrap().take();
        drop(host);
        driver.join().unwrap();
        assert!(rig.dropped.is_set() && rig.detached.is_set());
    });
}
