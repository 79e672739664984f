//! The parsers of what applications exchange out of band.

use std::fmt::Debug;

use uct_ib_ud::{EpAddress, Error, IfaceAddress, RemoteKey};

/// Every parser refuses `input` with a reason, or makes a value that survives a round trip.
pub fn parse(input: &[u8]) {
    if let Some(address) = explained(IfaceAddress::from_bytes(input)) {
        check_iface(address);
    }
    let text = String::from_utf8_lossy(input);
    if let Some(address) = explained(text.parse()) {
        check_iface(address);
    }
    if let Some(address) = explained(text.parse()) {
        check_ep(&address);
    }
    if let Some(key) = explained(text.parse()) {
        check_key(key);
    }
    if let Some(address) = explained(EpAddress::from_bytes(input)) {
        check_ep(&address);
    }
    if let Some(key) = explained(RemoteKey::from_bytes(input)) {
        assert_eq!(key.to_bytes(), input);
        check_key(key);
    }
    if let Some((&cut, rest)) = input.split_first() {
        let (own, device) = rest.split_at(usize::from(cut % 8).min(rest.len()));
        if let Some(address) = explained(IfaceAddress::from_ucx(device, own)) {
            check_iface(address);
        }
        if let Some(address) = explained(EpAddress::from_ucx(device, own)) {
            check_ep(&address);
        }
    }
}

fn explained<T: Debug>(result: Result<T, Error>) -> Option<T> {
    let text = result.as_ref().map_or_else(Error::to_string, |value| format!("{value:?}"));
    assert!(!text.is_empty());
    result.ok()
}

fn check_iface(address: IfaceAddress) {
    assert_eq!(IfaceAddress::from_bytes(&address.to_bytes()).unwrap(), address);
    assert_eq!(address.to_string().parse::<IfaceAddress>().unwrap(), address);
    let (device, iface) = address.to_ucx();
    assert_eq!(IfaceAddress::from_ucx(device, &iface).unwrap(), address);
}

fn check_ep(address: &EpAddress) {
    check_iface(address.iface());
    let bytes = address.to_bytes();
    assert_eq!(EpAddress::from_bytes(&bytes).unwrap().to_bytes(), bytes);
    assert_eq!(address.to_string().parse::<EpAddress>().unwrap(), *address);
    let (device, ep) = address.to_ucx();
    assert_eq!(EpAddress::from_ucx(device, &ep).unwrap().to_ucx(), (device, ep));
}

fn check_key(key: RemoteKey) {
    assert_eq!(RemoteKey::from_bytes(&key.to_bytes()).unwrap(), key);
    assert_eq!(key.to_string().parse::<RemoteKey>().unwrap(), key);
}
