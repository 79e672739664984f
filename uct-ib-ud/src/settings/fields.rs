//! Every setting's name, meaning, default, level and range.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs_config::Field;
use ucs_config::units::{
    Choice, Count, DefaultFor, Flag, Hex, Ip, Limit, Names, Optional, Ranges, Real, Size, Time,
};

use super::names::{DEVICE, GENERIC, GLOBAL, IB, UD};

/// Which link an iface opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkChoice {
    /// The best active verbs port, else UDP.
    Auto,
    /// A verbs port.
    Verbs,
    /// A UDP socket.
    Udp,
}

/// The protocol spoken on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// UCX's own.
    Stock,
    /// Ours, which adds selective acks, packing, large messages and more.
    Extended,
}

/// Endpoint ids have 24 bits.
pub(super) const MAX_EPS: usize = 16_000_000;
const MAX_QUEUE_LEN: u64 = 1 << 22;

const AUTO: &[&str] = &["auto"];
const OFF: &[&str] = &["off", "no", "n", "inf", "0"];
const LINKS: Choice<LinkChoice> =
    Choice(&[("auto", LinkChoice::Auto), ("verbs", LinkChoice::Verbs), ("udp", LinkChoice::Udp)]);
const DIALECTS: Choice<Dialect> =
    Choice(&[("stock", Dialect::Stock), ("extended", Dialect::Extended)]);
const BATCH: Count = Count(1..=1 << 16);
const BUDGET: Size = Size(0..=usize::MAX);
const BUFFERS: Limit = Limit(16..=u32::MAX as usize);
const QUEUE_LEN: Count = Count(8..=MAX_QUEUE_LEN);
const SHARE: Real = Real(0.0..=1.0);

pub(super) const FIELDS: &[Field<Settings>] = Settings::FIELDS;

