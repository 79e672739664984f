//! What happens when time passes.

use std::time::Duration;

use ucs_util::Time;
use uct_core::Failure;

use super::Engine;
use crate::iface::agenda::Timer;
use crate::iface::conn::Activity;
use crate::iface::endpoint::{Marks, Owner, State};
use crate::iface::peer::{PeerId, RouteState};
use crate::wire::number::{ConnSn, EpId};

/// How often a polling application looks for what needs a system call to be seen.
const SLOW_POLL: Duration = Duration::from_millis(1);
/// The same, while a route or an address is awaited.
const EAGER_POLL: Duration = Duration::from_micros(50);
/// Bounds the time that one progress call spends on timers.
const TIMERS_AT_ONCE: usize = 1024;
/// Bounds the search for an endpoint to check a peer with.
const KEEPALIVE_SEARCH: usize = 1024;

impl Engine {
    /// The clock was read when the progress call began.
    #[inline]
    pub(super) fn run_timers(&mut self) {
        let (now, agenda) = (self.common.ticker.now(), &self.common.agenda);
        let next_timer = agenda.timers.next_deadline().unwrap_or(Time::NEVER);
        if now >= next_timer.min(agenda.lazy_acks_due).min(self.next_slow_poll) {
            self.run_due_timers(now);
        }
    }

    /// Only what was due before the link was polled fires, or a long handler would look like a
    /// silent peer.
    #[cold]
    fn run_due_timers(&mut self, polled_at: Time) {
        self.common.ticker.read();
        if polled_at >= self.common.agenda.lazy_acks_due {
            self.send_lazy_acks();
        }
        for _ in 0..TIMERS_AT_ONCE {
            let Some((at, timer)) = self.common.agenda.timers.pop_expired(polled_at) else { break };
            self.on_timer(at, timer);
        }
        if polled_at >= self.next_slow_poll {
            self.poll_link_events();
            self.poll_doors();
            let is_waiting = self.resolving > 0 || self.doors.next_deadline().is_some();
            self.next_slow_poll = polled_at + if is_waiting { EAGER_POLL } else { SLOW_POLL };
        }
    }

    /// Whether it is time to show the background driver that the application is polling.
    #[inline]
    pub fn take_heartbeat(&mut self) -> bool {
        let now = self.common.ticker.now();
        let is_due = now >= self.next_heartbeat;
        if is_due {
            self.next_heartbeat = now + self.common.params.settings.async_timer_tick * 7 / 8;
        }
        is_due
    }

    #[inline(never)]
    pub(super) fn set_alarms(&mut self) {
        self.common.ticker.read();
        while let Some(id) = self.common.agenda.unarmed.pop() {
            match self.active_conn(id) {
                Some(conn) if conn.needs_no_grace() => self.detach(id),
                Some(mut conn) => conn.set_first_alarm(),
                None => {}
            }
        }
    }

