//! Compares the reading of a global route header with a plain one, for the fuzzer.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::grh::{GRH_LEN, Senders, digest};
use super::port::{Gid, GidKind, Port, PortState};

/// `input` is a choice of port, a source LID and a header. False if it is too short for that.
pub(crate) fn identify(input: &[u8]) -> bool {
    let [choice, low, high, rest @ ..] = input else { return false };
    let Some(grh) = rest.first_chunk::<GRH_LEN>() else { return false };
    let (lid, is_checked) = (u16::from_le_bytes([*low, *high]), choice & 4 == 0);
    let port = port(choice & 3 != 3, choice >> 5);
    let own = port.gids[usize::from(choice & 3) % 3];
    let senders = Senders::new(&port, own, is_checked);
    let (usual, any) = (senders.identify_usual(lid, grh), senders.identify(lid, grh));
    if !port.is_roce {
        let base = Some(u32::from(lid >> port.lmc << port.lmc));
        assert_eq!((usual, any), (base, base));
        return true;
    }

    let v4 = |at: usize| Ipv4Addr::from(*grh[at..].first_chunk().unwrap()).to_ipv6_mapped();
    let v6 = |at: usize| Ipv6Addr::from(*grh[at..].first_chunk::<16>().unwrap());
    let as_v4 = (grh[20] == 0x45).then(|| (v4(32), v4(36)));
    let as_v6 = (grh[0] >> 4 == 6).then(|| (v6(8), v6(24)));
    let expected = if own.index == 0 { as_v4 } else { as_v6 };
    let sender = expected.filter(|&(_, to)| to == own.address).map(|(from, _)| digest(from));
    let is_ours = |(_, to)| port.gids.iter().any(|gid| gid.address == to);
    let is_accepted = !is_checked || as_v4.into_iter().chain(as_v6).any(is_ours);
    assert_eq!((usual, any), (sender, sender.or(is_accepted.then_some(0))));
    true
}

/// Its addresses are mostly zeros, so that random headers often name them.
fn port(is_roce: bool, lmc: u8) -> Port {
    let mapped = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();
    let gids = vec![
        Gid { index: 0, address: mapped, kind: GidKind::RoceV2 },
        Gid { index: 1, address: mapped, kind: GidKind::RoceV1 },
        Gid { index: 2, address: Ipv6Addr::UNSPECIFIED, kind: GidKind::RoceV2 },
    ];
    Port {
        number: 1,
        state: PortState::Active,
        is_roce,
        mtu: 4096,
        gigabits: 100.0,
        lid: 0,
        lmc,
        requires_grh: false,
        gids,
        pkeys: Vec::new(),
    }
}
