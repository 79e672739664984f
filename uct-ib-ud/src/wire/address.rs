//! Addresses, in the form that UCX gives them.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use uct_core::Error;

pub use super::device_address::{DeviceAddress, MAX_DEVICE_ADDRESS};
use super::number::{from_u24, to_u24};
use super::stored::serde_as_text_or_bytes;

/// A queue pair's 24-bit number. On UDP it is the port, and in a simulation the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qpn(pub u32);

/// Chooses one of several network paths to the same peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PathIndex(pub u8);

/// Where an iface can be reached.
///
/// It converts to and from bytes, text (`Display` and `FromStr`) and serde, and these forms are
/// stable. On UDP they hold the key that admits datagrams, so log the `Debug` form, which does not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IfaceAddress {
    /// A valid device address, then zeros.
    device: [u8; MAX_DEVICE_ADDRESS],
    device_len: u8,
    qpn: Qpn,
}

impl IfaceAddress {
    pub(crate) fn new(device: &DeviceAddress, qpn: Qpn) -> Self {
        Self::from_valid(&device.to_bytes(), qpn)
    }

    /// Takes a device address from the front of `bytes`, and returns what follows it.
    pub(crate) fn read(qpn: Qpn, bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (device, rest) = DeviceAddress::read(bytes)?;
        if matches!(device, DeviceAddress::Udp { .. }) && qpn.0 > u16::MAX.into() {
            return None;
        }
        Some((Self::from_valid(&bytes[..bytes.len() - rest.len()], qpn), rest))
    }

    fn from_valid(bytes: &[u8], qpn: Qpn) -> Self {
        let mut device = [0; MAX_DEVICE_ADDRESS];
        device[..bytes.len()].copy_from_slice(bytes);
        Self { device, device_len: bytes.len() as u8, qpn }
    }

    pub(crate) fn device(&self) -> DeviceAddress {
        DeviceAddress::read(self.device_bytes()).expect("checked when it was made").0
    }

    pub(crate) fn device_bytes(&self) -> &[u8] {
        &self.device[..self.device_len.into()]
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// The device address, then the queue pair's number in three bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.device_bytes(), &to_u24(self.qpn.0)].concat()
    }

    /// Reads exactly what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let (device, qpn) = bytes.split_at(bytes.len().saturating_sub(3));
        let address = Self::from_ucx(device, qpn)?;
        match device.len() - address.device_bytes().len() {
            0 => Ok(address),
            extra => Err(malformed(format!("it is {extra} bytes too long"))),
        }
    }

    /// The device address and the iface address that UCX's `uct_ep_create` takes.
    pub fn to_ucx(&self) -> (&[u8], [u8; 3]) {
        (self.device_bytes(), to_u24(self.qpn.0))
    }

    /// Joins the results of `uct_iface_get_device_address` and `uct_iface_get_address`.
    /// Bytes after the end of either are ignored.
    pub fn from_ucx(device: &[u8], iface: &[u8]) -> Result<Self, Error> {
        let qpn = iface.first_chunk().ok_or_else(|| {
            malformed(format!("the queue pair's number has {} of its 3 bytes", iface.len()))
        })?;
        let (address, _) = Self::read(Qpn(from_u24(*qpn)), device).ok_or_else(|| {
            malformed("it is cut short, or is not for InfiniBand, RoCE, UDP or a simulation")
        })?;
        Ok(address)
    }

    /// The socket of an iface on the UDP link.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        let DeviceAddress::Udp { ip, scope_id, .. } = self.device() else { return None };
        let port = self.qpn.0.try_into().ok()?;
        Some(match ip {
            IpAddr::V4(_) => SocketAddr::new(ip, port),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope_id).into(),
        })
    }
}

fn malformed(why: impl ToString) -> Error {
    Error::Malformed { what: "iface address", why: why.to_string() }
}

impl fmt::Debug for IfaceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.socket_addr(), self.device()) {
            (Some(socket), _) => write!(f, "UDP {socket}"),
            (None, DeviceAddress::Sim) => write!(f, "simulated node {}", self.qpn.0),
            (None, device) => write!(f, "{device:?} QP {:#x}", self.qpn.0),
        }
    }
}

/// The two parts of [`to_ucx`](Self::to_ucx) in hexadecimal, with a colon between.
impl fmt::Display for IfaceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, iface) = self.to_ucx();
        write!(f, "{}:{}", hex::encode(device), hex::encode(iface))
    }
}

impl FromStr for IfaceAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (device, iface) = text
            .trim()
            .split_once(':')
            .ok_or_else(|| malformed("expected <device in hex>:<iface in hex>"))?;
        let decode = |part| hex::decode(part).map_err(malformed);
        Self::from_ucx(&decode(device)?, &decode(iface)?)
    }
}

serde_as_text_or_bytes!(IfaceAddress, "an iface address");

#[cfg(test)]
mod tests {
    use serde::{Deserialize, de};

    use super::*;

    const TEXT: &str = "000500:563412";
    const BYTES: [u8; 6] = [0, 5, 0, 0x56, 0x34, 0x12];

    #[test]
    fn stored_forms_are_fixed() {
        let address: IfaceAddress = TEXT.parse().unwrap();
        assert_eq!(address.qpn(), Qpn(0x12_3456));
        assert_eq!(address.to_string(), TEXT);
        assert_eq!(address.to_bytes(), BYTES);
        assert_eq!(IfaceAddress::from_bytes(&BYTES).unwrap(), address);
        assert_eq!(format!("{address:?}"), "InfiniBand LID 5 QP 0x123456");
        assert_eq!(address.socket_addr(), None);
    }

    #[test]
    fn serde_takes_text_or_bytes() {
        let address: IfaceAddress = TEXT.parse().unwrap();
        let json = serde_json::to_string(&address).unwrap();
        assert_eq!(json, r#""000500:563412""#);
        assert_eq!(serde_json::from_str::<IfaceAddress>(&json).unwrap(), address);
        let binary = de::value::BytesDeserializer::<de::value::Error>::new(&BYTES);
        assert_eq!(IfaceAddress::deserialize(binary).unwrap(), address);
    }

    #[test]
    fn padding_from_ucx_does_not_change_the_address() {
        let padded = IfaceAddress::from_ucx(&[0, 5, 0, 9, 9], &[0x56, 0x34, 0x12, 9]).unwrap();
        assert_eq!(padded, TEXT.parse().unwrap());
    }

    #[test]
    fn debug_leaves_out_the_udp_key() {
        let device = DeviceAddress::Udp { ip: "fe80::1".parse().unwrap(), scope_id: 2, key: 77 };
        let address = IfaceAddress::new(&device, Qpn(4000));
        assert_eq!(address.device(), device);
        assert_eq!(format!("{address:?}"), "UDP [fe80::1%2]:4000");
    }

    #[test]
    fn malformed_addresses_are_refused() {
        let port_too_high = "307f0000010102030405060708:000001";
        for text in ["", "000500", "0005:563412", "000500:5634", "00050g:563412", port_too_high] {
            assert!(matches!(text.parse::<IfaceAddress>(), Err(Error::Malformed { .. })), "{text}");
        }
        for bytes in [&[][..], &BYTES[..5], &[0, 5, 0, 0, 0x56, 0x34, 0x12]] {
            assert!(IfaceAddress::from_bytes(bytes).is_err());
        }
    }
}
