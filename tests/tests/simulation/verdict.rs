//! The oracle's judgements of a whole run.

use std::time::Duration;

use uct_ib_ud::Failure;
use uct_ib_ud::sim::Time;

use crate::ledger::{End, EndId, Kind, Ledger, Origin};
use crate::plan::Weather;
use crate::spells::Spells;

impl Ledger {
    /// Something that must still happen without any further call by an application.
    pub fn outstanding(&self) -> Option<(EndId, &'static str, usize)> {
        self.ends.iter().enumerate().find_map(|(id, end)| {
            if let Some(index) = end.ops.iter().position(|op| op.awaits_done) {
                return Some((id, "the end of operation", index));
            }
            let undelivered = end.ops.iter().enumerate().position(|(index, op)| {
                let is_promised = op.has_succeeded
                    || (op.lane().is_some() && (index < end.confirmed || end.is_live()));
                let died_with_peer = self.histories[end.peer].restarted >= Some(op.issued);
                matches!(op.kind, Kind::Message { .. })
                    && is_promised
                    && !op.is_delivered
                    && !died_with_peer
                    && !self.may_be_mistaken(end)
            });
            match undelivered {
                Some(index) => Some((id, "the delivery of message", index)),
                None if end.let_go.is_some() || end.is_released || end.has_had_last_event => None,
                None if end.failure.is_some() => {
                    Some((id, "its last event, with operations:", end.ops.len()))
                }
                None if end.is_connecting => {
                    Some((id, "its connection, with operations:", end.ops.len()))
                }
                None => end.pending.front().map(|_| (id, "pending turns:", end.pending.len())),
            }
        })
    }

    pub fn judge(&self) {
        let is_undisturbed = self.ends.iter().all(|end| end.is_live());
        for (id, end) in self.ends.iter().enumerate() {
            if let Some((at, cause)) = end.failure {
                assert!(
                    self.is_excused(end, at, cause),
                    "end {id} ({:?}, stock: {}): {cause:?} without an excuse in {:?} weather",
                    end.origin,
                    end.is_stock,
                    self.plan.weather
                );
            }
            if let (Origin::Connect(own), Some(partner)) = (end.origin, end.partner)
                && let Origin::Connect(other) = self.ends[partner].origin
                && is_undisturbed
                && self.plan.weather != Weather::Storm
                && self.histories.iter().all(|history| history.crashed.is_none())
            {
                assert_eq!(own, other, "end {id}: connects were paired out of turn");
            }
            let flushed = end.ops.iter().rposition(|op| op.kind == Kind::Flush && op.has_succeeded);
            let has_refusal =
                end.ops[..flushed.unwrap_or(0)].iter().any(|op| op.is_silent && op.doom.is_some());
            let heard_all = self.histories[end.node].restarted < Some(end.born)
                && end.failure.is_none()
                && end.let_go.is_none();
            assert!(
                !(has_refusal && heard_all && end.refusals_reported == 0),
                "end {id}: a flush hid a refusal"
            );
        }
    }

    fn is_excused(&self, end: &End, at: Time, cause: Failure) -> bool {
        let (own, peer) = (&self.histories[end.node], &self.histories[end.peer]);
        let is_cut_off = self.is_stormy(at) || self.has_lost_peer(end);
        match cause {
            Failure::Device => own.crashed.is_some(),
            Failure::Refused => end.origin == Origin::Client,
            Failure::PeerFull => end.is_connecting && peer.crowded.has_held(&(end.born..at)),
            Failure::Unsupported => end.origin == Origin::Client && end.is_stock,
            Failure::Deadline => end.let_go.is_some(),
            Failure::PeerClosed => self.may_be_partner(end).any(|other| other.let_go.is_some()),
            // A stock peer has no reset, but its request can show that it has restarted.
            Failure::Reset if end.is_stock => self.may_be_mistaken(end),
            Failure::Reset => {
                // The confirmation of a close is repeated only a few times. Without lingering,
                // one full queue can take them all.
                let may_be_lost = self.plan.weather != Weather::Clear
                    || self.plan.nodes[end.peer].linger_timeout.is_zero();
                is_cut_off
                    || (end.let_go.is_some() && may_be_lost)
                    || self.has_partner_left(end, at)
                    || self.has_lost_to_forerunner(end)
            }
            Failure::Timeout => {
                let is_turned_away = end.is_connecting && self.have_lasted(&[&peer.crowded], at);
                let was_never_met =
                    end.origin == Origin::EpAddress && self.has_partner_left(end, at);
                is_cut_off || is_turned_away || was_never_met || self.has_mute_partner(end, at)
            }
            Failure::PathMtu => !end.is_stock && self.is_stormy(at),
            _ => false,
        }
    }

