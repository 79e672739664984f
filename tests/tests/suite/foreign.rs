//! Access to memory that the library does not own.

use std::ptr::NonNull;

use uct_ib_ud::{AtomicOp, Failure, Rights, Token, Width};
use ud_tests::world::pattern;

use crate::case::Case;

scenarios! { all, extended: foreign_memory_takes_puts_gets_and_aligned_atomics }

const LEN: usize = 20_000;
/// Where the exposed part starts, so that an aligned offset is not an aligned address.
const SKEW: usize = 4;

#[repr(align(8))]
struct Aligned([u8; LEN]);

fn foreign_memory_takes_puts_gets_and_aligned_atomics(case: Case) {
    let mut memory = Aligned([0; LEN]);
    let (mut world, a, _) = case.pair();
    let exposed = NonNull::from(&mut memory.0[SKEW..LEN - 1]);
    // SAFETY: the memory outlives the iface, and is not touched here until it is revoked.
    let key = unsafe { world[1].tx().expose_foreign(exposed, Rights::ALL) }.unwrap();
    assert!(world[1].tx().memory(key).is_none());

    let data = pattern(1, exposed.len() - 12);
    for (offset, outcome) in [(12, Ok(0)), (13, Err(Failure::OutOfBounds))] {
        world.retry(0, |tx| tx.put_short(a, key.at(offset), &data, Token(1))).unwrap();
        assert_eq!(world.done(0, Token(1)).result, outcome);
    }
    world[0].tx().get(a, key.at(12), vec![0; data.len()].into(), Token(2)).unwrap();
    assert!(world.done(0, Token(2)).buf.unwrap() == data);

    for (offset, width, outcome) in [
        (0, Width::U32, Ok(0)),
        (0, Width::U32, Ok(5)),
        (4, Width::U64, Ok(0)),
        (4, Width::U64, Ok(5)),
        (2, Width::U32, Err(Failure::Misaligned)),
        (0, Width::U64, Err(Failure::Misaligned)),
    ] {
        let add = AtomicOp::Add(5);
        world.retry(0, |tx| tx.atomic(a, key.at(offset), width, add, Token(3))).unwrap();
        assert_eq!(world.done(0, Token(3)).result, outcome, "{width:?} at {offset}");
    }

    assert!(world[1].tx().revoke(key).is_none());
    world.retry(0, |tx| tx.put_short(a, key.at(0), &[9], Token(4))).unwrap();
    assert_eq!(world.done(0, Token(4)).result, Err(Failure::BadKey));
    let expected = [&[0; SKEW][..], &10u32.to_ne_bytes(), &10u64.to_ne_bytes(), &data, &[0]];
    assert!(memory.0[..] == expected.concat());
}
