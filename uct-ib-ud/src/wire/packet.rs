//! Tells the kinds of datagram apart.

use super::number::EpId;
use super::{extended, stock};

#[derive(Debug)]
pub(crate) enum Packet {
    Extended(extended::Header),
    /// Any connect reply is one of these too.
    Stock(stock::Header),
    Request,
}

impl Packet {
    /// The packet's header, and its length.
    #[inline(always)]
    pub fn parse(datagram: &[u8]) -> Option<(Self, usize)> {
        if let Some((header, _)) = extended::Header::parse(datagram) {
            return Some((Self::Extended(header), extended::HEADER_LEN));
        }
        let (header, _) = stock::Header::parse(datagram)?;
        let is_request = header.to == EpId::NONE && header.kind == stock::Kind::Control;
        Some((if is_request { Self::Request } else { Self::Stock(header) }, stock::HEADER_LEN))
    }
}
