//! Making, finding and freeing endpoints, and lending them their active state.

use uct_core::{Error, SendError};

use super::Engine;
use crate::iface::active::{Active, Status};
use crate::iface::conn::Conn;
use crate::iface::endpoint::{Endpoint, EpCore, Marks, Owner, State};
use crate::iface::event::Ep;
use crate::iface::peer::PeerId;
use crate::settings::Dialect;
use crate::wire::number::{EpId, Tag};

/// The blocks of this many active endpoints stay in the cache. A fuzzer has few endpoints.
const CROWD: usize = if cfg!(fuzzing) { 1 } else { 256 };
const MOST_SPARE_BLOCKS: usize = 1024;
/// Few endpoints would need the memory of a block that has had a queue this long.
const LARGE_QUEUE: usize = 64;
const MOST_LARGE_SPARES: usize = 16;
/// Tables for up to this many endpoints are kept, so that coming and going allocates nothing.
const SMALL_TABLE: usize = 1024;

impl Engine {
    pub(super) fn is_table_full(&self) -> bool {
        self.eps.len() >= self.common.params.settings.ep_limit()
    }

    pub(super) fn add_ep(&mut self, owner: Owner, dialect: Dialect) -> Result<EpId, Error> {
        let limit = self.common.params.settings.ep_limit();
        if self.is_broken {
            return Err(Error::Device(format!("{} has failed", self.common.params.link.device)));
        } else if self.is_table_full() {
            return Err(Error::Limit { what: "endpoints", limit, setting: "UCX_MAX_NUM_EPS" });
        }
        self.generations = self.generations.wrapping_add(1);
        let handle = Ep { id: EpId(self.eps.vacant_key() as u32), generation: self.generations };
        let core = EpCore::new(handle, owner, dialect, Tag(self.common.rng.u32(..)));
        self.eps.insert(Endpoint { core, active: None });
        self.shrink_at = self.shrink_at.max(self.eps.len() / 16);
        Ok(handle.id)
    }

    /// Returns the memory that a crowd has left behind. Ids stay, so the highest in use sets a floor.
    #[cold]
    pub(super) fn shrink_tables(&mut self) {
        if self.eps.len() > self.shrink_at || self.eps.capacity() <= SMALL_TABLE {
            return;
        }
        self.shrink_at = self.eps.len() / 16;
        self.eps.shrink_to_fit();
        self.peers.shrink_to_fit();
        self.connections.shrink_to_fit();
        self.farewells.shrink_to_fit();
        self.active.shrink_to_fit();
        self.spare_blocks.truncate(self.eps.len());
        self.common.agenda.idle_peers.shrink_to_fit();
        self.common.agenda.timers.shrink_to_fit();
    }

    #[inline]
    pub(super) fn ep(&mut self, id: EpId) -> &mut EpCore {
        &mut self.eps[id.index()].core
    }

    /// The endpoint that `handle` names, even if the application has let go of it.
    #[inline]
    pub(super) fn find(&self, handle: Ep) -> Option<EpId> {
        let ep = &self.eps.get(handle.id.index())?.core;
        (ep.handle == handle).then_some(if ep.state == State::Alias {
            ep.remote_id
        } else {
            handle.id
        })
    }

    /// The endpoint that `handle` names, if it is still the application's to use.
    #[inline]
    pub(super) fn find_live(&self, handle: Ep) -> Result<EpId, SendError> {
        self.find(handle)
            .filter(|id| self.eps[id.index()].core.owner != Owner::Nobody)
            .ok_or(SendError::Closed)
    }

