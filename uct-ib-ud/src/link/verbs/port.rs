//! What a port reports, and the choice of a GID and a P_Key from it.

use std::fmt;
use std::net::Ipv6Addr;

use serde::Serialize;

use super::sys::{self, ibv_port_state as state};
use crate::wire::device_address::Pkey;

/// An address handle holds the index in one byte.
const MAX_GID_INDEX: u32 = 255;
const GRH_REQUIRED: u8 = 1;

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, but no subnet manager has finished configuring it.
    Initializing,
    /// It carries traffic.
    Active,
}

/// The framing of the packets sent from a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// Ethernet frames, which cannot cross a router.
    RoceV1,
    /// UDP over IPv4 or IPv6.
    RoceV2,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table, as `UCX_IB_GID_INDEX` takes it.
    pub index: u32,
    /// The GID. An IPv4 address appears mapped.
    pub address: Ipv6Addr,
    /// The framing that goes with it.
    pub kind: GidKind,
}

/// One port of an RDMA device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Port {
    /// Its number, counting from one.
    pub number: u8,
    /// Whether it is up.
    pub state: PortState,
    /// Whether it is Ethernet rather than InfiniBand.
    pub is_roce: bool,
    /// The longest datagram.
    pub mtu: u16,
    /// The nominal rate in gigabits a second.
    pub gigabits: f64,
    /// Its base LID, on InfiniBand.
    pub lid: u16,
    /// How many low bits of the LID choose a path.
    pub lmc: u8,
    /// Whether every packet needs a global route header, as on some virtual functions.
    pub requires_grh: bool,
    /// The GIDs in use.
    pub gids: Vec<Gid>,
    /// The P_Key table, with each entry's membership bit.
    pub pkeys: Vec<u16>,
}

impl Gid {
    pub(super) fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    /// Whether this is a RoCE GID that the system made up, rather than one that was configured.
    pub(super) fn is_link_local(&self) -> bool {
        self.kind != GidKind::InfiniBand
            && match self.address.to_ipv4_mapped() {
                Some(ip) => ip.is_link_local(),
                None => self.address.is_unicast_link_local(),
            }
    }
}

impl Port {
    pub(super) fn new(
        number: u8,
        attributes: &sys::ibv_port_attr,
        gids: Vec<Gid>,
        pkeys: Vec<Pkey>,
    ) -> Self {
        Self {
            number,
            state: match attributes.state {
                state::IBV_PORT_ACTIVE | state::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                state::IBV_PORT_INIT | state::IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            is_roce: u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            mtu: 128 << attributes.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            gigabits: gigabits(attributes.active_width, attributes.active_speed),
            lid: attributes.lid,
            lmc: attributes.lmc.min(7),
            requires_grh: attributes.flags & GRH_REQUIRED != 0,
            gids,
            pkeys: pkeys.iter().map(|pkey| pkey.0).collect(),
        }
    }

    /// The GIDs that an address handle can name.
    pub(super) fn usable_gids(&self) -> impl Iterator<Item = Gid> {
        self.gids.iter().copied().filter(|gid| gid.index <= MAX_GID_INDEX)
    }

    /// The GID at `wanted`, or else the best: RoCE v2 before v1, then routable before
    /// link-local, then IPv4 before IPv6, then the lowest index.
    pub(super) fn choose_gid(&self, wanted: Option<u32>) -> Result<Gid, String> {
        let mut usable = self.usable_gids();
        let Some(index) = wanted else {
            let rank =
                |gid: &Gid| (gid.kind != GidKind::RoceV2, gid.is_link_local(), !gid.is_ipv4());
            return usable
                .min_by_key(rank)
                .ok_or_else(|| "it has no GID: give its network interface an IP address".into());
        };
        usable.find(|gid| gid.index == index).ok_or_else(|| {
            let present: Vec<_> = self.gids.iter().map(|gid| gid.index).collect();
            format!("UCX_IB_GID_INDEX is {index}, but its GIDs are at {present:?}")
        })
    }

    /// The index and value of the first full member of the `wanted` partition, or of any, else
    /// of the first limited one.
    pub(super) fn choose_pkey(&self, wanted: Option<u16>) -> Result<(u16, Pkey), String> {
        let valid = (0..).zip(self.pkeys.iter().map(|&pkey| Pkey(pkey)));
        let valid = valid.filter(|(_, pkey)| pkey.partition() != 0);
        let wanted = wanted.map(|pkey| Pkey(pkey).partition());
        valid
            .clone()
            .filter(|(_, pkey)| wanted.is_none_or(|partition| partition == pkey.partition()))
            .min_by_key(|(_, pkey)| !pkey.is_full_member())
            .ok_or_else(|| match wanted {
                None => "it is in no partition: check the subnet manager's configuration".into(),
                Some(partition) => {
                    let present: Vec<_> = valid.map(|(_, pkey)| format!("{:#x}", pkey.0)).collect();
                    let present = present.join(", ");
                    format!("UCX_UD_PKEY is {partition:#x}, but its P_Keys are [{present}]")
                }
            })
    }
}

/// Decodes the bits that `ibv_query_port` reports.
fn gigabits(width: u8, speed: u8) -> f64 {
    const LANES: [f64; 5] = [1.0, 4.0, 8.0, 12.0, 2.0];
    const LANE_RATES: [f64; 8] = [2.5, 5.0, 10.0, 10.0, 14.0, 25.0, 50.0, 100.0];
    let decode =
        |table: &[f64], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&table[0]);
    decode(&LANES, width) * decode(&LANE_RATES, speed)
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(f, "GID {} ({kind} {})", self.index, self.address.to_canonical())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    pub fn port(gids: &[(u32, GidKind, &str)]) -> Port {
        let gid = |&(index, kind, text): &(_, _, &str)| Gid {
            index,
            kind,
            address: text.parse().unwrap(),
        };
        Port {
            number: 1,
            state: PortState::Active,
            is_roce: gids.iter().all(|gid| gid.1 != InfiniBand),
            mtu: 4096,
            gigabits: 100.0,
            lid: 8,
            lmc: 0,
            requires_grh: false,
            gids: gids.iter().map(gid).collect(),
            pkeys: vec![0xffff],
        }
    }

