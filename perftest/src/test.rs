//! One test, as the leading rank describes it to the others.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::error::{Kind, Result};
use crate::units::size_label;

const MAX_SIZE: usize = 1 << 30;
const MAX_PARTS: usize = 1024;
const MAX_COUNT: u64 = 1 << 24;
const MAX_GAP: Duration = Duration::from_secs(1);
/// Over all ranks. Their addresses must fit in one set-up message.
const MAX_EPS: usize = 1 << 18;
/// A generous guess, for [`Test::footprint`].
const BYTES_PER_EP: u64 = 1024;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Pattern {
    /// Active message ping-pong
    AmLat,
    /// Active message stream
    AmBw,
    /// Put ping-pong
    PutLat,
    /// Put stream
    PutBw,
    /// Gets, one at a time
    Get,
    /// Gets, many at a time
    GetBw,
    /// Stream of atomic adds that fetch nothing
    AddMr,
    /// Atomic fetch-and-add
    Fadd,
    /// Atomic swap
    Swap,
    /// Atomic compare-and-swap
    Cswap,
    /// Every other rank streams to the last
    Incast,
    /// Every rank streams to every other
    Alltoall,
    /// Rate and memory of making -n connections
    Connect,
}

/// Which send call is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Short,
    Shortiov,
    Bcopy,
    Zcopy,
}

/// What runs an iface between progress calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Background {
    #[value(aliases = ["thread_spinlock", "thread_mutex", "signal"])]
    Thread,
    Manual,
}

/// How a rank waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    Poll,
    Sleep,
}

/// The kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Transport {
    #[value(aliases = ["ud", "ud_v", "verbs"])]
    UdVerbs,
    Udp,
}

/// When a phase ends: at whichever comes first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Length {
    pub iterations: Option<u64>,
    pub time: Option<Duration>,
}

/// Everything that the ranks must agree on. The flags of the same names explain the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    /// From a batch file.
    pub name: Option<String>,
    pub is_in_sweep: bool,
    #[serde(rename = "test")]
    pub pattern: Pattern,
    pub transport: Option<Transport>,
    pub device: Option<String>,
    pub layout: Layout,
    /// The sum of `parts`, and the greatest size of a mix.
    pub size: usize,
    pub parts: Vec<usize>,
    /// The least size, if they are mixed.
    pub mix_from: Option<usize>,
    pub header: usize,
    pub stride: usize,
    pub length: Length,
    pub warm_up: Length,
    pub window: u64,
    pub outstanding: Option<u64>,
    pub eps: usize,
    pub bidirectional: bool,
    pub verify: bool,
    pub pending: bool,
    pub keep: usize,
    pub stock: bool,
    pub background: Background,
    pub wait: Wait,
    pub passive_responder: bool,
    pub gap: Option<Duration>,
    pub peer_gap: Option<Duration>,
    pub gap_every: u64,
    pub loss: Option<f64>,
    pub duplicate: Option<f64>,
    pub reorder: Option<f64>,
}

/// A choice as its flag spells it.
pub fn spelling(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Pattern {
    pub fn is_message(self) -> bool {
        matches!(self, Self::AmLat | Self::AmBw | Self::Incast | Self::Alltoall)
    }

    pub fn is_get(self) -> bool {
        matches!(self, Self::Get | Self::GetBw)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::AddMr | Self::Fadd | Self::Swap | Self::Cswap)
    }

    /// Whether an iteration is two hops, and is reported as one.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::AmLat | Self::PutLat)
    }

    /// Whether each iteration is timed by itself.
    pub fn is_latency(self) -> bool {
        self.is_ping_pong() || matches!(self, Self::Get | Self::Fadd | Self::Swap | Self::Cswap)
    }
}

impl Test {
    /// What its rows are called in a sweep, which gives one name to many sizes.
    pub fn label(&self) -> String {
        format!("{} {}", self.series(), size_label(self.size))
    }

    pub fn series(&self) -> String {
        self.name.clone().unwrap_or_else(|| spelling(self.pattern))
    }

    /// Whether rank `from` starts operations towards rank `to`. Rank 0 always starts some.
    pub fn sends(&self, from: usize, to: usize, ranks: usize) -> bool {
        match self.pattern {
            Pattern::Alltoall => from != to,
            Pattern::Incast => from != to && to == ranks - 1,
            _ => to == from + ranks / 2 || self.bidirectional && from == to + ranks / 2,
        }
    }

    /// The ranks that `rank` has endpoints to.
    pub fn peers(&self, rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
        (0..ranks)
            .filter(move |&peer| self.sends(rank, peer, ranks) || self.sends(peer, rank, ranks))
    }

    /// The operations that may await completion, on a link whose datagrams hold `mtu` bytes.
    pub fn outstanding(&self, mtu: usize) -> u64 {
        self.outstanding.unwrap_or(match self.pattern {
            Pattern::Connect => 256,
            Pattern::GetBw | Pattern::PutBw => 32,
            pattern if !pattern.is_latency() && self.size > mtu => 32,
            _ => 1,
        })
    }

