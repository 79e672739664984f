//! A simulated network with virtual time, for deterministic tests.
//!
//! Every node hangs off one switch. A datagram waits its turn on the sender's wire, meets the
//! filter and the [`Impairments`], travels for the configured delay, waits its turn again in the
//! finite queue of the receiver's switch port, and ends in the receiver's receive queue. Nothing
//! moves until [`Network::advance`] is called, and the same seed and calls give the same run.

mod config;
mod fabric;
mod impair;
#[allow(unsafe_code)]
mod link;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use ucs_util::Time;
use ucs_util::VirtualClock;
use uct_core::Error;

pub use config::{Config, Datagram, Impairments, Statistics, Verdict};
use fabric::Fabric;
use link::SimLink;

use super::{DeviceEvent, Link};
use crate::Settings;
use crate::wire::address::{IfaceAddress, Qpn};
use crate::wire::device_address::DeviceAddress;

/// A place in a [`Network`], which one iface at a time may occupy. Numbers count from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The address of any iface on this node. The node need not exist.
    pub fn address(self) -> IfaceAddress {
        IfaceAddress::new(&DeviceAddress::Sim, Qpn(self.0))
    }

    /// The node that `address` names, if it is a simulated one.
    pub fn of(address: &IfaceAddress) -> Option<Self> {
        matches!(address.device(), DeviceAddress::Sim).then(|| Self(address.qpn().0))
    }
}

/// A simulated network. Clones are handles to the same one.
#[derive(Clone)]
pub struct Network {
    fabric: Arc<Mutex<Fabric>>,
    clock: VirtualClock,
}

impl Network {
    /// An empty network at time zero, with no impairments.
    pub fn new(config: Config) -> Self {
        let clock = VirtualClock::default();
        Self { fabric: Arc::new(Mutex::new(Fabric::new(config, clock.clone()))), clock }
    }

    /// Adds a node. What is sent to it is lost until an iface is opened there.
    pub fn add_node(&self) -> NodeId {
        self.fabric().add_node()
    }

    /// Opens a link on `node`, and gives a seed that differs with each opening.
    pub(crate) fn attach(
        &self,
        node: NodeId,
        settings: &Settings,
    ) -> Result<(Box<dyn Link>, u64), Error> {
        let (link, seed) = SimLink::open(self.clone(), node, settings)?;
        Ok((Box::new(link), seed))
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// When a datagram next moves, or `None` if none is under way. Ifaces have their own timers.
    pub fn next_event(&self) -> Option<Time> {
        self.fabric().next_event()
    }

    /// Lets `span` pass.
    pub fn advance(&self, span: Duration) {
        self.advance_to(self.now() + span);
    }

    /// Lets time pass until `time`; an earlier `time` changes nothing.
    pub fn advance_to(&self, time: Time) {
        self.fabric().run_until(time);
    }

    /// Appends, once each, the nodes that have had an arrival, a send completion or a device
    /// event since the last call, or that have received only part of what was waiting.
    pub fn take_ready(&self, nodes: &mut Vec<NodeId>) {
        self.fabric().take_ready(nodes);
    }

    /// Changes what happens to datagrams that leave their senders from now on.
    pub fn set_impairments(&self, impairments: Impairments) {
        self.fabric().set_impairments(impairments);
    }

    /// Parts `nodes` from all others, both ways, until [`heal`](Self::heal).
    pub fn partition(&self, nodes: &[NodeId]) {
        self.fabric().barriers.partition(nodes);
    }

    /// Loses what `from` sends to `to`, but not the reverse, until [`heal`](Self::heal).
    pub fn cut(&self, from: NodeId, to: NodeId) {
        self.fabric().barriers.cut(from, to);
    }

    /// Ends every partition and cut.
    pub fn heal(&self) {
        self.fabric().barriers = Default::default();
    }

    /// Shows each datagram to `filter` as it leaves its sender, before any impairment.
    ///
    /// The filter runs with the network locked: it may call [`now`](Self::now), but nothing else
    /// on the network or its ifaces.
    pub fn set_filter(&self, filter: impl FnMut(Datagram<'_>) -> Verdict + Send + 'static) {
        let _old = self.fabric().filter.replace(Box::new(filter));
    }

    /// Removes the filter.
    pub fn clear_filter(&self) {
        let _old = self.fabric().filter.take();
    }

    /// Adds a datagram that seems to have just left `from`. It bypasses the filter, partitions
    /// and impairments.
    pub fn inject(&self, from: NodeId, to: NodeId, bytes: &[u8]) {
        self.fabric().inject(from, to, bytes);
    }

    /// Reports `event` to the iface on `node`, if there is one. The node neither sends nor
    /// receives between `PortDown` and `PortUp`, nor after a fatal event until it is reopened.
    pub fn device_event(&self, node: NodeId, event: DeviceEvent) {
        self.fabric().device_event(node, event);
    }

    /// What has become of the datagrams so far.
    pub fn statistics(&self) -> Statistics {
        self.fabric().statistics
    }

    fn fabric(&self) -> MutexGuard<'_, Fabric> {
        // A failed assertion in a filter must not make the ifaces panic again as they drop.
        self.fabric.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("now", &self.now()).finish_non_exhaustive()
    }
}
