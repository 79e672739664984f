//! The verbs link: one UD queue pair on InfiniBand or RoCE.

#[allow(unsafe_code)]
mod api;
mod grh;
#[cfg(any(test, fuzzing))]
pub(crate) mod grh_checks;
mod local;
mod mailbox;
mod port;
mod recovery;
mod resolver;
mod routes;
#[allow(unsafe_code)]
mod rx;
mod select;
mod survey;
#[allow(unsafe_code)]
mod sys;
#[allow(unsafe_code)]
mod tx;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs_util::{Clock, Pool, Registrar, Time};
use uct_core::Error;

pub use port::{Gid, GidKind, Port, PortState};
pub use select::RdmaDevice;
pub use survey::{ChosenPort, Survey, survey};

use self::api::{Device, Domain, QueueLimits, QueuePair};
use self::grh::Senders;
use self::local::Local;
use self::mailbox::{Mail, Mailbox};
use self::recovery::Recheck;
use self::resolver::Resolver;
use self::routes::Routes;
use self::rx::Receiver;
use self::select::{Inventory, Selection};
use self::tx::{Health, Sender};
use super::{
    Arrivals, Link, LinkEvent, LinkInfo, LinkKind, Outgoing, Route, RouteId, Source, Ticket,
};
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::{LinkChoice, Settings};

/// The smallest MTU of any port.
const MIN_MTU: usize = 256;
/// How often a sleeper looks at a device that will not wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct VerbsLink {
    /// First, so that it is destroyed before the buffers and handles that it uses.
    qp: QueuePair,
    tx: Sender,
    rx: Receiver,
    routes: Routes,
    local: Local,
    check_destination: bool,
    recheck: Option<Recheck>,
    /// Whether the device agreed to notify when it was last asked.
    notifies: bool,
    device: Arc<Device>,
    /// A duplicate, so that links of one device can share an epoll set.
    device_events: OwnedFd,
    mailbox: Arc<Mailbox>,
    clock: Clock,
    info: LinkInfo,
}

/// Opens the best port. `None` if there is none, and the settings do not insist on one.
pub(crate) fn open(settings: &Settings) -> Result<Option<VerbsLink>, Error> {
    let mut inventory = Inventory::take(settings, &settings.net_devices);
    match inventory.select(settings)? {
        Some(selection) => VerbsLink::new(selection, settings).map(Some),
        None if settings.link == LinkChoice::Verbs => Err(inventory.absence(settings)),
        None => {
            tracing::info!(reason = %inventory.absence(settings), "not using RDMA");
            Ok(None)
        }
    }
}

impl VerbsLink {
    fn new(selection: Selection, settings: &Settings) -> Result<Self, Error> {
        let Selection { device, limits, mut local, reason } = selection;
        let within = |wanted: usize, limit: u32| wanted.clamp(1, limit as usize) as u32;
        let mtu = settings.seg_size.clamp(MIN_MTU, local.port.mtu.into()) as u16;
        let wanted = QueueLimits {
            sends: within(settings.tx_queue_len, limits.max_queue_len),
            receives: within(settings.rx_queue_len, limits.max_queue_len),
            sge: within(settings.tx_min_sge, limits.max_sge),
            inline: settings.tx_min_inline.min(mtu.into()) as u32,
        };
        let qp = QueuePair::new(&device, wanted)?;
        let mailbox = Arc::new(Mailbox::new().map_err(|cause| device.failed("eventfd", cause))?);
        device.subscribe(&mailbox);
        // No event will tell of a change since the port was chosen.
        local.update(device.port(local.port.number)?);
        qp.start(local.port.number, local.pkey_index)?;

        let senders = Senders::new(&local.port, local.gid, settings.eth_dgid_check);
        let device_events = device.event_fd().try_clone_to_owned();
        Ok(Self {
            tx: Sender::new(qp.limits, mtu, &Domain(device.clone()))?,
            rx: Receiver::new(qp.limits.receives as usize, senders, settings),
            routes: Routes::new(device.clone(), Resolver::new(device.clone(), &mailbox)),
            check_destination: settings.eth_dgid_check,
            recheck: None,
            notifies: qp.completion_fd().is_some(),
            device_events: device_events.map_err(|cause| device.failed("dup", cause))?,
            clock: Clock::real(),
            info: describe(&qp, &local, mtu, &reason, settings),
            qp,
            local,
            device,
            mailbox,
        })
    }

