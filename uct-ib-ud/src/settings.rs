//! The settings of an iface.

use std::time::Duration;

/// Which link an iface opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkChoice {
    /// The best active verbs port, else UDP.
    Auto,
    /// A verbs port.
    Verbs,
    /// A UDP socket.
    Udp,
}

/// The protocol spoken on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// UCX's own.
    Stock,
    /// Ours, which adds selective acks, packing, large messages and more.
    Extended,
}

/// The settings of an iface.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// Devices to choose from, such as `mlx5_0:1` or `eth0`; empty for all.
    pub net_devices: Vec<String>,
    /// The kind of link.
    pub link: LinkChoice,
    /// A library to load in place of `libibverbs.so.1`. The environment cannot set this.
    pub verbs_library: Option<std::path::PathBuf>,
    /// The dialect offered to peers. Stock UCX peers get theirs either way.
    pub dialect: Dialect,
    /// How long a peer may acknowledge nothing before its endpoint fails.
    pub timeout: Duration,
    /// How long a closed endpoint still answers a peer that has not learnt of the close.
    pub linger_timeout: Duration,
    /// The longest first wait before a silent peer is probed; measured round trips shorten it.
    pub timer_tick: Duration,
    /// The factor by which that wait grows with each unanswered probe.
    pub timer_backoff: f64,
    /// How often background progress looks whether the application has stopped polling.
    pub async_timer_tick: Duration,
    /// How long a stock UCX peer is silent before probes wake it.
    pub min_poke_time: Duration,
    /// How often idle peers are checked; `None` checks only those with unadopted endpoints.
    pub keepalive_interval: Option<Duration>,
    /// One more than the datagrams that may be unacknowledged.
    pub max_window: u32,
    /// Whether bursts of sends are held briefly, to share doorbells and system calls.
    pub hold: bool,
    /// Whether held messages share datagrams.
    pub pack: bool,
    /// The longest message, put or get.
    pub max_message_size: usize,
    /// The most endpoints.
    pub max_num_eps: usize,
    /// The most connections that peers have requested but not yet confirmed.
    pub max_half_open: usize,
    /// Bytes for messages under reassembly. One message may always proceed.
    pub max_reassembly: usize,
    /// Bytes for datagrams that arrived out of order.
    pub max_reorder: usize,
    /// Bytes for messages that wait for the application's progress call.
    pub max_deferred: usize,
    /// Bytes that the user may write ahead of a kept message.
    pub rx_headroom: usize,
    /// The longest datagram; cut to the port's MTU.
    pub seg_size: usize,
    /// Entries in the send queue.
    pub tx_queue_len: usize,
    /// Entries in the receive queue.
    pub rx_queue_len: usize,
    /// Receives posted before progress is enabled.
    pub rx_queue_len_init: usize,
    /// Receives posted at once.
    pub rx_max_batch: usize,
    /// Receive completions taken at once.
    pub rx_max_poll: usize,
    /// Datagrams taken in one run of background progress.
    pub rx_async_max_poll: usize,
    /// Inline bytes asked of the queue pair.
    pub tx_min_inline: usize,
    /// Scatter-gather entries asked of the queue pair.
    pub tx_min_sge: usize,
    /// The most send buffers.
    pub tx_max_bufs: usize,
    /// The most receive buffers.
    pub rx_max_bufs: usize,
    /// Send buffers added at once.
    pub tx_bufs_grow: usize,
    /// Receive buffers added at once; 0 chooses.
    pub rx_bufs_grow: usize,
    /// The GID to use; `None` chooses a routable one.
    pub gid_index: Option<u32>,
    /// The partition; `None` chooses.
    pub pkey: Option<u16>,
    /// The service level; `None` is 0.
    pub sl: Option<u8>,
    /// The traffic class; `None` is 106 on RoCE v2 and 0 otherwise.
    pub traffic_class: Option<u8>,
    /// The hop limit of routed packets.
    pub hop_limit: u8,
    /// Whether InfiniBand packets always carry a global route header.
    pub is_global: bool,
    /// Paths reported to the user; `None` chooses.
    pub num_paths: Option<usize>,
    /// The LID path bits that path indices choose from.
    pub lid_path_bits: Vec<u8>,
    /// The step of the RoCE source port from one path to the next.
    pub roce_path_factor: u32,
    /// Whether RoCE datagrams for a GID that the port lacks are dropped.
    pub eth_dgid_check: bool,
    /// The UDP link's address; `None` takes the device's, and a wildcard serves all.
    pub udp_address: Option<std::net::IpAddr>,
    /// The UDP link's port; 0 lets the system choose.
    pub udp_port: u16,
    /// Bytes asked for each of the UDP socket's buffers.
    pub udp_buffer_size: usize,
    /// Whether the UDP link uses segmentation and receive offload.
    pub udp_offload: bool,
    /// The share of received datagrams to drop, for testing.
    pub fault_loss: f64,
    /// The share of received datagrams to repeat, for testing.
    pub fault_duplicate: f64,
    /// The share of received datagrams to delay behind later ones, for testing.
    pub fault_reorder: f64,
    /// The seed of those faults.
    pub fault_seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            net_devices: Vec::new(),
            link: LinkChoice::Auto,
            verbs_library: None,
            dialect: Dialect::Extended,
            timeout: Duration::from_secs(30),
            linger_timeout: Duration::from_secs(300),
            timer_tick: Duration::from_millis(10),
            timer_backoff: 2.0,
            async_timer_tick: Duration::from_millis(1),
            min_poke_time: Duration::from_millis(250),
            keepalive_interval: None,
            max_window: 1025,
            hold: true,
            pack: true,
            max_message_size: 1 << 30,
            max_num_eps: 1 << 22,
            max_half_open: 1 << 14,
            max_reassembly: 256 << 20,
            max_reorder: 32 << 20,
            max_deferred: 64 << 20,
            rx_headroom: 0,
            seg_size: 8192,
            tx_queue_len: 256,
            rx_queue_len: 4096,
            rx_queue_len_init: 128,
            rx_max_batch: 16,
            rx_max_poll: 16,
            rx_async_max_poll: 256,
            tx_min_inline: 64,
            tx_min_sge: 2,
            tx_max_bufs: 1 << 16,
            rx_max_bufs: 1 << 16,
            tx_bufs_grow: 256,
            rx_bufs_grow: 0,
            gid_index: None,
            pkey: None,
            sl: None,
            traffic_class: None,
            hop_limit: 255,
            is_global: false,
            num_paths: None,
            lid_path_bits: vec![0],
            roce_path_factor: 1,
            eth_dgid_check: true,
            udp_address: None,
            udp_port: 0,
            udp_buffer_size: 4 << 20,
            udp_offload: true,
            fault_loss: 0.0,
            fault_duplicate: 0.0,
            fault_reorder: 0.0,
            fault_seed: 1,
        }
    }
}
