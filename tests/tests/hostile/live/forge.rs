//! Packets that pass for a peer's, laid out as `docs/protocol.md` says. Each field is right unless
//! the script says otherwise, so that they get past the checks of tags and numbers.

use uct_ib_ud::sim::NodeId;
use uct_ib_ud::{EpAddress, RemoteKey};

use super::records;
use super::script::Script;
use super::{MTU, NODES};

pub const HEADER_LEN: usize = 24;
const STOCK_HEADER_LEN: usize = 8;
/// Where a handshake's device address or offer begins.
const CONTROL_END: usize = STOCK_HEADER_LEN + 40;
const OFFER_LEN: usize = 32;
const MAGIC: &[u8] = b"uct-ud+\0";
const FULL: u64 = 9;
const MARKER: u64 = 0xFF_FFFE;
const NO_EP: u64 = 0xFF_FFFF;
const AM: u64 = 0x01;
const CONTROL: u64 = 0x20;
const ACK_REQUEST: u64 = 0x02;
/// The number before an extended connection's first.
const ORIGIN: u64 = 0xFFFF_FF00;
const REMEMBERED: usize = 16;

/// A datagram, with its sender and its destination.
pub type Forged = (NodeId, NodeId, Vec<u8>);

/// Appends numbers of the given widths, low byte first.
pub fn put(bytes: &mut Vec<u8>, fields: &[(u64, usize)]) {
    fields.iter().for_each(|&(value, len)| bytes.extend_from_slice(&value.to_le_bytes()[..len]));
}