    /// A stock peer cannot say that it is busy, that it has left, or that it has restarted.
    fn has_mute_partner(&self, end: &End, at: Time) -> bool {
        let full = &self.histories[end.peer].full;
        let is_busy = self.have_lasted(&[full], at)
            || self.may_be_partner(end).any(|other| self.have_lasted(&[full, &other.paused], at));
        end.is_stock && (is_busy || self.has_partner_left(end, at) || self.may_be_mistaken(end))
    }

    /// What a storm has delayed arrives for two timeouts after it, and may then cause a timeout.
    fn is_stormy(&self, at: Time) -> bool {
        let has_passed = self.calm_from.is_some_and(|calm| at > calm + 4 * self.plan.timeout);
        self.plan.weather == Weather::Storm && !has_passed
    }

    fn has_lost_peer(&self, end: &End) -> bool {
        let peer = &self.histories[end.peer];
        // What the peer's earlier life left behind can be met until a keepalive has found it out.
        let may_be_older = matches!(end.origin, Origin::Connect(_) | Origin::Passive);
        let age = if may_be_older { 3 * self.plan.timeout } else { Duration::ZERO };
        peer.crashed.is_some_and(|at| at + age >= end.born) || peer.is_broken
    }

    /// Whether `spells` explain a timeout that was reported `at`. Outages may make up the rest.
    fn have_lasted(&self, spells: &[&Spells], at: Time) -> bool {
        let timeout = self.plan.timeout;
        let start = Time(at.0.saturating_sub((timeout * 3 / 2).as_nanos() as u64));
        spells.iter().map(|spells| spells.within(&(start..at))).sum::<Duration>() >= timeout / 2
    }

    /// Two ends cannot excuse each other: a reset is never the first cause.
    fn has_partner_left(&self, end: &End, by: Time) -> bool {
        self.may_be_partner(end).any(|other| {
            other.let_go.is_some_and(|at| at <= by)
                || other.failure.is_some_and(|(at, cause)| {
                    !matches!(cause, Failure::Reset | Failure::PeerClosed)
                        && (at <= by || !end.is_stock)
                })
        })
    }

    /// The peer's own connect answered this one, and then took a late reply of an earlier one.
    fn has_lost_to_forerunner(&self, end: &End) -> bool {
        let is_untried =
            |end: &End| matches!(end.origin, Origin::Connect(_)) && end.partner.is_none();
        let is_forerunner = |other: &End| other.let_go.is_some_and(|at| at <= end.born);
        is_untried(end)
            && self.may_be_partner(end).any(|other| {
                is_untried(other)
                    && other.born <= end.born
                    && (other.failure.is_some() || other.let_go.is_some())
                    && self.may_be_partner(other).any(is_forerunner)
            })
    }

    /// Until a message has passed, the oracle cannot tell which end is whose partner.
    fn may_be_partner<'a>(&'a self, end: &'a End) -> impl Iterator<Item = &'a End> {
        self.ends.iter().enumerate().filter_map(move |(id, other)| {
            let is_opposite = (other.node, other.peer) == (end.peer, end.node);
            let is_alike = match (end.origin, other.origin) {
                (Origin::Connect(_), Origin::Connect(_) | Origin::Passive) => true,
                // A stock iface takes a client for an ordinary connect.
                (Origin::Passive, Origin::Connect(_) | Origin::Client) => true,
                _ => false,
            };
            let is_possible = is_opposite && is_alike && other.partner.is_none();
            end.partner.map_or(is_possible, |partner| partner == id).then_some(other)
        })
    }
}
