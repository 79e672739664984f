//! The part of an address that names a port: a flag byte, then the fields that it announces.
//!
//! ```text
//! InfiniBand  flags  LID:2  [interface id:8]  [subnet:2|8]  [MTU:1] [GID index:1] [P_Key:2]
//! RoCE        flags  GID:16                                 [MTU:1] [GID index:1] [P_Key:2]
//! UDP, IPv4   0x30   IP:4   key:8
//! UDP, IPv6   0x31   IP:16  scope:4  key:8
//! simulation  0x32
//! ```
//!
//! The first two are UCX's. The others set both subnet flags at once, which UCX never does.
//! Numbers are little-endian; IP addresses and parts of GIDs keep their own order.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use arrayvec::ArrayVec;

/// The longest device address of any link.
pub const MAX_DEVICE_ADDRESS: usize = 31;

const HAS_GID_INDEX: u8 = 0x01;
const HAS_MTU: u8 = 0x02;
const HAS_PKEY: u8 = 0x04;
const ROCE: u8 = 0x08;
const ROCE_IPV6: u8 = 0x10;
const ROCE_VERSION_SHIFT: u8 = 5;
const SHORT_SUBNET: u8 = 0x10;
const FULL_SUBNET: u8 = 0x20;
const HAS_INTERFACE_ID: u8 = 0x40;
const NOT_UCX: u8 = SHORT_SUBNET | FULL_SUBNET;
const UDP_IPV4: u8 = NOT_UCX;
const UDP_IPV6: u8 = NOT_UCX | 1;
const SIM: u8 = NOT_UCX | 2;

/// The subnet prefix of an InfiniBand fabric that was given none.
pub const LINK_LOCAL_SUBNET: u64 = 0xfe80 << 48;
const SITE_LOCAL_SUBNET: u64 = 0xfec0 << 48;
const DEFAULT_MTU: u16 = 4096;

type Bytes = ArrayVec<u8, MAX_DEVICE_ADDRESS>;

/// A partition's 15-bit number, under a bit that marks a full member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pkey(pub u16);

impl Pkey {
    pub const DEFAULT: Self = Self(0xffff);

    pub fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    pub fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0
    }
}

/// How RoCE packets are framed. The numbers are those of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoceVersion {
    V1 = 0,
    V1_5 = 1,
    V2 = 2,
    Any = 3,
}

/// An InfiniBand port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IbAddress {
    pub lid: u16,
    /// The high half of the GID.
    pub subnet: u64,
    /// The low half, given only by a port that routes globally.
    pub interface_id: Option<u64>,
    /// A power of two from 256 to 4096.
    pub mtu: u16,
    pub pkey: Pkey,
}

/// A RoCE port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoceAddress {
    pub gid: Ipv6Addr,
    pub version: RoceVersion,
    /// A power of two from 256 to 4096.
    pub mtu: u16,
    pub pkey: Pkey,
}

/// A port, on any kind of link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceAddress {
    Ib(IbAddress),
    Roce(RoceAddress),
    /// `scope_id` is kept for IPv6 only.
    Udp {
        ip: IpAddr,
        scope_id: u32,
        key: u64,
    },
    Sim,
}

impl DeviceAddress {
    /// Parses the front of `bytes`, and returns what follows.
    pub fn read(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let rest = &mut bytes;
        let [flags] = take(rest)?;
        let address = match flags {
            UDP_IPV4 => Self::Udp {
                ip: take::<4>(rest)?.into(),
                scope_id: 0,
                key: u64::from_le_bytes(take(rest)?),
            },
            UDP_IPV6 => Self::Udp {
                ip: take::<16>(rest)?.into(),
                scope_id: u32::from_le_bytes(take(rest)?),
                key: u64::from_le_bytes(take(rest)?),
            },
            SIM => Self::Sim,
            _ if flags & ROCE != 0 => Self::Roce(read_roce(flags, rest)?),
            _ => Self::Ib(read_ib(flags, rest)?),
        };
        Some((address, bytes))
    }

