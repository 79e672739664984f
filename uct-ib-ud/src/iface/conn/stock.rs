//! What exists for UCX's sake: negative acks, going back, and a sequenced connect reply.

use super::Conn;
use super::receive::Datagram;
use super::records::Taken;
use crate::iface::active::AckOwed;
use crate::iface::packer::Body;
use crate::wire::handshake::Crep;
use crate::wire::number::{Seq, Serial};
use crate::wire::stock::{Header, KEEPALIVE_BODY, Kind};

impl Conn<'_> {
    #[inline(always)]
    pub(super) fn on_stock_ack(&mut self, header: &Header) {
        let acked = self.active.window.acked();
        let ack = header.ack.restore(acked);
        if ack > acked && ack <= self.active.window.last() {
            if let Some(timed) = self.active.status.timed.filter(|timed| ack >= timed.seq) {
                // UCX does not say that it was not polling, but then its ack is very late.
                let is_late =
                    self.common.ticker.now() - timed.sent > self.common.params.timing.tick / 16;
                self.again().sample(timed, is_late);
            }
            self.acknowledge(ack);
        } else if self.active.window.is_empty() {
            self.active.status.watchdog.on_alive();
        }
        if header.kind == Kind::Nak && ack == self.active.window.acked() {
            self.again().go_back();
        }
    }

    #[inline(always)]
    pub fn on_stock(&mut self, header: &Header, datagram: Datagram<'_>) {
        self.on_stock_ack(header);

        let distance = header.psn.restore(self.ep.head) - self.ep.head;
        // Two ends that answered each NAK with a NAK would never stop.
        if distance > 1 && (header.kind != Kind::Nak || header.ack_request) {
            self.owe_ack(AckOwed::Nak);
        } else if header.ack_request || header.kind == Kind::Control {
            self.owe_ack(AckOwed::Now);
        }
        let drops = &mut self.common.counters.drops;
        match (header.kind, distance) {
            (Kind::Ack | Kind::Nak, _) => {}
            (_, 0) => drops.duplicate += 1,
            (_, 2..) => drops.out_of_order += 1,
            // A put names a raw address and has no key. Unacknowledged, it fails at its sender.
            (Kind::Put, _) if datagram.body.len() != KEEPALIVE_BODY.len() => drops.malformed += 1,
            (Kind::Put | Kind::Control, _) => self.ep.head = self.ep.head + 1,
            (Kind::Message(id), _) => {
                self.note_arrival();
                match self.deliver(id, 1, datagram.body, 0..datagram.body.len(), datagram.origin())
                {
                    Taken::Wholly => {
                        self.ep.head = self.ep.head + 1;
                        // UCX waits a whole tick before it asks, and any ack opens its window.
                        self.owe_ack(AckOwed::Soon);
                    }
                    // This dialect cannot say busy, so to the sender it is a loss.
                    Taken::Partly => self.common.counters.busy += 1,
                }
            }
        }
    }

    /// The peer keeps nothing beyond a gap, so everything after its ack is sent again.
    pub(super) fn go_back(&mut self) {
        let acked = self.active.window.acked();
        if self.active.window.is_empty()
            || self.active.status.went_back.replace(acked) == Some(acked)
        {
            return;
        }
        let lost = self.active.window.find_losses(Serial(u64::MAX)).lost;
        self.peer.congestion.on_go_back(self.common.ticker.now(), &self.peer.rtt);
        self.discharge(lost);
        self.schedule();
    }

    /// Puts our connect reply in the window, where it is sent like a lost datagram.
    pub fn queue_stock_reply(&mut self) {
        self.active.window.push(Body::bare(Kind::Control), self.ep.serial.advance());
        self.active.window.find_losses(Serial(u64::MAX));
        self.schedule();
        self.want_alarm();
    }

    pub(super) fn send_stock_reply(&mut self, seq: Seq) {
        let header = self.ep.stock_header(Kind::Control, true, seq).to_bytes();
        let reply = Crep { ep: self.id, offer: None }.to_bytes();
        self.common.outbox.stage_control(self.ep.peer.route(), &header, &reply, true);
    }

    pub(super) fn send_stock_control(&mut self, kind: Kind, ask: bool) -> bool {
        // The number of the next datagram to leave, or the peer would see a gap that is none.
        let seq = self.active.window.next_lost().unwrap_or(self.active.window.last() + 1);
        let wakes = ask
            && self.active.status.watchdog.silence() >= self.common.params.settings.min_poke_time;
        let header = self.ep.stock_header(kind, ask, seq).to_bytes();
        self.common.outbox.stage_control(self.ep.peer.route(), &header, &[], wakes)
    }
}
