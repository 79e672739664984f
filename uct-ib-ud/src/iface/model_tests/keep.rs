//! Kept messages and spare buffers, against lists of what is held.

use fastrand::Rng;
use ucs_util::{Pool, PoolLimits};
use uct_core::{Buf, Region};

use super::{STEPS, for_each_seed, noise};
use crate::iface::keep::{Backing, Keeper, OVERHEAD, Spares};

const BUFFER: usize = 64;

struct Held {
    buf: Buf,
    bytes: Vec<u8>,
    cost: usize,
    pins_skb: bool,
}

fn receive(rng: &mut Rng, keeper: &Keeper, pool: &mut Pool, spares: &mut Spares) -> Held {
    let (whole, start) = (noise(rng, BUFFER), rng.usize(..=BUFFER));
    let part = start..rng.usize(start..=BUFFER);
    let (mut skb, mut region) = (pool.get().unwrap(), spares.take(BUFFER).unwrap());
    skb.copy_from_slice(&whole);
    region.fill(0, &whole);
    let frozen = spares.freeze(region);
    let is_large = keeper.may_share && part.len() >= BUFFER / 4;
    let (backing, is_shared, cost) = match rng.u8(..4) {
        0 => (Backing::Skb(&skb), is_large, part.len() + OVERHEAD),
        1 => (Backing::Shared(&frozen), is_large, part.len() + OVERHEAD),
        2 => (Backing::Whole(&frozen), true, part.len() + OVERHEAD),
        _ => (Backing::Posted(&frozen), true, 0),
    };
    let message = &backing.bytes()[part.clone()];
    let buf = keeper.keep(backing, message);
    assert!(part.is_empty() || (buf.as_ptr() == message.as_ptr()) == is_shared);
    let pins_skb = is_shared && matches!(backing, Backing::Skb(_));
    pool.put(skb);
    spares.recycle(frozen);
    Held { buf, bytes: whole[part].to_vec(), cost, pins_skb }
}

#[test]
fn kept_messages_never_change_and_are_counted_until_they_are_dropped() {
    for_each_seed(|rng| {
        let limits = PoolLimits { buffer_size: BUFFER as u32, grow: 8, max: STEPS };
        let (mut pool, mut keeper) = (Pool::new(limits, None), Keeper::default());
        let (mut spares, mut held) = (Spares::default(), Vec::new());
        for _ in 0..STEPS {
            keeper.may_share = rng.u8(..4) > 0;
            match rng.u8(..5) {
                0 | 1 => held.push(receive(rng, &keeper, &mut pool, &mut spares)),
                2 => keeper.collect(&mut spares),
                _ => drop(rng.choice(0..held.len()).map(|index| held.swap_remove(index))),
            }
            assert!(held.iter().all(|held| held.buf == held.bytes));
            assert_eq!(keeper.kept(), held.iter().map(|held| held.cost).sum::<usize>());
            assert_eq!(pool.in_use(), held.iter().filter(|held| held.pins_skb).count());
        }
    });
}

/// Takes a spare for `len` bytes, and says which: each starts with its number, and a new one is empty.
fn take(spares: &mut Spares, len: usize) -> Option<usize> {
    let region = spares.take(len).unwrap();
    assert!((len..=2 * len).contains(&region.capacity()));
    region.first_chunk().copied().map(usize::from_ne_bytes)
}

/// Walks with lengths up to `longest`, and puts back `burst` buffers at a time.
fn walk_spares(rng: &mut Rng, longest: usize, burst: usize) {
    let (mut spares, mut model) = (Spares::default(), Vec::new());
    for step in 0..STEPS {
        let len = rng.usize(8..longest);
        if rng.u8(..4) > 0 {
            let mut searched = (0..model.len()).rev().take(64);
            let found = searched.find(
                |&index| matches!(model[index], (_, size) if (len..=2 * len).contains(&size)),
            );
            assert_eq!(take(&mut spares, len), found.map(|index| model.remove(index).0));
            if found.is_none() && model.len() > 64 {
                model.remove(0);
            }
            continue;
        }
        for number in step * burst..(step + 1) * burst {
            let mut region = Region::from(Vec::with_capacity(rng.usize(8..longest)));
            region.fill(0, &number.to_ne_bytes());
            model.push((number, region.capacity()));
            let buf = spares.freeze(region);
            spares.recycle(buf);
            while model.len() > 1024 || model.iter().map(|(_, size)| size).sum::<usize>() > 64 << 20
            {
                model.remove(0);
            }
        }
    }
    while let Some((number, size)) = model.pop() {
        assert_eq!(take(&mut spares, size), Some(number));
    }
    assert!((3..25).all(|bits| take(&mut spares, 1 << bits).is_none()), "nothing else is left");
}

#[test]
fn spares_give_the_latest_that_fits_and_forget_the_oldest_beyond_their_limits() {
    for_each_seed(|rng| walk_spares(rng, 300, 3));
    walk_spares(&mut Rng::with_seed(0), 300, 50);
    walk_spares(&mut Rng::with_seed(0), 16 << 20, 10);
}
