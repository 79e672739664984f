//! A link over one UDP socket.
//!
//! Each datagram travels behind the eight-byte key of the iface that it is meant for. The key
//! is random and part of the address, so it keeps strangers out as a Q_Key does.

mod device;
mod receive;
#[allow(unsafe_code)]
mod send;
#[allow(unsafe_code)]
pub(crate) mod socket;
mod survey;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ucs_util::{Clock, Pool, Time};
use uct_core::Error;

pub use device::UdpDevice;
use receive::Receiver;
use send::{Destination, Sender};
use socket::{Ends, Socket, failed, socket_addr};
pub use survey::{UdpSurvey, udp_survey};

use super::{Arrivals, Link, LinkInfo, LinkKind, MAX_HEADER, Outgoing, Route, RouteId, Ticket};
use crate::Settings;
use crate::wire::address::{IfaceAddress, PathIndex, Qpn};
use crate::wire::device_address::DeviceAddress;

const KEY_LEN: usize = 8;
const IPV4_UDP_HEADERS: usize = 28;
const IPV6_UDP_HEADERS: usize = 48;
/// What fits the 1280 bytes that every IPv6 path carries.
const SAFE_MTU: usize = 1280 - IPV6_UDP_HEADERS - KEY_LEN;
/// How long a full socket is left to drain.
const FULL_RETRY: Duration = Duration::from_micros(50);
/// Assumed of loopback, and of drivers that do not tell.
const DEFAULT_MEGABITS: u32 = 25_000;

pub(crate) struct UdpLink {
    socket: Socket,
    sender: Sender,
    receiver: Receiver,
    info: LinkInfo,
    device: UdpDevice,
    bound: IpAddr,
    clock: Clock,
    taken: Ticket,
    retry_at: Option<Time>,
}

impl UdpLink {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (device, reason) = device::choose(&device::list()?, settings)?;
        let ip = settings.udp_address.unwrap_or(device.ip);
        let (socket, bound) = Socket::bind(socket_addr(ip, settings.udp_port, device.index))?;
        let mtu = mtu(&device, bound.ip(), settings)?;
        let wanted = settings.udp_buffer_size;
        let granted = socket.request_buffers(wanted).map_err(failed("setsockopt", bound))?;
        survey::buffer_advice(wanted, granted).for_each(|advice| tracing::info!("{advice}"));

        let key = random(bound)?;
        let sender = Sender::new(mtu, settings.udp_offload && socket.can_segment());
        let joined = settings.udp_offload && socket.enable_joining();
        let receiver = Receiver::new(key.to_le_bytes(), mtu, joined, settings.rx_max_poll);
        let published = socket_addr(device.ip, bound.port(), device.index);
        let also = if bound.ip().is_unspecified() { " and every other address" } else { "" };
        let info = LinkInfo {
            kind: LinkKind::Udp,
            device: device.name.clone(),
            description: format!("{published}{also} ({reason})"),
            address: iface_address(published, key),
            mtu: mtu as u16,
            safe_mtu: if bound.ip().is_loopback() { mtu } else { mtu.min(SAFE_MTU) } as u16,
            rx_buffer_size: receiver.buffer_size() as u32,
            rx_buffers: receiver.batch(),
            rx_capacity: rx_capacity(granted.0, mtu),
            max_inline: MAX_HEADER,
            max_sge: 2,
            num_paths: 1,
            burst: 2,
            batch: send::run_capacity(mtu),
            latency: Duration::from_micros(10),
            bandwidth: f64::from(device.megabits.unwrap_or(DEFAULT_MEGABITS)) * 1e6 / 8.0,
        };
        Ok(Self {
            socket,
            sender,
            receiver,
            info,
            device,
            bound: bound.ip(),
            clock: Clock::real(),
            taken: Ticket(0),
            retry_at: None,
        })
    }

    /// The ends for a peer that has not been heard from.
    fn ends_towards(&self, peer: SocketAddr) -> Result<Ends, Error> {
        // The peer's scope numbers its own interfaces, which mean nothing here.
        let remote = socket_addr(peer.ip(), peer.port(), self.device.index);
        let (ip, published) = (remote.ip(), self.device.ip);
        if ip.is_unspecified() || ip.is_multicast() || remote.port() == 0 {
            return Err(Error::Unreachable(format!("{remote} is not the address of one socket")));
        }
        let wildcard = self.bound.is_unspecified();
        if ip.is_ipv4() != self.bound.is_ipv4() && !(wildcard && self.bound.is_ipv6()) {
            return Err(Error::Unreachable(format!(
                "{remote} cannot be reached from {}: the IP versions differ",
                self.bound
            )));
        }
        // The peer expects the published address, which the kernel might not choose.
        // It refuses a source whose scope is narrower than the destination's.
        let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let usable = ip.is_ipv4() == published.is_ipv4()
            && (ip.is_loopback() || !published.is_loopback())
            && (is_link_local(ip) || !is_link_local(published));
        Ok(Ends { remote, local: (wildcard && usable).then_some(published) })
    }
}

