//! Who sent a datagram, and whether it was meant for this port.
//!
//! Each receive begins with 40 bytes of room for a global route header. On RoCE v2 over IPv4 the
//! last 20 are the IP header and the first 20 are undefined. Nothing portable tells which form
//! came, so the form that our own GID implies is tried first.

use std::net::Ipv6Addr;

use super::port::{Gid, GidKind, Port};

pub const GRH_LEN: usize = 40;

type Grh = [u8; GRH_LEN];

/// A GID's bytes as a little-endian number, which takes no shuffling to load and compare.
type Bits = u128;

/// The source and destination that a header names.
type Ends = (Bits, Bits);

pub enum Senders {
    /// The bits of a LID that name a port. A subnet gives all its ports the same LMC.
    InfiniBand {
        lid_mask: u16,
    },
    Roce(RoceFilter),
}

pub struct RoceFilter {
    own: Bits,
    expects_ipv4: bool,
    /// The port's GIDs, or `None` to accept any destination.
    accepted: Option<Vec<Bits>>,
}

impl Senders {
    pub fn new(port: &Port, own: Gid, check_destination: bool) -> Self {
        if !port.is_roce {
            return Self::InfiniBand { lid_mask: lid_mask(port.lmc) };
        }
        Self::Roce(RoceFilter {
            own: bits(own.address),
            expects_ipv4: own.kind == GidKind::RoceV2 && own.is_ipv4(),
            accepted: check_destination
                .then(|| port.gids.iter().map(|gid| bits(gid.address)).collect()),
        })
    }

    /// The sender's `Source::host`, or `None` if the datagram is for another port.
    pub fn identify(&self, source_lid: u16, grh: &Grh) -> Option<u32> {
        self.identify_usual(source_lid, grh).or_else(|| {
            let Self::Roce(RoceFilter { accepted: Some(accepted), .. }) = self else {
                return Some(0);
            };
            let mut readings = [as_ipv6(grh), as_ipv4(grh)].into_iter().flatten();
            // The peer may know us by another GID, and we it, so the sender stays unknown.
            readings.any(|(_, destination)| accepted.contains(&destination)).then_some(0)
        })
    }

    /// As [`identify`](Self::identify), but `None` for any destination other than our own GID.
    #[inline(always)]
    pub fn identify_usual(&self, source_lid: u16, grh: &Grh) -> Option<u32> {
        match self {
            Self::InfiniBand { lid_mask } => Some((source_lid & lid_mask).into()),
            Self::Roce(filter) => {
                let ours =
                    |(source, destination)| (destination == filter.own).then(|| fold(source));
                if filter.expects_ipv4 { ours(as_ipv4(grh)?) } else { ours(as_ipv6(grh)?) }
            }
        }
    }
}

pub fn lid_mask(lmc: u8) -> u16 {
    u16::MAX << lmc
}

pub fn digest(gid: Ipv6Addr) -> u32 {
    fold(bits(gid))
}

fn bits(gid: Ipv6Addr) -> Bits {
    Bits::from_le_bytes(gid.octets())
}

#[inline]
fn fold(bits: Bits) -> u32 {
    let half = (bits >> 64) as u64 ^ bits as u64;
    (half >> 32) as u32 ^ half as u32
}

#[inline]
fn as_ipv4(grh: &Grh) -> Option<Ends> {
    const VERSION_4_NO_OPTIONS: u8 = 0x45;
    const MAPPED: Bits = 0xffff << 80;
    let ip = |at| MAPPED | Bits::from(u32::from_le_bytes(field(grh, at))) << 96;
    (grh[20] == VERSION_4_NO_OPTIONS).then(|| (ip(32), ip(36)))
}

#[inline]
fn as_ipv6(grh: &Grh) -> Option<Ends> {
    let gid = |at| Bits::from_le_bytes(field(grh, at));
    (grh[0] >> 4 == 6).then(|| (gid(8), gid(24)))
}

#[inline]
fn field<const N: usize>(grh: &Grh, at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&grh[at..at + N]);
    bytes
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;
    use crate::link::verbs::port::tests::port;

    fn senders(own: usize, check: bool) -> Senders {
        let port = port(&[
            (0, RoceV2, "::ffff:192.0.2.1"),
            (1, RoceV1, "::ffff:192.0.2.1"),
            (2, RoceV2, "2001:db8::1"),
        ]);
        Senders::new(&port, port.gids[own], check)
    }

    fn ipv4(undefined: u8, source: [u8; 4], destination: [u8; 4]) -> Grh {
        [&[undefined; 20][..], &[0x45], &[0; 11], &source, &destination]
            .concat()
            .try_into()
            .unwrap()
    }

    fn ipv6(source: &str, destination: &str) -> Grh {
        let octets = |text: &str| text.parse::<Ipv6Addr>().unwrap().octets();
        [&[0x60; 8][..], &octets(source), &octets(destination)].concat().try_into().unwrap()
    }

    fn host(gid: &str) -> Option<u32> {
        Some(digest(gid.parse().unwrap()))
    }

    #[test]
    fn the_undefined_half_of_an_ipv4_header_is_ignored() {
        for undefined in 0..=255 {
            let ours = ipv4(undefined, [192, 0, 2, 7], [192, 0, 2, 1]);
            assert_eq!(senders(0, true).identify(0, &ours), host("::ffff:192.0.2.7"));
            assert_eq!(senders(2, true).identify(0, &ours), Some(0));
            let foreign = ipv4(undefined, [192, 0, 2, 7], [192, 0, 2, 9]);
            assert_eq!(senders(0, true).identify(0, &foreign), None);
            assert_eq!(senders(0, false).identify(0, &foreign), Some(0));
        }
    }

    #[test]
    fn ipv6_and_v1_headers_name_their_sender() {
        let v2 = ipv6("2001:db8::7", "2001:db8::1");
        assert_eq!(senders(2, true).identify(0, &v2), host("2001:db8::7"));
        assert_eq!(senders(0, true).identify(0, &v2), Some(0));
        assert_eq!(senders(2, true).identify(0, &ipv6("2001:db8::7", "2001:db8::9")), None);
        // 69 is 0x45, and falls where an IPv4 header would begin.
        let v1 = ipv6("::ffff:69.0.0.7", "::ffff:192.0.2.1");
        assert_eq!(senders(1, true).identify(0, &v1), host("::ffff:69.0.0.7"));
    }

    #[test]
    fn path_bits_do_not_change_an_infiniband_sender() {
        let port = Port { lmc: 2, ..port(&[(0, InfiniBand, "fe80::1")]) };
        assert_eq!(Senders::new(&port, port.gids[0], true).identify(0x13, &[0; 40]), Some(0x10));
    }
}
