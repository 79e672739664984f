//! Acknowledgements, in both directions, and the losses that they reveal.

use super::Conn;
use crate::iface::active::{AckOwed, Alarm, Timed};
use crate::iface::agenda::Timer;
use crate::iface::peer::RouteState;
use crate::proto::window::News;
use crate::wire::extended::{self, Flags, ReturnAddress, Sack};
use crate::wire::number::{Credit, Seq, Serial};
use crate::wire::stock;

/// Probes from this one on say who sent them, in case the peer has forgotten.
const PROBES_BEFORE_ADDRESS: u32 = 3;

impl Conn<'_> {
    /// Takes what every extended header says about our own datagrams. False if that is stale.
    #[inline(always)]
    pub fn on_header(&mut self, header: &extended::Header) -> bool {
        let acked = self.active.window.acked();
        let ack = header.ack.restore(acked);
        if ack < acked || ack > self.active.window.last() {
            return false;
        }
        if let Some(timed) = self.active.status.timed
            && header.echo.restore(self.ep.serial) >= timed.serial
        {
            self.again().sample(timed, header.flags.has(Flags::LATE));
        }
        if ack > acked {
            self.acknowledge(ack);
        } else if (header.credit == Credit::BUSY || self.active.window.is_empty())
            && !self.is_owed_data()
        {
            self.active.status.watchdog.on_alive();
        }
        if header.credit != self.ep.credit || header.flags.has(Flags::DUPLICATE) {
            self.again().on_news(header);
        }
        true
    }

    /// Others may be waiting for this peer's large message, so only more of it shows life. While
    /// data comes on the peer's other endpoints, though, the rest may be waiting for its turn.
    #[inline(always)]
    fn is_owed_data(&mut self) -> bool {
        (self.active.assembly.is_some() || self.common.intake.is_next_in_line(self.id))
            && !self.active.status.is_stuck
            && !self.have_others_received()
    }

    /// Since this was last asked. On a slow path, each ceases to be a sender before the next is one.
    fn have_others_received(&mut self) -> bool {
        let (status, joined) = (&mut self.active.status, *self.common.intake.joined(self.ep.peer));
        std::mem::replace(&mut status.senders_seen, joined) != joined
            || self.peer.senders > u32::from(status.is_receiving)
    }

    #[cold]
    fn on_news(&mut self, header: &extended::Header) {
        if std::mem::replace(&mut self.ep.credit, header.credit) == Credit::BUSY {
            self.active.status.watchdog.on_progress();
            self.want_alarm();
        }
        if header.flags.has(Flags::DUPLICATE) && std::mem::take(&mut self.active.status.has_resent)
        {
            self.peer.tolerance.on_needless_resend();
        }
        if self.active.status.is_blocked {
            self.schedule();
        }
    }

    #[cold]
    pub(in crate::iface) fn sample(&mut self, timed: Timed, peer_was_late: bool) {
        let now = self.common.ticker.read();
        self.active.status.timed = None;
        // After a probe, the answer may be the probe's. Then it only shows that we wait too little.
        let was_probed = self.active.status.probe.is_some_and(|probe| probe >= timed.serial);
        let was_known = self.peer.rtt.is_known();
        let mut sample = now - timed.sent;
        if was_probed && was_known {
            // Or each wait would lengthen the next, without end.
            sample = sample.min(self.common.params.timing.tick.max(4 * self.peer.rtt.least()));
        }
        self.peer.rtt.add_sample(sample);
        if !peer_was_late && !was_probed && !self.common.is_late {
            self.peer.congestion.on_sample(
                now,
                now - timed.sent,
                &self.peer.rtt,
                &self.common.params.limits,
            );
        }
        if !was_known {
            self.want_alarm();
        }
    }

    /// The peer has everything up to `ack`, which is in the window.
    #[inline(always)]
    pub(in crate::iface) fn acknowledge(&mut self, ack: Seq) {
        let outbox = &mut self.common.outbox;
        let news = self.active.window.acknowledge(ack, |body| outbox.retire(body, self.peer));
        while let Some((_, completion, result)) =
            self.active.unacked.pop_front_if(|(seq, ..)| *seq <= ack)
        {
            self.again().finish_operation(completion, result);
        }
        self.active.status.watchdog.on_progress();
        self.peer.unanswered_probes = 0;
        self.active.status.probe = self
            .active
            .status
            .probe
            .filter(|_| !self.active.window.is_empty() && !self.ep.is_stock());
        let needs_review = match self.active.window.is_empty() {
            true => self.common.agenda.is_crowded,
            false => self.active.status.alarm == Alarm::Far,
        };
        if needs_review {
            self.want_alarm();
        }
        self.on_arrivals(news);
    }

    #[inline(always)]
    fn on_arrivals(&mut self, news: News) {
        self.peer.congestion.on_delivered(news.delivered, &self.common.params.limits);
        self.discharge(news.delivered);
        if news.overtaken > 0 || news.found > 0 {
            self.peer.tolerance.on_overtaken(
                news.overtaken.max(u64::from(news.found > 0) * self.peer.tolerance.distance()),
            );
        }
        if self.active.status.is_blocked {
            self.schedule();
        }
    }

    pub(super) fn on_sack(&mut self, header: &extended::Header, sack: Sack<'_>) {
        self.peer.unanswered_probes = 0;
        let echo = header.echo.restore(self.ep.serial);
        let probe = self.active.status.probe.take_if(|probe| echo >= *probe);
        // The usual ack shows no gap. One behind a resent datagram shows when that has arrived.
        if sack.0.is_empty()
            && self.active.window.oldest_serial().is_none_or(|oldest| oldest > echo)
        {
            return;
        }
        let news = self.active.window.select(echo, |index| sack.has(index), 8 * sack.0.len());
        self.on_arrivals(news);
        let overtaken = Serial(
            (self.active.window.echoed().0 + 1).saturating_sub(self.peer.tolerance.distance()),
        );
        self.find_losses(overtaken.max(probe.unwrap_or_default()));
    }

    /// Resends what is in flight from before transmission `before`.
    pub(in crate::iface) fn find_losses(&mut self, before: Serial) {
        let losses = self.active.window.find_losses(before);
        if losses.lost > 0 {
            self.discharge(losses.lost);
            self.schedule();
            // What a busy peer drops says nothing about the network.
            if self.ep.credit != Credit::BUSY {
                self.peer.congestion.on_lost(self.common.ticker.now(), losses.lost, &self.peer.rtt);
                self.peer.tolerance.on_loss();
            }
        }
        if losses.suspects && self.active.status.suspects.is_none() {
            self.active.status.suspects = Some(Serial(self.active.window.echoed().0 + 1));
            let wait =
                self.peer.tolerance.wait(self.peer.rtt.least(), self.common.params.timing.jitter);
            self.common
                .agenda
                .timers
                .insert(self.common.ticker.read() + wait, Timer::Reorder(self.id));
        }
    }

    #[inline(always)]
    pub(in crate::iface) fn owe_ack(&mut self, owed: AckOwed) {
        let status = &mut self.active.status;
        status.ack = status.ack.max(owed);
        if owed > AckOwed::Soon {
            self.schedule();
        } else if !std::mem::replace(&mut status.listed.lazy_ack, true) {
            let agenda = &mut self.common.agenda;
            if agenda.lazy_acks.is_empty() {
                agenda.lazy_acks_due =
                    self.common.ticker.now() + self.common.params.timing.ack_delay;
            }
            agenda.lazy_acks.push(self.id);
        }
    }

    /// Sends the ack that is owed now, if data has not carried it.
    #[inline]
    pub fn send_owed_ack(&mut self) {
        if self.active.status.ack > AckOwed::Soon {
            self.send_ack();
        }
    }

    fn send_ack(&mut self) {
        let is_staged = if self.peer.route != RouteState::Ready {
            // The peer asks again.
            true
        } else if self.ep.is_stock() {
            let kind = if self.active.status.ack == AckOwed::Nak {
                stock::Kind::Nak
            } else {
                stock::Kind::Ack
            };
            self.send_stock_control(kind, false)
        } else {
            let header = self.header(extended::Kind::Ack, false, self.active.window.last());
            let sack = Sack::write(self.active.reorder.arrived());
            self.common.outbox.stage_control(self.ep.peer.route(), &header.to_bytes(), &sack, false)
        };
        if is_staged {
            self.active.status.ack = AckOwed::No;
            self.common.counters.acks_sent += 1;
        } else {
            self.stall();
        }
    }

    /// Asks for an ack, without data.
    pub(super) fn send_probe(&mut self) {
        self.send_probe_with(self.active.status.watchdog.probes() >= PROBES_BEFORE_ADDRESS);
    }

    /// Asks at once whether the peer's iface still knows this connection.
    pub fn challenge(&mut self) {
        // The ping is repeated until it is answered, and an extended one needs no buffer.
        let _ = self.ping();
        self.send_probe_with(true);
    }

    fn send_probe_with(&mut self, has_address: bool) {
        if self.peer.route != RouteState::Ready {
            return;
        }
        self.common.counters.probes_sent += 1;
        self.active.status.unasked = 0;
        if self.ep.is_stock() {
            self.send_stock_control(stock::Kind::Ack, true);
            return;
        }
        self.ep.serial.advance();
        let header = self.header(extended::Kind::Probe, true, self.active.window.last());
        let address = ReturnAddress {
            iface: self.common.params.link.address,
            path: self.peer.path,
            ep: self.id,
        };
        let body = if has_address { address.to_bytes() } else { Default::default() };
        self.common.outbox.stage_control(self.ep.peer.route(), &header.to_bytes(), &body, false);
    }
}
