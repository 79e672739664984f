//! The links that a world can be built on.

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use uct_ib_ud::{Error, Iface, LinkChoice, Settings, sim};

use super::World;
use crate::softverbs::{DeviceSpec, Fabric, Gid};

/// Names the devices of [`Link::Named`], as in `rxe0:1,rxe1:1`. Nodes take them in turn.
pub const DEVICES_VARIABLE: &str = "UD_TEST_DEVICES";

/// What carries a world's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The simulated network, with virtual time and no background progress.
    Sim,
    /// UDP on 127.0.0.1.
    Udp4,
    /// UDP on ::1.
    Udp6,
    /// A software InfiniBand device for each node.
    SoftInfiniBand,
    /// A software RoCE v2 device for each node.
    SoftRoce,
    /// The system's verbs devices that [`DEVICES_VARIABLE`] names.
    Named,
}

pub(super) enum Medium {
    Sim(sim::Network),
    Udp(IpAddr),
    Soft(fn(&str, u16) -> DeviceSpec, Fabric),
    Named(Vec<String>),
}

fn roce(name: &str, host: u16) -> DeviceSpec {
    let [high, low] = host.to_be_bytes();
    DeviceSpec::roce(name, [Some(Gid::v2_ipv4([10, 0, high, low]))])
}

impl Medium {
    pub fn new(link: Link) -> Self {
        match link {
            Link::Sim => Self::Sim(sim::Network::default()),
            Link::Udp4 => Self::Udp(Ipv4Addr::LOCALHOST.into()),
            Link::Udp6 => Self::Udp(Ipv6Addr::LOCALHOST.into()),
            Link::SoftInfiniBand => Self::Soft(DeviceSpec::infiniband, Fabric::new([])),
            Link::SoftRoce => Self::Soft(roce, Fabric::new([])),
            Link::Named => {
                let names = env::var(DEVICES_VARIABLE)
                    .unwrap_or_else(|_| panic!("{DEVICES_VARIABLE} must name verbs devices"));
                Self::Named(names.split(',').map(str::to_owned).collect())
            }
        }
    }

    pub fn add_place(&self, node: usize) {
        match self {
            Self::Sim(network) => assert_eq!(network.add_node(), World::sim_node(node)),
            Self::Soft(spec, fabric) => fabric.add(spec(&format!("soft{node}"), node as u16 + 1)),
            Self::Udp(_) | Self::Named(_) => {}
        }
    }

    pub fn settings(&self, node: usize) -> Settings {
        let mut settings = Settings::default();
        match self {
            Self::Sim(_) => {}
            Self::Udp(address) => {
                settings.link = LinkChoice::Udp;
                settings.net_devices = vec!["lo".to_owned()];
                settings.udp_address = Some(*address);
            }
            Self::Soft(_, fabric) => {
                settings.link = LinkChoice::Verbs;
                settings.net_devices = vec![format!("soft{node}:1")];
                settings.verbs_library = Some(fabric.library().to_owned());
            }
            Self::Named(names) => {
                settings.link = LinkChoice::Verbs;
                settings.net_devices = vec![names[node % names.len()].clone()];
            }
        }
        settings
    }

    pub fn open(&self, node: usize, settings: &Settings) -> Result<Iface, Error> {
        match self {
            Self::Sim(network) => Iface::open_simulated(network, World::sim_node(node), settings),
            _ => Iface::open(settings),
        }
    }
}
