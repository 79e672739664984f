//! The address of one endpoint, for connecting without a handshake.

use uct_core::Error;

use super::address::{IfaceAddress, Qpn};
use super::handshake::{OFFER_LEN, Offer};
use super::number::{EpId, from_u24, to_u24};
use super::stored::stored_as_hex_or_bytes;

/// Where one endpoint can be reached, and the dialect that it offers.
///
/// It converts to and from bytes, text and serde, and these forms are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpAddress {
    pub(crate) iface: IfaceAddress,
    pub(crate) ep: EpId,
    pub(crate) offer: Option<Offer>,
}

impl EpAddress {
    /// The iface that the endpoint is on.
    pub fn iface(&self) -> IfaceAddress {
        self.iface
    }

    /// The device address, then UCX's six-byte endpoint address, then any offer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.iface.to_bytes();
        bytes.extend(to_u24(self.ep.0));
        bytes.extend(self.offer.into_iter().flat_map(Offer::to_bytes));
        bytes
    }

    /// Reads exactly what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let (_, rest) = IfaceAddress::read(Qpn(0), bytes)
            .ok_or_else(|| malformed("it does not start with a device address"))?;
        let stock = Self::from_ucx(bytes, rest)?;
        match &rest[6..] {
            [] => Ok(stock),
            offer => {
                let offer = Offer::parse(offer).filter(|_| offer.len() == OFFER_LEN);
                Ok(Self {
                    offer: Some(offer.ok_or_else(|| malformed("its offer is damaged"))?),
                    ..stock
                })
            }
        }
    }

    /// The device address and the endpoint address that UCX's `uct_ep_connect_to_ep` takes.
    pub fn to_ucx(&self) -> (&[u8], [u8; 6]) {
        let ((device, [a, b, c]), [d, e, f]) = (self.iface.to_ucx(), to_u24(self.ep.0));
        (device, [a, b, c, d, e, f])
    }

    /// Joins the results of `uct_iface_get_device_address` and `uct_ep_get_address`.
    /// Bytes after the end of either are ignored.
    pub fn from_ucx(device: &[u8], ep: &[u8]) -> Result<Self, Error> {
        let &[.., d, e, f] = ep.first_chunk::<6>().ok_or_else(|| malformed("it is cut short"))?;
        let id = Some(EpId(from_u24([d, e, f]))).filter(|id| id.is_valid());
        let id = id.ok_or_else(|| malformed("it names no endpoint"))?;
        Ok(Self { iface: IfaceAddress::from_ucx(device, ep)?, ep: id, offer: None })
    }
}

stored_as_hex_or_bytes!(EpAddress, "endpoint address");

fn malformed(why: &str) -> Error {
    Error::Malformed { what: "endpoint address", why: why.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOCK: &str = "000500563412070000";
    const OFFER: &str = "7563742d75642b00010000100000000000000040010000000200000000000000";

    #[test]
    fn stored_forms_are_fixed() {
        let stock: EpAddress = STOCK.parse().unwrap();
        assert_eq!(stock.to_ucx(), (&[0, 5, 0][..], [0x56, 0x34, 0x12, 7, 0, 0]));
        assert_eq!((stock.to_string().as_str(), stock.offer), (STOCK, None));

        let text = format!("{STOCK}{OFFER}");
        let extended: EpAddress = text.parse().unwrap();
        assert_eq!(
            extended.offer.map(|offer| (offer.mtu, offer.max_message)),
            Some((4096, 1 << 30))
        );
        assert_eq!(extended.to_string(), text);
        assert!(text[..text.len() - 2].parse::<EpAddress>().is_err());
    }
}
