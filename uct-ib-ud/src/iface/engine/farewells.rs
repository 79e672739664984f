//! Paces the news that endpoints have ended.
//!
//! An application may destroy a million at once. Were all announced together, the link or the peer
//! would drop most, and each repeat likewise, and the peer would keep its ends.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::Engine;
use crate::iface::agenda::Timer;
use crate::iface::endpoint::{Marks, Owner};
use crate::iface::peer::PeerId;
use crate::wire::number::EpId;

/// How often an end is announced unasked. After that, the peer's own probes find it out.
const FAREWELLS: u8 = 6;

/// Each has a timer, which removes it.
pub(super) type Farewells = HashMap<PeerId, Departures>;

#[derive(Default)]
pub(super) struct Departures {
    /// With their generations.
    waiting: VecDeque<(EpId, u32)>,
    unanswered: u16,
    was_answered: bool,
}

impl Engine {
    pub(super) fn queue_farewell(&mut self, id: EpId) {
        let ep = self.ep(id);
        let (peer, generation) = (ep.peer, ep.handle.generation);
        if !self.farewells.contains_key(&peer) {
            self.set_farewell_timer(peer);
        }
        self.farewells.entry(peer).or_default().waiting.push_back((id, generation));
        self.send_farewells(peer);
    }

    /// The peer knows of the end, or will not be told any more.
    pub(super) fn stop_farewells(&mut self, id: EpId) {
        let ep = self.ep(id);
        ep.marks.set(Marks::KNOWN, false);
        if ep.owner == Owner::Nobody {
            self.retire(id);
        }
    }

    pub(super) fn say_farewell(&mut self, id: EpId, round: u8) {
        let settings = &self.common.params.settings;
        let wait =
            (settings.timer_tick * (1 << round)).min(settings.linger_timeout / FAREWELLS.into());
        if round == FAREWELLS {
            return self.stop_farewells(id);
        }
        self.answer_for_ended(id);
        let generation = self.ep(id).handle.generation;
        let timer = Timer::Farewell { id, generation, round: round + 1 };
        self.common.agenda.timers.insert(self.common.ticker.read() + wait, timer);
    }

    pub(super) fn on_farewell_answered(&mut self, id: EpId) {
        let peer = self.ep(id).peer;
        self.stop_farewells(id);
        if let Some(departures) = self.farewells.get_mut(&peer) {
            departures.unanswered = departures.unanswered.saturating_sub(1);
            departures.was_answered = true;
            self.send_farewells(peer);
        }
    }

    /// A silent peer only slows them, since the endpoints are not freed until they have had a turn.
    pub(super) fn on_farewell_timer(&mut self, peer: PeerId) {
        let Some(departures) = self.farewells.get_mut(&peer) else { return };
        if departures.waiting.is_empty() {
            self.farewells.remove(&peer);
            return;
        }
        if !std::mem::take(&mut departures.was_answered) {
            departures.unanswered = 0;
        }
        self.set_farewell_timer(peer);
        self.send_farewells(peer);
    }

    fn set_farewell_timer(&mut self, peer: PeerId) {
        let at = self.common.ticker.read() + self.common.params.timing.tick;
        self.common.agenda.timers.insert(at, Timer::Farewells(peer));
    }

    fn send_farewells(&mut self, peer: PeerId) {
        while let Some(departures) = self.farewells.get_mut(&peer)
            && departures.unanswered < self.common.params.most_flying
            && let Some(&(id, generation)) = departures.waiting.front()
        {
            // Meanwhile the peer may have asked, or ended too.
            let is_due = self.eps.get(id.index()).is_some_and(|ep| {
                ep.core.handle.generation == generation && ep.core.marks.has(Marks::KNOWN)
            });
            if is_due && !self.common.outbox.make_room() {
                return;
            }
            departures.waiting.pop_front();
            if is_due {
                departures.unanswered += 1;
                self.say_farewell(id, 0);
            }
        }
    }
}
