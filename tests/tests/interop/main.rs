//! The `peer` example against stock UCX, on the devices that `UD_TEST_DEVICES` names.
//!
//! Each side checks that every message arrives whole, once and in order.

mod process;
mod relay;

use std::thread;
use std::time::Duration;

use process::{Load, Process, Program};
use serde_json::Value;

const SMALL: Load = Load::new(3, 300);
const LOSSY: Load = Load { loss: 0.02, ..Load::new(3, 1000) };

/// Runs our peer and `other` in these modes, and returns our counters.
fn exchange(other: Program, load: Load, our_mode: &str, other_mode: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let mut ours = Process::start(Program::Ours, folder.path(), 0, load, our_mode);
    let mut theirs = Process::start(other, folder.path(), 1, load, other_mode);
    while [ours.has_succeeded(), theirs.has_succeeded()] != [true; 2] {
        thread::sleep(Duration::from_millis(20));
    }
    let counters = ours.counters();
    assert_eq!(counters["drops"]["malformed"], 0, "{counters}");
    counters
}

fn exchange_with_loss(other: Program, our_mode: &str, other_mode: &str) {
    let counters = exchange(other, LOSSY, our_mode, other_mode);
    assert_ne!(counters["resends"], 0, "the device must lose datagrams: {counters}");
    assert_ne!(counters["drops"]["out_of_order"], 0, "both ways: {counters}");
}

macro_rules! against_ucx {
    ($module:ident, $version:literal) => {
        mod $module {
            use super::*;

            const UCX: Program = Program::Ucx($version);

            #[test]
            fn we_connect_first() {
                exchange(UCX, SMALL, "early", "late");
            }

            #[test]
            fn ucx_connects_first() {
                exchange(UCX, SMALL, "late", "early");
            }

            #[test]
            fn both_connect_many_endpoints_at_once() {
                exchange(UCX, Load::new(200, 5), "early", "early");
            }

            #[test]
            fn sequence_numbers_wrap() {
                exchange(UCX, Load::new(1, 67_000), "early", "early");
            }

            #[test]
            fn endpoints_connect_to_endpoints() {
                exchange(UCX, SMALL, "ep", "ep");
            }

            #[test]
            fn each_side_answers_the_others_keepalive() {
                exchange(UCX, Load::new(2, 10), "check", "check");
            }

            #[test]
            fn one_iface_serves_ucx_and_an_extended_peer() {
                relay::through_an_extended_peer(UCX);
            }

            #[test]
            fn lossy_when_we_connect_first() {
                exchange_with_loss(UCX, "early", "late");
            }

            #[test]
            fn lossy_when_ucx_connects_first() {
                exchange_with_loss(UCX, "late", "early");
            }

            #[test]
            fn lossy_when_both_connect() {
                exchange_with_loss(UCX, "early", "early");
            }
        }
    };
}

against_ucx!(ucx_1_13, "1.13");
against_ucx!(ucx_1_22, "1.22");

#[test]
fn the_example_is_its_own_far_end() {
    for modes in [["early", "late"], ["check", "check"], ["ep", "ep"]] {
        exchange(Program::Ours, Load::new(3, 20), modes[0], modes[1]);
    }
}