    /// About how many bytes a responder needs, beyond the library's own bounded buffers.
    pub fn footprint(&self) -> u64 {
        let eps = match self.pattern {
            Pattern::Connect => self.length.iterations.unwrap_or(u64::MAX),
            _ => self.eps as u64,
        };
        let gets = self.pattern.is_get() && self.bidirectional;
        let copies = 2 + self.keep as u64 + if gets { self.outstanding(0) } else { 0 };
        (copies * self.extent() as u64).saturating_add(eps.saturating_mul(BYTES_PER_EP))
    }

    /// The bytes that a message's parts span.
    pub fn extent(&self) -> usize {
        self.size.max(self.stride * self.parts.len())
    }

    /// Refuses what cannot be run. Every rank checks, since the test comes over the network.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let broken = self.broken_range(ranks).or_else(|| self.broken_combination(ranks));
        broken.map_or(Ok(()), |rule| Err(Kind::Usage.because(rule)))
    }

    fn broken_range(&self, ranks: usize) -> Option<&'static str> {
        let sum = self.parts.iter().try_fold(0usize, |sum, &part| sum.checked_add(part));
        let is_count = |count| (1..=MAX_COUNT).contains(&count);
        let links: usize = (0..ranks).map(|rank| self.peers(rank, ranks).count()).sum();
        first_broken([
            ((1..=MAX_SIZE).contains(&self.size), "-s must be from 1 byte to 1G"),
            (sum == Some(self.size) && self.parts.len() <= MAX_PARTS, "-s has wrong parts"),
            (self.mix_from.is_none_or(|least| (1..=self.size).contains(&least)), "-s is no range"),
            (self.stride.saturating_mul(self.parts.len()) <= MAX_SIZE, "-i spans more than 1G"),
            (
                self.stride == 0 || self.parts.iter().all(|&part| part <= self.stride),
                "-i is less than a part of -s",
            ),
            (self.length.iterations != Some(0), "-n must be at least 1"),
            (is_count(self.window), "-W must be from 1 to 16777216"),
            (self.outstanding.is_none_or(is_count), "-O must be at most 16777216"),
            (self.keep as u64 <= MAX_COUNT, "--keep must be at most 16777216"),
            (is_count(self.gap_every), "--gap-every must be from 1 to 16777216"),
            (self.gap.max(self.peer_gap) <= Some(MAX_GAP), "a gap lasts at most 1s"),
            (
                self.eps > 0 && self.eps.saturating_mul(links) <= MAX_EPS,
                "--eps must give from 1 to 262144 endpoints over all ranks",
            ),
        ])
    }

    fn broken_combination(&self, ranks: usize) -> Option<&'static str> {
        let (pattern, is_mixed) = (self.pattern, self.mix_from.is_some());
        let is_paired = !matches!(pattern, Pattern::Incast | Pattern::Alltoall);
        let is_gathered = self.layout == Layout::Shortiov;
        let needs_messages =
            is_mixed || is_gathered || self.pending || self.keep > 0 || self.peer_gap.is_some();
        let is_one_way = pattern.is_ping_pong() || pattern == Pattern::Connect || !is_paired;
        let is_single = matches!(pattern, Pattern::PutLat | Pattern::Connect);
        let has_target = !pattern.is_message() && !is_single && !self.bidirectional;
        first_broken([
            (
                !is_paired || ranks.is_multiple_of(2),
                "this test pairs the ranks, so their number must be even",
            ),
            (
                pattern.is_message() || !needs_messages,
                "-D shortiov, --mix, --pending, --keep and --peer-gap need an active message test",
            ),
            (
                pattern.is_message() || pattern == Pattern::Connect || !self.stock,
                "the stock dialect has no puts, gets or atomics",
            ),
            (!pattern.is_atomic() || matches!(self.size, 4 | 8), "atomics take -s 4 or -s 8"),
            (!pattern.is_atomic() || self.layout == Layout::Short, "atomics take only -D short"),
            (!self.bidirectional || !is_one_way, "--bidirectional does not apply to this test"),
            (self.eps == 1 || !is_single, "--eps does not apply to this test"),
            (
                self.eps == 1 || !self.verify || pattern.is_message(),
                "--verify on a one-sided test needs --eps 1",
            ),
            (
                pattern != Pattern::Connect || self.gap.is_none(),
                "--gap does not apply to this test",
            ),
            (self.stride == 0 || is_gathered, "-i needs -D shortiov"),
            (
                !self.passive_responder || has_target && self.background == Background::Thread,
                "-o needs a one-way put_bw, get or atomic test, and -A thread",
            ),
        ])
    }
}

fn first_broken<const N: usize>(rules: [(bool, &'static str); N]) -> Option<&'static str> {
    rules.into_iter().find_map(|(holds, rule)| (!holds).then_some(rule))
}
