//! Counters, peers, listeners and connection numbers, against lists that are searched from end to end.

use std::time::Duration;

use super::{STEPS, for_each_seed};
use crate::iface::connections::Connections;
use crate::iface::event::{Count, Counter, Ep, Token};
use crate::iface::job::Transfer;
use crate::iface::listeners::{Listen, Listener, Listeners};
use crate::iface::peer::{PeerId, Peers};
use crate::iface::tally::Tallies;
use crate::proto::congestion::Limits;
use crate::sim::NodeId;
use crate::wire::address::PathIndex;
use crate::wire::number::{ConnSn, EpId};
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
        let mut refusals = [Some(Refusal::UnknownService); 3];
        for _ in 0..STEPS {
            let (ep, service) = (EpId(rng.u32(..12)), ServiceId(rng.u64(..3)));
            let refusal = &mut refusals[service.0 as usize];
            match (rng.u8(..16), *refusal) {
                (0..4, Some(_)) => {
                    listeners.services.insert(service, Listener { options, waiting: 0 });
                    *refusal = None;
                }
                (0, None) => {
                    model.sort_by_key(|&(ep, _)| ep);
                    let waiting = model.extract_if(.., |(_, other)| *other == service);
                    assert_eq!(
                        listeners.close(service),
                        waiting.map(|(ep, _)| ep).collect::<Vec<_>>()
                    );
                    *refusal = Some(Refusal::ListenerClosed);
                }
                _ => {}
            }
            let was_waiting = model.extract_if(.., |(other, _)| *other == ep).count() > 0;
            assert_eq!(listeners.decide(ep).is_some(), was_waiting);
            let ahead = model.iter().filter(|&&(_, other)| other == service).count();
            let expected = refusal.or((ahead == options.backlog).then_some(Refusal::BacklogFull));
            assert_eq!(listeners.admit(ep, service).err(), expected);
            model.extend(expected.is_none().then_some((ep, service)));
        }
    });
}

/// What an endpoint is to its connection number.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Holder,
    Heir,
    Displaced,
}

#[test]
fn a_number_passes_to_its_heir_when_that_is_confirmed_or_the_holder_ends() {
    for_each_seed(|rng| {
        // Endpoint `i` only ever has number `i % 3`.
        let (mut connections, mut roles) = (Connections::default(), [Role::Displaced; 12]);
        let number = |index: usize| (PeerId::NOBODY, ConnSn(index as u32 % 3));
        let find = |roles: &[Role], index: usize, role| {
            (index % 3..roles.len()).step_by(3).find(|&other| roles[other] == role)
        };
        let appoint = |roles: &mut [Role], index: usize, role| {
            find(roles, index, role).into_iter().for_each(|old| roles[old] = Role::Displaced);
            roles[index] = role;
        };
        for _ in 0..STEPS {
            let index = rng.usize(..roles.len());
            let (id, role, heir) =
                (EpId(index as u32), roles[index], find(&roles, index, Role::Heir));
            match rng.u8(..4) {
                0 | 1 if role == Role::Displaced => {
                    let role = if rng.bool() { Role::Holder } else { Role::Heir };
                    let set = if role == Role::Holder {
                        Connections::assign
                    } else {
                        Connections::name_heir
                    };
                    set(&mut connections, number(index), id);
                    appoint(&mut roles, index, role);
                }
                0 => {
                    connections.on_confirmed(number(index), id);
                    appoint(&mut roles, index, Role::Holder);
                }
                _ => {
                    connections.on_ended(number(index), id);
                    match (role, heir) {
                        (Role::Holder, Some(heir)) => appoint(&mut roles, heir, Role::Holder),
                        (Role::Holder, None) => {}
                        _ => roles[index] = Role::Displaced,
                    }
                    if rng.bool() {
                        connections.on_freed(number(index), id);
                        roles[index] = Role::Displaced;
                    }
                }
            }
            for index in 0..3 {
                let found = [connections.holder(number(index)), connections.heir(number(index))];
                let expected = [Role::Holder, Role::Heir].map(|role| find(&roles, index, role));
                assert_eq!(found.map(|id| id.map(EpId::index)), expected);
            }
        }
    });
}
