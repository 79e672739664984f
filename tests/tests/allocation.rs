//! Once warm, no message allocates. A program of its own, because it replaces the allocator.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use uct_ib_ud::progress::ManualProgress;
use uct_ib_ud::{Dialect, Ep, Iface, Message, SendError, Tx};
use ud_tests::world::{ID, Link, World};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn allocations() -> usize {
    ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations
}

const MESSAGES: usize = 10_000;

/// The allocations while the messages go across.
fn stream([sender, receiver]: &mut [Iface; 2], ep: Ep, data: &[u8]) -> usize {
    let (before, mut sent, mut received) = (allocations(), 0, 0);
    for _ in 0..100_000_000 {
        for _ in 0..(MESSAGES - sent).min(32) {
            match sender.tx().am_short(ep, ID, data) {
                Err(SendError::NoResource) => break,
                result => result.unwrap(),
            }
            sent += 1;
        }
        sender.progress(&mut ());
        receiver.progress(&mut |_: &mut Tx<'_>, _: Message<'_>| received += 1);
        if received == MESSAGES {
            return allocations() - before;
        }
    }
    panic!("only {received} messages arrived");
}

#[test]
fn a_steady_stream_does_not_allocate_for_each_message() {
    use Dialect::{Extended, Stock};
    for (dialect, len) in [(Stock, 8), (Extended, 8), (Extended, 1000), (Extended, 20_000)] {
        let mut settings = World::new(Link::Udp4, 0).settings(0);
        settings.dialect = dialect;
        let mut ifaces = [(); 2].map(|()| Iface::open_with(&settings, &ManualProgress).unwrap());
        let (address, data) = (ifaces[1].address(), vec![0; len]);
        let ep = ifaces[0].tx().connect(&address).unwrap();
        // Queues grow whenever scheduling brings a new peak, so one clean round is the proof.
        let mut rounds = Vec::with_capacity(20);
        while rounds.last() != Some(&0) {
            assert!(rounds.len() < 20, "{dialect:?}, {len} bytes: {rounds:?}");
            rounds.push(stream(&mut ifaces, ep, &data));
        }
    }
}