    /// # Safety
    /// As for [`Link::send`].
    #[inline(never)]
    #[allow(unsafe_code)]
    unsafe fn send_chained(&mut self, batch: &[Outgoing]) -> usize {
        // SAFETY: the caller's promise.
        let taken = unsafe { self.tx.send(&self.qp, &mut self.routes.targets, batch) };
        self.mend_sender();
        taken
    }
}

fn describe(
    qp: &QueuePair,
    local: &Local,
    mtu: u16,
    reason: &str,
    settings: &Settings,
) -> LinkInfo {
    LinkInfo {
        kind: LinkKind::Verbs,
        device: local.name.clone(),
        description: format!("{}, MTU {mtu}; {reason}", local.gid),
        address: IfaceAddress::new(&local.address(), qp.number()),
        mtu,
        safe_mtu: mtu,
        rx_buffer_size: rx::buffer_size(local.port.mtu),
        rx_buffers: qp.limits.receives as usize,
        rx_capacity: qp.limits.receives as usize,
        max_inline: qp.limits.inline as usize,
        max_sge: qp.limits.sge as usize,
        num_paths: settings.num_paths.unwrap_or(local.num_paths()),
        burst: 16,
        batch: 8,
        latency: Duration::from_micros(1),
        bandwidth: local.port.gigabits * 1e9 / 8.0,
    }
}

impl Link for VerbsLink {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        Some(Arc::new(Domain(self.device.clone())))
    }

    fn canonical_path(&self, path: PathIndex) -> PathIndex {
        self.local.canonical_path(path)
    }

    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<Route, Error> {
        let way = self.local.way_to(to.device(), path, heard.is_some())?;
        let ready = self.routes.open(id, way.destination, to.qpn(), &self.local)?;
        let source = Source { qpn: to.qpn(), host: way.host };
        Ok(Route { source, mtu: way.mtu.min(self.info.mtu), ready })
    }

    fn renew_route(&mut self, id: RouteId) {
        // The peer's silence may also be a failed send that asked for no completion.
        self.check_sender();
        self.routes.renew(id, &self.local);
    }

    fn close_route(&mut self, id: RouteId) {
        self.routes.release(self.tx.reaped());
        self.routes.close(id);
    }

    #[inline]
    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        if let [datagram] = batch
            && self.tx.try_lone(&self.qp, &mut self.routes.targets, datagram)
        {
            return 1;
        }
        // SAFETY: the caller's promise.
        unsafe { self.send_chained(batch) }
    }

    #[inline]
    fn completed(&mut self) -> Ticket {
        let ticket = self.tx.completed(&self.qp);
        self.mend_sender();
        ticket
    }

    #[inline]
    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals) {
        if !self.rx.receive(&self.qp, pool, arrivals) {
            self.mend_receiver();
        }
    }

    #[inline]
    fn replenish(&mut self, pool: &mut Pool) {
        self.rx.replenish(&self.qp, pool);
    }

    fn enable_receive(&mut self) {
        if self.tx.health() != Health::Dead {
            self.rx.set_target(self.info.rx_buffers);
        }
    }

    fn poll_events(&mut self, events: &mut Vec<LinkEvent>) {
        self.device.dispatch_events();
        for mail in self.mailbox.take() {
            match mail {
                Mail::Device(event) => events.extend(self.react(event).map(LinkEvent::Device)),
                Mail::Resolved(destination, result) => {
                    self.routes.resolved(destination, result, &self.local, events);
                }
                Mail::Died(event) => events.push(LinkEvent::Device(event)),
            }
        }
        self.recheck_port();
        self.check_sender();
        self.routes.release(self.tx.reaped());
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let always = [self.device_events.as_fd(), self.mailbox.as_fd()];
        always.into_iter().chain(self.qp.completion_fd()).collect()
    }

    fn arm(&mut self) {
        self.notifies = self.qp.arm();
    }

    fn next_deadline(&self) -> Option<Time> {
        let needs_polling = match self.tx.health() {
            Health::Working => !self.notifies,
            Health::Dead => false,
            _ => true,
        };
        let poll = needs_polling.then(|| self.clock.now() + POLL_INTERVAL);
        poll.or(self.recheck.as_ref().map(|recheck| recheck.at))
    }
}
