//! Short cuts for a lone message, which is what latency is made of.
//!
//! Each first checks that the general path would have no decision to make. Then it does the one
//! thing that somebody is waiting for, and leaves the bookkeeping until after.

use super::Conn;
use crate::iface::active::AckOwed;
use crate::iface::endpoint::{Marks, Owner};

use crate::iface::packer::Body;
use crate::link::Source;
use crate::wire::extended;
use crate::wire::number::AmId;
use crate::wire::packet::Packet;
use crate::wire::record::Record;
use crate::wire::stock;

/// With windows this wide, a second datagram in flight need not ask for an ack.
const AMPLE: u32 = 12;

impl Conn<'_> {
    /// Whether `len` bytes of data after a `head` would leave at once and alone, asking for no ack.
    #[inline(always)]
    pub fn is_unhindered(&self, head: usize, len: usize) -> bool {
        let (active, peer, common) = (&*self.active, &*self.peer, &*self.common);
        len <= common.params.settings.max_message_size.min(peer.max_message as usize)
            && extended::HEADER_LEN + head + len <= peer.mtu.into()
            && self.is_clear()
            && self.ep.owner != Owner::Nobody
            && self.ep.marks.has(Marks::CONFIRMED)
            && !self.ep.marks.has(Marks::HAS_PENDING)
            && !active.packer.is_open()
            && !active.window.has_lost()
            && active.window.len() <= 1
            && u32::from(self.ep.credit.0) >= AMPLE
            && peer.congestion.in_flight() <= 1
            && peer.congestion.window() >= AMPLE
            && peer.waiting.is_empty()
            && !self.is_sample_overdue()
            && common.hold.allows_another()
            && common.outbox.is_empty()
            && common.outbox.pool.has_ready()
            && common.outbox.is_within_share(peer)
    }

    /// Sends `record`, and the `len` bytes that `fill` writes. To a stock peer it is a run of one.
    #[inline(always)]
    pub fn send_at_once(&mut self, record: &Record, len: usize, fill: impl FnOnce(&mut [u8])) {
        let (seq, route) = (self.active.window.last() + 1, self.ep.peer.route());
        let body = match *record {
            Record::Run { id, .. } if self.ep.is_stock() => {
                let kind = stock::Kind::Message(id);
                let header = self.ep.stock_header(kind, false, seq).to_bytes();
                Body { kind, ..self.common.outbox.send_alone(route, header, len, fill) }
            }
            _ => {
                let serial = self.ep.serial.next().short();
                let header =
                    extended::Header { serial, ..self.header(extended::Kind::Data, false, seq) };
                let head = record.head_len();
                self.common.outbox.send_alone(
                    route,
                    header.to_bytes(),
                    head + len,
                    #[inline(always)]
                    |out| {
                        record.write(len, out);
                        fill(&mut out[head..]);
                    },
                )
            }
        };
        self.ep.serial.advance();
        self.peer.buffers += 1;
        self.charge();
        self.note_transmission(seq, false);
        self.await_ack(body);
    }

    /// Answers the last record of the datagram that is being taken in, and acknowledges that.
    #[inline(always)]
    pub(super) fn reply_at_once(&mut self, record: &Record) {
        let head = self.ep.head;
        self.ep.head = head + 1;
        self.send_at_once(record, 0, |_| ());
        self.ep.head = head;
    }

    /// Whether the next message may go straight to the handler, with its ack still unread.
    #[inline(always)]
    fn takes_lone(&self, id: AmId) -> bool {
        !self.refuses_messages()
            && !self.is_async(id)
            && self.active.status.timed.is_none()
            && self.active.unacked.is_empty()
    }

    /// Accepts a datagram that is the next in order and holds just one message.
    #[inline(always)]
    pub fn take_lone<'a>(
        &mut self,
        header: &extended::Header,
        body: &'a [u8],
    ) -> Option<(AmId, &'a [u8])> {
        let (id, data) = Record::parse_lone_message(body)?;
        let next = self.ep.head + 1;
        let is_plain = header.kind == extended::Kind::Data
            && self.ep.expects(header)
            && header.seq == next.wide()
            && self.takes_lone(id)
            && self.active.reorder.is_empty()
            && self.active.assembly.is_none()
            && !self.active.status.is_stuck;
        is_plain.then(|| {
            (self.ep.head, self.ep.echo) = (next, header.serial);
            self.active.status.ack = self.active.status.ack.max(AckOwed::Soon);
            (id, data)
        })
    }

    #[inline(always)]
    pub fn take_lone_stock(&mut self, header: &stock::Header, source: Source) -> Option<AmId> {
        let stock::Kind::Message(id) = header.kind else { return None };
        let next = self.ep.head + 1;
        let is_plain = self.ep.is_stock()
            && self.ep.is_established()
            && header.psn == next.psn()
            && source.may_be(self.peer.source)
            && self.takes_lone(id);
        is_plain.then(|| {
            self.ep.head = next;
            self.active.status.ack = self.active.status.ack.max(AckOwed::Soon);
            id
        })
    }

    /// The rest of what the general path does with the header of such a message.
    #[inline(always)]
    pub fn account_for(&mut self, packet: Packet) {
        match packet {
            Packet::Extended(header) => _ = self.on_header(&header),
            Packet::Stock(header) => self.on_stock_ack(&header),
            Packet::Request => return,
        }
        self.note_arrival();
        // Unless the handler's reply has carried it.
        if self.active.status.ack != AckOwed::No {
            self.owe_ack(if packet.asks_for_ack() { AckOwed::Now } else { AckOwed::Soon });
        }
    }
}
