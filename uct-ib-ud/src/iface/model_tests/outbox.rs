//! The outbox, against the list of what a slow link has been given.

use std::sync::{Arc, Mutex};

use ucs_util::{Clock, Pool, PoolLimits};
use uct_core::Error;

use super::{STEPS, for_each_seed, noise};
use crate::iface::outbox::Outbox;
use crate::iface::packer::Body;
use crate::iface::peer::{PeerId, Peers};
use crate::link::{Arrivals, Link, LinkInfo, Outgoing, Route, RouteId, Ticket};
use crate::proto::congestion::Limits;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::stock;
use crate::{Settings, sim};

const BUFFER: usize = 100;
const HEADER: [u8; 8] = *b"a header";

#[derive(Default)]
struct Wire {
    room: usize,
    taken: Vec<Outgoing>,
    /// What the link has read, which it does as late as it may.
    sent: Vec<Vec<u8>>,
}

impl Wire {
    fn complete(&mut self, count: usize) {
        for out in self.taken.drain(..count) {
            // SAFETY: the pool outlives the link. That the bytes are unchanged is what is tested.
            let payload = unsafe { out.payload.bytes() };
            self.sent.push([&out.header[..out.header_len.into()], payload].concat());
        }
    }
}

struct SlowLink(LinkInfo, Clock, Arc<Mutex<Wire>>);

impl Link for SlowLink {
    fn info(&self) -> &LinkInfo {
        &self.0
    }

    fn clock(&self) -> Clock {
        self.1.clone()
    }

    fn open_route(
        &mut self,
        _: RouteId,
        _: &IfaceAddress,
        _: PathIndex,
        _: Option<&[u8]>,
    ) -> Result<Route, Error> {
        unreachable!("the outbox opens no routes")
    }

    fn close_route(&mut self, _: RouteId) {}

    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        let mut wire = self.2.lock().unwrap();
        let count = wire.room.min(batch.len());
        wire.room -= count;
        wire.taken.extend_from_slice(&batch[..count]);
        count
    }

    fn completed(&mut self) -> Ticket {
        Ticket(self.2.lock().unwrap().sent.len() as u64)
    }

    fn receive(&mut self, _: &mut Pool, _: &mut Arrivals) {}
}

#[test]
fn datagrams_leave_in_order_and_no_buffer_is_reused_before_the_link_has_read_it() {
    for_each_seed(|rng| {
        let (network, wire) = (sim::Network::default(), Arc::<Mutex<Wire>>::default());
        let (real, _) = network.attach(network.add_node(), &Settings::default()).unwrap();
        let info = LinkInfo { batch: 4, ..real.info().clone() };
        let mut peers =
            Peers::new(info.address, &Limits { max_window: 1, budget: Default::default() });
        let peer = &mut peers[PeerId::NOBODY];
        let pool = Pool::new(PoolLimits { buffer_size: BUFFER as u32, grow: 4, max: 12 }, None);
        let mut outbox = Outbox::new(Box::new(SlowLink(info, real.clock(), wire.clone())), pool);
        let mut staged = Vec::new();
        for _ in 0..STEPS {
            match rng.u8(..6) {
                0 => wire.lock().unwrap().room = rng.usize(..8),
                1 => {
                    let mut wire = wire.lock().unwrap();
                    let count = rng.usize(..=wire.taken.len());
                    wire.complete(count);
                }
                2 => outbox.settle(|_, _| unreachable!("no operation has ended")),
                3 => staged.extend(
                    outbox.stage_control(RouteId(0), &HEADER, &[], false).then(|| HEADER.to_vec()),
                ),
                _ if !outbox.make_room() => {}
                _ => {
                    let Some(mut skb) = outbox.take_last_resort(peer) else { continue };
                    let len = rng.usize(1..=BUFFER);
                    skb.copy_from_slice(&noise(rng, BUFFER));
                    staged.push([&HEADER, &skb[..len]].concat());
                    let body =
                        Body { skb: Some(skb), len: len as u16, ..Body::bare(stock::Kind::Put) };
                    outbox.stage(RouteId(0), HEADER, &body, false);
                    // As when an endpoint ends, or an earlier copy is acknowledged.
                    outbox.retire(body, peer);
                }
            }
        }
        wire.lock().unwrap().room = usize::MAX;
        outbox.ring();
        let count = wire.lock().unwrap().taken.len();
        wire.lock().unwrap().complete(count);
        outbox.settle(|_, _| unreachable!("no operation has ended"));
        assert_eq!(wire.lock().unwrap().sent, staged);
        assert_eq!(
            (outbox.pool.in_use(), outbox.last_resort.is_some(), peer.buffers),
            (1, true, 0)
        );
    });
}
