//! Services, and the requests that clients make of them.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use super::ep::AsyncEp;
use super::error::{AsyncError, Result};
use super::iface::AsyncIface;
use super::shared::{Handle, Return};
use super::sleepers::Topic;
use super::state::ListenerState;
use super::wait::{ready_if, wait};
use crate::{Buf, ConnectionRequest, IfaceAddress, Listen, ServiceId};

impl AsyncIface {
    /// Offers `service` to [`connect_service`](Self::connect_service).
    pub fn listen(&self, service: ServiceId, options: Listen) -> Result<AsyncListener> {
        self.handle.with(|tx, state| {
            let address = tx.listen(service, options)?;
            let key = state.listeners.insert(ListenerState {
                service,
                options,
                requests: VecDeque::new(),
            });
            state.services.insert(service, key);
            Ok(AsyncListener(Arc::new(Owner { handle: self.handle.clone(), key, address })))
        })
    }
}

/// A cloneable handle on a service, which closes once it and its [`Incoming`] requests are dropped.
#[derive(Clone)]
pub struct AsyncListener(Arc<Owner>);

struct Owner {
    handle: Handle,
    key: usize,
    address: Option<SocketAddr>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.give_back(Return::Listener(self.key));
    }
}

impl AsyncListener {
    /// The socket address that was bound, if [`Listen::address`] asked for one.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.address
    }

    /// The next request. It fails with [`AsyncError::Closed`] once the listener is closed, as one
    /// for a single use is by its first connection.
    pub async fn request(&self) -> Result<Incoming> {
        let key = self.0.key;
        let request = wait(&self.0.handle, Topic::Request(key), |_, state| {
            if !state.is_listening(key) {
                return Poll::Ready(Err(AsyncError::Closed));
            }
            ready_if(state.listeners[key].requests.pop_front())
        });
        Ok(Incoming { request: request.await?, listener: Reminder(self.clone()) })
    }

    /// Closes the listener for every clone, and refuses the requests that it has not answered.
    pub fn close(&self) {
        // A closed iface has done so already.
        let _ = self.0.handle.with(|tx, state| {
            state.unlisten(tx, self.0.key);
            Ok(())
        });
    }
}

impl fmt::Debug for AsyncListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncListener").field(&self.0.address).finish()
    }
}

/// A client's wish to connect. Dropping it refuses with [`Refusal::Dropped`](crate::Refusal).
#[derive(Debug)]
pub struct Incoming {
    request: ConnectionRequest,
    /// Dropped after the request.
    listener: Reminder,
}

/// Calls for the progress that refuses a dropped request.
#[derive(Debug)]
struct Reminder(AsyncListener);

impl Drop for Reminder {
    fn drop(&mut self) {
        self.0.0.handle.stand_in.call_later();
    }
}

impl Incoming {
    /// The client's iface.
    pub fn client(&self) -> IfaceAddress {
        self.request.client
    }

    /// The client's private data.
    pub fn data(&self) -> &Buf {
        &self.request.data
    }

    /// Accepts, with `data` for the client. It fails if the client has gone.
    pub fn accept(self, data: &[u8]) -> Result<AsyncEp> {
        let Owner { handle, key, .. } = &*self.listener.0.0;
        handle.with(|tx, state| {
            let ep = tx.accept(&self.request, data)?;
            if state.listeners[*key].options.single_use {
                state.unlisten(tx, *key);
            }
            Ok(AsyncEp::new(handle, state.own(ep, Some(Buf::default())), ep))
        })
    }

    /// Refuses, with a `reason` and `data` for the client.
    pub fn reject(self, reason: u32, data: &[u8]) -> Result<()> {
        self.listener.0.0.handle.with(|tx, _| Ok(tx.reject(&self.request, reason, data)?))
    }
}