    #[test]
    fn gids_are_chosen_from_routable_v2_down() {
        let mut port = port(&[
            (0, RoceV1, "fe80::1"),
            (1, RoceV2, "fe80::1"),
            (2, RoceV2, "::ffff:169.254.0.1"),
            (4, RoceV1, "2001:db8::1"),
            (5, RoceV2, "2001:db8::1"),
            (8, RoceV1, "::ffff:192.0.2.1"),
            (9, RoceV2, "::ffff:192.0.2.1"),
            (11, RoceV2, "::ffff:192.0.2.2"),
            (256, RoceV2, "::ffff:192.0.2.3"),
        ]);
        for expected in [9, 11, 5, 2, 1, 8, 4, 0] {
            assert_eq!(port.choose_gid(None).unwrap().index, expected);
            port.gids.retain(|gid| gid.index != expected);
        }
        assert!(port.choose_gid(None).unwrap_err().contains("IP address"));
    }

    #[test]
    fn a_named_gid_must_exist() {
        let port = port(&[(0, RoceV1, "fe80::1"), (3, RoceV2, "::ffff:192.0.2.1")]);
        assert_eq!(port.choose_gid(Some(0)).unwrap().kind, RoceV1);
        assert!(port.choose_gid(Some(2)).unwrap_err().contains("[0, 3]"));
    }

    #[test]
    fn full_members_are_chosen_before_limited_ones() {
        let with = |pkeys: &[u16]| Port { pkeys: pkeys.into(), ..port(&[]) };
        let mixed = with(&[0x8000, 0x7fff, 0x0003, 0x8002, 0x8003]);
        assert_eq!(mixed.choose_pkey(None), Ok((3, Pkey(0x8002))));
        assert_eq!(mixed.choose_pkey(Some(3)), Ok((4, Pkey(0x8003))));
        assert_eq!(mixed.choose_pkey(Some(0x7fff)), Ok((1, Pkey(0x7fff))));
        assert!(mixed.choose_pkey(Some(9)).unwrap_err().contains("0x8002"));
        assert_eq!(with(&[0, 0x0005]).choose_pkey(None), Ok((1, Pkey(5))));
        assert!(with(&[0, 0x8000]).choose_pkey(None).is_err());
    }

    #[test]
    fn rates_are_decoded() {
        assert_eq!([gigabits(2, 32), gigabits(16, 64), gigabits(0, 0)], [100.0, 100.0, 2.5]);
    }
}
