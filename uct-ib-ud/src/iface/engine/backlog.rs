//! Connects that have yet to make their first request.
//!
//! An application may start a million at once. They wait without active state or timers, and share
//! one place in their peer's queue, so that established endpoints keep their turns.

use std::collections::VecDeque;

use hashbrown::HashMap;
use uct_core::Failure;

use super::Engine;
use crate::iface::endpoint::{Marks, State};
use crate::iface::event::Ep;
use crate::iface::peer::{PeerId, Waiter};
use crate::wire::number::EpId;

pub(super) type Backlogs = HashMap<PeerId, VecDeque<Ep>>;

impl Engine {
    pub(super) fn join_backlog(&mut self, id: EpId) {
        let ep = &mut self.eps[id.index()].core;
        ep.marks.set(Marks::UNSTARTED, true);
        let peer = &mut self.peers[ep.peer];
        let backlog = self.backlogs.entry(ep.peer).or_insert_with(|| {
            peer.waiting.push_back(Waiter::Backlog);
            self.common.agenda.schedule_peer(ep.peer, peer);
            VecDeque::new()
        });
        backlog.push_back(ep.handle);
    }

    /// Makes requests for as long as the peer's turn lasts.
    #[cold]
    pub(super) fn serve_backlog(&mut self, peer: PeerId) {
        let Some(mut backlog) = self.backlogs.remove(&peer) else { return };
        while self.common.agenda.quantum > 0
            && self.peers[peer].has_room(&self.common.params)
            && self.common.outbox.make_room()
            && let Some(handle) = backlog.pop_front()
        {
            if self.is_unstarted(handle) {
                self.conn(handle.id).request();
            }
        }
        if !backlog.is_empty() {
            self.peers[peer].waiting.push_back(Waiter::Backlog);
            self.backlogs.insert(peer, backlog);
        }
    }

    /// A request has had no answer for the whole timeout, so those behind it need not try.
    pub(super) fn fail_backlog(&mut self, peer: PeerId) {
        let Some(backlog) = self.backlogs.remove(&peer) else { return };
        self.peers[peer].waiting.retain(|waiter| !matches!(waiter, Waiter::Backlog));
        for handle in backlog {
            if self.is_unstarted(handle) {
                self.fail(handle.id, Failure::Timeout);
            }
        }
    }

    /// Meanwhile it may have ended, or answered the peer's own request.
    fn is_unstarted(&self, handle: Ep) -> bool {
        self.find(handle)
            .map(|id| &self.eps[id.index()].core)
            .is_some_and(|ep| ep.state == State::Requesting && ep.marks.has(Marks::UNSTARTED))
    }
}
