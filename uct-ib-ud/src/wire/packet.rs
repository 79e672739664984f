//! Tells the kinds of datagram apart.

use super::number::EpId;
use super::{extended, stock};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Packet {
    Extended(extended::Header),
    /// Any connect reply is one of these too.
    Stock(stock::Header),
    Request,
}

impl Packet {
    #[inline(always)]
    pub fn asks_for_ack(self) -> bool {
        match self {
            Self::Extended(header) => header.flags.has(extended::Flags::ACK_REQUEST),
            Self::Stock(header) => header.ack_request,
            Self::Request => true,
        }
    }

    /// The packet's header, and what follows it.
    #[inline(always)]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        if let Some((header, body)) = extended::Header::parse(datagram) {
            return Some((Self::Extended(header), body));
        }
        let (header, body) = stock::Header::parse(datagram)?;
        let is_request = header.to == EpId::NONE && header.kind == stock::Kind::Control;
        Some((if is_request { Self::Request } else { Self::Stock(header) }, body))
    }
}
