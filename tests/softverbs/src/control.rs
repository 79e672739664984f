//! What a test can ask of the device. Both sides compile this file and exchange it as JSON.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// One entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// The GID itself.
    pub address: Ipv6Addr,
    /// The encapsulation, which must be the same at both ends.
    pub kind: GidKind,
}

/// How datagrams are framed on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE over Ethernet, which no router passes.
    RoceV1,
    /// RoCE over UDP.
    RoceV2,
}

impl Gid {
    /// A RoCE v2 entry for an IPv4 address.
    pub fn v2_ipv4(address: impl Into<Ipv4Addr>) -> Self {
        Self { address: address.into().to_ipv6_mapped(), kind: GidKind::RoceV2 }
    }

    /// A RoCE v2 entry for an IPv6 address.
    pub fn v2_ipv6(address: impl Into<Ipv6Addr>) -> Self {
        Self { address: address.into(), kind: GidKind::RoceV2 }
    }

    /// The RoCE v1 entry for the same address.
    pub fn v1(self) -> Self {
        Self { kind: GidKind::RoceV1, ..self }
    }
}

/// A device with a single port, numbered 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceSpec {
    /// The name in the device list.
    pub name: String,
    /// The port's LID on InfiniBand; `None` makes it an Ethernet port.
    pub lid: Option<u16>,
    /// The GID table, in which `None` is a hole.
    pub gids: Vec<Option<Gid>>,
    /// The P_Key table. The top bit marks full membership, and 0 a hole.
    pub pkeys: Vec<u16>,
    /// LIDs, RoCE v1 and link-local addresses reach only devices on the same subnet.
    pub subnet: u8,
    /// The active MTU in bytes: 256, 512, 1024, 2048 or 4096.
    pub mtu: u32,
    /// Whether the port is up.
    pub active: bool,
    /// The most inline bytes that a queue pair may ask for.
    pub max_inline: u32,
    /// The most scatter/gather entries in a work request.
    pub max_sge: u32,
    /// The most work requests in a queue.
    pub max_qp_wr: u32,
    /// The most sends that a queue pair really takes, which no query tells.
    pub max_sends: u32,
    /// The most scatter/gather entries that a UD send really takes, which no query tells.
    pub max_ud_sge: u32,
    /// The most entries in a completion queue.
    pub max_cqe: u32,
    /// Whether completion channels can be made.
    pub completion_channels: bool,
    /// Whether a new queue pair takes the lowest free number, rather than one never used.
    pub reuse_qp_numbers: bool,
    /// How many bytes may be registered at once.
    pub memlock: usize,
}

impl DeviceSpec {
    /// A healthy InfiniBand device.
    pub fn infiniband(name: &str, lid: u16) -> Self {
        let address = Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0, 0, lid);
        let gid = Gid { address, kind: GidKind::InfiniBand };
        Self { lid: Some(lid), ..Self::roce(name, [Some(gid)]) }
    }

    /// A healthy RoCE device.
    pub fn roce(name: &str, gids: impl Into<Vec<Option<Gid>>>) -> Self {
        Self {
            name: name.to_owned(),
            lid: None,
            gids: gids.into(),
            pkeys: vec![0xffff],
            subnet: 0,
            mtu: 4096,
            active: true,
            max_inline: 256,
            max_sge: 8,
            max_qp_wr: 16384,
            max_sends: u32::MAX,
            max_ud_sge: u32::MAX,
            max_cqe: 65536,
            completion_channels: true,
            reuse_qp_numbers: false,
            memlock: usize::MAX,
        }
    }
}

/// A way to misbehave that raises no event.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// Loses this share of the datagrams sent, chosen from a fixed seed.
    Loss(f64),
    /// While set, posted sends stay in their queue.
    HoldSends(bool),
    /// While set, `ibv_create_ah` blocks.
    BlockCreateAh(bool),
    /// While set, `ibv_create_ah` fails with this `errno`.
    FailCreateAh(Option<i32>),
    /// Accepts this many more send requests, then refuses one with `ENOMEM`.
    RefuseSendAfter(u32),
    /// Lets this many more calls of `ibv_post_send` pass. The next queues all its requests, but
    /// fails and names none of them, as Soft-RoCE does when its system call fails.
    FailDoorbellAfter(u32),
    /// Accepts this many more receive requests, then refuses one with `ENOMEM`.
    RefuseReceiveAfter(u32),
    /// Executes this many more sends, then fails one, which puts its queue pair in the SQE state.
    FailSendAfter(u32),
    /// While set, arriving datagrams show this destination GID.
    ForeignGid(Option<Ipv6Addr>),
    /// Changes the MAC address, so that every existing RoCE handle for this device goes stale.
    NewMac,
    /// Brings a dead device back. The contexts that were open on it stay dead.
    Replug,
}

/// A change that takes effect and raises its asynchronous event.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The port stops passing datagrams. Sends still complete.
    PortDown,
    /// The port passes datagrams again.
    PortUp,
    /// The port has this LID.
    Lid(u16),
    /// The port has this GID table. Handles whose source entry changed go stale.
    Gids(Vec<Option<Gid>>),
    /// The port has this P_Key table.
    Pkeys(Vec<u16>),
    /// Another subnet manager took over. Every handle made on the device goes stale.
    SubnetManager,
    /// As [`Event::SubnetManager`], but announced as a request to register again.
    Reregister,
    /// Every completion queue breaks, and with it the queue pairs.
    CqError,
    /// Every queue pair enters the error state and flushes its requests.
    QpError,
    /// The device dies: nothing completes again, and only teardown calls succeed.
    Fatal,
}

/// A kind of verbs object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// A list from `ibv_get_device_list`.
    DeviceList,
    /// An open device.
    Context,
    /// A protection domain.
    Pd,
    /// A memory region.
    Mr,
    /// A completion channel.
    Channel,
    /// A completion queue.
    Cq,
    /// A queue pair.
    Qp,
    /// An address handle.
    Ah,
}

/// Why a datagram did not arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dropped {
    /// [`Fault::Loss`] chose it.
    Loss,
    /// The port at one end was down.
    PortDown,
    /// The address handle was stale.
    StaleHandle,
    /// No reachable port has the address.
    NoRoute,
    /// No queue pair with that number was ready to receive.
    NoQp,
    /// The P_Keys did not match.
    Pkey,
    /// The Q_Keys did not match.
    Qkey,
    /// It was longer than the receiver's MTU.
    Mtu,
    /// No usable receive request was posted.
    NoReceive,
}

/// What has happened on a fabric.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Each misuse of the verbs, in order.
    pub violations: Vec<String>,
    /// How many objects exist, for each kind that has any.
    pub live: BTreeMap<Kind, u64>,
    /// How many objects were ever made.
    pub created: BTreeMap<Kind, u64>,
    /// How many datagrams were received.
    pub delivered: u64,
    /// How many were not, by cause.
    pub dropped: BTreeMap<Dropped, u64>,
    /// How many calls to `ibv_create_ah` are blocked now.
    pub blocked: u32,
    /// The call that `Request::FailCall` last failed, if it has been reached.
    pub failed_call: Option<String>,
}

/// The argument of `softverbs_control`, which answers with a `Result<Report, String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Plugs a device in.
    Add(DeviceSpec),
    /// Makes the named device misbehave.
    Inject(String, Fault),
    /// Changes the named device.
    Raise(String, Event),
    /// Fails one set-up call.
    FailCall {
        /// How many succeed first.
        after: u32,
        /// What it fails with.
        errno: i32,
    },
    /// Forgets the violations, once they are reported.
    TakeViolations,
    /// Changes nothing.
    Report,
}
