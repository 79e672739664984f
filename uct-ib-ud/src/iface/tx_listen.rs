//! The calls that offer services, and connect to them.

use std::net::SocketAddr;

use uct_core::Error;

use super::engine::Server;
use super::event::{ConnectionRequest, Ep};
use super::listeners::Listen;
use super::tx::Tx;
use crate::wire::record::ServiceId;

/// # Listening
///
/// Private data is limited to [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA) bytes. An error leaves
/// a request unanswered, so that it can be answered again.
impl Tx<'_> {
    /// Has requests for `service` reported as [`Event::Request`](crate::Event::Request).
    /// Returns the socket address that was bound, if `options` asks for one.
    pub fn listen(
        &mut self,
        service: ServiceId,
        options: Listen,
    ) -> Result<Option<SocketAddr>, Error> {
        self.engine().listen(service, options)
    }

    /// Closes the listener, and refuses the requests that it has not answered.
    pub fn unlisten(&mut self, service: ServiceId) {
        self.engine().unlisten(service);
    }

    /// Starts to connect to a listener. [`Event::Connected`](crate::Event::Connected),
    /// [`Rejected`](crate::Event::Rejected) or [`Failed`](crate::Event::Failed) follows.
    pub fn connect_service(
        &mut self,
        server: impl Into<Server>,
        service: ServiceId,
        data: &[u8],
    ) -> Result<Ep, Error> {
        self.engine().connect_service(server.into(), service, data)
    }

    /// Accepts, with `data` for the client. The new endpoint can send at once.
    pub fn accept(&mut self, request: &ConnectionRequest, data: &[u8]) -> Result<Ep, Error> {
        self.engine().accept(request, None, data)
    }

    /// Like [`accept`](Self::accept), into an endpoint from [`create_ep`](Self::create_ep).
    pub fn accept_into(
        &mut self,
        request: &ConnectionRequest,
        ep: Ep,
        data: &[u8],
    ) -> Result<(), Error> {
        self.engine().accept(request, Some(ep), data).map(drop)
    }

    /// Refuses, with a `reason` and `data` for the client.
    pub fn reject(
        &mut self,
        request: &ConnectionRequest,
        reason: u32,
        data: &[u8],
    ) -> Result<(), Error> {
        self.engine().reject(request, reason, data)
    }
}
