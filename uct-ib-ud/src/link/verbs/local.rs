//! Our own place on the fabric, and the way from it to a peer's address.

use std::io;
use std::net::Ipv6Addr;

use uct_core::Error;

use super::grh::{digest, lid_mask};
use super::port::{Gid, GidKind, Port};
use super::sys;
use crate::Settings;
use crate::wire::address::PathIndex;
use crate::wire::device_address::{DeviceAddress, IbAddress, Pkey, RoceAddress, RoceVersion};

/// DSCP 26 and the ECN-capable bit, which lossless fabrics are commonly set up for.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;
/// On RoCE some drivers take the DLID for the UDP source port, which lies in this range.
const ROCE_SOURCE_PORTS: u16 = 0xc000;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// A port, and what the settings chose on it.
#[derive(Clone, Debug)]
pub struct Local {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub port: Port,
    pub gid: Gid,
    /// If not, the GID's old index may be another address's by now.
    has_gid: bool,
    pub pkey: Pkey,
    pub pkey_index: u16,
    service_level: u8,
    traffic_class: u8,
    hop_limit: u8,
    is_global: bool,
    lid_path_bits: Vec<u8>,
    roce_path_factor: u32,
}

/// All that differs between the address handles of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    /// Present if packets carry a global route header.
    gid: Option<Ipv6Addr>,
    lid: u16,
    source_path_bits: u8,
}

/// The way to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub destination: Destination,
    /// The `Source::host` of its datagrams.
    pub host: u32,
    pub mtu: u16,
}

impl Local {
    pub fn new(device: &str, port: Port, settings: &Settings) -> Result<Self, Error> {
        let name = format!("{device}:{}", port.number);
        let unfit = |why| Error::Device(format!("cannot use {name}: {why}"));
        let gid = port.choose_gid(settings.gid_index).map_err(unfit)?;
        let (pkey_index, pkey) = port.choose_pkey(settings.pkey).map_err(unfit)?;
        let service_level = settings.sl.unwrap_or(0);
        if service_level > 15 {
            return Err(Error::Setting(format!("UCX_UD_SL is {service_level}, but at most 15")));
        }
        let lid_path_bits = match &settings.lid_path_bits {
            bits if port.is_roce || bits.is_empty() => vec![0],
            bits => bits.clone(),
        };
        if let Some(bits) = lid_path_bits.iter().find(|&&bits| bits >> port.lmc != 0) {
            let lmc = port.lmc;
            return Err(unfit(format!("UCX_UD_LID_PATH_BITS has {bits}, but its LMC is {lmc}")));
        }
        let usual_class = if gid.kind == GidKind::RoceV2 { ROCE_V2_TRAFFIC_CLASS } else { 0 };
        Ok(Self {
            traffic_class: settings.traffic_class.unwrap_or(usual_class),
            hop_limit: settings.hop_limit,
            is_global: settings.is_global || port.requires_grh,
            roce_path_factor: settings.roce_path_factor,
            name,
            port,
            gid,
            has_gid: true,
            pkey,
            pkey_index,
            service_level,
            lid_path_bits,
        })
    }

    /// Follows our GID and P_Key to wherever they now lie in the port's tables. Peers know us
    /// by their values, so one that has gone is not replaced, and may yet return.
    pub fn update(&mut self, port: Port) {
        let same = |gid: &Gid| (gid.address, gid.kind) == (self.gid.address, self.gid.kind);
        let found = port.usable_gids().find(same);
        (self.gid, self.has_gid) = (found.unwrap_or(self.gid), found.is_some());
        if let Ok((index, _)) = port.choose_pkey(Some(self.pkey.0)) {
            self.pkey_index = index;
        }
        self.port = port;
    }

