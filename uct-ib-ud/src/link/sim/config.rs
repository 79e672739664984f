//! The plain data that describes a simulated network and what it did.

use std::time::Duration;

use super::{NodeId, Time};

/// The fixed shape of a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Decides every random choice of the network and of its ifaces.
    pub seed: u64,
    /// The longest datagram. An iface's `seg_size` may lower its own.
    pub mtu: u16,
    /// The speed of each node's wire, in each direction.
    pub bits_per_second: u64,
    /// What each switch port queues for its node before it drops.
    pub queue_bytes: usize,
    /// The one-way delay, apart from serialisation and queueing.
    pub delay: Duration,
}

impl Default for Config {
    /// 100 Gb/s, 5 µs one way, an MTU of 4096 and 2 MiB queues.
    fn default() -> Self {
        Self {
            seed: 0,
            mtu: 4096,
            bits_per_second: 100_000_000_000,
            queue_bytes: 2 << 20,
            delay: Duration::from_micros(5),
        }
    }
}

impl Config {
    /// How long `bytes` occupy a wire; never zero, so that time always moves.
    pub(super) fn wire_time(&self, bytes: usize) -> Duration {
        let nanos = (bytes as u64 * 8_000_000_000).div_ceil(self.bits_per_second.max(1));
        Duration::from_nanos(nanos.max(1))
    }
}

/// What goes wrong. Chances are per datagram, from 0 to 1; by default all are 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Impairments {
    /// The chance of being lost.
    pub loss: f64,
    /// The chance of starting a burst, which takes the sender's next datagrams too.
    pub burst: f64,
    /// The most datagrams that one burst takes; 16 by default.
    pub max_burst: u32,
    /// The chance of arriving twice.
    pub duplicate: f64,
    /// The chance of a short extra delay, during which later datagrams overtake.
    pub reorder: f64,
    /// The longest such delay; 5 µs by default.
    pub max_reorder_delay: Duration,
    /// The chance of a long extra delay.
    pub long_delay: f64,
    /// The longest such delay; 100 ms by default.
    pub max_long_delay: Duration,
    /// Longer datagrams vanish without notice.
    pub path_mtu: Option<usize>,
}

impl Default for Impairments {
    fn default() -> Self {
        Self {
            loss: 0.0,
            burst: 0.0,
            max_burst: 16,
            duplicate: 0.0,
            reorder: 0.0,
            max_reorder_delay: Duration::from_micros(5),
            long_delay: 0.0,
            max_long_delay: Duration::from_millis(100),
            path_mtu: None,
        }
    }
}

/// A datagram as a filter sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// Its sender.
    pub from: NodeId,
    /// Its destination.
    pub to: NodeId,
    /// When it left the sender.
    pub time: Time,
    /// Its contents, which the filter may change.
    pub bytes: &'a mut Vec<u8>,
}

/// What a filter wants done with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Pass it on.
    Deliver,
    /// Lose it.
    Drop,
    /// Pass it on twice.
    Duplicate,
    /// Pass it on this much later.
    Delay(Duration),
}

/// Counts of datagrams, over the whole network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Left a sender, or were injected.
    pub sent: u64,
    /// The bytes in those.
    pub sent_bytes: u64,
    /// Reached a receive queue.
    pub delivered: u64,
    /// The bytes in those.
    pub delivered_bytes: u64,
    /// Extra copies made.
    pub duplicated: u64,
    /// Given an extra delay.
    pub delayed: u64,
    /// Dropped by the filter.
    pub filtered: u64,
    /// Dropped by random loss or a burst.
    pub lost: u64,
    /// Dropped by a partition, a cut or a port that was down.
    pub partitioned: u64,
    /// Dropped for exceeding the sender's or the path's MTU.
    pub too_long: u64,
    /// Dropped by a full switch port.
    pub switch_overflows: u64,
    /// Dropped by a full receive queue.
    pub receive_overflows: u64,
    /// Dropped because no iface was there.
    pub unreachable: u64,
    /// The longest wait in a switch port's queue.
    pub max_queueing: Duration,
}
