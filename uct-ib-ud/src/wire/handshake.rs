//! UCX's connect request and reply, and the offer that we append where UCX does not look.

use arrayvec::ArrayVec;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::address::{IfaceAddress, MAX_DEVICE_ADDRESS, PathIndex, Qpn};
use super::number::{ConnSn, EpId, Incarnation, Tag, from_u24, to_u24};

pub(crate) const OFFER_LEN: usize = size_of::<RawOffer>();
/// No link has a smaller MTU, once its own header is taken off.
pub(crate) const MIN_MTU: u16 = 240;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const MAGIC: [u8; 8] = *b"uct-ud+\0";
/// Later versions must still speak this one when it is what the peer offers.
const VERSION: u8 = 1;
/// Shown by UCX's diagnostics in place of a host name.
const NAME: [u8; 16] = *b"uct-ib-ud\0\0\0\0\0\0\0";

pub(crate) type ControlBody =
    ArrayVec<u8, { size_of::<RawControl>() + MAX_DEVICE_ADDRESS + OFFER_LEN }>;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct RawControl {
    kind: u8,
    _unused: [u8; 3],
    /// A request's QP number, or a reply's endpoint id.
    sender: [u8; 3],
    request_ep: [u8; 3],
    _padding: [u8; 2],
    conn_sn: U32,
    path: u8,
    _more_padding: [u8; 3],
    name: [u8; 16],
    _process: U32,
}

impl RawControl {
    fn new(kind: u8, sender: u32) -> Self {
        Self { kind, sender: to_u24(sender), name: NAME, ..Self::new_zeroed() }
    }

    fn followed_by(&self, device: &[u8], offer: Option<Offer>) -> ControlBody {
        let (offer, mut body) = (offer.map(Offer::to_bytes), ControlBody::new());
        for part in [self.as_bytes(), device, offer.as_slice().as_flattened()] {
            body.try_extend_from_slice(part).expect("it holds the longest of each");
        }
        body
    }
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct RawOffer {
    magic: [u8; 8],
    version: u8,
    _reserved: u8,
    mtu: U16,
    /// Optional features, of which version 1 has none.
    _capabilities: U32,
    max_message: U32,
    incarnation: U32,
    tag: U32,
    echo: U32,
}

/// Proposes the extended dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Offer {
    pub mtu: u16,
    pub max_message: u32,
    pub incarnation: Incarnation,
    pub tag: Tag,
    /// In a reply, the request's tag.
    pub echo: Tag,
}

impl Offer {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = RawOffer::ref_from_prefix(bytes).ok()?;
        (raw.magic == MAGIC && raw.version >= VERSION && raw.mtu.get() >= MIN_MTU).then_some(Self {
            mtu: raw.mtu.get(),
            max_message: raw.max_message.get(),
            incarnation: Incarnation(raw.incarnation.get()),
            tag: Tag(raw.tag.get()),
            echo: Tag(raw.echo.get()),
        })
    }

    pub fn to_bytes(self) -> [u8; OFFER_LEN] {
        zerocopy::transmute!(RawOffer {
            magic: MAGIC,
            version: VERSION,
            mtu: self.mtu.into(),
            max_message: self.max_message.into(),
            incarnation: self.incarnation.0.into(),
            tag: self.tag.0.into(),
            echo: self.echo.0.into(),
            ..RawOffer::new_zeroed()
        })
    }
}

/// A connect request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Creq {
    pub iface: IfaceAddress,
    pub ep: EpId,
    pub conn_sn: ConnSn,
    pub path: PathIndex,
    pub offer: Option<Offer>,
}

impl Creq {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (raw, rest) = RawControl::ref_from_prefix(body).ok()?;
        let (iface, rest) = IfaceAddress::read(Qpn(from_u24(raw.sender)), rest)?;
        let ep = EpId(from_u24(raw.request_ep));
        (raw.kind == REQUEST && ep.is_valid()).then(|| Self {
            iface,
            ep,
            conn_sn: ConnSn(raw.conn_sn.get()),
            path: PathIndex(raw.path),
            offer: Offer::parse(rest),
        })
    }

    pub fn to_bytes(self) -> ControlBody {
        let raw = RawControl {
            request_ep: to_u24(self.ep.0),
            conn_sn: self.conn_sn.0.into(),
            path: self.path.0,
            ..RawControl::new(REQUEST, self.iface.qpn().0)
        };
        raw.followed_by(self.iface.device_bytes(), self.offer)
    }
}

/// A connect reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Crep {
    pub ep: EpId,
    pub offer: Option<Offer>,
}

impl Crep {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (raw, rest) = RawControl::ref_from_prefix(body).ok()?;
        let ep = EpId(from_u24(raw.sender));
        (raw.kind == REPLY && ep.is_valid()).then(|| Self { ep, offer: Offer::parse(rest) })
    }

    pub fn to_bytes(self) -> ControlBody {
        RawControl::new(REPLY, self.ep.0).followed_by(&[], self.offer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_ucx_layout_and_hides_the_offer_after_the_address() {
        let iface = IfaceAddress::from_ucx(&[0, 5, 0], &[1, 2, 3]).unwrap();
        let offer = Offer {
            mtu: 4096,
            max_message: 9,
            incarnation: Incarnation(8),
            tag: Tag(7),
            echo: Tag(0),
        };
        let request = Creq {
            iface,
            ep: EpId(0x060504),
            conn_sn: ConnSn(7),
            path: PathIndex(8),
            offer: Some(offer),
        };
        let bytes = request.to_bytes();
        assert_eq!(bytes[..17], [1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 0, 0, 7, 0, 0, 0, 8]);
        assert_eq!(bytes[40..43], [0, 5, 0]);
        assert_eq!(Creq::parse(&bytes), Some(request));
        assert_eq!(Creq::parse(&bytes[..43]), Some(Creq { offer: None, ..request }));
        assert_eq!(Creq::parse(&bytes[..42]), None);
    }
}
