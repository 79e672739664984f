//! Datagrams as an observer reads them, with a parser that shares nothing with the library's.

use std::sync::{Arc, Mutex};

use uct_ib_ud::Dialect;
use uct_ib_ud::sim::{Time, Verdict};

use super::World;

const EP_MASK: u32 = 0xff_ffff;
const EXTENDED_MARKER: u32 = 0xff_fffe;

/// What a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A connect request.
    Creq,
    /// A connect reply.
    Crep,
    /// Anything else with a sequence number.
    Data,
    /// An acknowledgement alone.
    Ack,
    /// A stock report of a gap.
    Nak,
    /// A request for an acknowledgement, alone.
    Probe,
    /// The sender's endpoint has ended.
    Reset,
    /// The sender confirms a close.
    Closed,
    /// The sender knows no such connection.
    Unknown,
    /// Answers the three above.
    Gone,
    /// A test of the path's MTU, or its answer.
    Mtu,
}

/// A datagram's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The header's form. The handshake is always stock.
    pub dialect: Dialect,
    /// What it is for.
    pub kind: Kind,
    /// The id of the endpoint that it is for.
    pub ep: u32,
    /// Its sequence number, as on the wire.
    pub seq: u32,
    /// Its acknowledgement, as on the wire.
    pub ack: u32,
    /// Whether it asks for an acknowledgement.
    pub ack_request: bool,
    /// The length of the whole datagram.
    pub len: usize,
}

/// The little-endian number in `bytes`.
fn number(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

impl Packet {
    /// Reads a datagram that the library sent. Panics on anything else.
    pub fn parse(bytes: &[u8]) -> Self {
        if number(&bytes[..3]) == EXTENDED_MARKER {
            Self::extended(bytes)
        } else {
            Self::stock(bytes)
        }
    }

    fn extended(bytes: &[u8]) -> Self {
        use Kind::{Ack, Closed, Data, Gone, Mtu, Probe, Reset, Unknown};
        let kinds = [Data, Ack, Probe, Reset, Closed, Unknown, Gone, Mtu, Mtu];
        let kind = kinds[usize::from(bytes[3] & 0x0f)];
        Self {
            dialect: Dialect::Extended,
            kind,
            ep: number(&bytes[4..7]),
            seq: number(&bytes[12..16]),
            ack: number(&bytes[16..20]),
            ack_request: bytes[3] & 0x10 != 0 || kind == Probe,
            len: bytes.len(),
        }
    }

    fn stock(bytes: &[u8]) -> Self {
        let (ep, flags) = (number(&bytes[..3]), bytes[3]);
        let ack_request = flags & 0x02 != 0;
        let kind = match flags {
            _ if flags & 0x01 != 0 => Kind::Data,
            _ if flags & 0x08 != 0 => Kind::Nak,
            _ if bytes.len() == 8 && ack_request => Kind::Probe,
            _ if bytes.len() == 8 => Kind::Ack,
            _ if flags & 0x20 == 0 => Kind::Data,
            _ if ep == EP_MASK => Kind::Creq,
            _ => Kind::Crep,
        };
        let (seq, ack) = (number(&bytes[4..6]), number(&bytes[6..8]));
        Self { dialect: Dialect::Stock, kind, ep, seq, ack, ack_request, len: bytes.len() }
    }
}

/// A datagram that left a node of a simulated world.
#[derive(Clone, Debug)]
pub struct Seen {
    /// The sending node.
    pub from: usize,
    /// The receiving node.
    pub to: usize,
    /// When it left.
    pub time: Time,
    /// Its header.
    pub packet: Packet,
    /// All of it.
    pub bytes: Vec<u8>,
}

impl Seen {
    /// Whether `from` sent it, and it is of this kind.
    pub fn is(&self, from: usize, kind: Kind) -> bool {
        self.from == from && self.packet.kind == kind
    }
}

/// Every datagram that a filter has seen, whatever its verdict.
#[derive(Clone, Debug, Default)]
pub struct Tap(Arc<Mutex<Vec<Seen>>>);

impl Tap {
    /// All of them, in order.
    pub fn all(&self) -> Vec<Seen> {
        self.0.lock().unwrap().clone()
    }

    /// The headers of those of one kind that `from` sent.
    pub fn sent(&self, from: usize, kind: Kind) -> Vec<Packet> {
        let seen = self.0.lock().unwrap();
        seen.iter().filter(|seen| seen.is(from, kind)).map(|seen| seen.packet).collect()
    }
}

/// # Filtering, on sim only
///
/// Each call replaces the network's filter.
impl World {
    /// Lets `decide` change each datagram's bytes and choose its fate.
    pub fn filter(&self, mut decide: impl FnMut(&mut Seen) -> Verdict + Send + 'static) -> Tap {
        let tap = Tap::default();
        let record = tap.clone();
        self.network().set_filter(move |datagram| {
            let mut seen = Seen {
                from: datagram.from.0 as usize - 1,
                to: datagram.to.0 as usize - 1,
                time: datagram.time,
                packet: Packet::parse(datagram.bytes),
                bytes: datagram.bytes.clone(),
            };
            let verdict = decide(&mut seen);
            datagram.bytes.clone_from(&seen.bytes);
            record.0.lock().unwrap().push(seen);
            verdict
        });
        tap
    }

    /// Loses the datagrams that `lose` picks.
    pub fn drop_if(&self, mut lose: impl FnMut(&Seen) -> bool + Send + 'static) -> Tap {
        self.filter(move |seen| if lose(seen) { Verdict::Drop } else { Verdict::Deliver })
    }

    /// Loses the next `count` datagrams of one kind that `from` sends.
    pub fn drop_next(&self, count: usize, from: usize, kind: Kind) -> Tap {
        let mut budget = 0..count;
        self.drop_if(move |seen| seen.is(from, kind) && budget.next().is_some())
    }

    /// Lets everything through.
    pub fn tap(&self) -> Tap {
        self.drop_if(|_| false)
    }
}
