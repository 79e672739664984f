//! Takes datagrams from the socket.
//!
//! A receive buffer holds a [`Note`], and from [`HEAD`] on what the kernel gave: one or more
//! datagrams from the same sender, each behind its key.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use arrayvec::ArrayVec;
use ucs_util::{Pool, Skb};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::KEY_LEN;
use super::socket::{Ends, Envelope, MAX_RECEIVES, Socket, socket_addr};
use crate::link::{Arrivals, Incoming, Source};
use crate::wire::address::Qpn;

/// Puts the first datagram on a cache line.
const HEAD: usize = 64 - KEY_LEN;
/// The most that the kernel joins in one buffer.
const MAX_JOINED: usize = 1 << 16;
/// A buffer this full has paid for its system call, and is best read while it is in the cache.
const LARGE: usize = 16 << 10;
/// How many polls in a row must find something before a backlog is assumed.
const BACKLOG_STREAK: u32 = 2;

/// The [`Ends`] of what a buffer holds, with IPv4 addresses mapped.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Note {
    remote: [u8; 16],
    /// Zeros if unknown.
    local: [u8; 16],
    scope_id: u32,
    port: u32,
}

impl Note {
    #[inline]
    fn new(Ends { remote, local }: Ends) -> Self {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self {
            remote: octets(remote.ip()),
            local: local.map(octets).unwrap_or_default(),
            scope_id: if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 },
            port: remote.port().into(),
        }
    }
}

/// The ends that the datagrams in a receive buffer used.
pub(super) fn noted_ends(buffer: &[u8]) -> Option<Ends> {
    let (note, _) = Note::read_from_prefix(buffer).ok()?;
    let local = Ipv6Addr::from(note.local).to_canonical();
    Some(Ends {
        remote: socket_addr(note.remote.into(), note.port as u16, note.scope_id),
        local: (!local.is_unspecified()).then_some(local),
    })
}

#[inline]
pub(super) fn source(remote: SocketAddr) -> Source {
    let host = match remote.ip() {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => (ip.to_bits() % u128::from(u32::MAX - 4)) as u32,
    };
    Source { qpn: Qpn(remote.port().into()), host: host.max(1) }
}

pub(super) struct Receiver {
    key: [u8; KEY_LEN],
    mtu: usize,
    joined: bool,
    batch: usize,
    /// Polls in a row that found small buffers, and may have left more.
    streak: u32,
}

impl Receiver {
    pub fn new(key: [u8; KEY_LEN], mtu: usize, joined: bool, max_poll: usize) -> Self {
        Self { key, mtu, joined, batch: max_poll.clamp(1, MAX_RECEIVES), streak: 0 }
    }

    pub fn buffer_size(&self) -> usize {
        HEAD + if self.joined { MAX_JOINED } else { KEY_LEN + self.mtu }
    }

    pub fn batch(&self) -> usize {
        self.batch
    }

    /// An unconnected socket reports no peer's errors, so every failure means "nothing yet".
    #[inline]
    pub fn receive(&mut self, socket: &Socket, pool: &mut Pool, arrivals: &mut Arrivals) {
        if self.streak >= BACKLOG_STREAK {
            return self.receive_backlog(socket, pool, arrivals);
        }
        let Some(mut skb) = pool.get() else { return };
        match socket.receive(&mut skb[HEAD..]) {
            Ok(envelope) => {
                self.streak = if envelope.len < LARGE { self.streak + 1 } else { 0 };
                self.accept(skb, &envelope, pool, arrivals);
            }
            Err(_) => {
                self.streak = 0;
                pool.put(skb);
            }
        }
    }

    fn receive_backlog(&mut self, socket: &Socket, pool: &mut Pool, arrivals: &mut Arrivals) {
        let mut skbs: ArrayVec<Skb, MAX_RECEIVES> =
            std::iter::from_fn(|| pool.get()).take(self.batch).collect();
        let mut envelopes = ArrayVec::new();
        let _ = socket.receive_many(skbs.iter_mut().map(|skb| &mut skb[HEAD..]), &mut envelopes);
        if envelopes.len() < 2 || envelopes.iter().any(|envelope| envelope.len >= LARGE) {
            self.streak = 0;
        }
        // In reverse, so that the pool hands them out in the same order again.
        skbs.drain(envelopes.len()..).rev().for_each(|skb| pool.put(skb));
        for (skb, envelope) in skbs.into_iter().zip(&envelopes) {
            self.accept(skb, envelope, pool, arrivals);
        }
    }

    #[inline]
    fn accept(&self, mut skb: Skb, envelope: &Envelope, pool: &mut Pool, arrivals: &mut Arrivals) {
        if envelope.truncated || envelope.segment_size == 0 {
            arrivals.foreign += 1;
            return pool.put(skb);
        }
        let (buffer, source) = (arrivals.buffers.len() as u32, source(envelope.ends.remote));
        let before = arrivals.datagrams.len();
        let mut offset = (HEAD + KEY_LEN) as u32;
        for segment in skb[HEAD..][..envelope.len].chunks(envelope.segment_size) {
            match segment.split_first_chunk() {
                Some((key, bytes)) if *key == self.key && bytes.len() <= self.mtu => {
                    let len = bytes.len() as u32;
                    arrivals.datagrams.push(Incoming { buffer, offset, len, source });
                }
                _ => arrivals.foreign += 1,
            }
            offset += segment.len() as u32;
        }
        if arrivals.datagrams.len() == before {
            return pool.put(skb);
        }
        skb[..size_of::<Note>()].copy_from_slice(Note::new(envelope.ends).as_bytes());
        arrivals.buffers.push(skb);
    }
}