    pub fn address(&self) -> DeviceAddress {
        let (mtu, pkey, gid) = (self.port.mtu, self.pkey, self.gid.address);
        if self.port.is_roce {
            return DeviceAddress::Roce(RoceAddress {
                gid,
                version: self.roce_version(),
                mtu,
                pkey,
            });
        }
        let subnet = self.subnet();
        let routes_globally = self.is_global || router_lid(subnet).is_some();
        let interface_id = routes_globally.then_some(gid.to_bits() as u64);
        DeviceAddress::Ib(IbAddress { lid: self.port.lid, subnet, interface_id, mtu, pkey })
    }

    pub fn num_paths(&self) -> usize {
        self.lid_path_bits.len()
    }

    pub fn canonical_path(&self, path: PathIndex) -> PathIndex {
        let lane = self.lane(path);
        (0..path.0).map(PathIndex).find(|&lower| self.lane(lower) == lane).unwrap_or(path)
    }

    /// What a path index changes: the LID's path bits, or the offset of the UDP source port.
    fn lane(&self, PathIndex(path): PathIndex) -> u16 {
        match self.gid.kind {
            GidKind::RoceV2 => {
                u32::from(path).wrapping_mul(self.roce_path_factor) as u16 & !ROCE_SOURCE_PORTS
            }
            _ => self.lid_path_bits[usize::from(path) % self.lid_path_bits.len()].into(),
        }
    }

    /// A peer that has been `heard` is answered even where its address looks out of reach.
    pub fn way_to(&self, peer: DeviceAddress, path: PathIndex, heard: bool) -> Result<Way, Error> {
        let lane = self.lane(path);
        let (way, obstacle) = match peer {
            DeviceAddress::Ib(peer) if !self.port.is_roce => {
                (self.ib_way(peer, lane), self.ib_obstacle(peer))
            }
            DeviceAddress::Roce(peer) if self.port.is_roce => {
                let lid = ROCE_SOURCE_PORTS | lane;
                let destination = Destination { gid: Some(peer.gid), lid, source_path_bits: 0 };
                let way = Way { destination, host: digest(peer.gid), mtu: peer.mtu };
                (way, self.roce_obstacle(peer))
            }
            _ => return Err(self.unreachable(peer, "they are different kinds of link")),
        };
        match obstacle {
            None => Ok(way),
            Some(_) if heard => Ok(Way { host: 0, ..way }),
            Some(why) => Err(self.unreachable(peer, why)),
        }
    }

    fn ib_way(&self, peer: IbAddress, lane: u16) -> Way {
        let (lid, host) = if same_subnet(self.subnet(), peer.subnet) {
            (peer.lid | lane, peer.lid & lid_mask(self.port.lmc))
        } else {
            // Its datagrams will bear a router's LID.
            (router_lid(peer.subnet).unwrap_or(peer.lid | lane), 0)
        };
        let gid = peer.interface_id.map(|_| peer.gid());
        let destination = Destination { gid, lid, source_path_bits: lane as u8 };
        Way { destination, host: host.into(), mtu: peer.mtu }
    }

