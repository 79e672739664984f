//! The lists of what needs attention, so that no call has to look at every endpoint.
//!
//! An entry may outlive its endpoint. Attention that is not needed does no harm.

use std::collections::VecDeque;

use ucs_util::{Arbiter, Time, TimerWheel};

use super::endpoint::{EpCore, Marks};
use super::event::{Ep, Token};
use super::peer::{Peer, PeerId};
use crate::proto::rotation::{LONG_LINE, Rotation};
use crate::wire::number::EpId;

#[derive(Clone, Copy, Debug)]
pub(super) enum Timer {
    /// An active endpoint's own, which counts only if it is the one last set.
    Alarm(EpId),
    Reorder(EpId),
    /// Takes a resend out of the congestion window, as the alarm would if it had not backed off.
    WriteOff(EpId),
    CloseDeadline(EpId),
    /// Tells the peer again that the endpoint has ended.
    Farewell {
        id: EpId,
        generation: u32,
        round: u8,
    },
    /// Lets further endpoints tell the peer for the first time.
    Farewells(PeerId),
    /// Frees an id that a peer may know.
    Linger {
        id: EpId,
        generation: u32,
    },
    Keepalive(PeerId),
}

/// Why an endpoint may join a line that is full.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pass {
    /// A pending request was told that it may send.
    Turn,
    Newcomer,
}

pub(super) struct Agenda {
    /// Have something to send by the end of the progress call.
    pub ready: VecDeque<EpId>,
    /// Have endpoints waiting, and may have room for them.
    pub peers: VecDeque<PeerId>,
    /// Wait for the link to take what is staged, or for a send buffer.
    pub stalled: VecDeque<EpId>,
    /// Wait for their peer to fall below its share of the send pool.
    pub rationed: VecDeque<(PeerId, EpId)>,
    /// Need their alarm set.
    pub unarmed: Vec<EpId>,
    pub lazy_acks: Vec<EpId>,
    pub lazy_acks_due: Time,
    /// Have stopped their senders for want of memory.
    pub busy: VecDeque<EpId>,
    /// Are stuck, and have had a change of their own that may end that.
    pub relieved: Vec<EpId>,
    /// Have lost their last endpoint.
    pub idle_peers: Vec<PeerId>,
    pub timers: TimerWheel<Timer>,
    pub pending: Arbiter<Ep, Token>,
    /// The endpoint whose pending request has its turn, and so may send.
    pub pending_turn: Option<Ep>,
    /// Datagrams that the endpoint being served may send ahead of others that wait for its peer.
    pub quantum: u32,
    /// Whether so many endpoints are active that an idle one gives up its block at once.
    pub is_crowded: bool,
    pub rotation: Rotation,
}

impl Agenda {
    pub fn new() -> Self {
        Self {
            ready: VecDeque::new(),
            peers: VecDeque::new(),
            stalled: VecDeque::new(),
            rationed: VecDeque::new(),
            unarmed: Vec::new(),
            lazy_acks: Vec::new(),
            lazy_acks_due: Time::NEVER,
            busy: VecDeque::new(),
            relieved: Vec::new(),
            idle_peers: Vec::new(),
            timers: TimerWheel::new(),
            pending: Arbiter::new(),
            pending_turn: None,
            quantum: 0,
            is_crowded: false,
            rotation: Rotation::new(),
        }
    }

    /// Whether no further endpoint of `peer` may start a datagram. Each that waits with one holds a
    /// whole buffer, however little is in it.
    #[inline(always)]
    pub fn is_line_full(&self, peer: &Peer) -> bool {
        let blocked = self.stalled.len() + peer.waiting.len();
        blocked >= self.rotation.line() || blocked + self.ready.len() >= LONG_LINE
    }

    #[inline]
    pub fn pass_for(&self, ep: &EpCore, peer: &Peer) -> Option<Pass> {
        if self.pending_turn.is_some() || ep.marks.has(Marks::HAD_TURN) {
            Some(Pass::Turn)
        } else {
            peer.admits_newcomer.then_some(Pass::Newcomer)
        }
    }

    #[inline]
    pub fn schedule_peer(&mut self, id: PeerId, peer: &mut Peer) {
        if !std::mem::replace(&mut peer.is_scheduled, true) {
            self.peers.push_back(id);
        }
    }
}