    fn on_timer(&mut self, at: Time, timer: Timer) {
        match timer {
            Timer::Alarm(id) => match self
                .active_conn(id)
                .filter(|conn| conn.is_alarm(at))
                .map(|mut conn| conn.on_alarm())
            {
                Some(Ok(Activity::Idle)) => self.detach(id),
                Some(Err(failure)) => self.on_timeout(id, failure),
                Some(Ok(Activity::Busy)) | None => {}
            },
            Timer::Reorder(id) => {
                if let Some(mut conn) = self.active_conn(id)
                    && let Some(before) = conn.active.status.suspects.take()
                {
                    conn.find_losses(before);
                }
            }
            Timer::WriteOff(id) => {
                if let Some(mut conn) = self.active_conn(id) {
                    conn.discharge(u32::MAX);
                }
            }
            Timer::CloseDeadline(id) => {
                if self.active_conn(id).is_some_and(|mut conn| conn.watch_close_deadline()) {
                    self.fail(id, Failure::Deadline);
                }
            }
            Timer::Farewell { id, generation, round } if self.is_generation(id, generation) => {
                if self.ep(id).marks.has(Marks::KNOWN) {
                    self.say_farewell(id, round);
                }
            }
            Timer::Linger { id, generation } if self.is_generation(id, generation) => self.free(id),
            Timer::Farewell { .. } | Timer::Linger { .. } => {}
            Timer::Farewells(peer) => self.on_farewell_timer(peer),
            Timer::Keepalive(id) => {
                if let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.keepalive_at == at) {
                    peer.keepalive_at = Time::NEVER;
                    self.check_peer(id);
                    self.keep_alive(id);
                }
            }
        }
    }

    fn is_generation(&self, id: EpId, generation: u32) -> bool {
        self.eps
            .get(id.index())
            .is_some_and(|endpoint| endpoint.core.handle.generation == generation)
    }

    fn on_timeout(&mut self, id: EpId, failure: Failure) {
        let ep = self.ep(id);
        let peer = ep.peer;
        // A live iface of ours answers every probe, whatever has become of the endpoint.
        let is_peer_dead =
            failure == Failure::Timeout && !ep.is_stock() && ep.marks.has(Marks::CONFIRMED);
        let (life, was_requesting) = (ep.remote_life, ep.state == State::Requesting);
        self.fail(id, failure);
        if was_requesting {
            self.fail_backlog(peer);
        }
        if failure == Failure::PathMtu {
            let peer = &mut self.peers[peer];
            (peer.mtu, peer.mtu_probes) = (peer.mtu.min(self.common.params.link.safe_mtu), 0);
        }
        if self.peers[peer].route == RouteState::Ready {
            self.common.outbox.link.renew_route(peer.route());
        }
        if is_peer_dead {
            self.fail_eps_of(peer, failure, |ep| {
                !ep.is_stock() && ep.has_remote() && ep.remote_life == life
            });
        } else {
            self.check_peer(peer);
        }
    }

    /// Sets the peer's keepalive timer, if it needs one and has none.
    pub(super) fn keep_alive(&mut self, id: PeerId) {
        let (peer, settings) = (&mut self.peers[id], &self.common.params.settings);
        let interval =
            settings.keepalive_interval.or((peer.unadopted > 0).then_some(settings.timeout));
        if let Some(interval) =
            interval.filter(|_| peer.keepalive_at == Time::NEVER && peer.first_ep != EpId::NONE)
        {
            // Peers fall due in a few groups, so that an idle iface wakes seldom however many it has.
            let grain = (interval.as_nanos() as u64 / 4).max(1);
            peer.keepalive_at = Time((self.common.ticker.read() + interval).0 / grain * grain);
            self.common.agenda.timers.insert(peer.keepalive_at, Timer::Keepalive(id));
        }
    }

    /// Gives the peer something to acknowledge, on its endpoints in turn.
    pub(super) fn check_peer(&mut self, peer: PeerId) {
        let checks_all = self.common.params.settings.keepalive_interval.is_some();
        let chosen = self
            .eps_of(peer)
            .take(KEEPALIVE_SEARCH)
            .map(|id| &self.eps[id.index()].core)
            .find(|ep| {
                ep.state == State::Open
                    && (ep.owner == Owner::Peer || (checks_all && ep.owner == Owner::Application))
            });
        if let Some([_, next]) = chosen.map(|ep| ep.ring) {
            let id = self.ep(next).ring[0];
            self.peers[peer].first_ep = next;
            // Without a buffer for it, the next round will do.
            let _ = self.conn(id).ping();
        }
    }

    pub(super) fn remove_idle_peers(&mut self) {
        // What is staged may still name their routes.
        self.common.outbox.ring();
        while self.common.outbox.is_empty()
            && let Some(id) = self.common.agenda.idle_peers.pop()
        {
            let Some(peer) = self.peers.get_mut(id) else { continue };
            let has_history = peer.has_stock_connections && peer.next_conn_sn != ConnSn::default();
            if peer.first_ep == EpId::NONE && !has_history {
                self.close_route(id);
                self.peers.remove(id);
                self.shrink_tables();
            }
        }
    }
}
