//! Listeners, their doors, and connecting to them.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, PoisonError};
use std::task::Poll;

use ucs_util::Time;
use uct_core::{Buf, Error, Failure};

use super::Engine;
use crate::door::{Door, Lookup, LookupError};
use crate::iface::endpoint::{Marks, Owner, State};
use crate::iface::event::{ConnectionRequest, Ep, Event};
use crate::iface::job::{Job, Transfer};
use crate::iface::listeners::{Listen, Listener, MAX_PRIVATE_DATA};
use crate::settings::Dialect;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::number::{ConnSn, EpId};
use crate::wire::record::{Record, Refusal, ServiceId};

/// Where a listener is. Either kind of address converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    /// On the iface with this address.
    Iface(IfaceAddress),
    /// Behind this [`Listen::address`].
    Socket(SocketAddr),
}

impl From<IfaceAddress> for Server {
    fn from(address: IfaceAddress) -> Self {
        Self::Iface(address)
    }
}

impl From<SocketAddr> for Server {
    fn from(address: SocketAddr) -> Self {
        Self::Socket(address)
    }
}

/// One question to a door, on behalf of every endpoint that waits for its answer.
struct Inquiry {
    door: SocketAddr,
    lookup: Lookup,
    deadline: Time,
    eps: Vec<Ep>,
}

#[derive(Default)]
pub(super) struct Doors {
    open: Vec<Door>,
    inquiries: Vec<Inquiry>,
}

impl Doors {
    pub fn next_deadline(&self) -> Option<Time> {
        self.inquiries
            .iter()
            .map(|inquiry| inquiry.lookup.next_deadline().min(inquiry.deadline))
            .min()
    }
}

fn private_data(data: &[u8]) -> Result<u32, Error> {
    if data.len() > MAX_PRIVATE_DATA {
        return Err(Error::Usage("private data is limited to 256 bytes"));
    }
    Ok(data.len() as u32)
}

impl Engine {
    fn require_extended(&self) -> Result<(), Error> {
        match self.common.params.settings.dialect {
            Dialect::Extended => Ok(()),
            Dialect::Stock => {
                Err(Error::Usage("listeners are unsupported with UCX_UD_DIALECT=stock"))
            }
        }
    }

    pub fn listen(
        &mut self,
        service: ServiceId,
        mut options: Listen,
    ) -> Result<Option<SocketAddr>, Error> {
        self.require_extended()?;
        if self.common.listeners.services.contains_key(&service) {
            return Err(Error::Usage("the iface already listens under that service id"));
        }
        if let Some(address) = &mut options.address
            && !self.doors.open.iter().any(|door| door.local_addr() == *address)
        {
            let door = Door::bind(*address)?;
            self.watch(door.as_fd())?;
            *address = door.local_addr();
            self.doors.open.push(door);
        }
        self.common.listeners.services.insert(service, Listener { options, waiting: 0 });
        Ok(options.address)
    }

    pub fn unlisten(&mut self, service: ServiceId) {
        for id in self.common.listeners.close(service) {
            self.refuse(id, Refusal::ListenerClosed, &[]);
        }
        let services = &self.common.listeners.services;
        let is_used = |door: &Door| {
            services.values().any(|listener| listener.options.address == Some(door.local_addr()))
        };
        let unused: Vec<_> = self.doors.open.extract_if(.., |door| !is_used(door)).collect();
        unused.iter().for_each(|door| self.unwatch(door.as_fd()));
        self.serve();
    }

    fn refuse(&mut self, id: EpId, refusal: Refusal, data: &[u8]) {
        self.common.listeners.decide(id);
        self.conn(id).refuse(refusal, data);
    }

    fn find_undecided(&self, ep: Ep) -> Option<EpId> {
        self.find(ep).filter(|id| self.common.listeners.undecided.contains_key(id))
    }

    fn find_request(&mut self, request: &ConnectionRequest) -> Result<EpId, Error> {
        // Answered requests are dropped too, and must not pile up.
        self.refuse_dropped_requests();
        let is_ours = Arc::ptr_eq(&request.dropped, &self.common.listeners.dropped);
        let id = self.find_undecided(request.ep).filter(|_| is_ours);
        id.ok_or(Error::Usage(
            "the request is over: its client has gone, or its listener is closed",
        ))
    }

    pub fn accept(
        &mut self,
        request: &ConnectionRequest,
        into: Option<Ep>,
        data: &[u8],
    ) -> Result<Ep, Error> {
        private_data(data)?;
        let id = self.find_request(request)?;
        if let Some(handle) = into {
            self.alias(self.find_unconnected(handle)?, id);
        }
        let listener = self.common.listeners.decide(id);
        self.set_owner(id, Owner::Application);
        self.conn(id).accept(data);
        if listener.is_some_and(|options| options.single_use) {
            self.unlisten(request.service);
        }
        Ok(self.ep(id).handle)
    }

