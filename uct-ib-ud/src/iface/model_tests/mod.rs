//! Seeded random walks that compare the engine's data structures with naive models.

#[allow(unsafe_code)]
mod exposed;
mod keep;
#[allow(unsafe_code)]
mod outbox;
mod packer;
mod tables;

use std::panic::{RefUnwindSafe, catch_unwind};

use fastrand::Rng;

pub(super) const STEPS: usize = 200;

/// Takes `walk` from many seeds, and names the one that fails.
pub(super) fn for_each_seed(walk: impl Fn(&mut Rng) + RefUnwindSafe) {
    for seed in 0..100 {
        assert!(catch_unwind(|| walk(&mut Rng::with_seed(seed))).is_ok(), "seed {seed}");
    }
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}
