//! What the thread driver and the async API cost, and tarpc over this transport against TCP.
//!
//! ```text
//! cargo bench -p ud-tests --bench async_api [-- PART_OF_A_ROW'S_NAME...]
//! UCX_NET_DEVICES=shm0:1 tests/rigs/shmverbs/run cargo bench -p ud-tests --bench async_api
//! ```
//!
//! The client and the server are two processes, each on a core of its own. The two sides of a
//! row take turns, and each figure is the median of five rounds. The async server has no task to
//! wake for a put, a get or an atomic, so once it sleeps they are served by background progress.

#[path = "async_api/asynchronous.rs"]
mod asynchronous;
#[path = "async_api/polling.rs"]
mod polling;
#[path = "async_api/rpc.rs"]
mod rpc;

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};
use uct_ib_ud::progress::{ManualProgress, ThreadProgress};
use uct_ib_ud::{AmId, Iface, Listen, ServiceId, Settings};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(200);
const SERVE: &str = "--serve";

const SERVICE: ServiceId = ServiceId(1);
/// The server reads these messages.
const DATA: AmId = AmId::new(0);
/// The server sends these back.
const ECHO: AmId = AmId::new(1);
/// Longer messages are sent without a copy.
const MAX_COPIED: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Api {
    Manual,
    Polling,
    Batch,
    Single,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Work {
    Stream(usize),
    PingPong,
    Put,
    Get,
    Atomic,
    Connect,
    Close,
    Open,
    /// With this many calls under way.
    Rpc(usize),
}

impl Api {
    fn name(self) -> &'static str {
        match self {
            Self::Manual => "polling, manual mode",
            Self::Polling => "polling",
            Self::Batch => "async, in batches",
            Self::Single => "async",
            Self::Tcp => "TCP",
        }
    }
}

impl Work {
    fn name(self) -> String {
        match self {
            Self::Stream(len) => format!("stream of {len} B messages"),
            Self::PingPong => "ping-pong, round trip".into(),
            Self::Put => "put, 8 B".into(),
            Self::Get => "get, 8 B".into(),
            Self::Atomic => "fetch-add".into(),
            Self::Connect => "connect".into(),
            Self::Close => "close".into(),
            Self::Open => "open and release an iface".into(),
            Self::Rpc(depth) => format!("tarpc, {depth} under way"),
        }
    }
}

/// Each is the work, what is measured and what that is compared with.
fn rows() -> Vec<(Work, Api, Api)> {
    let mut rows = vec![(Work::Stream(8), Api::Polling, Api::Manual)];
    rows.push((Work::PingPong, Api::Polling, Api::Manual));
    let small = [8, 1, 100, 3000, 5000].map(Work::Stream);
    rows.extend(small.map(|work| (work, Api::Batch, Api::Polling)));
    let large = [70_000, 16 << 20].map(Work::Stream);
    let others = [
        Work::PingPong,
        Work::Put,
        Work::Get,
        Work::Atomic,
        Work::Connect,
        Work::Close,
        Work::Open,
    ];
    let single = small.into_iter().chain(large).chain(others);
    rows.extend(single.map(|work| (work, Api::Single, Api::Polling)));
    rows.extend([64, 8, 1].map(|depth| (Work::Rpc(depth), Api::Single, Api::Tcp)));
    rows
}

fn open(api: Api) -> Iface {
    let mut settings = Settings::from_env().unwrap();
    if settings.net_devices.is_empty() {
        settings.net_devices = vec!["lo".into()];
    }
    let mut iface = match api {
        Api::Manual => Iface::open_with(&settings, &ManualProgress).unwrap(),
        _ => Iface::open_with(&settings, &ThreadProgress::default()).unwrap(),
    };
    iface.enable_progress();
    iface
}

fn on_loopback() -> Listen {
    Listen { address: Some(([127, 0, 0, 1], 0).into()), ..Listen::default() }
}

/// Tells the client where the server is.
fn announce(address: SocketAddr) {
    println!("{address}");
}

/// How many messages are sent between looks at the clock.
fn burst(len: usize) -> usize {
    ((1 << 20) / len).clamp(1, 1024)
}

/// Counts operations for one round.
struct Meter {
    began: Instant,
    count: usize,
    excluded: Duration,
}

impl Meter {
    fn start() -> Self {
        Self { began: Instant::now(), count: 0, excluded: Duration::ZERO }
    }

    /// Counts `more` operations, if there is time for them.
    fn admits(&mut self, more: usize) -> bool {
        let has_time = self.began.elapsed() < ROUND;
        self.count += if has_time { more } else { 0 };
        has_time
    }

    /// Leaves out the time `since` then.
    fn exclude(&mut self, since: Instant) {
        self.excluded += since.elapsed();
    }

    /// Between a connect and a close, of which only one is the `work`. Leaves out the connect, or
    /// returns the time to [exclude](Self::exclude) after the close.
    fn halfway(&mut self, work: Work, began: Instant) -> Option<Instant> {
        if work == Work::Close {
            self.exclude(began);
        }
        (work == Work::Connect).then(Instant::now)
    }

    fn nanoseconds_each(self) -> f64 {
        (self.began.elapsed() - self.excluded).as_nanos() as f64 / self.count as f64
    }
}

fn on_tokio<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(task)).unwrap()
}

fn pin_to_allowed_core(nth: usize) {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth);
    let mut only = CpuSet::new();
    only.set(core.expect("the benchmark needs two cores"));
    sched_setaffinity(None, &only).unwrap();
}

fn serve() {
    pin_to_allowed_core(0);
    for order in io::stdin().lines() {
        match serde_json::from_str(&order.unwrap()).unwrap() {
            (Work::Rpc(_), api) => on_tokio(rpc::serve(api)),
            (_, api @ (Api::Manual | Api::Polling)) => polling::serve(api),
            (_, api) => on_tokio(asynchronous::serve(api)),
        }
    }
}

struct Server {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Server {
    fn start() -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(SERVE).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    fn measure(&mut self, work: Work, api: Api) -> f64 {
        let order = serde_json::to_string(&(work, api)).unwrap();
        writeln!(self.process.stdin.as_ref().unwrap(), "{order}").unwrap();
        let address = self.answers.next().expect("the server runs").unwrap().parse().unwrap();
        match (work, api) {
            (Work::Rpc(depth), _) => on_tokio(rpc::measure(api, depth, address)),
            (_, Api::Manual | Api::Polling) => polling::measure(api, work, address),
            _ => on_tokio(asynchronous::measure(api, work, address)),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // After a panic it would wait for its client for ever.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if arguments == [SERVE] {
        return serve();
    }
    let filters: Vec<_> = arguments.iter().filter(|word| !word.starts_with("--")).collect();
    let mut server = Server::start();
    pin_to_allowed_core(1);
    println!("Device: {}\n", open(Api::Manual).capabilities().device);
    println!("| Work | Measured | ns each | Against | ns each | Relative speed |");
    println!("|---|---|--:|---|--:|--:|");
    for (work, measured, baseline) in rows() {
        let name = format!("{} | {}", work.name(), measured.name());
        if !filters.is_empty() && !filters.iter().any(|filter| name.contains(*filter)) {
            continue;
        }
        let rounds =
            [(); ROUNDS].map(|()| [measured, baseline].map(|api| server.measure(work, api)));
        let [ours, theirs] = [0, 1].map(|side| {
            let mut times = rounds.map(|round| round[side]);
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!(
            "| {name} | {ours:.1} | {} | {theirs:.1} | {:.2} |",
            baseline.name(),
            theirs / ours
        );
    }
}
