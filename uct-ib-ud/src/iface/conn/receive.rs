//! Puts an extended peer's datagrams in order.

use ucs_util::Skb;

use uct_core::{Buf, Failure};

use super::Conn;
use super::records::{Origin, Taken};
use crate::iface::active::AckOwed;
use crate::iface::endpoint::Parting;
use crate::iface::keep::{Backing, OVERHEAD};
use crate::iface::peer::RouteState;
use crate::wire::extended::{self, Flags, Header, Kind, MAX_SPAN, Sack};

/// What each place in the reorder buffer costs, filled or not.
pub(super) const SLOT_COST: usize = size_of::<Option<Buf>>();

/// What follows the header of a datagram that has just arrived.
#[derive(Clone, Copy)]
pub(in crate::iface) struct Datagram<'a> {
    pub body: &'a [u8],
    pub skb: &'a Skb,
    /// The skb's place among those that have just arrived.
    pub buffer: u32,
}

impl Datagram<'_> {
    #[inline(always)]
    pub(super) fn origin(&self) -> Origin<'static> {
        Origin::Arrival {
            buffer: self.buffer,
            offset: self.body.as_ptr().addr() - self.skb.as_ptr().addr(),
        }
    }
}

impl Conn<'_> {
    #[inline(always)]
    pub fn on_data(&mut self, header: &Header, datagram: Datagram<'_>) -> Result<(), Failure> {
        self.on_header(header);
        self.ep.echo = header.serial;
        self.note_arrival();
        let distance = header.seq.restore(self.ep.head) - self.ep.head;
        if distance != 1 || self.active.status.is_stuck || !self.active.reorder.is_empty() {
            return self.again().on_irregular_data(distance, datagram);
        }
        self.owe_ack(if header.flags.has(Flags::ACK_REQUEST) {
            AckOwed::Now
        } else {
            AckOwed::Soon
        });
        if self.take_in(datagram.body, datagram.origin())? == Taken::Partly {
            self.again().store(0, datagram);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn note_arrival(&mut self) {
        self.active.status.was_used = true;
        if !std::mem::replace(&mut self.active.status.is_receiving, true) {
            self.common.intake.count_sender(self.peer, true);
            let joined = self.common.intake.joined(self.ep.peer);
            *joined = joined.wrapping_add(1);
            self.active.status.senders_seen = *joined;
            self.want_alarm();
        }
    }

    /// `distance` is how far the datagram is beyond the last one taken in.
    #[inline(never)]
    fn on_irregular_data(
        &mut self,
        distance: usize,
        datagram: Datagram<'_>,
    ) -> Result<(), Failure> {
        self.owe_ack(AckOwed::Now);
        if distance == 0 || self.active.reorder.has(distance - 1) {
            self.common.counters.drops.duplicate += 1;
            self.active.status.saw_duplicate = true;
        } else if distance > 1
            || self.active.status.is_stuck
            || self.take_in(datagram.body, datagram.origin())? == Taken::Partly
        {
            self.store(distance - 1, datagram);
        } else {
            self.take_in_stored()?;
        }
        Ok(())
    }

    #[cold]
    fn store(&mut self, slot: usize, datagram: Datagram<'_>) {
        let intake = &mut self.common.intake;
        let new_slots = (slot + 1).saturating_sub(self.active.reorder.span());
        if slot < MAX_SPAN
            && intake.grant_reorder(datagram.body.len() + OVERHEAD + new_slots * SLOT_COST)
        {
            self.active.reorder.insert(
                slot,
                Backing::Skb(datagram.skb).detach(datagram.body, intake.keeper.may_share),
            );
        } else {
            self.common.counters.drops.out_of_order += 1;
        }
    }

    fn take_in_stored(&mut self) -> Result<(), Failure> {
        while let Some(stored) = self.active.reorder.take_next() {
            let cost = stored.len() + OVERHEAD;
            let taken = self.take_in(&stored, Origin::Stored(&stored));
            if taken == Ok(Taken::Partly) {
                self.active.reorder.insert(0, stored);
                break;
            }
            self.common.intake.reorder -= cost;
            taken?;
        }
        self.active.reorder.shrink();
        Ok(())
    }

    /// What the endpoint is stuck on, if anything, is tried again by the end of a progress call.
    pub fn ask_for_relief(&mut self) {
        if self.active.status.is_stuck {
            self.common.agenda.relieved.push(self.id);
        }
    }

    /// Tries again what was refused for want of memory, and lets the sender go on.
    pub fn relieve(&mut self) -> Result<(), Failure> {
        if !std::mem::take(&mut self.active.status.is_stuck) {
            return Ok(());
        }
        let (ack, head) = (self.active.status.ack, self.ep.head);
        self.take_in_stored()?;
        if self.active.status.is_stuck && self.ep.head == head {
            // The sender knows all this.
            self.active.status.ack = ack;
        } else {
            self.owe_ack(AckOwed::Now);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_ack(&mut self, header: &Header, body: &[u8]) {
        if self.on_header(header) {
            self.again().on_sack(header, Sack(body));
        }
    }

    pub fn on_control(&mut self, header: &Header, body: &[u8]) {
        if header.kind == Kind::Ack {
            return self.on_ack(header, body);
        }
        self.on_header(header);
        match (header.kind, body) {
            (Kind::Probe, _) => {
                self.ep.echo = header.serial;
                self.owe_ack(AckOwed::Now);
                if self.ep.parting == Parting::Delivered {
                    self.confirm_crossed_close();
                }
            }
            (Kind::MtuProbe, _) => {
                let size = (extended::HEADER_LEN + body.len()) as u16;
                self.send_control(Kind::MtuAck, &size.to_le_bytes());
            }
            (Kind::MtuAck, &[low, high]) => {
                self.peer.mtu =
                    self.peer.mtu.max(u16::from_le_bytes([low, high]).min(self.peer.max_mtu));
            }
            _ => {}
        }
    }

    /// When both ends close at once, each confirms only after the other has its own close.
    pub fn confirm_crossed_close(&mut self) {
        if self.active.is_flushed() {
            self.send_control(Kind::Closed, &[]);
        }
    }

    fn send_control(&mut self, kind: Kind, body: &[u8]) {
        if self.peer.route != RouteState::Ready {
            // The peer asks again.
            return;
        }
        let header = self.header(kind, false, self.active.window.last());
        self.common.outbox.stage_control(self.ep.peer.route(), &header.to_bytes(), body, false);
    }
}
