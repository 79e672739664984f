//! What an iface says about itself.

use std::time::Duration;

use serde::Serialize;

use crate::link::LinkKind;
use crate::settings::Dialect;
use crate::wire::address::IfaceAddress;

/// What an iface can do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// The kind of link that was chosen.
    pub link: LinkKind,
    /// The device, as `UCX_NET_DEVICES` names it.
    pub device: String,
    /// For people: the address in use, and why this device.
    pub description: String,
    /// The longest datagram.
    pub mtu: usize,
    /// The longest message that fits in the send request itself.
    pub max_inline: usize,
    /// The longest message to a stock UCX peer with the same MTU.
    pub max_stock_message: usize,
    /// The longest message, put or get.
    pub max_message: usize,
    /// The longest header of a zero-copy send.
    pub max_zcopy_header: usize,
    /// Scatter-gather entries in a send request. Copying sends gather any number of parts.
    pub max_sge: usize,
    /// How many values of a path index differ.
    pub num_paths: usize,
    /// The most endpoints.
    pub max_eps: usize,
    /// Whether peers are offered the extended dialect, and with it large messages, closing,
    /// listeners, puts, gets and atomics.
    pub extended: bool,
    /// Whether a zero-copy send needs memory from [`Tx::alloc`](crate::Tx::alloc) not to be copied.
    pub needs_registration: bool,
    /// An estimate of the one-way latency.
    pub latency: Duration,
    /// An estimate of the bytes a second.
    pub bandwidth: f64,
}

/// What an iface has done since it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Messages, puts, gets and atomics accepted from the application.
    pub messages_sent: u64,
    /// Messages accepted from peers.
    pub messages_received: u64,
    /// Datagrams of every kind that the link took.
    pub datagrams_sent: u64,
    /// Datagrams of every kind that the link delivered.
    pub datagrams_received: u64,
    /// Calls of the link's send function.
    pub doorbells: u64,
    /// Datagrams of data that were sent again.
    pub resends: u64,
    /// Acknowledgements that had no data to ride on.
    pub acks_sent: u64,
    /// Requests for an acknowledgement that had no data to ride on.
    pub probes_sent: u64,
    /// Times that a sender was stopped for want of memory.
    pub busy: u64,
    /// Datagrams that were not used.
    pub drops: Drops,
}

/// Received datagrams that were not used, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Drops {
    /// Refused by the link: a wrong key or destination, or cut short.
    pub foreign: u64,
    /// Not a packet of either dialect, or one that this library never applies.
    pub malformed: u64,
    /// For an endpoint that does not exist, is not connected or has ended.
    pub no_endpoint: u64,
    /// From someone other than the endpoint's peer, or from an earlier connection.
    pub wrong_sender: u64,
    /// Received before.
    pub duplicate: u64,
    /// Beyond a gap, with no room to keep it; a stock endpoint never has any.
    pub out_of_order: u64,
    /// A connect request beyond a limit.
    pub over_limit: u64,
}

impl Drops {
    /// The sum over all reasons.
    pub fn total(&self) -> u64 {
        let Self {
            foreign,
            malformed,
            no_endpoint,
            wrong_sender,
            duplicate,
            out_of_order,
            over_limit,
        } = self;
        foreign + malformed + no_endpoint + wrong_sender + duplicate + out_of_order + over_limit
    }
}

/// What an iface holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Endpoints, with closed ones that still answer their peers.
    pub eps: usize,
    /// Those with traffic or timers.
    pub active_eps: usize,
    /// Connections that peers have requested but not confirmed.
    pub half_open: usize,
    /// Peers, counting each path.
    pub peers: usize,
    /// Send buffers that are being filled, unacknowledged or still with the device.
    pub send_buffers: usize,
    /// Receive buffers that are posted, waiting or kept.
    pub receive_buffers: usize,
    /// Bytes mapped for both pools.
    pub pool_bytes: usize,
    /// Bytes granted to messages under reassembly.
    pub reassembly_bytes: usize,
    /// Bytes of datagrams that arrived out of order.
    pub reorder_bytes: usize,
    /// Answers to peers that wait to be sent.
    pub queued_replies: usize,
    /// Bytes that wait for a progress call.
    pub deferred_bytes: usize,
    /// Bytes of messages that the application has kept.
    pub kept_bytes: usize,
}

/// The state of one endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EpInfo {
    /// The peer, once it is known.
    pub peer: Option<IfaceAddress>,
    /// The dialect, while the endpoint is connected.
    pub dialect: Option<Dialect>,
    /// The longest message that the peer takes.
    pub max_message: usize,
    /// The longest datagram that the path is known to carry.
    pub mtu: usize,
    /// Datagrams that were sent and are not acknowledged.
    pub unacknowledged: usize,
    /// The congestion window in datagrams, shared by all endpoints to the peer.
    pub window: usize,
    /// The smoothed round trip; zero until it is measured.
    pub round_trip: Duration,
}
