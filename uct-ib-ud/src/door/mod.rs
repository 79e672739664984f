//! Tells an iface's address to clients that know only a host and a port.
//!
//! [`crate::wire::door`] describes the exchange.

mod lookup;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use uct_core::Error;

pub(crate) use lookup::{Lookup, LookupError};

use crate::link::udp::iface_address;
use crate::link::udp::socket::{Ends, Message, Socket, Transmit, socket_addr};
use crate::wire::address::IfaceAddress;
use crate::wire::device_address::DeviceAddress;
use crate::wire::door::{Body, Cookie, Nonce, Packet, REQUEST_LEN};

/// The most datagrams that one call takes, so that a flood cannot hold up progress.
const MAX_PER_CALL: usize = 32;
/// A cookie is good in the period that made it and in the next.
const COOKIE_PERIOD_SECS: u64 = 30;

/// The server's side.
#[derive(Debug)]
pub(crate) struct Door {
    socket: Socket,
    local: SocketAddr,
    /// A randomly keyed SipHash.
    secret: RandomState,
    opened: Instant,
}

impl Door {
    pub fn bind(address: SocketAddr) -> Result<Self, Error> {
        let (socket, local) = Socket::bind(address)?;
        Ok(Self { socket, local, secret: RandomState::new(), opened: Instant::now() })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Replies to some of the waiting requests, and returns how many datagrams it took.
    ///
    /// `udp_address` is the iface's setting of that name. If it is a wildcard and the iface
    /// is on UDP, each client is told the IP address that it has just reached.
    pub fn serve(&mut self, address: &IfaceAddress, udp_address: Option<IpAddr>) -> usize {
        let mut buffer = [0; REQUEST_LEN];
        for taken in 0..MAX_PER_CALL {
            let Ok(envelope) = self.socket.receive(&mut buffer) else { return taken };
            let Some(Packet { nonce, body: Body::Request(cookie) }) =
                Packet::parse(&buffer[..envelope.len])
            else {
                continue;
            };
            let ends = &envelope.ends;
            let period = self.opened.elapsed().as_secs() / COOKIE_PERIOD_SECS;
            let fresh = self.cookie(ends, nonce, period);
            let body =
                if cookie == fresh || cookie == self.cookie(ends, nonce, period.wrapping_sub(1)) {
                    let reached = ends.local.unwrap_or(self.local.ip());
                    Body::Answer(as_reached(address, udp_address, reached).unwrap_or(*address))
                } else {
                    Body::Challenge(fresh)
                };
            let reply = Packet { nonce, body }.emit();
            let message = Message { ends, parts: 0..1, segment_size: None };
            // A reply that cannot be sent is lost, and the client asks again.
            let _ = self.socket.transmit(&[message], &[IoSlice::new(&reply)]);
        }
        MAX_PER_CALL
    }

    fn cookie(&self, ends: &Ends, nonce: Nonce, period: u64) -> Cookie {
        Cookie(self.secret.hash_one((ends, nonce, period)).to_le_bytes())
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// `address` moved to the IP address `reached`, if its socket listens there too.
fn as_reached(
    address: &IfaceAddress,
    bound: Option<IpAddr>,
    reached: IpAddr,
) -> Option<IfaceAddress> {
    bound.filter(|ip| ip.is_unspecified() && (ip.is_ipv6() || reached.is_ipv4()))?;
    let DeviceAddress::Udp { scope_id, key, .. } = address.device() else { return None };
    Some(iface_address(socket_addr(reached, address.socket_addr()?.port(), scope_id), key))
}
