//! What the link reports off the data path: routes, and the device's own events.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use uct_core::{Error, Failure};

use super::Engine;
use crate::iface::event::Event;
use crate::iface::peer::{PeerId, RouteState};
use crate::link::dead::DeadLink;
use crate::link::{DeviceEvent, LinkEvent};
use crate::wire::number::EpId;

impl Engine {
    pub(super) fn watch(&self, fd: BorrowedFd<'_>) -> Result<(), Error> {
        let device = || self.common.params.link.device.clone();
        self.descriptors.add(fd).map_err(|cause| Error::System {
            call: "epoll_ctl",
            device: device(),
            cause,
        })
    }

    pub(super) fn unwatch(&self, fd: BorrowedFd<'_>) {
        // It is about to be closed, which has the same effect unless a child shares it.
        let _ = self.descriptors.remove(fd);
    }

    #[cold]
    pub(super) fn fill_receive_queue(&mut self) {
        let (intake, info) = (&mut self.common.intake, &self.common.params.link);
        let wanted = if self.common.params.registrar.is_some() { info.rx_buffers } else { 0 };
        // A queue that could not be filled is slower, but works, and senders are told its real size.
        if let Err(error) = intake.pool.reserve_or_settle(wanted + wanted / 16) {
            tracing::warn!("{}: the receive queue stays short: {error}", info.device);
        }
        self.common.outbox.link.enable_receive();
        self.common.outbox.link.replenish(&mut intake.pool);
        let posted = if wanted > 0 { intake.pool.in_use() } else { usize::MAX };
        intake.set_capacity(info.rx_capacity.min(posted));
    }

    pub(super) fn poll_link_events(&mut self) {
        let mut events = std::mem::take(&mut self.link_events);
        self.common.outbox.link.poll_events(&mut events);
        for event in events.drain(..) {
            match event {
                LinkEvent::RouteReady(route) => self.on_route_ready(route.into()),
                LinkEvent::RouteFailed(route, error) => self.on_route_failed(route.into(), error),
                LinkEvent::Device(event) => self.on_device_event(event),
            }
        }
        self.link_events = events;
    }

    fn on_route_ready(&mut self, id: PeerId) {
        if let Some(peer) =
            self.peers.get_mut(id).filter(|peer| peer.route == RouteState::Resolving)
        {
            peer.route = RouteState::Ready;
            self.common.agenda.schedule_peer(id, peer);
            self.resolving -= 1;
        }
    }

    fn on_route_failed(&mut self, id: PeerId, error: Error) {
        // A route that works goes on working if it could not be renewed.
        if self.peers.get_mut(id).is_some_and(|peer| peer.route == RouteState::Resolving) {
            self.close_route(id);
            let (eps, error): (Vec<_>, _) = (self.eps_of(id).collect(), Arc::new(error));
            eps.into_iter()
                .for_each(|ep| self.fail_with(ep, Failure::Unreachable, Some(error.clone())));
        }
    }

    pub(super) fn close_route(&mut self, id: PeerId) {
        let state = std::mem::replace(&mut self.peers[id].route, RouteState::Closed);
        self.resolving -= usize::from(state == RouteState::Resolving);
        self.backlogs.remove(&id);
        self.peers[id].waiting.clear();
        if state != RouteState::Closed {
            self.common.outbox.link.close_route(id.route());
        }
    }

    fn on_device_event(&mut self, event: DeviceEvent) {
        self.common.report(Event::Device(event));
        if !event.is_fatal() || std::mem::replace(&mut self.is_broken, true) {
            return;
        }
        self.common.outbox.link.descriptors().into_iter().for_each(|fd| self.unwatch(fd));
        let dead = DeadLink::after(&*self.common.outbox.link);
        self.common.outbox.replace_link(Box::new(dead));
        let ids: Vec<_> = self.eps.iter().map(|(key, _)| EpId(key as u32)).collect();
        for id in ids {
            if self.eps.contains(id.index()) {
                self.fail(id, Failure::Device);
            }
        }
        for (ep, transfer) in self.common.tallies.take_deferred() {
            self.drop_transfer(ep, transfer, Failure::Device);
        }
    }
}