    pub fn to_bytes(self) -> Bytes {
        let mut out = Bytes::from_iter([0]);
        out[0] = match self {
            Self::Ib(ib) => write_ib(ib, &mut out),
            Self::Roce(roce) => write_roce(roce, &mut out),
            Self::Udp { ip: IpAddr::V4(ip), key, .. } => {
                out.extend(ip.octets());
                out.extend(key.to_le_bytes());
                UDP_IPV4
            }
            Self::Udp { ip: IpAddr::V6(ip), scope_id, key } => {
                out.extend(ip.octets());
                out.extend(scope_id.to_le_bytes());
                out.extend(key.to_le_bytes());
                UDP_IPV6
            }
            Self::Sim => SIM,
        };
        out
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

fn read_ib(flags: u8, rest: &mut &[u8]) -> Option<IbAddress> {
    let lid = u16::from_le_bytes(take(rest)?);
    let interface_id = match flags & HAS_INTERFACE_ID {
        0 => None,
        _ => Some(u64::from_be_bytes(take(rest)?)),
    };
    let subnet = match flags & (SHORT_SUBNET | FULL_SUBNET) {
        0 => LINK_LOCAL_SUBNET,
        SHORT_SUBNET => SITE_LOCAL_SUBNET | u64::from(u16::from_be_bytes(take(rest)?)),
        FULL_SUBNET => u64::from_be_bytes(take(rest)?),
        _ => return None,
    };
    let (mtu, pkey) = read_tail(flags, rest)?;
    Some(IbAddress { lid, subnet, interface_id, mtu, pkey })
}

fn read_roce(flags: u8, rest: &mut &[u8]) -> Option<RoceAddress> {
    use RoceVersion::{Any, V1, V1_5, V2};
    let version = *[V1, V1_5, V2, Any].get(usize::from(flags >> ROCE_VERSION_SHIFT))?;
    let gid = take::<16>(rest)?.into();
    let (mtu, pkey) = read_tail(flags, rest)?;
    Some(RoceAddress { gid, version, mtu, pkey })
}

fn read_tail(flags: u8, rest: &mut &[u8]) -> Option<(u16, Pkey)> {
    let mtu = match flags & HAS_MTU {
        0 => DEFAULT_MTU,
        _ => match take(rest)? {
            [code @ 1..=5] => 128 << code,
            _ => return None,
        },
    };
    if flags & HAS_GID_INDEX != 0 {
        take::<1>(rest)?;
    }
    let pkey = match flags & HAS_PKEY {
        0 => Pkey::DEFAULT,
        _ => Pkey(u16::from_le_bytes(take(rest)?)),
    };
    Some((mtu, pkey))
}

/// Appends the fields and returns their flags, as do the other writers.
fn write_ib(ib: IbAddress, out: &mut Bytes) -> u8 {
    let mut flags = 0;
    out.extend(ib.lid.to_le_bytes());
    if let Some(id) = ib.interface_id {
        flags |= HAS_INTERFACE_ID;
        out.extend(id.to_be_bytes());
    }
    if ib.subnet & !0xffff == SITE_LOCAL_SUBNET {
        flags |= SHORT_SUBNET;
        out.extend((ib.subnet as u16).to_be_bytes());
    } else if ib.subnet != LINK_LOCAL_SUBNET {
        flags |= FULL_SUBNET;
        out.extend(ib.subnet.to_be_bytes());
    }
    flags | write_tail(ib.mtu, ib.pkey, out)
}

fn write_roce(roce: RoceAddress, out: &mut Bytes) -> u8 {
    out.extend(roce.gid.octets());
    let family = if roce.gid.to_ipv4_mapped().is_some() { 0 } else { ROCE_IPV6 };
    let version = (roce.version as u8) << ROCE_VERSION_SHIFT;
    ROCE | family | version | write_tail(roce.mtu, roce.pkey, out)
}

/// Never writes a GID index: UCX would take it for that of its own source GID.
fn write_tail(mtu: u16, pkey: Pkey, out: &mut Bytes) -> u8 {
    let mut flags = 0;
    if mtu < DEFAULT_MTU {
        flags |= HAS_MTU;
        out.push((mtu.max(256) / 128).ilog2() as u8);
    }
    if pkey != Pkey::DEFAULT {
        flags |= HAS_PKEY;
        out.extend(pkey.0.to_le_bytes());
    }
    flags
}

impl fmt::Display for RoceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V1 => "RoCE v1",
            Self::V1_5 => "RoCE v1.5",
            Self::V2 => "RoCE v2",
            Self::Any => "RoCE",
        })
    }
}

