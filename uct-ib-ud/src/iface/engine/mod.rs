//! Everything that an iface's lock guards: the endpoint table, and the work that spans endpoints.

mod arrivals;
mod backlog;
mod close;
mod connect;
mod device;
mod farewells;
mod handshake;
mod listen;
#[cfg(test)]
mod model_tests;
mod operations;
mod progress;
mod table;
mod timers;

use slab::Slab;
use ucs_util::Time;
use uct_core::{Descriptors, Error};

pub use listen::Server;
pub(super) use progress::Round;

use super::active::Active;
use super::common::Common;
use super::connections::Connections;
use super::endpoint::Endpoint;
use super::peer::Peers;
use super::report::{Counters, Usage};
use crate::link::{Arrivals, Link, LinkEvent};
use crate::settings::Settings;
use crate::wire::number::EpId;

pub(super) struct Engine {
    /// First, so that the link is dropped before the buffers that endpoints have posted.
    pub common: Common,
    eps: Slab<Endpoint>,
    peers: Peers,
    connections: Connections,
    backlogs: backlog::Backlogs,
    farewells: farewells::Farewells,
    active: Vec<EpId>,
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_blocks: Vec<Box<Active>>,
    /// The tables are cut back once no more than this many endpoints are left.
    shrink_at: usize,
    generations: u32,
    service_connections: u32,
    half_open: usize,
    /// Whether a progress call has nothing to do unless a datagram arrives or time passes.
    pub is_quiet: bool,
    receipt: Option<arrivals::Receipt>,
    /// Empty between calls, and here so that their memory is reused.
    background_arrivals: Arrivals,
    link_events: Vec<LinkEvent>,
    /// How many of the deliveries are counted as deferred.
    deferred: usize,
    resolving: usize,
    next_slow_poll: Time,
    next_heartbeat: Time,
    is_receive_enabled: bool,
    is_broken: bool,
    doors: listen::Doors,
    descriptors: Descriptors,
}

impl Engine {
    pub fn new(
        link: Box<dyn Link>,
        settings: &Settings,
        seed: u64,
        descriptors: Descriptors,
    ) -> Result<Self, Error> {
        let mut common = Common::new(link, settings, seed)?;
        let engine = Self {
            peers: Peers::new(common.params.link.address, &common.params.limits),
            service_connections: common.rng.u32(..),
            common,
            eps: Slab::new(),
            connections: Connections::default(),
            backlogs: backlog::Backlogs::default(),
            farewells: farewells::Farewells::default(),
            active: Vec::new(),
            spare_blocks: Vec::new(),
            shrink_at: 0,
            generations: 0,
            half_open: 0,
            is_quiet: false,
            receipt: None,
            background_arrivals: Arrivals::with_capacity(64),
            link_events: Vec::new(),
            deferred: 0,
            resolving: 0,
            next_slow_poll: Time(0),
            next_heartbeat: Time(0),
            is_receive_enabled: false,
            is_broken: false,
            doors: listen::Doors::default(),
            descriptors,
        };
        engine.common.outbox.link.descriptors().into_iter().try_for_each(|fd| engine.watch(fd))?;
        Ok(engine)
    }

    pub fn counters(&self) -> Counters {
        let Common { counters, hold, outbox, .. } = &self.common;
        Counters {
            messages_sent: hold.sends(),
            datagrams_sent: outbox.datagrams_sent(),
            doorbells: outbox.doorbells,
            ..*counters
        }
    }

    pub fn usage(&mut self) -> Usage {
        let Common { outbox, intake, .. } = &mut self.common;
        let bytes = |pool: &ucs_util::Pool| pool.allocated() * pool.limits().buffer_size as usize;
        Usage {
            eps: self.eps.len(),
            active_eps: self.active.len(),
            half_open: self.half_open,
            peers: self.peers.len(),
            send_buffers: outbox.pool.in_use() - usize::from(outbox.last_resort.is_some()),
            receive_buffers: intake.pool.in_use(),
            pool_bytes: bytes(&outbox.pool) + bytes(&intake.pool),
            reassembly_bytes: intake.reassembly,
            reorder_bytes: intake.reorder,
            queued_replies: intake.replies,
            deferred_bytes: intake.deferred + intake.deferred_async,
            kept_bytes: intake.keeper.kept(),
        }
    }
}
