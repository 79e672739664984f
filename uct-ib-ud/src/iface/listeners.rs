//! The services that an iface offers, and the requests that wait for the application.

use std::collections::VecDeque;
use std::net::SocketAddr;

use hashbrown::HashMap;

use super::event::DroppedRequests;
use crate::wire::number::EpId;
use crate::wire::record::{Refusal, ServiceId};

/// The most private data in a request, an accept or a reject.
pub const MAX_PRIVATE_DATA: usize = 256;

/// How many closed services are remembered, so that single-use listeners leave nothing behind.
const MOST_CLOSED: usize = 1024;

/// How to [listen](crate::Tx::listen).
#[derive(Clone, Copy, Debug)]
pub struct Listen {
    /// Where clients that know only a host and port ask for the iface's address, over UDP.
    /// Listeners of one iface may share it. It cannot be the UDP link's own port.
    pub address: Option<SocketAddr>,
    /// How many requests may wait for the application's answer.
    pub backlog: usize,
    /// Whether the listener closes once it has accepted a connection.
    pub single_use: bool,
}

impl Default for Listen {
    fn default() -> Self {
        Self { address: None, backlog: 1024, single_use: false }
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    /// With the address that was really bound.
    pub options: Listen,
    pub waiting: usize,
}

#[derive(Debug, Default)]
pub(super) struct Listeners {
    pub services: HashMap<ServiceId, Listener>,
    /// The latest to have closed, which clients can tell from a service that never was.
    closed: VecDeque<ServiceId>,
    pub undecided: HashMap<EpId, ServiceId>,
    pub dropped: DroppedRequests,
}

impl Listeners {
    /// Puts a request in its listener's backlog.
    pub fn admit(&mut self, ep: EpId, service: ServiceId) -> Result<(), Refusal> {
        let Some(listener) = self.services.get_mut(&service) else {
            let was_open = self.closed.contains(&service);
            return Err(if was_open { Refusal::ListenerClosed } else { Refusal::UnknownService });
        };
        if listener.waiting >= listener.options.backlog {
            return Err(Refusal::BacklogFull);
        }
        listener.waiting += 1;
        self.undecided.insert(ep, service);
        Ok(())
    }

    /// Closes the listener, if there is one, and returns the requests in its backlog.
    pub fn close(&mut self, service: ServiceId) -> Vec<EpId> {
        let Some(listener) = self.services.remove(&service) else { return Vec::new() };
        if self.closed.len() == MOST_CLOSED {
            self.closed.pop_front();
        }
        self.closed.push_back(service);
        let waiting = self.undecided.extract_if(|_, asked| *asked == service);
        let mut waiting: Vec<_> = waiting.take(listener.waiting).map(|(id, _)| id).collect();
        waiting.sort_unstable();
        waiting
    }

    /// Takes a request out of the backlog, and returns its listener's options.
    pub fn decide(&mut self, ep: EpId) -> Option<Listen> {
        let service = self.undecided.remove(&ep)?;
        let listener = self.services.get_mut(&service)?;
        listener.waiting -= 1;
        Some(listener.options)
    }
}
