//! The client's side.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use ucs_util::Time;
use uct_core::Error;

use super::MAX_PER_CALL;
use crate::link::udp::random;
use crate::link::udp::socket::{Socket, failed};
use crate::wire::address::IfaceAddress;
use crate::wire::door::{Body, Cookie, Nonce, Packet, REQUEST_LEN};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Why a lookup has ended without an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("nothing listens on that port")]
    NoListener,
    #[error("the host cannot be reached: {0}")]
    Unreachable(ErrorKind),
}

/// Asks a [`Door`](super::Door) for its iface's address, until it is answered or dropped.
#[derive(Debug)]
pub(crate) struct Lookup {
    /// Connected, so that the kernel reports ICMP errors and filters out other senders.
    socket: UdpSocket,
    nonce: Nonce,
    cookie: Cookie,
    ask_at: Time,
    pause: Duration,
    jitter: Rng,
}

impl Lookup {
    /// Nothing is sent until the first [`poll`](Self::poll), which is due at once.
    pub fn start(door: SocketAddr) -> Result<Self, Error> {
        let socket = UdpSocket::from(Socket::new(door).map_err(failed("socket", door))?);
        socket.connect(door).map_err(failed("connect", door))?;
        Ok(Self {
            socket,
            nonce: Nonce(random(door)?.to_le_bytes()),
            cookie: Cookie::default(),
            ask_at: Time(0),
            pause: FIRST_PAUSE,
            jitter: Rng::with_seed(random(door)?),
        })
    }

    /// When to poll again, unless the descriptor becomes readable or has an error first.
    pub fn next_deadline(&self) -> Time {
        self.ask_at
    }

    pub fn poll(&mut self, now: Time) -> Poll<Result<IfaceAddress, LookupError>> {
        let mut buffer = [0; REQUEST_LEN];
        for _ in 0..MAX_PER_CALL {
            let Some(len) = unless_passing(self.socket.recv(&mut buffer))? else { break };
            let reply = Packet::parse(&buffer[..len]).filter(|reply| reply.nonce == self.nonce);
            match reply.map(|reply| reply.body) {
                Some(Body::Answer(address)) => return Poll::Ready(Ok(address)),
                Some(Body::Challenge(cookie)) if cookie != self.cookie => {
                    (self.cookie, self.ask_at, self.pause) = (cookie, now, FIRST_PAUSE);
                }
                _ => {}
            }
        }
        if now >= self.ask_at {
            // Jitter keeps the clients of a job that starts all at once from retrying in step.
            self.ask_at = now + self.pause.mul_f64(0.5 + self.jitter.f64());
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            let request = Packet { nonce: self.nonce, body: Body::Request(self.cookie) };
            unless_passing(self.socket.send(&request.emit()))?;
        }
        Poll::Pending
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives `None` for an error that a later attempt may not meet.
fn unless_passing(result: io::Result<usize>) -> Result<Option<usize>, LookupError> {
    match result.map_err(|error| error.kind()) {
        Ok(len) => Ok(Some(len)),
        Err(ErrorKind::ConnectionRefused) => Err(LookupError::NoListener),
        Err(
            kind @ (ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable
            | ErrorKind::PermissionDenied),
        ) => Err(LookupError::Unreachable(kind)),
        Err(_) => Ok(None),
    }
}