    fn ib_obstacle(&self, peer: IbAddress) -> Option<&'static str> {
        let routed = router_lid(self.subnet()).and(router_lid(peer.subnet)).is_some();
        if !routed && !same_subnet(self.subnet(), peer.subnet) {
            Some("they are in different subnets")
        } else if self.port.requires_grh && peer.interface_id.is_none() {
            Some("this port needs global addresses: set UCX_UD_IS_GLOBAL=y at the peer")
        } else {
            self.partition_obstacle(peer.pkey)
        }
    }

    fn roce_obstacle(&self, peer: RoceAddress) -> Option<&'static str> {
        let other_family = self.gid.is_ipv4() != peer.gid.to_ipv4_mapped().is_some();
        if ![self.roce_version(), RoceVersion::Any].contains(&peer.version) {
            Some("their RoCE versions differ: choose matching GIDs with UCX_IB_GID_INDEX")
        } else if self.gid.kind == GidKind::RoceV2 && other_family {
            Some("their IP families differ: choose matching GIDs with UCX_IB_GID_INDEX")
        } else {
            self.partition_obstacle(peer.pkey)
        }
    }

    fn partition_obstacle(&self, peer: Pkey) -> Option<&'static str> {
        if peer.partition() != self.pkey.partition() {
            Some("they are in different partitions: choose a common one with UCX_UD_PKEY")
        } else if !peer.is_full_member() && !self.pkey.is_full_member() {
            Some("both are limited members of their partition")
        } else {
            None
        }
    }

    fn unreachable(&self, peer: DeviceAddress, why: &str) -> Error {
        let (name, own) = (&self.name, self.address());
        Error::Unreachable(format!("{name} ({own:?}) cannot reach {peer:?}: {why}"))
    }

    /// The error for an address handle that could not be made.
    pub fn unresolved(&self, to: Destination, cause: &io::Error) -> Error {
        let (name, own) = (&self.name, self.gid);
        let peer = match to.gid {
            Some(gid) => gid.to_canonical().to_string(),
            None => format!("LID {}", to.lid),
        };
        Error::Unreachable(format!("ibv_create_ah failed on {name} from {own} to {peer}: {cause}"))
    }

    pub fn handle_attributes(&self, to: Destination) -> io::Result<sys::ibv_ah_attr> {
        if to.gid.is_some() && !self.has_gid {
            let why = "the port no longer has that GID: restore it, or open a new iface";
            return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, why));
        }
        let flow = u32::from(to.lid & !ROCE_SOURCE_PORTS);
        let grh = to.gid.map(|gid| sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: gid.octets() },
            // Other drivers derive the source port from this. Zero would mean "choose".
            flow_label: if self.gid.kind == GidKind::RoceV2 { !flow & FLOW_LABEL_MASK } else { 0 },
            sgid_index: self.gid.index as u8,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
        });
        Ok(sys::ibv_ah_attr {
            is_global: grh.is_some().into(),
            grh: grh.unwrap_or_default(),
            dlid: to.lid,
            sl: self.service_level,
            src_path_bits: to.source_path_bits,
            static_rate: 0,
            port_num: self.port.number,
        })
    }

    fn subnet(&self) -> u64 {
        (self.gid.address.to_bits() >> 64) as u64
    }

    fn roce_version(&self) -> RoceVersion {
        if self.gid.kind == GidKind::RoceV2 { RoceVersion::V2 } else { RoceVersion::V1 }
    }
}

/// The LID by which other subnets reach a port, where its prefix is `fec0:0:<LID>:<subnet>`.
fn router_lid(subnet: u64) -> Option<u16> {
    Some((subnet >> 16) as u16).filter(|&lid| subnet >> 32 == 0xfec0_0000 && lid != 0)
}

