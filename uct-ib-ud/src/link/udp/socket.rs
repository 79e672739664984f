//! A non-blocking UDP socket, with the calls and control messages that `socket2` lacks.

use std::io::{self, IoSlice};
use std::mem::{size_of, zeroed};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use arrayvec::ArrayVec;
use libc::c_int;
use socket2::{Domain, SockAddr, Type};
use uct_core::Error;

/// The most messages in one `sendmmsg`.
pub(crate) const MAX_SENDS: usize = 32;
/// The most buffers in one `recvmmsg`.
pub(crate) const MAX_RECEIVES: usize = 16;

/// The two ends of an exchange. IPv4 addresses are never in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ends {
    pub remote: SocketAddr,
    /// Needed, and known, only on a socket that is bound to a wildcard.
    pub local: Option<IpAddr>,
}

/// One datagram to send, or several that the kernel will cut apart.
pub(crate) struct Message<'a> {
    pub ends: &'a Ends,
    /// Which of the slices passed with it make up its bytes.
    pub parts: Range<usize>,
    pub segment_size: Option<u16>,
}

/// What the kernel says about the bytes that it put in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub ends: Ends,
    pub len: usize,
    /// The length of each datagram but the last, if several were joined; otherwise `len`.
    pub segment_size: usize,
    pub truncated: bool,
}

/// Sending, apart from the socket so that tests can make it fail in every way.
pub(crate) trait Transmit {
    /// Sends from the front of `messages`, and returns how many. As with `sendmmsg`, an error
    /// is reported only for the first.
    fn transmit(&self, messages: &[Message<'_>], parts: &[IoSlice<'_>]) -> io::Result<usize>;
}

#[derive(Debug)]
pub(crate) struct Socket(socket2::Socket);

impl Socket {
    /// A socket for addresses of the same family as `like`, not yet bound.
    pub fn new(like: SocketAddr) -> io::Result<Self> {
        socket2::Socket::new(Domain::for_address(like), Type::DGRAM.nonblocking(), None).map(Self)
    }

    /// Binds, and returns the address with its port. The IPv6 wildcard serves IPv4 too.
    pub fn bind(address: SocketAddr) -> Result<(Self, SocketAddr), Error> {
        let socket = Self::new(address).map_err(failed("socket", address))?;
        socket.prepare(address.ip()).map_err(failed("setsockopt", address))?;
        socket.0.bind(&address.into()).map_err(failed("bind", address))?;
        let bound = socket.0.local_addr().map_err(failed("getsockname", address))?;
        Ok((socket, bound.as_socket().unwrap_or(address)))
    }

    fn prepare(&self, ip: IpAddr) -> io::Result<()> {
        // Never fragment, and ignore what ICMP claims about a path: the iface probes it.
        self.set_option(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        let wildcard = ip.is_unspecified().into();
        if ip.is_ipv4() {
            return self.set_option(libc::SOL_IP, libc::IP_PKTINFO, wildcard);
        }
        self.0.set_only_v6(false)?;
        self.set_option(libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        self.set_option(libc::SOL_IPV6, libc::IPV6_DONTFRAG, 1)?;
        self.set_option(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, wildcard)
    }

    pub fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (fd, len) = (self.0.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the kernel reads `len` bytes of `value` during the call.
        let result = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) };
        checked(result as isize).map(drop)
    }