/// The address of the iface that listens at `socket` for `key`.
pub(crate) fn iface_address(socket: SocketAddr, key: u64) -> IfaceAddress {
    let scope_id = if let SocketAddr::V6(socket) = socket { socket.scope_id() } else { 0 };
    let device = DeviceAddress::Udp { ip: socket.ip(), scope_id, key };
    IfaceAddress::new(&device, Qpn(socket.port().into()))
}

/// An unguessable number for the socket of `address`.
pub(crate) fn random(address: SocketAddr) -> Result<u64, Error> {
    getrandom::u64()
        .map_err(|error| failed("getrandom", address)(std::io::Error::other(error.to_string())))
}

fn mtu(device: &UdpDevice, bound: IpAddr, settings: &Settings) -> Result<usize, Error> {
    let headers = if bound.is_ipv4() { IPV4_UDP_HEADERS } else { IPV6_UDP_HEADERS };
    let fits = device.mtu.min(u16::MAX.into()).saturating_sub(headers);
    let least = KEY_LEN + MAX_HEADER;
    if settings.seg_size < least {
        let size = settings.seg_size;
        return Err(Error::Setting(format!("seg_size is {size}, but UDP needs at least {least}")));
    }
    if fits < least {
        let UdpDevice { name, mtu, .. } = device;
        return Err(Error::Device(format!("the MTU of {name}, {mtu}, is too small")));
    }
    Ok(settings.seg_size.min(fits) - KEY_LEN)
}

/// The kernel allows twice the granted size, but may be slow to free a quarter of that. It
/// charges each datagram the power of two that holds it, and its own records.
fn rx_capacity(granted: usize, mtu: usize) -> usize {
    const RECORDS: usize = 512;
    (granted / 2 * 3 / ((mtu + RECORDS).next_power_of_two() + RECORDS)).max(1)
}

impl Link for UdpLink {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        _path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<Route, Error> {
        let (DeviceAddress::Udp { key, .. }, Some(peer)) = (to.device(), to.socket_addr()) else {
            return Err(Error::Unreachable(format!("{to:?} cannot be reached over UDP")));
        };
        let ends = match heard.and_then(receive::noted_ends) {
            Some(ends) => ends,
            None => self.ends_towards(peer)?,
        };
        let key = key.to_le_bytes();
        *self.sender.route(id) = Some(Destination { ends, key, refuses_segments: false });
        Ok(Route { source: receive::source(ends.remote), mtu: self.info.mtu, ready: true })
    }

    fn renew_route(&mut self, id: RouteId) {
        if let Some(destination) = self.sender.route(id) {
            destination.refuses_segments = false;
        }
    }

    fn close_route(&mut self, id: RouteId) {
        *self.sender.route(id) = None;
    }

    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        // SAFETY: the caller keeps the payloads at least until this call returns.
        let taken = unsafe { self.sender.send(&self.socket, batch) };
        self.taken.0 += taken as u64;
        self.retry_at = (taken < batch.len()).then(|| self.clock.now() + FULL_RETRY);
        taken
    }

    fn completed(&mut self) -> Ticket {
        self.taken
    }

    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals) {
        // The iface may have nothing left to send, and must not be woken for ever.
        self.retry_at.take_if(|retry_at| *retry_at <= self.clock.now());
        self.receiver.receive(&self.socket, pool, arrivals);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn next_deadline(&self) -> Option<Time> {
        self.retry_at
    }
}