fn field(bytes: &[u8], at: usize, len: usize) -> u64 {
    let bytes = bytes.get(at..at + len).unwrap_or_default();
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The tag and its echo in the offer that ends `bytes`.
fn offered_tags(bytes: &[u8]) -> Option<(u64, u64)> {
    let offer = bytes.last_chunk::<OFFER_LEN>().filter(|offer| offer.starts_with(MAGIC))?;
    Some((field(offer, 24, 4), field(offer, 28, 4)))
}

#[derive(Clone, Copy, PartialEq)]
struct End {
    node: NodeId,
    ep: u64,
}

/// One end of a connection, as its peer must address it.
#[derive(Clone, Copy)]
struct Victim {
    own: End,
    peer: End,
    /// None in the stock dialect.
    tag: Option<u64>,
    /// The last datagram that it has sent, and that transmission's serial.
    sent: u64,
    serial: u64,
    /// The last that it has acknowledged, or that was forged for it since.
    received: u64,
}

#[derive(Clone, Copy)]
struct Request {
    from: End,
    to: NodeId,
    tag: Option<u64>,
}

/// What the traffic has shown, the latest first.
#[derive(Default)]
pub struct Knowledge {
    victims: Vec<Victim>,
    requests: Vec<Request>,
}

/// Listening.
impl Knowledge {
    pub fn learn(&mut self, from: NodeId, to: NodeId, bytes: &[u8]) {
        let (first, flags) = (field(bytes, 0, 3), field(bytes, 3, 1));
        let is_control = flags & !ACK_REQUEST == CONTROL && bytes.len() >= CONTROL_END;
        if is_control && first == NO_EP {
            let from = End { node: from, ep: field(bytes, 15, 3) };
            let tag = offered_tags(bytes).map(|(tag, _)| tag);
            self.requests.truncate(REMEMBERED);
            self.requests.insert(0, Request { from, to, tag });
        } else if is_control {
            let ends = [End { node: from, ep: field(bytes, 12, 3) }, End { node: to, ep: first }];
            self.connect(ends, offered_tags(bytes).map(|(tag, echo)| tag + echo), 1);
        } else if first == MARKER {
            if let Some(sender) = self.sender(from, End { node: to, ep: field(bytes, 4, 3) }) {
                (sender.sent, sender.received) = (field(bytes, 12, 4), field(bytes, 16, 4));
                sender.serial = field(bytes, 20, 2);
            }
        } else if let Some(sender) = self.sender(from, End { node: to, ep: first }) {
            // A bare ack has the number of the next datagram.
            let is_bare = bytes.len() == STOCK_HEADER_LEN && flags & 1 == 0;
            sender.sent = field(bytes, 4, 2).wrapping_sub(is_bare.into());
            sender.received = field(bytes, 6, 2);
        }
    }

    /// Learns of a connection that is made without a handshake.
    pub fn learn_pair(&mut self, addresses: [&EpAddress; 2]) {
        let ends = addresses.map(|address| End {
            node: NodeId::of(&address.iface()).unwrap(),
            ep: field(&address.to_ucx().1, 3, 3),
        });
        let [first, second] = addresses.map(|address| offered_tags(&address.to_bytes()));
        self.connect(ends, first.zip(second).map(|(first, second)| first.0 + second.0), 0);
    }

    fn connect(&mut self, [first, second]: [End; 2], tag: Option<u64>, stock_origin: u64) {
        let origin = if tag.is_some() { ORIGIN } else { stock_origin };
        self.victims.truncate(REMEMBERED);
        for (own, peer) in [(first, second), (second, first)] {
            let victim = Victim { own, peer, tag, sent: origin, serial: 0, received: origin };
            let is_known = |known: &Victim| (known.own, known.peer, known.tag) == (own, peer, tag);
            if NODES[..2].contains(&own.node) && !self.victims.iter().any(is_known) {
                self.victims.insert(0, victim);
            }
        }
    }

    fn sender(&mut self, node: NodeId, peer: End) -> Option<&mut Victim> {
        self.victims.iter_mut().find(|victim| victim.own.node == node && victim.peer == peer)
    }
}

/// Forging.
impl Knowledge {
    /// A connect request to `to`. The first choice of sender has no iface to disown it.
    pub fn request(script: &mut Script<'_>, to: NodeId) -> Forged {
        let (from, address) = sender(script);
        (from, to, request(script, &address))
    }

    /// An ordinary connect request to the first iface.
    pub fn request_from(from: NodeId) -> Forged {
        (from, NODES[0], request(&mut Script(&[]), &from.address().to_bytes()))
    }

    /// The reply to a recent request, its refusal, or a stock message that has overtaken the reply.
    pub fn reply(&self, script: &mut Script<'_>) -> Option<Forged> {
        let request = self.requests.get(script.below(self.requests.len()))?;
        let mut bytes = Vec::new();
        match script.below(8) {
            6 => {
                put(&mut bytes, &[(MARKER, 3), (FULL, 1), (request.from.ep, 4)]);
                put(&mut bytes, &[(request.tag.unwrap_or(0), 4), (0, 8), (0, 4)]);
            }
            7 => put(&mut bytes, &[(request.from.ep, 3), (AM, 1), (script.near(1), 2), (1, 2)]),
            _ => {
                put(
                    &mut bytes,
                    &[(request.from.ep, 3), (CONTROL | ACK_REQUEST, 1), (script.near(1), 2)],
                );
                put(&mut bytes, &[(script.near(1), 2), (2, 4), (script.near(0), 3)]);
                bytes.resize(CONTROL_END, 0);
                offer(script, &mut bytes, request.tag.unwrap_or(0));
            }
        }
        Some((request.to, request.from.node, bytes))
    }

    /// The next packet of a recent connection. `keys` are those of each iface's exposed memory.
    pub fn packet(&mut self, script: &mut Script<'_>, keys: &[Vec<RemoteKey>]) -> Option<Forged> {
        let chosen = script.below(self.victims.len());
        let victim = self.victims.get_mut(chosen)?;
        let oddity = script.below(32);
        let from = if oddity == 30 { script.pick(&NODES) } else { victim.peer.node };
        let bytes = if victim.tag.is_some() != (oddity == 31) {
            extended(script, victim, &keys[usize::from(victim.own.node == NODES[1])])
        } else {
            stock(script, victim)
        };
        Some((from, victim.own.node, bytes))
    }
}

/// A node, and the address that it gives. One address is on a kind of link that nobody here has.
fn sender(script: &mut Script<'_>) -> (NodeId, Vec<u8>) {
    match script.below(8) {
        7 => (NODES[2], vec![0, 5, 0, 1, 0, 0]),
        choice => {
            let node = NODES[[2, 0, 1, 3][choice % 4]];
            (node, node.address().to_bytes())
        }
    }
}

fn request(script: &mut Script<'_>, address: &[u8]) -> Vec<u8> {
    let (device, qpn) = address.split_at(address.len() - 3);
    let conn_sn = script.pick(&[0, 1, 2, 1 << 31, (1 << 31) + 1, (1 << 31) - 1, u64::MAX]);
    let mut bytes = Vec::new();
    put(&mut bytes, &[(NO_EP, 3), (CONTROL | ACK_REQUEST, 1), (1, 2), (0, 2), (1, 4)]);
    bytes.extend(qpn);
    put(&mut bytes, &[(script.near(0), 3), (0, 2), (conn_sn, 4), (script.near(0), 1)]);
    bytes.resize(CONTROL_END, 0);
    bytes.extend(device);
    offer(script, &mut bytes, 0);
    bytes
}

fn offer(script: &mut Script<'_>, bytes: &mut Vec<u8>, echo: u64) {
    let choice = u64::from(script.byte());
    if choice % 4 == 3 {
        return;
    }
    let (incarnation, tag) = (1 + choice / 4 % 4, choice / 16);
    let mtu = script.pick(&[MTU as u64, 240, 239, 301, 0xffff]);
    bytes.extend(MAGIC);
    put(bytes, &[(1, 2), (mtu, 2), (0, 4), (script.near(4096), 4)]);
    put(bytes, &[(incarnation, 4), (tag, 4), (script.near(echo), 4)]);
}

fn extended(script: &mut Script<'_>, victim: &mut Victim, keys: &[RemoteKey]) -> Vec<u8> {
    const KINDS: [u8; 16] = [0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8];
    let choice = script.byte();
    let kind = KINDS[usize::from(choice % 16)];
    let credit = script.pick(&[64, 0, 1, 2, 255]);
    let (seq, ack) = (script.near(victim.received.wrapping_add(1)), script.near(victim.sent));
    let mut bytes = Vec::with_capacity(MTU);
    put(&mut bytes, &[(MARKER, 3), ((kind | choice & 0x70).into(), 1), (victim.own.ep, 3)]);
    put(&mut bytes, &[(credit, 1), (victim.tag.unwrap_or(0), 4), (seq, 4), (ack, 4), (seq, 2)]);
    put(&mut bytes, &[(script.near(victim.serial), 2)]);
    match kind {
        0 => {
            victim.received = seq;
            records::write(script, &mut bytes, keys);
        }
        2 => {
            let (_, address) = sender(script);
            let (device, qpn) = address.split_at(address.len() - 3);
            put(&mut bytes, &[(script.near(victim.peer.ep), 4), (field(qpn, 0, 3), 4)]);
            bytes.extend(device);
        }
        _ => bytes.extend((0..script.below(4)).map(|_| script.byte())),
    }
    bytes
}

fn stock(script: &mut Script<'_>, victim: &mut Victim) -> Vec<u8> {
    const NAK: u64 = 0x08;
    const PUT: u64 = 0x10;
    let id = script.below(8) as u64;
    let (flags, len) = match script.below(6) {
        0 | 1 => (AM | id << 3, script.len().min(MTU - STOCK_HEADER_LEN)),
        2 => (0, 0),
        3 => (NAK, 0),
        4 => (PUT, script.pick(&[8, 9, 1])),
        _ => (script.byte().into(), script.below(64)),
    };
    let (psn, ack) = (script.near(victim.received.wrapping_add(1)), script.near(victim.sent));
    if flags & AM != 0 || len > 0 {
        victim.received = psn;
    }
    let mut bytes = Vec::new();
    let flags = flags | script.pick(&[0, ACK_REQUEST]);
    put(&mut bytes, &[(victim.own.ep, 3), (flags, 1), (psn, 2), (ack, 2)]);
    bytes.resize(STOCK_HEADER_LEN + len, 0);
    bytes
}
