//! Counters, peers and listeners, against lists that are searched from end to end.

use std::time::Duration;

use super::{STEPS, for_each_seed};
use crate::iface::event::{Count, Counter, Ep, Token};
use crate::iface::job::Transfer;
use crate::iface::listeners::{Listen, Listener, Listeners};
use crate::iface::peer::{PeerId, Peers};
use crate::iface::tally::Tallies;
use crate::proto::congestion::Limits;
use crate::sim::NodeId;
use crate::wire::address::PathIndex;
use crate::wire::number::EpId;
use crate::wire::record::{Record, Refusal, ServiceId};

/// A deferred operation: its counter, its threshold and its token.
type Waiting = (Counter, u64, u64);

fn tokens(operations: impl IntoIterator<Item = (Ep, Transfer)>) -> Vec<u64> {
    operations.into_iter().map(|(_, transfer)| transfer.notify.token.unwrap().0).collect()
}

/// Removes the `chosen` operations, and gives their tokens by threshold, then in the order given.
fn release(waiting: &mut Vec<Waiting>, chosen: impl FnMut(&mut Waiting) -> bool) -> Vec<u64> {
    let mut released: Vec<_> = waiting.extract_if(.., chosen).collect();
    released.sort_by_key(|&(_, threshold, _)| threshold);
    released.into_iter().map(|(.., token)| token).collect()
}

#[test]
fn each_deferred_operation_leaves_once_when_its_threshold_is_reached() {
    for_each_seed(|rng| {
        let (mut tallies, ep) = (Tallies::default(), Ep { id: EpId(0), generation: 0 });
        // A destroyed counter has no count.
        let mut counts: Vec<(Counter, Option<Count>)> = Vec::new();
        let mut waiting = Vec::new();
        for step in 0..STEPS as u64 {
            if step % 40 == 0 {
                counts.push((tallies.create(), Some(Count::default())));
            }
            let (counter, count) = rng.choice(&mut counts).unwrap();
            match (rng.u8(..50), *counter, count) {
                (0, counter, count) => {
                    let expected = release(&mut waiting, |waiting| waiting.0 == counter);
                    assert_eq!(tokens(tallies.destroy(counter)), expected);
                    *count = None;
                }
                (1, ..) => {
                    let expected: Vec<_> = waiting.drain(..).map(|(.., token)| token).collect();
                    assert_eq!(tokens(tallies.take_deferred()), expected);
                }
                (2..30, counter, Some(count)) => {
                    let threshold = count.succeeded.saturating_add(rng.u64(..9)).saturating_sub(2);
                    tallies.defer(
                        counter,
                        threshold,
                        ep,
                        Transfer::bare(Record::Sync, Token(step).into()),
                    );
                    waiting.push((counter, threshold, step));
                }
                (action, counter, count) => {
                    let succeeded = if action == 30 { u64::MAX } else { rng.u64(..4) };
                    let more = Count { succeeded, failed: rng.u64(..2) };
                    tallies.add(counter, more);
                    if let Some(count) = count {
                        count.succeeded = count.succeeded.saturating_add(more.succeeded);
                        count.failed += more.failed;
                    }
                }
            }
            for &(counter, count) in &counts {
                assert_eq!(tallies.get(counter), count);
            }
            let expected = release(&mut waiting, |&mut (counter, threshold, _)| {
                tallies.get(counter).unwrap().succeeded >= threshold
            });
            assert_eq!(tokens(tallies.triggered.drain(..)), expected);
        }
    });
}

#[test]
fn each_address_and_path_has_one_peer_until_it_is_removed() {
    for_each_seed(|rng| {
        let limits = Limits { max_window: 16, budget: Duration::from_micros(30) };
        let mut peers = Peers::new(NodeId(0).address(), &limits);
        let mut model: Vec<(_, PeerId, u32)> = Vec::new();
        for step in 0..STEPS as u32 {
            // The iface's own address is among them.
            let key = (NodeId(rng.u32(..20)).address(), PathIndex(rng.u8(..3)));
            let known = model.iter().position(|&(other, ..)| other == key);
            let id = peers.find_or_add(&key.0, key.1, &limits);
            assert_ne!(id, PeerId::NOBODY);
            assert_eq!(model.iter().position(|&(_, other, _)| other == id), known);
            let mark = known.map_or(0, |index| model.swap_remove(index).2);
            assert_eq!(std::mem::replace(&mut peers[id].unadopted, step), mark);
            if rng.u8(..3) == 0 {
                peers.remove(id);
                assert!(peers.get_mut(id).is_none());
            } else {
                model.push((key, id, step));
            }
            assert_eq!(peers.len(), model.len());
            assert!(model.iter().all(|&(key, id, _)| (peers[id].address, peers[id].path) == key));
        }
    });
}

#[test]
fn a_backlog_counts_the_requests_that_are_undecided() {
    for_each_seed(|rng| {
        let (mut listeners, mut model) = (Listeners::default(), Vec::new());
        let options = Listen { backlog: rng.usize(..5), ..Listen::default() };
        let open = |service| (ServiceId(service), Some(Listener { options, waiting: 0 }));
        listeners.services.extend([open(0), open(1), (ServiceId(2), None)]);
        for _ in 0..STEPS {
            let (ep, service) = (EpId(rng.u32(..12)), rng.u64(..4));
            let was_waiting = model.extract_if(.., |(other, _)| *other == ep).count() > 0;
            assert_eq!(listeners.decide(ep).is_some(), was_waiting);
            let ahead = model.iter().filter(|&&(_, other)| other == service).count();
            let expected = match service {
                2 => Err(Refusal::ListenerClosed),
                3 => Err(Refusal::UnknownService),
                _ if ahead == options.backlog => Err(Refusal::BacklogFull),
                _ => Ok(()),
            };
            assert_eq!(listeners.admit(ep, ServiceId(service)), expected);
            model.extend(expected.map(|()| (ep, service)));
        }
    });
}
