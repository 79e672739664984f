//! A result as one JSON object.

use serde_json::{Value, json};

use super::row::{Speed, microseconds};
use crate::bench::Outcome;
use crate::test::Test;

pub fn result(test: &Test, outcome: &Outcome) -> Value {
    let speed = Speed::new(test, outcome.tally);
    let percentile = |rank| outcome.distribution.percentile(rank) * microseconds(test);
    let ranks = outcome.tallies.iter().zip(&outcome.counts).map(|(tally, counts)| {
        json!({ "iterations": tally.iterations, "seconds": tally.seconds, "counters": counts })
    });
    json!({
        "name": test.name,
        "test": test.pattern,
        "size": test.size,
        "link": outcome.capabilities.link,
        "device": outcome.capabilities.device,
        "iterations": outcome.tally.iterations,
        "seconds": outcome.tally.seconds,
        "latency_us": speed.latency_us,
        "p50_us": percentile(50.0),
        "p99_us": percentile(99.0),
        "p999_us": percentile(99.9),
        "bandwidth_mib_s": speed.bandwidth_mib_s,
        "message_rate": speed.message_rate,
        "resends": outcome.count("resends"),
        "drops": outcome.count("drops."),
        "open_us": outcome.open_seconds * 1e6,
        "connect": outcome.lifecycle,
        "ranks": ranks.collect::<Value>(),
        "parameters": test,
    })
}
