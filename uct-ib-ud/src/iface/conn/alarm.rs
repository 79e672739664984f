//! An active endpoint's timer: it probes, repeats handshakes, gives up, or finds nothing to do.

use std::time::Duration;

use uct_core::Failure;

use super::Conn;
use crate::iface::active::Alarm;
use crate::iface::agenda::Timer;
use crate::iface::endpoint::{Marks, State};
use crate::iface::peer::RouteState;
use crate::proto::watchdog::Verdict;
use crate::wire::handshake::MIN_MTU;
use crate::wire::number::Credit;
use crate::wire::stock;

/// How long an endpoint with nothing to do keeps its active state.
const IDLE_GRACE: Duration = Duration::from_millis(1);
/// A handshake is repeated whole, and a host may take this long to notice one.
const LEAST_HANDSHAKE_WAIT: Duration = Duration::from_millis(2);

/// A peer that has let this many go unanswered is only away. Probes from each of a thousand
/// endpoints would push the data out of its receive queue.
const MOST_EARLY_PROBES: u8 = 16;
/// A silence this long may mean that the peer's MAC address has changed.
const STALE_ROUTE: Duration = Duration::from_secs(1);

/// Whether the endpoint still needs its active state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::iface) enum Activity {
    Busy,
    Idle,
}

impl Conn<'_> {
    fn is_shaking_hands(&self) -> bool {
        matches!(self.ep.state, State::Requesting | State::Answering)
    }

    fn awaits_peer(&self) -> bool {
        match self.ep.state {
            State::Open => {
                self.active.depends_on_peer()
                    || self.common.intake.is_next_in_line(self.id)
                    || (self.active.status.is_blocked && self.ep.credit == Credit::BUSY)
            }
            State::Requesting => !self.ep.marks.has(Marks::UNSTARTED),
            State::Unconnected | State::Resolving | State::Ended(_) | State::Alias => false,
            _ => true,
        }
    }

    fn first_wait(&self) -> Duration {
        let timing = &self.common.params.timing;
        // One round trip that spanned an outage must leave time for many probes within the timeout.
        let probe_wait = self.peer.rtt.probe_wait(timing).min(timing.timeout / 16);
        if self.is_shaking_hands() {
            (2 * probe_wait).max(LEAST_HANDSHAKE_WAIT).min(probe_wait.max(timing.tick))
        } else if self.active.window.is_empty() && self.ep.credit != Credit::BUSY {
            timing.tick
        } else if self.active.status.unasked > 0 {
            probe_wait + timing.ack_delay
        } else {
            probe_wait
        }
    }

    /// In a crowd, the block would have left the cache by the time that an alarm found it idle.
    pub fn needs_no_grace(&self) -> bool {
        self.common.agenda.is_crowded
            && !self.awaits_peer()
            && self.active.is_idle()
            && (!self.active.status.is_receiving
                || self.common.intake.has_sender_to_spare(self.peer))
    }

    /// Sets the alarm that was wanted. The clock has just been read.
    pub fn set_first_alarm(&mut self) {
        if self.active.status.alarm != Alarm::Wanted {
            return;
        }
        let (now, at) = (self.common.ticker.now(), self.active.status.alarm_at);
        if !self.awaits_peer() && now < at && at <= now + IDLE_GRACE {
            // What asked for it is answered already, and the last one is still to ring.
            self.active.status.alarm = Alarm::Far;
            return;
        }
        let wait = if self.awaits_peer() { self.first_wait() } else { IDLE_GRACE };
        self.active.status.watchdog.shorten(wait);
        self.set_watching_alarm();
    }

    fn set_watching_alarm(&mut self) {
        let watchdog = &self.active.status.watchdog;
        let is_near = watchdog.probes() == 0 && !self.active.window.is_empty();
        let mut wait = watchdog.wait();
        if self.is_shaking_hands() {
            // So that a crowd which failed together does not retry together.
            wait = wait.mul_f64(0.75 + self.common.rng.f64() / 2.0);
        }
        self.set_alarm(wait, if is_near { Alarm::Near } else { Alarm::Far });
    }

    fn set_alarm(&mut self, wait: Duration, alarm: Alarm) {
        let at = self.common.ticker.now() + wait;
        (self.active.status.alarm, self.active.status.alarm_at) = (alarm, at);
        self.common.agenda.timers.insert(at, Timer::Alarm(self.id));
    }

    /// Whether a timer for `at` is the alarm that was last set.
    pub fn is_alarm(&self, at: ucs_util::Time) -> bool {
        self.active.status.alarm != Alarm::Wanted && self.active.status.alarm_at == at
    }

    pub fn on_alarm(&mut self) -> Result<Activity, Failure> {
        let was_used = std::mem::take(&mut self.active.status.was_used);
        if !was_used && std::mem::take(&mut self.active.status.is_receiving) {
            self.common.intake.count_sender(self.peer, false);
        }
        if !self.awaits_peer() {
            if !was_used && self.active.is_idle() {
                return Ok(Activity::Idle);
            }
            if !was_used && self.active.is_flushed() && !self.active.posted.is_empty() {
                // A posted buffer needs no timer, and whatever happens next asks for one.
                self.active.status.alarm = Alarm::Far;
                return Ok(Activity::Busy);
            }
            // A place in a queue may last long.
            let is_brief = was_used || self.active.is_flushed();
            let wait = if is_brief { IDLE_GRACE } else { self.common.params.timing.timeout / 4 };
            self.active.status.watchdog.restart(wait);
            self.set_alarm(wait, Alarm::Far);
            return Ok(Activity::Busy);
        }
        let first_wait = self.first_wait();
        match self.active.status.watchdog.expire(first_wait, &self.common.params.timing) {
            Verdict::Wait => {}
            Verdict::Probe => self.on_silence(),
            Verdict::Dead => return Err(self.cause_of_death()),
        }
        self.set_watching_alarm();
        Ok(Activity::Busy)
    }

    fn on_silence(&mut self) {
        if self.active.status.watchdog.silence() >= STALE_ROUTE
            && self.peer.route == RouteState::Ready
        {
            self.common.outbox.link.renew_route(self.ep.peer.route());
        }
        // One silent endpoint must not keep the others from a peer that is alive.
        let is_long = self.active.status.watchdog.silence() >= self.common.params.timing.tick;
        if self.is_shaking_hands() || is_long {
            self.discharge(u32::MAX);
        }
        if self.is_shaking_hands() {
            self.active.status.handshake_due = true;
            return self.schedule();
        }
        if !is_long && self.peer.unanswered_probes >= MOST_EARLY_PROBES {
            return;
        }
        self.peer.unanswered_probes = self.peer.unanswered_probes.saturating_add(1);
        self.active.status.went_back = None;
        // UCX answers no probe until it has our connect reply.
        if self.ep.is_stock()
            && self.active.window.oldest().is_some_and(|body| body.kind == stock::Kind::Control)
        {
            return self.go_back();
        }
        self.send_probe();
        self.active.status.probe.get_or_insert(self.ep.serial);
    }

    fn cause_of_death(&self) -> Failure {
        let is_large =
            self.active.window.oldest().is_some_and(|body| body.total_len() > MIN_MTU.into());
        let answers_probes = self.active.status.probe.is_none() && self.active.status.has_resent;
        if is_large && answers_probes && !self.ep.is_stock() {
            Failure::PathMtu
        } else {
            Failure::Timeout
        }
    }
}