    /// Whether the kernel knows segmented sends. One that does not would send them uncut.
    pub fn can_segment(&self) -> bool {
        self.set_option(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Lets the kernel join received datagrams, and returns whether it can.
    pub fn enable_joining(&self) -> bool {
        self.set_option(libc::SOL_UDP, libc::UDP_GRO, 1).is_ok()
    }

    /// Asks for buffers of `size`, and returns the sizes granted for receiving and sending.
    /// The kernel allows twice as much, for its own overhead.
    pub fn request_buffers(&self, size: usize) -> io::Result<(usize, usize)> {
        let size = size.min(c_int::MAX as usize / 2);
        self.0.set_recv_buffer_size(size)?;
        self.0.set_send_buffer_size(size)?;
        Ok((self.0.recv_buffer_size()? / 2, self.0.send_buffer_size()? / 2))
    }

    /// The MTU of the named interface, in this socket's network namespace.
    pub fn interface_mtu(&self, name: &str) -> io::Result<usize> {
        // SAFETY: all zeros is a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { zeroed() };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = from as libc::c_char;
        }
        // SAFETY: `SIOCGIFMTU` takes an `ifreq` with a terminated name, and fills `ifru_mtu`.
        unsafe {
            checked(libc::ioctl(self.0.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) as isize)?;
            Ok(request.ifr_ifru.ifru_mtu as usize)
        }
    }

    /// Fills one buffer. `recvmmsg` would go on to look for a second datagram.
    #[inline]
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Envelope> {
        let mut slot = Slot::new(buffer);
        let mut header = slot.header();
        // SAFETY: `header` points into `slot` and `buffer`, which outlive the call.
        let len = checked(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut header, 0) })?;
        // SAFETY: the kernel has just filled `header`, and `slot` has not moved.
        Ok(unsafe { envelope(&header, len) })
    }

    /// Fills buffers from the front, and describes each that it filled.
    pub fn receive_many<'a>(
        &self,
        buffers: impl Iterator<Item = &'a mut [u8]>,
        envelopes: &mut ArrayVec<Envelope, MAX_RECEIVES>,
    ) -> io::Result<()> {
        let mut slots: ArrayVec<Slot, MAX_RECEIVES> =
            buffers.take(envelopes.remaining_capacity()).map(Slot::new).collect();
        let mut headers: ArrayVec<libc::mmsghdr, MAX_RECEIVES> =
            slots.iter_mut().map(|slot| batched(slot.header())).collect();
        let (fd, count) = (self.0.as_raw_fd(), headers.len() as _);
        // SAFETY: `headers` point into `slots` and the buffers, which outlive the call.
        let filled = unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), count, 0, ptr::null_mut()) };
        for header in &headers[..checked(filled as isize)?] {
            // SAFETY: the kernel has just filled `header`, and `slots` have not moved.
            envelopes.push(unsafe { envelope(&header.msg_hdr, header.msg_len as usize) });
        }
        Ok(())
    }

    fn send_many(&self, messages: &[Message<'_>], parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut labels: ArrayVec<Label, MAX_SENDS> =
            messages.iter().take(MAX_SENDS).map(Label::new).collect();
        let mut headers = ArrayVec::<libc::mmsghdr, MAX_SENDS>::new();
        for (label, message) in labels.iter_mut().zip(messages) {
            headers.push(batched(label.header(&parts[message.parts.clone()])));
        }
        let (fd, count) = (self.0.as_raw_fd(), headers.len() as _);
        // SAFETY: `headers` point into `labels` and `parts`, which outlive the call.
        checked(unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), count, 0) } as isize)
    }
}