    /// The endpoint at work, with active state attached if it had none.
    #[inline(always)]
    pub(super) fn conn(&mut self, id: EpId) -> Conn<'_> {
        if self.eps[id.index()].active.is_none() {
            self.attach(id);
        }
        self.active_conn(id).expect("just attached")
    }

    /// The endpoint at work, if it still exists and is active.
    #[inline(always)]
    pub(super) fn active_conn(&mut self, id: EpId) -> Option<Conn<'_>> {
        let Endpoint { core: ep, active } = self.eps.get_mut(id.index())?;
        Some(Conn {
            id,
            active: active.as_mut()?,
            peer: &mut self.peers[ep.peer],
            ep,
            common: &mut self.common,
        })
    }

    #[cold]
    fn attach(&mut self, id: EpId) {
        let endpoint = &mut self.eps[id.index()];
        let active = endpoint.active.insert(self.spare_blocks.pop().unwrap_or_default());
        active.status = Status { position: self.active.len() as u32, ..Status::default() };
        active.window.restart(endpoint.core.acked);
        self.active.push(id);
        self.common.agenda.is_crowded = self.active.len() > CROWD;
        self.conn(id).want_alarm();
    }

    /// The endpoint must hold nothing: it is idle, or was abandoned.
    pub(super) fn detach(&mut self, id: EpId) {
        let endpoint = &mut self.eps[id.index()];
        let Some(mut active): Option<Box<Active>> = endpoint.active.take() else { return };
        debug_assert_eq!(active.status.charged, 0);
        endpoint.core.acked = active.window.acked();
        let peer = &mut self.peers[endpoint.core.peer];
        self.common.outbox.retire(active.packer.seal(), peer);
        if active.status.is_receiving {
            self.common.intake.count_sender(peer, false);
        }
        let position = active.status.position;
        self.active.swap_remove(position as usize);
        self.common.agenda.is_crowded = self.active.len() > CROWD;
        if let Some(moved) =
            self.active.get(position as usize).and_then(|id| self.eps[id.index()].active.as_mut())
        {
            moved.status.position = position;
        }
        active.caller = None;
        let most = if active.longest_queue() > LARGE_QUEUE {
            MOST_LARGE_SPARES
        } else {
            MOST_SPARE_BLOCKS
        };
        if self.spare_blocks.len() < most {
            self.spare_blocks.push(active);
        }
    }

    pub(super) fn join_peer(&mut self, id: EpId, peer_id: PeerId) {
        let first = std::mem::replace(&mut self.peers[peer_id].first_ep, id);
        let (last, first) =
            if first == EpId::NONE { (id, id) } else { (self.ep(first).ring[0], first) };
        self.ep(last).ring[1] = id;
        self.ep(first).ring[0] = id;
        let ep = self.ep(id);
        (ep.peer, ep.ring) = (peer_id, [last, first]);
        if ep.owner == Owner::Peer {
            self.peers[peer_id].unadopted += 1;
        }
        self.keep_alive(peer_id);
    }

    pub(super) fn eps_of(&self, peer: PeerId) -> impl Iterator<Item = EpId> {
        let first = Some(self.peers[peer].first_ep).filter(|&first| first != EpId::NONE);
        std::iter::successors(first, move |id| {
            Some(self.eps[id.index()].core.ring[1]).filter(|&next| Some(next) != first)
        })
    }

    pub(super) fn set_owner(&mut self, id: EpId, owner: Owner) {
        let ep = &mut self.eps[id.index()].core;
        ep.set_owner(owner, &mut self.peers[ep.peer]);
    }

    pub(super) fn leave_half_open(&mut self, id: EpId) {
        self.half_open -= usize::from(self.ep(id).marks.take(Marks::HALF_OPEN));
    }

    /// Makes the id of an ended endpoint available again.
    pub(super) fn free(&mut self, id: EpId) {
        self.leave_half_open(id);
        let ep = self.eps.remove(id.index()).core;
        if ep.handle.id != id {
            self.eps.remove(ep.handle.id.index());
        }
        if ep.peer == PeerId::NOBODY {
            return;
        }
        self.connections.on_freed(ep.number(), id);
        let [previous, next] = ep.ring;
        if next == id {
            self.peers[ep.peer].first_ep = EpId::NONE;
            self.common.agenda.idle_peers.push(ep.peer);
        } else {
            self.ep(previous).ring[1] = next;
            self.ep(next).ring[0] = previous;
            self.peers[ep.peer].first_ep = next;
        }
    }
}
