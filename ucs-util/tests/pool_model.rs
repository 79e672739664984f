//! A pool whose buffers are shared and dropped, against a count of each buffer's holders.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucs_util::{Pool, PoolLimits, SharedSkb, Skb};

/// Whatever keeps one buffer out of the pool, and the byte that it was filled with.
struct Loan {
    mark: u8,
    skb: Option<Skb>,
    shares: Vec<SharedSkb>,
}

impl Loan {
    fn views(&self) -> impl Iterator<Item = &[u8]> {
        self.skb.as_deref().into_iter().chain(self.shares.iter().map(SharedSkb::as_ref))
    }

    fn is_intact(&self) -> bool {
        self.views().flatten().all(|&byte| byte == self.mark)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_buffer_returns_when_its_last_holder_lets_go(
        (buffer_size, grow, max) in (1..200u32, 0..5usize, 1..12usize),
        steps in prop::collection::vec((0..9, 0..12usize), 0..200),
    ) {
        let mut pool = Pool::new(PoolLimits { buffer_size, grow, max }, None);
        let mut loans: Vec<Loan> = Vec::new();
        for (mark, (action, index)) in (1..).zip(steps) {
            let count = loans.len();
            match (action, loans.get_mut(index % count.max(1))) {
                (0 | 1, _) | (_, None) => {
                    let skb = pool.get();
                    prop_assert_eq!(skb.is_some(), count < max);
                    loans.extend(skb.map(|mut skb| {
                        skb.fill(mark);
                        Loan { mark, skb: Some(skb), shares: Vec::new() }
                    }));
                }
                (2, Some(loan)) => loan.shares.extend(loan.skb.as_ref().map(Skb::share)),
                (3, Some(loan)) => loan.shares.extend(loan.shares.first().cloned()),
                (4, Some(loan)) => loan.skb.take().into_iter().for_each(|skb| pool.put(skb)),
                (5, Some(loan)) => loan.skb = None,
                (6, Some(loan)) => drop(loan.shares.pop()),
                (7, _) => pool.reserve(index).unwrap(),
                // Only now and then, since counting also collects what was dropped.
                _ => prop_assert_eq!(pool.in_use(), count),
            }
            loans.retain(|loan| loan.views().next().is_some());
            let starts: BTreeSet<_> = loans.iter().flat_map(Loan::views).map(<[u8]>::as_ptr).collect();
            prop_assert_eq!(starts.len(), loans.len());
            prop_assert!(pool.allocated() <= max && loans.iter().all(Loan::is_intact));
        }
        prop_assert_eq!(pool.in_use(), loans.len());
        drop(pool);
        prop_assert!(loans.iter().all(Loan::is_intact), "buffers outlive their pool");
    }
}