fn same_subnet(one: u64, other: u64) -> bool {
    let without_lid = |subnet: u64| subnet & !(u64::from(router_lid(subnet).unwrap_or(0)) << 16);
    without_lid(one) == without_lid(other)
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;
    use crate::link::verbs::port::tests::port;

    fn local(kind: GidKind, gid: &str, change: impl FnOnce(&mut Port, &mut Settings)) -> Local {
        let (mut port, mut settings) = (port(&[(3, kind, gid)]), Settings::default());
        change(&mut port, &mut settings);
        Local::new("dev", port, &settings).unwrap()
    }

    fn plain(kind: GidKind, gid: &str) -> Local {
        local(kind, gid, |_, _| {})
    }

    fn attributes(from: &Local, to: &Local, path: u8) -> sys::ibv_ah_attr {
        from.handle_attributes(
            from.way_to(to.address(), PathIndex(path), false).unwrap().destination,
        )
        .unwrap()
    }

    fn refusal(from: &Local, to: &Local) -> String {
        from.way_to(to.address(), PathIndex(0), false).unwrap_err().to_string()
    }

    #[test]
    fn infiniband_paths_cycle_through_the_lid_bits() {
        let from = local(InfiniBand, "fe80::1", |port, settings| {
            (port.lmc, settings.lid_path_bits, settings.sl) = (2, vec![0, 3], Some(5));
        });
        let got = attributes(&from, &plain(InfiniBand, "fe80::2"), 3);
        assert_eq!((got.dlid, got.src_path_bits, got.sl, got.is_global), (8 | 3, 3, 5, 0));
        assert_eq!([2, 3].map(|path| from.canonical_path(PathIndex(path)).0), [0, 1]);
    }

    #[test]
    fn a_peer_that_gives_its_gid_gets_a_route_header() {
        let global = local(InfiniBand, "fe80::2", |port, _| port.requires_grh = true);
        let ordinary = plain(InfiniBand, "fe80::1");
        let got = attributes(&ordinary, &global, 0);
        assert_eq!((got.is_global, got.grh.traffic_class, got.grh.flow_label), (1, 0, 0));
        assert!(refusal(&global, &ordinary).contains("UCX_UD_IS_GLOBAL"));
    }

    #[test]
    fn other_subnets_are_reached_only_by_router_lids() {
        let from = plain(InfiniBand, "fec0:0:c001:1::1");
        assert_eq!(attributes(&from, &plain(InfiniBand, "fec0:0:c002:2::2"), 0).dlid, 0xc002);
        assert_eq!(attributes(&from, &plain(InfiniBand, "fec0:0:c002:1::2"), 0).dlid, 8);
        assert!(refusal(&from, &plain(InfiniBand, "fec0:0:0:2::2")).contains("subnets"));
    }

    #[test]
    fn roce_paths_step_the_source_port() {
        let from = local(RoceV2, "::ffff:192.0.2.1", |_, settings| settings.roce_path_factor = 4);
        let got = attributes(&from, &plain(RoceV2, "::ffff:192.0.2.2"), 2);
        assert_eq!((got.is_global, got.dlid, got.grh.flow_label), (1, 0xc008, 0xf_fff7));
        assert_eq!((got.grh.sgid_index, got.grh.traffic_class, got.grh.hop_limit), (3, 106, 255));
        assert_eq!(from.canonical_path(PathIndex(2)), PathIndex(2));
        assert_eq!(plain(RoceV1, "fe80::1").canonical_path(PathIndex(2)), PathIndex(0));
    }

    #[test]
    fn refusals_name_their_cause() {
        let from = plain(RoceV2, "::ffff:192.0.2.1");
        assert!(refusal(&from, &plain(InfiniBand, "fe80::2")).contains("kinds of link"));
        assert!(refusal(&from, &plain(RoceV1, "::ffff:192.0.2.2")).contains("versions"));
        assert!(refusal(&from, &plain(RoceV2, "2001:db8::2")).contains("families"));
        let member = |pkey| local(InfiniBand, "fe80::1", |port, _| port.pkeys = vec![pkey]);
        assert!(refusal(&member(0x8002), &member(0x8003)).contains("different partitions"));
        assert!(refusal(&member(0x0002), &member(0x0002)).contains("limited"));
        assert!(member(0x0002).way_to(member(0x8002).address(), PathIndex(0), false).is_ok());
        assert!(member(0x8002).way_to(member(0x8003).address(), PathIndex(0), true).is_ok());
    }

    #[test]
    fn a_moved_gid_and_pkey_are_followed() {
        let mut local = plain(RoceV2, "::ffff:192.0.2.1");
        let address = local.address();
        let moved = port(&[(3, RoceV1, "::ffff:192.0.2.1"), (6, RoceV2, "::ffff:192.0.2.1")]);
        local.update(Port { pkeys: vec![0x8002, 0xffff], ..moved });
        assert_eq!((local.gid.index, local.pkey_index, local.address()), (6, 1, address));
    }
}
