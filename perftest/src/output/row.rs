//! The figures of one row, by `ucx_perftest`'s definitions.

use serde::Serialize;

use crate::bench::{Distribution, Tally, mean_size};
use crate::test::{Pattern, Test};

const MEBIBYTE: f64 = (1 << 20) as f64;

/// Speed over some span of a test.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    pub latency_us: f64,
    pub bandwidth_mib_s: f64,
    pub message_rate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub iterations: u64,
    /// In microseconds: at the chosen rank, at 99 and at 99.9.
    pub percentiles: [f64; 3],
    /// Since the row before.
    pub recent: Speed,
    pub overall: Speed,
    /// Known only at the end.
    pub resends_and_drops: Option<[u64; 2]>,
}

/// The microseconds that are reported for each second of an iteration.
pub fn microseconds(test: &Test) -> f64 {
    if test.pattern.is_ping_pong() { 0.5e6 } else { 1e6 }
}

impl Speed {
    pub fn new(test: &Test, Tally { iterations, seconds }: Tally) -> Self {
        let latency_us = seconds * microseconds(test) / iterations as f64;
        let message_rate = 1e6 / latency_us;
        let size = if test.pattern == Pattern::Connect { 0.0 } else { mean_size(test) };
        Self { latency_us, bandwidth_mib_s: message_rate * size / MEBIBYTE, message_rate }
    }
}

impl Row {
    pub fn new(test: &Test, before: Tally, now: Tally, times: &Distribution, rank: f64) -> Self {
        let recent = Tally {
            iterations: now.iterations - before.iterations,
            seconds: now.seconds - before.seconds,
        };
        Self {
            iterations: now.iterations,
            percentiles: [rank, 99.0, 99.9].map(|rank| times.percentile(rank) * microseconds(test)),
            recent: Speed::new(test, if recent.iterations > 0 { recent } else { now }),
            overall: Speed::new(test, now),
            resends_and_drops: None,
        }
    }
}
