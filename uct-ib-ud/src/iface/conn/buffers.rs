//! Where an endpoint gets a send buffer, and how it waits for one.

use ucs_util::Skb;

use super::{Blocked, Conn};
use crate::wire::record::Record;

impl Conn<'_> {
    #[inline(always)]
    pub(super) fn is_one_too_many(&self) -> bool {
        !self.active.packer.is_open() && self.common.agenda.is_line_full(self.peer)
    }

    #[inline(always)]
    pub(super) fn take_buffer(&mut self) -> Result<Skb, Blocked> {
        self.common.outbox.take_for(self.peer).ok_or_else(|| self.again().wait_for_buffer())
    }

    /// Whether [`take_buffer`](Self::take_buffer) would succeed.
    pub(super) fn may_take_buffer(&mut self) -> bool {
        self.common.outbox.is_within_share(self.peer) && self.common.outbox.pool.has_free()
    }

    #[cold]
    pub(super) fn wait_for_buffer(&mut self) -> Blocked {
        if self.common.outbox.is_within_share(self.peer) {
            return self.stall();
        }
        if !std::mem::replace(&mut self.active.status.listed.rationed, true) {
            self.common.agenda.rationed.push_back((self.ep.peer, self.id));
        }
        self.active.status.is_blocked = true;
        Blocked
    }

    /// For what the peer never refuses, such as a reply or the rest of a transfer that it has
    /// accepted. What holds the other buffers may be waiting for just that. True if it took one.
    pub(super) fn take_last_resort(&mut self, record: &Record) -> Result<bool, Blocked> {
        let is_starved = !record.may_be_refused()
            && self.active.window.is_empty()
            && !self.active.packer.is_open()
            && !self.active.packer.has_buffer()
            && !self.may_take_buffer();
        if is_starved {
            let skb = self.common.outbox.take_last_resort(self.peer).ok_or_else(|| self.stall())?;
            self.active.packer.start(Some(skb), self.capacity());
        }
        Ok(is_starved)
    }
}
