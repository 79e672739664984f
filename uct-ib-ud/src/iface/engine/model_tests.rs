//! The engine's rings, lists and running counts, against a scan of the endpoint table.

use std::time::Duration;

use super::Engine;
use crate::iface::endpoint::{Marks, Owner, State};
use crate::iface::model_tests::{STEPS, for_each_seed};
use crate::iface::peer::PeerId;
use crate::sim::{Network, Verdict};
use crate::wire::number::EpId;
use crate::{AmId, Dialect, Iface, Settings};

fn recount(engine: &Engine) {
    let eps = || engine.eps.iter().filter(|(_, ep)| ep.core.state != State::Alias);
    let blocks = || eps().filter_map(|(id, ep)| Some((id, &ep.core, ep.active.as_ref()?.status)));
    assert_eq!(engine.active.len(), blocks().count());
    assert!(blocks().all(|(id, _, status)| engine.active[status.position as usize].index() == id));
    assert_eq!(
        engine.half_open,
        eps().filter(|(_, ep)| ep.core.marks.has(Marks::HALF_OPEN)).count()
    );

    for id in eps().map(|(_, ep)| ep.core.peer).filter(|&id| id != PeerId::NOBODY) {
        let (peer, own) = (&engine.peers[id], || eps().filter(|(_, ep)| ep.core.peer == id));
        let mut ring: Vec<_> = engine.eps_of(id).map(EpId::index).collect();
        ring.sort_unstable();
        assert_eq!(ring, own().map(|(index, _)| index).collect::<Vec<_>>());
        let unadopted = own().filter(|(_, ep)| ep.core.owner == Owner::Peer);
        assert_eq!(peer.unadopted as usize, unadopted.count());

        let busy = || blocks().filter(|(_, ep, _)| ep.peer == id).map(|(.., status)| status);
        assert_eq!(peer.congestion.in_flight(), busy().map(|status| status.charged).sum::<u32>());
        assert_eq!(usize::from(peer.flying), busy().filter(|status| status.charged > 0).count());
        assert_eq!(peer.senders as usize, busy().filter(|status| status.is_receiving).count());
    }
}

#[test]
fn rings_lists_and_counts_agree_with_the_endpoint_table() {
    for_each_seed(|rng| {
        let (network, mut losses) = (Network::default(), rng.fork());
        network.set_filter(
            move |_| if losses.u8(..8) == 0 { Verdict::Drop } else { Verdict::Deliver },
        );
        let mut nodes = [Dialect::Extended, Dialect::Extended, Dialect::Stock].map(|dialect| {
            let settings = Settings { dialect, ..Settings::default() };
            (Iface::open_simulated(&network, network.add_node(), &settings).unwrap(), Vec::new())
        });
        let addresses = nodes.each_ref().map(|(iface, _)| iface.address());
        for _ in 0..2 * STEPS {
            let (iface, eps) = rng.choice(&mut nodes).unwrap();
            match (rng.u8(..10), rng.choice(0..eps.len())) {
                (0, _) => eps.push(iface.tx().connect(rng.choice(&addresses).unwrap()).unwrap()),
                (1, Some(index)) if rng.bool() => iface.tx().destroy(eps.swap_remove(index)),
                // A refusal is one more step.
                (2..5, Some(index)) => {
                    _ = iface.tx().am_short(eps[index], AmId::new(0), &[0; 3000])
                }
                _ => {
                    network.advance(Duration::from_micros(1 << rng.u8(..12)));
                    iface.progress(&mut ());
                }
            }
            recount(&iface.tx().engine());
        }
    });
}
