//! The memory that peers can make an iface spend, and the credit that keeps them within it.

use ucs_util::Pool;

use super::keep::{Keeper, Spares};
use super::peer::{Peer, PeerId};
use crate::settings::Settings;
use crate::wire::extended::MAX_SPAN;
use crate::wire::number::{Credit, EpId};

/// Credit is overcommitted rather than refused, so that any number of senders make progress.
/// With less, a sender would take itself for too small to be the cause of a queue.
const LEAST_CREDIT: usize = 4;

pub(super) struct Intake {
    pub pool: Pool,
    pub keeper: Keeper,
    pub spares: Spares,
    /// The datagrams that each sending peer may have under way, and the same as credit.
    share: usize,
    credit: Credit,
    /// Whether the application is too far behind to be given more messages.
    pub is_full: bool,
    /// Whether memory has come free since busy endpoints last tried.
    pub has_relief: bool,
    /// Bytes that wait for a progress call, and for the asynchronous handler.
    pub deferred: usize,
    pub deferred_async: usize,
    pub reorder: usize,
    pub reassembly: usize,
    /// Answers to peers that wait to be sent.
    pub replies: usize,
    /// Has been refused reassembly space, and gets the next, so that small messages cannot starve it.
    next_to_assemble: Option<EpId>,
    senders: usize,
    joined: [u8; 256],
    capacity: usize,
    max_deferred: usize,
    max_kept: usize,
    max_reorder: usize,
    max_reassembly: usize,
    max_replies: usize,
}

impl Intake {
    pub fn new(pool: Pool, capacity: usize, settings: &Settings) -> Self {
        let mut intake = Self {
            pool,
            keeper: Keeper::default(),
            spares: Spares::default(),
            share: 0,
            credit: Credit::BUSY,
            is_full: false,
            has_relief: false,
            deferred: 0,
            deferred_async: 0,
            reorder: 0,
            reassembly: 0,
            replies: 0,
            next_to_assemble: None,
            senders: 0,
            joined: [0; _],
            capacity,
            max_deferred: settings.max_deferred,
            max_kept: settings.max_kept,
            max_reorder: settings.max_reorder,
            max_reassembly: settings.max_reassembly,
            max_replies: settings.max_replies,
        };
        intake.review();
        intake.set_capacity(capacity);
        intake
    }

    /// Looks at what the application has been given and has given back.
    pub fn review(&mut self) {
        let is_full = self.deferred + self.deferred_async >= self.max_deferred
            || self.keeper.kept() >= self.max_kept;
        self.has_relief |= self.is_full && !is_full;
        self.is_full = is_full;
        self.review_sharing();
    }

    /// Half the pool stays free for receiving, even if all that is out of it now were shared.
    #[inline]
    pub fn review_sharing(&mut self) {
        self.keeper.may_share = self.pool.in_use() < self.pool.limits().max / 2;
    }

    /// Sets how many datagrams the link can hold.
    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        // The rest is for acks, and for senders that have yet to hear of their smaller share.
        self.share = (capacity - capacity / 4) / self.senders.max(1);
        self.credit = self.split_share(1);
    }

    /// Peers share the link equally, and the sending endpoints of `peer` share its part.
    #[inline(always)]
    pub fn credit(&self, peer: &Peer) -> Credit {
        if peer.senders <= 1 { self.credit } else { self.split_share(peer.senders) }
    }

    #[inline(never)]
    fn split_share(&self, eps: u32) -> Credit {
        Credit::at_most((self.share / eps as usize).clamp(LEAST_CREDIT, MAX_SPAN))
    }

    /// An endpoint of `peer` has begun or ceased to send.
    pub fn count_sender(&mut self, peer: &mut Peer, joined: bool) {
        self.senders -= usize::from(peer.senders > 0);
        peer.senders = if joined { peer.senders + 1 } else { peer.senders - 1 };
        self.senders += usize::from(peer.senders > 0);
        self.set_capacity(self.capacity);
    }

    /// A wrapping count of the endpoints of `peer` that have begun to send. A peer has no byte to
    /// spare for it, and sharing one with others only makes us more patient.
    #[inline]
    pub fn joined(&mut self, peer: PeerId) -> &mut u8 {
        &mut self.joined[usize::from(peer.route().0 as u8)]
    }

    /// Whether the credit of all would stay the same with one sender less at `peer`.
    pub fn has_sender_to_spare(&self, peer: &Peer) -> bool {
        peer.senders as usize > (self.share / LEAST_CREDIT).max(1)
    }

    pub fn grant_reorder(&mut self, bytes: usize) -> bool {
        let fits = self.reorder + bytes <= self.max_reorder;
        self.reorder += if fits { bytes } else { 0 };
        fits
    }

    /// Space is granted for a whole message, and one may always proceed, so none waits for ever.
    pub fn grant_reassembly(&mut self, ep: EpId, bytes: usize) -> bool {
        let has_turn = *self.next_to_assemble.get_or_insert(ep) == ep;
        let granted =
            has_turn && (self.reassembly == 0 || self.reassembly + bytes <= self.max_reassembly);
        if granted {
            self.reassembly += bytes;
            self.leave_line(ep);
        }
        granted
    }

    pub fn release_reassembly(&mut self, bytes: usize) {
        self.reassembly -= bytes;
        self.has_relief = true;
    }

    pub fn owes_too_many_replies(&self) -> bool {
        self.replies >= self.max_replies
    }

    /// If so, all other large messages wait for its sender, which must be watched.
    pub fn is_next_in_line(&self, ep: EpId) -> bool {
        self.next_to_assemble == Some(ep)
    }

    pub fn leave_line(&mut self, ep: EpId) {
        self.has_relief |= self.next_to_assemble.take_if(|next| *next == ep).is_some();
    }
}
