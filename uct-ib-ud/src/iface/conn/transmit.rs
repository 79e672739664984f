//! When a datagram may leave, and the header that it leaves with.

use super::{Blocked, Conn};
use crate::iface::active::{AckOwed, Alarm, Timed};
use crate::iface::agenda::Timer;
use crate::iface::endpoint::{Marks, State};
use crate::iface::packer::Body;
use crate::iface::peer::{RouteState, Waiter};
use crate::wire::extended::{self, Flags};
use crate::wire::handshake::{Crep, Creq};
use crate::wire::number::{Credit, EpId, Psn, Seq, Tag};
use crate::wire::stock;

/// The most datagrams that pass without a request for an ack.
const ACK_INTERVAL: u32 = 32;
/// What paths of 1400 (tunnels), 1450 (VXLAN) and 1500 bytes leave us, over IPv6 and IPv4, and what
/// one of 4200 does.
const COMMON_MTUS: [u16; 7] = [1344, 1364, 1394, 1414, 1444, 1464, 4096];
/// Light traffic asks for no acks, but its round trip must still be followed.
const LONGEST_SAMPLE_GAP_NS: u64 = 250_000;
const MTU_PROBE_ROUNDS: u8 = 3;

impl Conn<'_> {
    /// Sends what may be sent. Unless `release`, a datagram with room left stays open.
    pub fn pump(&mut self, release: bool) {
        self.active.status.is_blocked = false;
        let outcome = match self.ep.state {
            State::Requesting if self.active.status.handshake_due => self.send_request(),
            State::Answering if self.active.status.handshake_due => self.send_answer(),
            state if state.is_linked() => self.send_all(release),
            _ => Ok(()),
        };
        if outcome.is_ok() && self.ep.marks.has(Marks::HAS_PENDING) && self.is_writable() {
            self.common.agenda.pending.schedule(self.ep.handle);
        }
    }

    /// Starts the handshake, or starts it again.
    pub fn request(&mut self) {
        self.ep.marks.set(Marks::UNSTARTED, false);
        self.active.status.handshake_due = true;
        self.active.status.watchdog.on_progress();
        self.want_alarm();
        self.pump(true);
    }

    fn send_all(&mut self, release: bool) -> Result<(), Blocked> {
        if self.active.window.has_lost() {
            self.resend_lost()?;
        }
        if !self.active.jobs.is_empty() || !self.active.replies.is_empty() {
            self.run_jobs()?;
        }
        if self.active.packer.is_open() {
            if release {
                return self.transmit();
            }
            self.schedule();
        }
        Ok(())
    }

    /// Whether the endpoint's own window and its peer's credit admit datagram `seq`.
    #[inline(always)]
    fn admit(&mut self, seq: Seq) -> Result<(), Blocked> {
        let window = &self.active.window;
        let span = self.ep.credit.datagrams().min(self.common.params.limits.max_window as usize);
        // An endpoint whose datagrams were written off the peer's window is still bound by it.
        let written_off = window.in_flight() > self.active.status.charged;
        if seq - window.acked() > span
            || (written_off && window.in_flight() >= self.peer.congestion.window())
        {
            return Err(self.again().block());
        }
        self.take_turn()
    }

    /// Whether the peer's window and the link admit one more datagram, which is then counted.
    #[inline(always)]
    fn take_turn(&mut self) -> Result<(), Blocked> {
        let has_turn = self.peer.waiting.is_empty() || self.common.agenda.quantum > 0;
        let has_room = match self.active.status.charged {
            0 => self.peer.has_room(&self.common.params),
            _ => self.peer.congestion.has_room(),
        };
        if !(has_turn && has_room && self.peer.route == RouteState::Ready) {
            return Err(self.again().wait_at_peer());
        }
        if !self.common.outbox.make_room() {
            return Err(self.again().stall());
        }
        self.common.agenda.quantum = self.common.agenda.quantum.saturating_sub(1);
        self.charge();
        Ok(())
    }

    #[inline(always)]
    pub(super) fn charge(&mut self) {
        self.peer.congestion.on_sent();
        self.peer.flying += u16::from(self.active.status.charged == 0);
        self.active.status.charged += 1;
    }

    #[cold]
    fn block(&mut self) -> Blocked {
        if !std::mem::replace(&mut self.active.status.is_blocked, true)
            && self.active.status.alarm == Alarm::Far
            // Each answer to a probe leads here, and must not undo the backoff.
            && self.active.status.watchdog.probes() == 0
        {
            self.want_alarm();
        }
        Blocked
    }

    #[cold]
    pub(super) fn wait_at_peer(&mut self) -> Blocked {
        if !std::mem::replace(&mut self.active.status.listed.at_peer, true) {
            self.peer.waiting.push_back(Waiter::Ep(self.id));
        }
        if self.active.window.has_lost()
            && !std::mem::replace(&mut self.active.status.listed.resend, true)
        {
            self.peer.waiting.push_front(Waiter::Resend(self.id));
        }
        self.active.status.is_blocked = true;
        Blocked
    }

    /// Waits for the link, or for a send buffer.
    #[cold]
    pub(super) fn stall(&mut self) -> Blocked {
        if !std::mem::replace(&mut self.active.status.listed.stalled, true) {
            self.common.agenda.stalled.push_back(self.id);
        }
        self.active.status.is_blocked = true;
        Blocked
    }

    /// Seals the open datagram and stages it.
    #[inline(never)]
    pub(super) fn transmit(&mut self) -> Result<(), Blocked> {
        self.again().transmit_inline()
    }

    #[inline(always)]
    fn transmit_inline(&mut self) -> Result<(), Blocked> {
        let seq = self.active.window.last() + 1;
        self.admit(seq)?;
        self.common.agenda.rotation.on_datagram(self.id);
        let ask = self.active.packer.is_urgent || self.should_ask(seq);
        let body = self.active.packer.seal();
        self.ep.serial.advance();
        self.note_transmission(seq, ask);
        let route = self.ep.peer.route();
        if self.ep.is_stock() {
            let header = self.ep.stock_header(body.kind, ask, seq);
            self.common.outbox.stage(route, header.to_bytes(), &body, false);
        } else {
            let header = self.header(extended::Kind::Data, ask, seq);
            self.common.outbox.stage(route, header.to_bytes(), &body, false);
            if self.peer.mtu < self.peer.max_mtu
                && self.peer.mtu_probes < MTU_PROBE_ROUNDS
                && 2 * body.total_len() > self.peer.mtu.into()
            {
                self.again().probe_mtu();
            }
        }
        self.await_ack(body);
        Ok(())
    }

    /// Puts the datagram that has just been staged in the window.
    #[inline(always)]
    pub(super) fn await_ack(&mut self, body: Body) {
        if self.active.window.is_empty() {
            self.active.status.watchdog.on_progress();
            if self.active.status.alarm == Alarm::Far {
                self.want_alarm();
            }
        }
        self.active.window.push(body, self.ep.serial);
    }

    /// Asks for acks often enough that no window closes for want of one.
    #[inline(always)]
    fn should_ask(&self, seq: Seq) -> bool {
        let (congestion, status) = (&self.peer.congestion, &self.active.status);
        let window = congestion.window().min(self.ep.credit.datagrams() as u32);
        let span = (seq - self.active.window.acked()) as u32;
        // Endpoints that share a window may each send too little to reach an interval.
        let others = congestion.in_flight() - status.charged;
        (status.unasked + 1).min(span) >= (window / 4).min(ACK_INTERVAL)
            || span >= window
            || !congestion.has_room()
            || 4 * others >= window
            || self.peer.flying > self.common.params.most_flying / 2
            || self.is_sample_overdue()
    }

    #[inline(always)]
    pub(super) fn is_sample_overdue(&self) -> bool {
        self.common.ticker.now().0 >= self.peer.next_sample.0 + LONGEST_SAMPLE_GAP_NS
            || !self.peer.rtt.is_known()
    }

    #[inline(always)]
    pub(super) fn note_transmission(&mut self, seq: Seq, ask: bool) {
        let status = &mut self.active.status;
        status.unasked = if ask { 0 } else { status.unasked + 1 };
        status.was_used = true;
        // The header carries our ack, but says nothing of gaps.
        if status.ack != AckOwed::Nak && self.active.reorder.is_empty() {
            status.ack = AckOwed::No;
        }
        if ask && status.timed.is_none() && self.common.ticker.now() >= self.peer.next_sample {
            self.again().start_timing(seq);
        }
    }

    #[cold]
    pub(super) fn start_timing(&mut self, seq: Seq) {
        let sent = self.common.ticker.read();
        self.active.status.timed = Some(Timed { serial: self.ep.serial, seq, sent });
        self.peer.next_sample = sent + self.common.params.timing.jitter / 2;
    }

    #[inline(always)]
    pub(super) fn header(&mut self, kind: extended::Kind, ask: bool, seq: Seq) -> extended::Header {
        let status = &mut self.active.status;
        let flags = Flags::default()
            .with(Flags::ACK_REQUEST, ask)
            .with(Flags::LATE, self.common.is_late)
            .with(Flags::DUPLICATE, std::mem::take(&mut status.saw_duplicate));
        let credit =
            if status.is_stuck { Credit::BUSY } else { self.common.intake.credit(self.peer) };
        self.ep.extended_header(kind, flags, seq, credit)
    }

    #[cold]
    pub fn resend_lost(&mut self) -> Result<(), Blocked> {
        while let Some(seq) = self.active.window.next_lost() {
            self.resend(seq)?;
        }
        Ok(())
    }

    fn resend(&mut self, seq: Seq) -> Result<(), Blocked> {
        self.admit(seq)?;
        let serial = self.ep.serial.advance();
        self.active.status.has_resent = true;
        let (status, tick) = (&self.active.status, self.common.params.timing.tick);
        if status.charged == 1 && status.watchdog.silence() >= tick {
            let at = self.common.ticker.read() + tick;
            self.common.agenda.timers.insert(at, Timer::WriteOff(self.id));
        }
        self.note_transmission(seq, true);
        let route = self.ep.peer.route();
        if !self.ep.is_stock() {
            let header = self.header(extended::Kind::Data, true, seq);
            let body = self.active.window.resend(seq, serial);
            self.common.outbox.stage(route, header.to_bytes(), body, false);
            self.common.counters.resends += 1;
            return Ok(());
        }
        // A stock ack does not say which transmission it answers.
        self.active.status.timed = None;
        let body = self.active.window.resend(seq, serial);
        if body.kind == stock::Kind::Control {
            self.send_stock_reply(seq);
        } else {
            let header = self.ep.stock_header(body.kind, true, seq);
            self.common.outbox.stage(route, header.to_bytes(), body, true);
            self.common.counters.resends += 1;
        }
        Ok(())
    }

    /// Sends datagrams of each size that the path may carry. The peer reports those that arrive.
    #[cold]
    fn probe_mtu(&mut self) {
        // Rounds are spaced by traffic, so that one burst of loss does not take them all.
        if self.peer.mtu_probes > 0 && !self.ep.serial.0.is_multiple_of(64) {
            return;
        }
        let header =
            self.header(extended::Kind::MtuProbe, false, self.active.window.last()).to_bytes();
        let unknown = self.peer.mtu + 1..=self.peer.max_mtu;
        for size in
            COMMON_MTUS.into_iter().chain([self.peer.max_mtu]).filter(|size| unknown.contains(size))
        {
            self.common.outbox.stage_padded(self.ep.peer.route(), &header, size);
        }
        self.peer.mtu_probes += 1;
    }

    #[cold]
    fn send_request(&mut self) -> Result<(), Blocked> {
        self.take_turn()?;
        let params = &self.common.params;
        let request = Creq {
            iface: params.link.address,
            ep: self.id,
            conn_sn: self.ep.conn_sn,
            path: self.peer.path,
            offer: (!self.ep.is_stock()).then(|| params.offer(self.ep.local_tag, Tag::default())),
        };
        let header = stock::Header {
            to: EpId::NONE,
            kind: stock::Kind::Control,
            ack_request: false,
            psn: Psn(1),
            ack: Psn(0),
        };
        self.common.outbox.stage_control(
            self.ep.peer.route(),
            &header.to_bytes(),
            &request.to_bytes(),
            true,
        );
        self.active.status.handshake_due = false;
        self.active.status.timed = None;
        // The next alarm may be a second away, and requests that the peer drops would hold its window.
        if self.active.status.watchdog.silence() >= self.common.params.timing.tick {
            self.discharge(u32::MAX);
        }
        if !self.ep.marks.has(Marks::KNOWN) && self.common.ticker.now() >= self.peer.next_sample {
            self.start_timing(Seq::default());
        }
        self.ep.marks.set(Marks::KNOWN, true);
        Ok(())
    }

    #[cold]
    fn send_answer(&mut self) -> Result<(), Blocked> {
        if self.peer.route != RouteState::Ready {
            return Err(self.again().wait_at_peer());
        }
        if !self.common.outbox.make_room() {
            return Err(self.again().stall());
        }
        self.active.status.handshake_due = false;
        self.send_extended_reply(self.ep.remote_id, self.ep.remote_tag);
        Ok(())
    }

    /// Tells endpoint `to`, whose request had tag `echo`, that this one speaks the extended dialect.
    pub fn send_extended_reply(&mut self, to: EpId, echo: Tag) {
        let reply =
            Crep { ep: self.id, offer: Some(self.common.params.offer(self.ep.local_tag, echo)) };
        let header = stock::Header {
            to,
            kind: stock::Kind::Control,
            ack_request: true,
            psn: Psn(1),
            ack: Psn(1),
        };
        self.ep.marks.set(Marks::KNOWN, true);
        if self.peer.route == RouteState::Ready {
            self.common.outbox.stage_control(
                self.ep.peer.route(),
                &header.to_bytes(),
                &reply.to_bytes(),
                true,
            );
        }
    }
}
