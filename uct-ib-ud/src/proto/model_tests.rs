//! Seeded random walks that compare data structures with naive models.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use ucs_util::{Pool, PoolLimits, Skb};

use super::reorder::Reorder;
use super::window::{Losses, News, SendWindow};
use crate::wire::number::{Seq, Serial};

const SEEDS: u64 = 200;
const STEPS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    Arrived,
    Lost,
}

/// Keeps every datagram ever sent, under its number, and counts afresh each time.
#[derive(Default)]
struct NaiveWindow {
    sent: Vec<(u64, Fate)>,
    acked: usize,
    echoed: u64,
}

impl NaiveWindow {
    fn with(&self, fate: Fate) -> Vec<usize> {
        (self.acked..self.sent.len()).filter(|&number| self.sent[number].1 == fate).collect()
    }

    fn arrive(&mut self, numbers: impl Iterator<Item = usize>) -> News {
        let mut news = News::default();
        for number in numbers {
            let (serial, fate) = self.sent[number];
            if fate == Fate::InFlight {
                news.delivered += 1;
                news.overtaken = news.overtaken.max(self.echoed.saturating_sub(serial));
            }
            news.found += u32::from(fate == Fate::Lost);
            self.sent[number].1 = Fate::Arrived;
        }
        news
    }

    fn find_losses(&mut self, before: u64) -> Losses {
        let (lost, rest): (Vec<_>, Vec<_>) =
            self.with(Fate::InFlight).into_iter().partition(|&number| self.sent[number].0 < before);
        lost.iter().for_each(|&number| self.sent[number].1 = Fate::Lost);
        let suspects = rest.iter().any(|&number| self.sent[number].0 <= self.echoed);
        Losses { lost: lost.len() as u32, suspects }
    }
}

#[test]
fn the_send_window_matches_a_list_of_all_datagrams() {
    let origin = Seq::EXTENDED_ORIGIN;
    for seed in 0..SEEDS {
        let (mut rng, mut model) = (Rng::with_seed(seed), NaiveWindow::default());
        let mut window = SendWindow::default();
        window.restart(origin);
        for serial in 1..=STEPS as u64 {
            let open = model.acked..model.sent.len();
            match rng.u32(..12) {
                0 => {
                    let (ack, mut released) = (rng.usize(open.start..=open.end), Vec::new());
                    let news = window.acknowledge(origin + ack, |body| released.push(body));
                    assert_eq!(news, model.arrive(open.start..ack), "seed {seed}");
                    assert_eq!(released, Vec::from_iter(open.start..ack), "seed {seed}");
                    model.acked = ack;
                }
                1 => {
                    let (bits, limit, echo) = (rng.u64(..), rng.usize(..64), rng.u64(..serial));
                    let has = |index: usize| bits >> index & 1 != 0;
                    let chosen = open.clone().take(limit).filter(|number| has(number - open.start));
                    let news = window.select(Serial(echo), has, limit);
                    assert_eq!(news, model.arrive(chosen), "seed {seed}");
                    model.echoed = model.echoed.max(echo);
                }
                2 => {
                    let before = serial.saturating_sub(rng.u64(..20));
                    let losses = window.find_losses(Serial(before));
                    assert_eq!(losses, model.find_losses(before), "seed {seed}");
                }
                3..6 => {
                    let first = model.with(Fate::Lost).first().copied();
                    let seq = window.next_lost();
                    assert_eq!(seq, first.map(|number| origin + number + 1), "seed {seed}");
                    if let Some((seq, number)) = seq.zip(first) {
                        assert_eq!(*window.resend(seq, Serial(serial)), number, "seed {seed}");
                        model.sent[number] = (serial, Fate::InFlight);
                    }
                }
                _ => {
                    window.push(open.end, Serial(serial));
                    model.sent.push((serial, Fate::InFlight));
                }
            }
            assert_eq!(window.last(), origin + model.sent.len(), "seed {seed}");
            assert_eq!(
                window.in_flight() as usize,
                model.with(Fate::InFlight).len(),
                "seed {seed}"
            );
            assert_eq!(window.has_lost(), !model.with(Fate::Lost).is_empty(), "seed {seed}");
        }
        assert!(window.abandon().eq(model.acked..model.sent.len()), "seed {seed}");
    }
}

#[test]
fn the_reorder_buffer_matches_a_set() {
    for seed in 0..SEEDS {
        let (mut rng, mut reorder) = (Rng::with_seed(seed), Reorder::default());
        let (mut model, mut next) = (BTreeSet::new(), 0);
        for _ in 0..STEPS {
            let slot = rng.usize(..=seed as usize % 40);
            assert_eq!(reorder.has(slot), model.contains(&(next + slot)), "seed {seed}");
            if rng.u32(..3) == 0 {
                assert_eq!(reorder.take_next(), model.take(&next), "seed {seed}");
                assert_eq!(reorder.advance(), None, "seed {seed}");
                next += 1;
            } else if model.insert(next + slot) {
                reorder.insert(slot, next + slot);
            }
            let numbers = (next..).zip(reorder.arrived()).filter(|&(_, has)| has);
            assert!(numbers.map(|(number, _)| number).eq(model.iter().copied()), "seed {seed}");
            assert_eq!(reorder.is_empty(), model.is_empty(), "seed {seed}");
        }
        assert!(reorder.drain().eq(model), "seed {seed}");
    }
}

#[test]
fn a_pool_lends_each_buffer_to_one_holder_and_keeps_its_limit() {
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let (buffer_size, grow, max) = (rng.u32(1..300), rng.usize(..8), rng.usize(1..20));
        let mut pool = Pool::new(PoolLimits { buffer_size, grow, max }, None);
        let mut lent: BTreeMap<usize, Skb> = BTreeMap::new();
        for step in 0..STEPS {
            if rng.bool() {
                let skb = pool.get();
                assert_eq!(skb.is_some(), lent.len() < max, "seed {seed}");
                if let Some(mut skb) = skb {
                    assert_eq!((skb.len(), skb.as_ptr().addr() % 64), (buffer_size as usize, 0));
                    skb.fill(step as u8);
                    lent.insert(step, skb);
                }
            } else if let Some(&mark) = rng.choice(lent.keys()) {
                let skb = lent.remove(&mark).unwrap();
                assert!(skb.iter().all(|&byte| byte == mark as u8), "seed {seed}");
                if rng.bool() {
                    pool.put(skb);
                }
            }
            assert_eq!(pool.in_use(), lent.len(), "seed {seed}");
            assert!(pool.allocated() <= max, "seed {seed}");
        }
    }
}