    /// Makes the application's unconnected endpoint stand for one that is connected.
    fn alias(&mut self, supplied: EpId, real: EpId) {
        let posted = std::mem::take(&mut self.conn(supplied).active.posted);
        self.detach(supplied);
        let alias = self.ep(supplied);
        (alias.state, alias.remote_id) = (State::Alias, real);
        let (handle, user_data, marks) = (alias.handle, alias.user_data, alias.marks);
        let conn = self.conn(real);
        (conn.ep.handle, conn.ep.user_data, conn.active.posted) = (handle, user_data, posted);
        for mark in [Marks::HAS_PENDING, Marks::PAUSED] {
            conn.ep.marks.set(mark, marks.has(mark));
        }
    }

    pub fn reject(
        &mut self,
        request: &ConnectionRequest,
        reason: u32,
        data: &[u8],
    ) -> Result<(), Error> {
        private_data(data)?;
        let id = self.find_request(request)?;
        self.refuse(id, Refusal::Rejected(reason), data);
        self.serve();
        Ok(())
    }

    pub(super) fn refuse_dropped_requests(&mut self) {
        let dropped = std::mem::take(
            &mut *self.common.listeners.dropped.lock().unwrap_or_else(PoisonError::into_inner),
        );
        for ep in dropped {
            if let Some(id) = self.find_undecided(ep) {
                self.refuse(id, Refusal::Dropped, &[]);
            }
        }
    }

    pub fn connect_service(
        &mut self,
        server: Server,
        service: ServiceId,
        data: &[u8],
    ) -> Result<Ep, Error> {
        self.require_extended()?;
        let request =
            Transfer::greeting(Record::Request { service, total: private_data(data)? }, data);
        let id = self.add_ep(Owner::Application, Dialect::Extended)?;
        let conn = self.conn(id);
        conn.ep.state = State::Resolving;
        conn.active.jobs.push_back(Job::Transfer(request));
        let handle = conn.ep.handle;
        let started = match server {
            Server::Iface(address) => self.request_service(id, &address),
            Server::Socket(door) => self.inquire(handle, door),
        };
        started.map(|()| handle).inspect_err(|_| self.destroy(handle))
    }

    fn request_service(&mut self, id: EpId, address: &IfaceAddress) -> Result<(), Error> {
        let peer = self.open_peer(address, PathIndex::default(), None)?;
        self.service_connections = self.service_connections.wrapping_add(1);
        self.request(id, peer, ConnSn::for_service(self.service_connections));
        Ok(())
    }

    fn inquire(&mut self, ep: Ep, door: SocketAddr) -> Result<(), Error> {
        if let Some(inquiry) = self.doors.inquiries.iter_mut().find(|inquiry| inquiry.door == door)
        {
            inquiry.eps.push(ep);
            return Ok(());
        }
        let lookup = Lookup::start(door)?;
        self.watch(lookup.as_fd())?;
        let deadline = self.common.ticker.read() + self.common.params.timing.timeout;
        self.doors.inquiries.push(Inquiry { door, lookup, deadline, eps: vec![ep] });
        self.next_slow_poll = Time(0);
        Ok(())
    }

    pub(super) fn poll_doors(&mut self) {
        let (params, now) = (&self.common.params, self.common.ticker.now());
        for door in &mut self.doors.open {
            door.serve(&params.link.address, params.settings.udp_address);
        }
        for index in (0..self.doors.inquiries.len()).rev() {
            let inquiry = &mut self.doors.inquiries[index];
            let answer = match inquiry.lookup.poll(now) {
                Poll::Ready(answer) => Some(answer),
                Poll::Pending if now < inquiry.deadline => continue,
                Poll::Pending => None,
            };
            let inquiry = self.doors.inquiries.swap_remove(index);
            self.unwatch(inquiry.lookup.as_fd());
            inquiry.eps.iter().for_each(|&ep| self.on_answer(ep, inquiry.door, answer.as_ref()));
        }
    }

    fn on_answer(
        &mut self,
        ep: Ep,
        door: SocketAddr,
        answer: Option<&Result<IfaceAddress, LookupError>>,
    ) {
        let Some(id) = self.find(ep).filter(|&id| self.ep(id).state == State::Resolving) else {
            return;
        };
        let (cause, error) = match answer {
            Some(Ok(address)) => match self.request_service(id, address) {
                Ok(()) => return,
                Err(error) => (Failure::Unreachable, error),
            },
            Some(Err(LookupError::NoListener)) => {
                if self.ep(id).owner == Owner::Application {
                    self.common.report(Event::Rejected {
                        ep,
                        refusal: Refusal::NoListener,
                        data: Buf::default(),
                    });
                }
                return self.fail(id, Failure::Refused);
            }
            Some(Err(error)) => {
                (Failure::Unreachable, Error::Unreachable(format!("{door}: {error}")))
            }
            None => (Failure::Timeout, Error::Unreachable(format!("{door} did not answer"))),
        };
        self.fail_with(id, cause, Some(Arc::new(error)));
    }
}
