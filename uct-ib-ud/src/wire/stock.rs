//! UCX's packets, other than the handshake.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::number::{AmId, EpId, Psn};

pub(crate) const HEADER_LEN: usize = size_of::<Raw>();
/// A put of nothing, to address zero.
pub(crate) const KEEPALIVE_BODY: [u8; 8] = [0; 8];

const AM: u8 = 0x01;
const ACK_REQUEST: u8 = 0x02;
const NAK: u8 = 0x08;
const PUT: u8 = 0x10;
const CONTROL: u8 = 0x20;
const AM_ID_SHIFT: u8 = 3;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    ep_and_flags: U32,
    psn: U16,
    ack: U16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Message(AmId),
    Put,
    Control,
    Ack,
    Nak,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub to: EpId,
    pub kind: Kind,
    pub ack_request: bool,
    pub psn: Psn,
    pub ack: Psn,
}

impl Header {
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, body) = Raw::ref_from_prefix(datagram).ok()?;
        let flags = (raw.ep_and_flags.get() >> 24) as u8;
        let kind = match flags {
            _ if flags & AM != 0 => Kind::Message(AmId::checked(flags >> AM_ID_SHIFT)?),
            _ if flags & NAK != 0 => Kind::Nak,
            _ if body.is_empty() => Kind::Ack,
            _ if flags & CONTROL != 0 => Kind::Control,
            _ if flags & PUT != 0 => Kind::Put,
            _ => return None,
        };
        let header = Self {
            to: EpId(raw.ep_and_flags.get() & EpId::NONE.0),
            kind,
            ack_request: flags & ACK_REQUEST != 0,
            psn: Psn(raw.psn.get()),
            ack: Psn(raw.ack.get()),
        };
        Some((header, body))
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let kind = match self.kind {
            Kind::Message(id) => AM | id.get() << AM_ID_SHIFT,
            Kind::Put => PUT,
            Kind::Control => CONTROL,
            Kind::Ack => 0,
            Kind::Nak => NAK,
        };
        let flags = kind | if self.ack_request { ACK_REQUEST } else { 0 };
        zerocopy::transmute!(Raw {
            ep_and_flags: (self.to.0 | u32::from(flags) << 24).into(),
            psn: self.psn.0.into(),
            ack: self.ack.0.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_header_has_ucx_layout() {
        let kind = Kind::Message(AmId::new(5));
        let header = Header {
            to: EpId(0x030201),
            kind,
            ack_request: true,
            psn: Psn(0x0504),
            ack: Psn(0x0706),
        };
        assert_eq!(header.to_bytes(), [1, 2, 3, 0x2b, 4, 5, 6, 7]);
        assert_eq!(Header::parse(&header.to_bytes()), Some((header, &[][..])));
    }
}
