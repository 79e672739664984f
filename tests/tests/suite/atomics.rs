//! Atomic operations.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::{mem, thread};

use uct_ib_ud::sim::Impairments;
use uct_ib_ud::{AtomicOp, Notify, Token, Width};

use crate::case::Case;

scenarios! { all, extended:
    every_operation_works_at_both_widths,
    posted_adds_are_atomic_against_the_targets_own,
}
scenarios! { sim, extended: fetch_adds_on_a_bad_network_see_every_value_once }

/// Operations, each with the value that it finds and the one that it leaves.
fn examples(width: Width) -> [(AtomicOp, u64, u64); 16] {
    let (ones, float): (u64, fn(f32) -> u64) = match width {
        Width::U32 => (u32::MAX.into(), |value| value.to_bits().into()),
        Width::U64 => (u64::MAX, |value| f64::from(value).to_bits()),
    };
    [
        (AtomicOp::Add(3), ones, 2),
        (AtomicOp::And(0b1010), 0b1100, 0b1000),
        (AtomicOp::Or(0b1010), 0b1100, 0b1110),
        (AtomicOp::Xor(0b1010), 0b1100, 0b0110),
        (AtomicOp::AndXor { and: 0b0110, xor: 0b0001 }, 0b1100, 0b0101),
        (AtomicOp::Min(5), ones, 5),
        (AtomicOp::Max(5), ones, ones),
        (AtomicOp::SignedMin(-1), 5, ones),
        (AtomicOp::SignedMax(5), ones, 5),
        (AtomicOp::Swap(5), ones, 5),
        (AtomicOp::Read, ones, ones),
        (AtomicOp::Write(5), 0, 5),
        (AtomicOp::CompareSwap { expected: ones, new: 5 }, ones, 5),
        (AtomicOp::CompareSwap { expected: 4, new: 5 }, 3, 3),
        (AtomicOp::MaskedSwap { mask: 0b0110, new: 0b0011 }, 0b1100, 0b1010),
        (AtomicOp::FloatAdd(0.25), float(1.5), float(1.75)),
    ]
}

fn every_operation_works_at_both_widths(case: Case) {
    let (mut world, a, _) = case.pair();
    let narrow: Arc<[AtomicU32]> =
        examples(Width::U32).map(|(_, old, _)| AtomicU32::new(old as u32)).into();
    let wide: Arc<[AtomicU64]> = examples(Width::U64).map(|(_, old, _)| AtomicU64::new(old)).into();
    let narrow_key = world[1].tx().expose_atomics(narrow.clone()).unwrap();
    let wide_key = world[1].tx().expose_atomics(wide.clone()).unwrap();
    for (width, key, bytes) in [(Width::U32, narrow_key, 4), (Width::U64, wide_key, 8)] {
        for (cell, (op, old, new)) in examples(width).into_iter().enumerate() {
            let place = key.at(cell as u64 * bytes);
            world.retry(0, |tx| tx.atomic(a, place, width, op, Token(1))).unwrap();
            assert_eq!(world.done(0, Token(1)).result, Ok(old), "{op:?} on {width:?}");
            let left = match width {
                Width::U32 => narrow[cell].load(Relaxed).into(),
                Width::U64 => wide[cell].load(Relaxed),
            };
            assert_eq!(left, new, "{op:?} on {width:?}");
        }
    }
}

fn posted_adds_are_atomic_against_the_targets_own(case: Case) {
    let (mut world, a, _) = case.pair();
    let cells: Arc<[AtomicU64]> = [AtomicU64::new(0)].into();
    let place = world[1].tx().expose_atomics(cells.clone()).unwrap().at(0);
    thread::scope(|scope| {
        scope.spawn(|| (0..500_000).for_each(|_| _ = cells[0].fetch_add(1, Relaxed)));
        for _ in 0..5000 {
            let add = AtomicOp::Add(1);
            world.retry(0, |tx| tx.atomic(a, place, Width::U64, add, Notify::NONE)).unwrap();
        }
        world.flush(0, a);
    });
    assert_eq!(cells[0].load(Relaxed), 505_000);
}

fn fetch_adds_on_a_bad_network_see_every_value_once(case: Case) {
    const INITIATORS: usize = 8;
    const EACH: usize = 100_000;
    let mut world = case.world(INITIATORS + 1);
    let bad = Impairments { loss: 0.05, duplicate: 0.05, reorder: 0.05, ..Impairments::default() };
    world.network().set_impairments(bad);
    let cells: Arc<[AtomicU64]> = [AtomicU64::new(0)].into();
    let place = world[INITIATORS].tx().expose_atomics(cells.clone()).unwrap().at(0);
    let mut work: Vec<_> = (0..INITIATORS).map(|n| (world.connect(n, INITIATORS), EACH)).collect();
    let (mut seen, mut ended) = (vec![false; INITIATORS * EACH], 0);
    world.run_until(|world| {
        for (node, (ep, left)) in work.iter_mut().enumerate() {
            let mut tx = world[node].tx();
            while *left > 0 && tx.atomic(*ep, place, Width::U64, AtomicOp::Add(1), Token(0)).is_ok()
            {
                *left -= 1;
            }
            for done in world[node].log.done.drain(..) {
                assert!(!mem::replace(&mut seen[done.result.unwrap() as usize], true));
                ended += 1;
            }
        }
        ended == seen.len()
    });
    assert_eq!(cells[0].load(Relaxed), seen.len() as u64);
}
