//! The oracle's judgements of a whole run.

use uct_ib_ud::Failure;
use uct_ib_ud::sim::Time;

use crate::ledger::{End, EndId, Kind, Ledger, Origin};
use crate::plan::Weather;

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
            });
            match undelivered {
                Some(index) => Some((id, "the delivery of message", index)),
                None if !end.is_live() => None,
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
        // A connect may adopt what the peer's earlier life left behind.
        let may_be_older = matches!(end.origin, Origin::Connect(_) | Origin::Passive);
        let peer_crashed = peer.crashed.is_some_and(|crashed| {
            crashed >= end.born || may_be_older || peer.restarted != Some(crashed)
        });
        let is_cut_off = self.plan.weather == Weather::Storm || peer_crashed;
        match cause {
            Failure::Device => own.crashed.is_some(),
            Failure::Refused => end.origin == Origin::Client,
            Failure::Unsupported => end.origin == Origin::Client && end.is_stock,
            Failure::Deadline => end.let_go.is_some(),
            Failure::PeerClosed => self.may_be_partner(end).any(|other| other.let_go.is_some()),
            Failure::Reset => {
                // The confirmation of a close is repeated only a few times.
                let is_unconfirmed = end.let_go.is_some() && self.plan.weather != Weather::Clear;
                // The late request of a cancelled stock connect looks like a restart.
                let seems_restarted = end.is_stock && self.plan.has_endings;
                is_cut_off || is_unconfirmed || seems_restarted || self.has_partner_left(end, at)
            }
            Failure::Timeout | Failure::PathMtu => {
                // A stock peer can say neither that it is busy nor that it has left.
                let is_orphan = end.partner.is_none() && self.plan.has_endings;
                let is_mute =
                    end.is_stock && (peer.was_full || is_orphan || self.has_partner_left(end, at));
                let is_turned_away = peer.was_over_limit && (end.is_connecting || end.is_stock);
                let was_never_met =
                    end.origin == Origin::EpAddress && self.has_partner_left(end, at);
                is_cut_off
                    || is_mute
                    || is_turned_away
                    || was_never_met
                    || own.crashed >= Some(end.born)
            }
            _ => false,
        }
    }

    /// Two ends cannot excuse each other: a reset is never the first cause.
    fn has_partner_left(&self, end: &End, by: Time) -> bool {
        self.may_be_partner(end).any(|other| {
            other.let_go.is_some_and(|at| at <= by)
                || other.failure.is_some_and(|(at, cause)| {
                    !matches!(cause, Failure::Reset | Failure::PeerClosed)
                        && (at <= by || !end.is_stock || self.histories[end.node].was_full)
                })
        })
    }

    /// Until a message has passed, the oracle cannot tell which end is whose partner.
    fn may_be_partner<'a>(&'a self, end: &'a End) -> impl Iterator<Item = &'a End> {
        self.ends.iter().enumerate().filter_map(move |(id, other)| {
            let is_opposite = (other.node, other.peer) == (end.peer, end.node);
            let is_possible = is_opposite && other.partner.is_none() && !std::ptr::eq(end, other);
            let is_loop = end.node == end.peer && std::ptr::eq(end, other);
            end.partner.map_or(is_possible || is_loop, |partner| partner == id).then_some(other)
        })
    }
}
