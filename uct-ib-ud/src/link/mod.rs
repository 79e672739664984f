//! Links move batches of datagrams, unreliably.

pub(crate) mod choose;
#[allow(unsafe_code)]
mod datagram;
pub(crate) mod dead;
pub(crate) mod faults;
pub mod sim;
#[cfg(test)]
#[allow(unsafe_code)]
mod tester;
pub(crate) mod udp;
pub(crate) mod verbs;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use ucs_util::{Clock, Pool, Registrar, Time};
use uct_core::Error;

pub(crate) use datagram::{Arrivals, Incoming, MAX_HEADER, Outgoing, Segment};

use crate::wire::address::{IfaceAddress, PathIndex, Qpn};

/// The kinds of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    /// One UD queue pair on InfiniBand or RoCE.
    Verbs,
    /// One UDP socket.
    Udp,
    /// A simulated network.
    Sim,
}

/// Something that happened to the device or its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port went down. Nothing is lost if it returns within the timeout.
    PortDown,
    /// The port came up.
    PortUp,
    /// The port's LID changed. The iface keeps its address, so open a new one for peers to reach.
    LidChanged,
    /// The port's GID table changed. If the iface's own GID is gone, open a new iface.
    GidChanged,
    /// The port's P_Key table changed.
    PkeyChanged,
    /// Another subnet manager took over.
    SubnetManagerChanged,
    /// A completion queue broke. This is fatal.
    CqError,
    /// The queue pair broke. This is fatal.
    QpError,
    /// The device broke. This is fatal.
    DeviceFatal,
}

impl DeviceEvent {
    /// Whether the iface is now useless, and every endpoint has failed.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::CqError | Self::QpError | Self::DeviceFatal)
    }
}

/// Names a route. The iface chooses the numbers, counting from zero and reusing closed ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RouteId(pub u32);

/// The place of a datagram among all that [`Link::send`] has taken, counting from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub u64);

/// Who sent a datagram, as far as the link can tell.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Source {
    pub qpn: Qpn,
    /// A digest of the host's address; zero where that cannot be known.
    pub host: u32,
}

impl Source {
    #[inline]
    pub fn may_be(self, other: Self) -> bool {
        self.qpn == other.qpn && (self.host == other.host || self.host == 0 || other.host == 0)
    }
}

/// What a link knows of a route that it has opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    /// How the peer's datagrams will appear.
    pub source: Source,
    /// The longest datagram that both addresses allow.
    pub mtu: u16,
    /// If not, the route is unusable until [`LinkEvent::RouteReady`].
    pub ready: bool,
}

/// What a link reports off the data path.
#[derive(Debug)]
pub(crate) enum LinkEvent {
    RouteReady(RouteId),
    /// The route stays open, but unusable.
    RouteFailed(RouteId, Error),
    Device(DeviceEvent),
}

/// The facts about a link. Sizes leave out whatever the link itself adds to a datagram.
#[derive(Clone, Debug)]
pub(crate) struct LinkInfo {
    pub kind: LinkKind,
    /// As `UCX_NET_DEVICES` would name it.
    pub device: String,
    /// For people: the GID or socket address in use, and why this device.
    pub description: String,
    pub address: IfaceAddress,
    /// The longest datagram that the link sends or receives.
    pub mtu: u16,
    /// The longest that every path carries. Where this is below `mtu`, the iface probes.
    pub safe_mtu: u16,
    /// The size of the buffers that [`Link::receive`] needs from its pool.
    pub rx_buffer_size: u32,
    /// How many of those the link holds once receiving is enabled.
    pub rx_buffers: usize,
    /// How many datagrams of `mtu` bytes can wait for [`Link::receive`] without loss.
    pub rx_capacity: usize,
    /// Bytes that fit in the send request itself.
    pub max_inline: usize,
    pub max_sge: usize,
    pub num_paths: usize,
    /// How many sends in a row are worth a doorbell or system call each.
    pub burst: u32,
    /// How many datagrams make a batch that is worth no further waiting.
    pub batch: usize,
    /// Estimated one-way latency, which also scales the protocol's timers.
    pub latency: Duration,
    /// Estimated bytes a second.
    pub bandwidth: f64,
}

/// Once a link is dropped, it touches neither posted payloads nor receive buffers.
pub(crate) trait Link: Send {
    fn info(&self) -> &LinkInfo;

    fn clock(&self) -> Clock {
        Clock::real()
    }

    /// Present if payloads and receive buffers must be registered.
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }

    /// The lowest index that takes the same path as `path`.
    fn canonical_path(&self, _path: PathIndex) -> PathIndex {
        PathIndex(0)
    }

    /// Opens a route, without blocking. If the peer spoke first, `heard` is the whole receive
    /// buffer of its request, where the link may have noted how to answer.
    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<Route, Error>;

    /// Resolves a route afresh, in case it has gone stale. It stays usable meanwhile.
    fn renew_route(&mut self, _id: RouteId) {}

    /// Frees `id` at once. The link keeps what its own posted sends still need.
    fn close_route(&mut self, id: RouteId);

    /// Takes as many datagrams as there is room for, from the front, and returns their number.
    /// One that can never be sent is taken, and lost.
    ///
    /// # Safety
    /// Each payload taken must stay valid and unchanged until [`completed`](Self::completed)
    /// passes its ticket or the link is dropped.
    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize;

    /// The link is done with the payloads of all tickets before this one. It reaches the
    /// number of datagrams taken without any further send.
    fn completed(&mut self) -> Ticket;

    /// Appends one batch of what has arrived. Buffers come from `pool`.
    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals);

    /// Replaces the buffers that `receive` gave away. Called once they are back in `pool`, and
    /// first when the iface opens, so that it stays off the path from arrival to reply.
    fn replenish(&mut self, _pool: &mut Pool) {}

    /// Lets `replenish` fill the whole receive queue, rather than its start.
    fn enable_receive(&mut self) {}

    /// Appends what has happened off the data path. May make system calls.
    fn poll_events(&mut self, _events: &mut Vec<LinkEvent>) {}

    /// These become readable after [`arm`](Self::arm), and when there are events.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Clears old notifications and asks for one at the next arrival or send completion. What
    /// came earlier may not notify, so the caller looks once more before it sleeps.
    fn arm(&mut self) {}

    /// When the link wants `receive` and `send` called though no descriptor is readable.
    fn next_deadline(&self) -> Option<Time> {
        None
    }
}
