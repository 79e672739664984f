//! The header and control packets of the extended dialect.

use arrayvec::ArrayVec;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::address::{IfaceAddress, MAX_DEVICE_ADDRESS, PathIndex, Qpn};
use super::number::{Credit, EpId, ShortSerial, Tag, WideSeq};

pub(crate) const HEADER_LEN: usize = size_of::<Raw>();
/// The most datagrams in flight, and so the most bits in a selective ack.
pub(crate) const MAX_SPAN: usize = 1024;

/// An endpoint id that UCX never has, so that it drops a stray packet of ours.
const MARKER: u32 = 0xFF_FFFE;
const KIND_MASK: u8 = 0x0f;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    marker_and_kind: U32,
    ep_and_credit: U32,
    tag: U32,
    seq: U32,
    ack: U32,
    serial: U16,
    echo: U16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Records. The only kind that has a sequence number.
    Data,
    /// A bitmap of what has arrived beyond `ack`.
    Ack,
    /// Asks for an `Ack`, and may carry a [`ReturnAddress`].
    Probe,
    /// The sender's endpoint has ended; `ack` is final.
    Reset,
    /// As `Reset`, after handing everything up to a close record to handlers.
    Closed,
    /// The sender knows no such connection.
    Unknown,
    /// Answers the three above, so that they are not repeated.
    Gone,
    /// Padding, to see whether the path carries it.
    MtuProbe,
    /// The length of the `MtuProbe` that arrived, as two bytes.
    MtuAck,
    /// Refuses the connect request that had this tag: the sender is at its limit of endpoints.
    Full,
}

impl Kind {
    const ALL: [Self; 10] = [
        Self::Data,
        Self::Ack,
        Self::Probe,
        Self::Reset,
        Self::Closed,
        Self::Unknown,
        Self::Gone,
        Self::MtuProbe,
        Self::MtuAck,
        Self::Full,
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(u8);

impl Flags {
    /// Acknowledge without delay.
    pub const ACK_REQUEST: Self = Self(0x10);
    /// What this answers waited for its host, so the round trip says nothing of the network.
    pub const LATE: Self = Self(0x20);
    /// A datagram has arrived twice.
    pub const DUPLICATE: Self = Self(0x40);

    #[inline]
    pub fn with(self, flag: Self, set: bool) -> Self {
        Self(self.0 | if set { flag.0 } else { 0 })
    }

    #[inline]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    pub flags: Flags,
    pub to: EpId,
    pub credit: Credit,
    pub tag: Tag,
    pub seq: WideSeq,
    pub ack: WideSeq,
    pub serial: ShortSerial,
    /// The serial of the last `Data` or `Probe` that arrived.
    pub echo: ShortSerial,
}

impl Header {
    pub fn full(to: EpId, tag: Tag) -> Self {
        let (flags, credit) = (Flags::default(), Credit::BUSY);
        let (seq, serial) = (WideSeq(0), ShortSerial(0));
        Self { kind: Kind::Full, flags, to, credit, tag, seq, ack: seq, serial, echo: serial }
    }

    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, body) = Raw::ref_from_prefix(datagram).ok()?;
        if raw.marker_and_kind.get() & EpId::NONE.0 != MARKER {
            return None;
        }
        let kind_and_flags = (raw.marker_and_kind.get() >> 24) as u8;
        let header = Self {
            kind: *Kind::ALL.get(usize::from(kind_and_flags & KIND_MASK))?,
            flags: Flags(kind_and_flags & !KIND_MASK),
            to: EpId(raw.ep_and_credit.get() & EpId::NONE.0),
            credit: Credit((raw.ep_and_credit.get() >> 24) as u8),
            tag: Tag(raw.tag.get()),
            seq: WideSeq(raw.seq.get()),
            ack: WideSeq(raw.ack.get()),
            serial: ShortSerial(raw.serial.get()),
            echo: ShortSerial(raw.echo.get()),
        };
        Some((header, body))
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        zerocopy::transmute!(Raw {
            marker_and_kind: (MARKER | u32::from(self.kind as u8 | self.flags.0) << 24).into(),
            ep_and_credit: (self.to.0 | u32::from(self.credit.0) << 24).into(),
            tag: self.tag.0.into(),
            seq: self.seq.0.into(),
            ack: self.ack.0.into(),
            serial: self.serial.0.into(),
            echo: self.echo.0.into(),
        })
    }
}

/// Bit `i`, counting from the low bit of the first byte, says that `ack + 1 + i` has arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sack<'a>(pub &'a [u8]);

impl Sack<'_> {
    #[inline]
    pub fn has(self, index: usize) -> bool {
        self.0.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 != 0)
    }

    pub fn write(arrived: impl Iterator<Item = bool>) -> ArrayVec<u8, { MAX_SPAN / 8 }> {
        let mut bytes = [0; MAX_SPAN / 8];
        let mut count = 0usize;
        for arrived in arrived.take(MAX_SPAN) {
            bytes[count / 8] |= u8::from(arrived) << (count % 8);
            count += 1;
        }
        let mut bitmap = ArrayVec::from(bytes);
        bitmap.truncate(count.div_ceil(8));
        bitmap
    }
}

/// Lets an iface that does not know a probe's connection say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReturnAddress {
    pub iface: IfaceAddress,
    pub path: PathIndex,
    pub ep: EpId,
}

impl ReturnAddress {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let ([ep_and_path, qpn], device) = <[U32; 2]>::read_from_prefix(body).ok()?;
        let (iface, _) = IfaceAddress::read(Qpn(qpn.get() & EpId::NONE.0), device)?;
        let (ep, path) = (EpId(ep_and_path.get() & EpId::NONE.0), (ep_and_path.get() >> 24) as u8);
        ep.is_valid().then_some(Self { iface, path: PathIndex(path), ep })
    }

    pub fn to_bytes(self) -> ArrayVec<u8, { 8 + MAX_DEVICE_ADDRESS }> {
        let words = [self.ep.0 | u32::from(self.path.0) << 24, self.iface.qpn().0].map(U32::new);
        words.as_bytes().iter().chain(self.iface.device_bytes()).copied().collect()
    }
}