/// For people and logs, so it leaves out the UDP key.
impl fmt::Debug for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pkey = match *self {
            Self::Ib(ib) => {
                write!(f, "InfiniBand LID {}", ib.lid)?;
                if ib.interface_id.is_some() || ib.subnet != LINK_LOCAL_SUBNET {
                    write!(f, " GID {}", ib.gid())?;
                }
                ib.pkey
            }
            Self::Roce(roce) => {
                write!(f, "{} {}", roce.version, roce.gid.to_canonical())?;
                roce.pkey
            }
            Self::Udp { ip, .. } => return write!(f, "UDP {ip}"),
            Self::Sim => return f.write_str("simulated"),
        };
        if pkey != Pkey::DEFAULT {
            write!(f, " P_Key {:#06x}", pkey.0)?;
        }
        Ok(())
    }
}

impl IbAddress {
    /// The GID, whose low half is zero if the port did not give it.
    pub fn gid(&self) -> Ipv6Addr {
        (u128::from(self.subnet) << 64 | u128::from(self.interface_id.unwrap_or(0))).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IB: IbAddress = IbAddress {
        lid: 5,
        subnet: LINK_LOCAL_SUBNET,
        interface_id: None,
        mtu: 4096,
        pkey: Pkey::DEFAULT,
    };

    fn roce(gid: &str, version: RoceVersion, mtu: u16) -> DeviceAddress {
        let gid = gid.parse().unwrap();
        DeviceAddress::Roce(RoceAddress { gid, version, mtu, pkey: Pkey::DEFAULT })
    }

    fn udp(ip: &str, scope_id: u32) -> DeviceAddress {
        DeviceAddress::Udp { ip: ip.parse().unwrap(), scope_id, key: 0x0807_0605_0403_0201 }
    }

    fn bytes(text: &str) -> Vec<u8> {
        hex::decode(text.replace(' ', "")).unwrap()
    }

    #[test]
    fn stored_forms_are_fixed() {
        let global = IbAddress {
            subnet: 0x2001_0db8_0000_0001,
            interface_id: Some(0x0002_c903_0000_0009),
            mtu: 2048,
            pkey: Pkey(0x8002),
            ..IB
        };
        for (address, text) in [
            (DeviceAddress::Ib(IB), "00 0500"),
            (DeviceAddress::Ib(IbAddress { subnet: 0xfec0 << 48 | 0x1234, ..IB }), "10 0500 1234"),
            (DeviceAddress::Ib(global), "66 0500 0002c90300000009 20010db800000001 04 0280"),
            (
                roce("::ffff:192.0.2.1", RoceVersion::V2, 1024),
                "4a 00000000000000000000ffffc0000201 03",
            ),
            (roce("fe80::1", RoceVersion::V1, 4096), "18 fe800000000000000000000000000001"),
            (udp("192.0.2.1", 0), "30 c0000201 0102030405060708"),
            (udp("fe80::1", 2), "31 fe800000000000000000000000000001 02000000 0102030405060708"),
            (DeviceAddress::Sim, "32"),
        ] {
            let stored = bytes(text);
            assert_eq!(address.to_bytes().as_slice(), stored);
            assert_eq!(DeviceAddress::read(&stored), Some((address, &[][..])));
            for cut in 0..stored.len() {
                assert_eq!(DeviceAddress::read(&stored[..cut]), None);
            }
        }
    }

    #[test]
    fn a_gid_index_is_skipped() {
        let expected = DeviceAddress::Ib(IbAddress { pkey: Pkey(0x8002), ..IB });
        assert_eq!(DeviceAddress::read(&bytes("05 0500 07 0280")), Some((expected, &[][..])));
    }

    #[test]
    fn unknown_links_versions_and_mtus_are_refused() {
        for start in ["33", "88", "02 0500 00", "02 0500 06"] {
            assert_eq!(DeviceAddress::read(&[bytes(start), vec![1; 32]].concat()), None);
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_survives_a_round_trip(bytes in any::<[u8; 32]>()) {
            if let Some((address, rest)) = DeviceAddress::read(&bytes) {
                prop_assert!(bytes.len() - rest.len() <= MAX_DEVICE_ADDRESS);
                let written = address.to_bytes();
                prop_assert_eq!(DeviceAddress::read(&written), Some((address, &[][..])));
            }
        }
    }
}