ucs_config::settings! {
    /// The settings of an iface.
    ///
    /// Start from [`Settings::default`], or from [`Settings::from_env`] to let the user have a say.
    /// A field's variable is its name in upper case behind a prefix, as in `UCX_UD_TIMEOUT`.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    #[non_exhaustive]
    pub struct Settings {
        /// Devices to choose from, such as `mlx5_0:1` or `eth0`; `all` (empty) allows any.
        net_devices: Vec<String> = Vec::new() => GLOBAL, Names;
        /// The kind of link.
        link: LinkChoice = LinkChoice::Auto => UD, LINKS;
        /// The dialect offered to peers. Stock UCX peers get theirs either way.
        dialect: Dialect = Dialect::Extended => UD, DIALECTS;
        /// How long a peer may acknowledge nothing before its endpoint fails.
        timeout: Duration = Duration::from_secs(30) => UD, Time::POSITIVE;
        /// How long a closed endpoint still answers a peer that has not learnt of the close.
        linger_timeout: Duration = Duration::from_secs(300) => UD, Time::ANY;
        /// The longest first wait before a silent peer is probed; measured round trips shorten it.
        timer_tick: Duration = Duration::from_millis(10) => UD, Time::POSITIVE;
        /// The factor by which that wait grows with each unanswered probe.
        timer_backoff: f64 = 2.0 => UD, Real(1.0..=1000.0);
        /// How often background progress looks whether the application has stopped polling.
        async_timer_tick: Duration = Duration::from_millis(1) => UD, Time::POSITIVE;
        /// How long a stock UCX peer is silent before probes wake it.
        min_poke_time: Duration = Duration::from_millis(250) => UD, Time::ANY;
        /// How often idle peers are checked; `off` (`None`) checks only those with unadopted endpoints.
        keepalive_interval: Option<Duration> = None => UD, Optional(OFF, Time::POSITIVE);
        /// One more than the datagrams that may be unacknowledged.
        max_window: u32 = 1025 => UD, Count(2..=1025);
        /// Whether bursts of sends are held briefly, to share doorbells and system calls.
        hold: bool = true => UD, Flag;
        /// Whether held messages share datagrams.
        pack: bool = true => UD, Flag;
        /// The longest message, put or get.
        max_message_size: usize = 1 << 30 => UD, Size(1..=u32::MAX as usize);
        /// The most endpoints.
        max_num_eps: usize = 1 << 22 => GENERIC, Limit(1..=MAX_EPS);
        /// The most connections that peers have requested but not yet confirmed.
        max_half_open: usize = 1 << 14 => UD, Limit(1..=MAX_EPS);
        /// Bytes for messages under reassembly. One message may always proceed.
        max_reassembly: usize = 256 << 20 => UD, BUDGET;
        /// Bytes for datagrams that arrived out of order.
        max_reorder: usize = 32 << 20 => UD, BUDGET;
        /// Bytes for messages that wait for the application's progress call.
        max_deferred: usize = 64 << 20 => UD, BUDGET;
        /// Bytes of received messages that the application may keep before senders are held back.
        max_kept: usize = 2 << 30 => UD, BUDGET;
        /// Answers to gets, fetches and flushes that may wait to be sent before peers are held back.
        max_replies: usize = 1 << 16 => UD, Limit(1..=u32::MAX as usize);
        /// The longest datagram; cut to the port's MTU.
        seg_size: usize = 8192 => IB, Size(256..=1 << 30);
        /// Entries in the send queue.
        tx_queue_len: usize = 256 => IB, QUEUE_LEN;
        /// Entries in the receive queue. The default holds one full window and stays in the cache;
        /// raise it if many stock UCX peers, which take no credit, send at once.
        rx_queue_len: usize = 1280 => IB, QUEUE_LEN;
        /// Receives posted before progress is enabled.
        rx_queue_len_init: usize = 128 => UD, Count(1..=MAX_QUEUE_LEN);
        /// Receives posted at once.
        rx_max_batch: usize = 16 => IB, BATCH;
        /// Receive completions taken at once.
        rx_max_poll: usize = 16 => IB, BATCH;
        /// Datagrams taken in one run of background progress.
        rx_async_max_poll: usize = 256 => UD, Limit(1..=1 << 16);
        /// Inline bytes asked of the queue pair.
        tx_min_inline: usize = 64 => IB, Size(0..=64 << 10);
        /// Scatter-gather entries asked of the queue pair.
        tx_min_sge: usize = 2 => IB, Count(0..=1024);
        /// The most send buffers.
        tx_max_bufs: usize = 1 << 16 => IB, BUFFERS;
        /// The most receive buffers.
        rx_max_bufs: usize = 1 << 16 => IB, BUFFERS;
        /// Send buffers added at once.
        tx_bufs_grow: usize = 256 => IB, DefaultFor("0", Count(1..=MAX_QUEUE_LEN));
        /// Receive buffers added at once; 0 chooses.
        rx_bufs_grow: usize = 0 => IB, Count(0..=MAX_QUEUE_LEN);
        /// The GID to use; `auto` (`None`) chooses a routable one.
        gid_index: Option<u32> = None => DEVICE, Optional(AUTO, Count(0..=255));
        /// The partition; `auto` (`None`) chooses.
        pkey: Option<u16> = None => IB, Optional(AUTO, Hex { max: 0x7fff });
        /// The service level; `auto` (`None`) is 0.
        sl: Option<u8> = None => IB, Optional(AUTO, Count(0..=15));
        /// The traffic class; `auto` (`None`) is 106 on RoCE v2 and 0 otherwise.
        traffic_class: Option<u8> = None => IB, Optional(AUTO, Count(0..=255));
        /// The hop limit of routed packets.
        hop_limit: u8 = 255 => IB, Count(0..=255);
        /// Whether InfiniBand packets always carry a global route header.
        is_global: bool = false => IB, Flag;
        /// Paths reported to the user; `auto` (`None`) chooses.
        num_paths: Option<usize> = None => IB, Optional(AUTO, Count(1..=256));
        /// The LID path bits that path indices choose from.
        lid_path_bits: Vec<u8> = vec![0] => IB, Ranges { max: 127 };
        /// The step of the RoCE source port from one path to the next.
        roce_path_factor: u32 = 1 => IB, Count(0..=0xffff);
        /// Whether RoCE datagrams for a GID that the port lacks are dropped.
        eth_dgid_check: bool = true => UD, Flag;
        /// The UDP link's address; `auto` (`None`) takes the device's, and a wildcard serves all.
        udp_address: Option<IpAddr> = None => UD, Optional(AUTO, Ip);
        /// The UDP link's port; 0 lets the system choose.
        udp_port: u16 = 0 => UD, DefaultFor("auto", Count(0..=0xffff));
        /// Bytes asked for each of the UDP socket's buffers.
        udp_buffer_size: usize = 4 << 20 => UD, Size(4 << 10..=1 << 30);
        /// Whether the UDP link uses segmentation and receive offload.
        udp_offload: bool = true => UD, Flag;
        /// The share of received datagrams to drop, for testing.
        fault_loss: f64 = 0.0 => UD, SHARE;
        /// The share of received datagrams to repeat, for testing.
        fault_duplicate: f64 = 0.0 => UD, SHARE;
        /// The share of received datagrams to delay behind later ones, for testing.
        fault_reorder: f64 = 0.0 => UD, SHARE;
        /// The seed of those faults.
        fault_seed: u64 = 1 => UD, Count(0..=u64::MAX);
    }

    program_only {
        /// A library to load in place of `libibverbs.so.1`. The environment cannot set this.
        verbs_library: Option<PathBuf> = None;
    }
}