impl Transmit for Socket {
    /// Makes the simplest call that will do, since each step up costs about 100 ns.
    #[inline]
    fn transmit(&self, messages: &[Message<'_>], parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let [message] = messages else { return self.send_many(messages, parts) };
        match &parts[message.parts.clone()] {
            [bytes] if message.ends.local.is_none() && message.segment_size.is_none() => {
                self.0.send_to(bytes, &message.ends.remote.into())?;
            }
            parts => {
                let mut label = Label::new(message);
                // SAFETY: the header points into `label` and `parts`, which outlive the call.
                checked(unsafe { libc::sendmsg(self.0.as_raw_fd(), &label.header(parts), 0) })?;
            }
        }
        Ok(1)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Socket> for std::net::UdpSocket {
    fn from(socket: Socket) -> Self {
        socket.0.into()
    }
}

/// Turns the failure of `call` on the socket of `address` into an [`Error`].
pub(crate) fn failed(call: &'static str, address: SocketAddr) -> impl Fn(io::Error) -> Error {
    move |cause| Error::System { call, device: format!("UDP {address}"), cause }
}

#[inline]
fn checked(result: isize) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

fn batched(msg_hdr: libc::msghdr) -> libc::mmsghdr {
    libc::mmsghdr { msg_hdr, msg_len: 0 }
}

/// Aligned room for control messages: one address, and one segment size.
type Control = [u64; 8];

/// What the header of one send points at, apart from the bytes.
struct Label {
    remote: SockAddr,
    control: Control,
    control_len: usize,
}

impl Label {
    fn new(message: &Message<'_>) -> Self {
        let remote = message.ends.remote.into();
        let mut label = Self { remote, control: Control::default(), control_len: 0 };
        match message.ends.local {
            Some(IpAddr::V4(ip)) => {
                let ip = libc::in_addr { s_addr: ip.to_bits().to_be() };
                let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: ip, ipi_addr: ip };
                label.add(libc::SOL_IP, libc::IP_PKTINFO, info);
            }
            Some(IpAddr::V6(ip)) => {
                let ipi6_addr = libc::in6_addr { s6_addr: ip.octets() };
                let info = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 };
                label.add(libc::SOL_IPV6, libc::IPV6_PKTINFO, info);
            }
            None => {}
        }
        if let Some(size) = message.segment_size {
            label.add(libc::SOL_UDP, libc::UDP_SEGMENT, size);
        }
        label
    }

    fn add<T>(&mut self, level: c_int, kind: c_int, value: T) {
        // SAFETY: the assertion keeps the writes within `control`, and `control_len` is a sum
        // of `CMSG_SPACE`s, so the header is aligned.
        unsafe {
            let end = self.control_len + libc::CMSG_SPACE(size_of::<T>() as u32) as usize;
            assert!(end <= size_of::<Control>());
            let header: *mut libc::cmsghdr =
                self.control.as_mut_ptr().byte_add(self.control_len).cast();
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
            (*header).cmsg_level = level;
            (*header).cmsg_type = kind;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
            self.control_len = end;
        }
    }

    fn header(&mut self, parts: &[IoSlice<'_>]) -> libc::msghdr {
        // SAFETY: all zeros is a valid `msghdr`.
        let mut header: libc::msghdr = unsafe { zeroed() };
        header.msg_name = self.remote.as_ptr().cast_mut().cast();
        header.msg_namelen = self.remote.len();
        // `IoSlice` is guaranteed to be an `iovec`.
        header.msg_iov = parts.as_ptr().cast_mut().cast();
        header.msg_iovlen = parts.len() as _;
        header.msg_control = self.control.as_mut_ptr().cast();
        header.msg_controllen = self.control_len as _;
        header
    }
}

/// What the header of one receive points at.
struct Slot {
    /// Also large enough for a `sockaddr_in`.
    remote: libc::sockaddr_in6,
    buffer: libc::iovec,
    control: Control,
}

impl Slot {
    #[inline]
    fn new(buffer: &mut [u8]) -> Self {
        let buffer = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: all zeros is a valid `sockaddr_in6`.
        Self { remote: unsafe { zeroed() }, buffer, control: Control::default() }
    }

    #[inline]
    fn header(&mut self) -> libc::msghdr {
        // SAFETY: all zeros is a valid `msghdr`.
        let mut header: libc::msghdr = unsafe { zeroed() };
        header.msg_name = (&raw mut self.remote).cast();
        header.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
        header.msg_iov = &raw mut self.buffer;
        header.msg_iovlen = 1;
        header.msg_control = self.control.as_mut_ptr().cast();
        header.msg_controllen = size_of::<Control>() as _;
        header
    }
}

/// # Safety
/// `header` must come from a live [`Slot`] that has not moved, and be filled by the kernel.
#[inline]
unsafe fn envelope(header: &libc::msghdr, len: usize) -> Envelope {
    // SAFETY: the caller's promise.
    let remote = unsafe { remote(header.msg_name.cast()) };
    let truncated = header.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) != 0;
    let ends = Ends { remote, local: None };
    let mut envelope = Envelope { ends, len, segment_size: len, truncated };
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return envelope;
    }
    // SAFETY: the kernel wrote whole control messages, each of the type that its name implies.
    unsafe {
        let mut control = libc::CMSG_FIRSTHDR(header);
        while !control.is_null() {
            let data = libc::CMSG_DATA(control);
            match ((*control).cmsg_level, (*control).cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    envelope.segment_size = data.cast::<c_int>().read_unaligned() as usize;
                }
                (libc::SOL_IP, libc::IP_PKTINFO) => {
                    let ip = data.cast::<libc::in_pktinfo>().read_unaligned().ipi_spec_dst;
                    envelope.ends.local = Some(ipv4(ip).into());
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                    let ip = data.cast::<libc::in6_pktinfo>().read_unaligned().ipi6_addr;
                    envelope.ends.local = Some(Ipv6Addr::from(ip.s6_addr).to_canonical());
                }
                _ => {}
            }
            control = libc::CMSG_NXTHDR(header, control);
        }
    }
    envelope
}

/// # Safety
/// `name` must point at an initialised `sockaddr_in6`.
#[inline]
unsafe fn remote(name: *const libc::sockaddr_in6) -> SocketAddr {
    // SAFETY: a `sockaddr_in` is a shorter struct of integers with the same alignment.
    let (v4, v6) = unsafe { (name.cast::<libc::sockaddr_in>().read(), name.read()) };
    if c_int::from(v4.sin_family) == libc::AF_INET {
        return (ipv4(v4.sin_addr), u16::from_be(v4.sin_port)).into();
    }
    socket_addr(v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port), v6.sin6_scope_id)
}

fn ipv4(ip: libc::in_addr) -> Ipv4Addr {
    u32::from_be(ip.s_addr).into()
}

/// Unmaps an IPv4 address, and keeps the scope only where one is needed.
#[inline]
pub(crate) fn socket_addr(ip: IpAddr, port: u16, scope_id: u32) -> SocketAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, scope_id).into()
        }
        ip => SocketAddr::new(ip, port),
    }
}
