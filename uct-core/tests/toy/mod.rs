//! An engine that receives from a socket pair and has one timer.

// Each test binary uses a part of this.
#![allow(dead_code)]

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use uct_core::{AsyncProgress, Descriptors, Engine, Host, Interest};

pub const TICK: Duration = Duration::from_millis(1);
/// Only ever waited out by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub fn add(&self, n: usize) {
        self.0.fetch_add(n, Ordering::SeqCst);
    }
}

/// What a test can see without locking the engine.
#[derive(Default)]
pub struct Stats {
    pub passes: Counter,
    pub arms: Counter,
    pub received: Counter,
    pub timeouts: Counter,
    pub drops: Counter,
}

pub struct Toy {
    socket: UnixDatagram,
    stats: Arc<Stats>,
    pub queued: usize,
    pub timer: Option<Instant>,
    pub endless_work: bool,
    pub scratch: u64,
}

impl Toy {
    fn step(&mut self) -> bool {
        if self.timer.take_if(|at| *at <= Instant::now()).is_some() {
            self.stats.timeouts.add(1);
        }
        let arrived = self.socket.recv(&mut [0]).is_ok();
        self.queued += usize::from(arrived);
        self.stats.received.add(usize::from(arrived));
        arrived
    }
}

impl Engine for Toy {
    fn run_in_background(&mut self) -> bool {
        self.stats.passes.add(1);
        self.step() || self.endless_work
    }

    fn arm(&mut self) -> bool {
        self.stats.arms.add(1);
        !self.step()
    }

    fn has_undelivered(&self, interest: Interest) -> bool {
        interest != Interest::SendCompletion && self.queued > 0
    }

    fn next_deadline(&self) -> Option<Duration> {
        self.timer.map(|at| at.saturating_duration_since(Instant::now()))
    }
}

impl Drop for Toy {
    fn drop(&mut self) {
        self.stats.drops.add(1);
    }
}

/// The far end of a toy.
pub struct Peer {
    socket: UnixDatagram,
    pub stats: Arc<Stats>,
}

impl Peer {
    pub fn send(&self) {
        self.socket.send(&[0]).unwrap();
    }

    pub fn wait_until_armed(&self) {
        eventually("the engine is armed", || self.stats.arms.get() > 0);
    }
}

pub fn try_open(driver: &dyn AsyncProgress, tick: Duration) -> std::io::Result<(Host<Toy>, Peer)> {
    let (socket, far) = UnixDatagram::pair()?;
    socket.set_nonblocking(true)?;
    let descriptors = Descriptors::new()?;
    descriptors.add(socket.as_fd())?;
    let peer = Peer { socket: far, stats: Arc::default() };
    let stats = peer.stats.clone();
    let toy = Toy { socket, stats, queued: 0, timer: None, endless_work: false, scratch: 0 };
    Ok((Host::new(toy, descriptors, driver, tick)?, peer))
}

pub fn open(driver: &dyn AsyncProgress) -> (Host<Toy>, Peer) {
    try_open(driver, TICK).unwrap()
}

/// Returns the number of messages delivered.
pub fn progress(host: &mut Host<Toy>) -> usize {
    host.note_progress();
    let mut access = host.access();
    let mut toy = access.lock();
    toy.step();
    std::mem::take(&mut toy.queued)
}

/// Stands for a send, which starts a resend timer.
pub fn start_timer(host: &mut Host<Toy>) {
    host.access().lock().timer = Some(Instant::now() + 3 * TICK);
}

pub fn readable(fd: impl AsFd, within: Duration) -> bool {
    let timeout = within.try_into().unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Counts under the lock from the application and from a hook at once, and checks the sum.
pub fn contend(driver: &dyn AsyncProgress) {
    fn increment(toy: &mut Toy) {
        toy.scratch = std::hint::black_box(toy.scratch) + 1;
    }
    let (mut host, _peer) = try_open(driver, Duration::from_micros(50)).unwrap();
    let visits = Arc::new(Counter::default());
    host.set_after_background(Arc::new({
        let visits = visits.clone();
        move |mut access| {
            let mut toy = access.lock();
            increment(&mut toy);
            visits.add(1);
        }
    }));
    let mut own = 0;
    eventually("the hook has had its turns", || {
        (0..100_000).for_each(|_| increment(&mut host.access().lock()));
        own += 100_000;
        visits.get() >= 100
    });
    host.inspect(|toy| assert_eq!(toy.scratch, own + visits.get() as u64));
}
