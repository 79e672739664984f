//! Addresses, in the form that UCX gives them.

/// The longest device address of any link.
pub const MAX_DEVICE_ADDRESS: usize = 31;

/// A queue pair's 24-bit number. On UDP it is the port, and in a simulation the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qpn(pub u32);

/// Chooses one of several network paths to the same peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PathIndex(pub u8);

/// Where an iface can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IfaceAddress {
    device: [u8; MAX_DEVICE_ADDRESS],
    device_len: u8,
    qpn: Qpn,
}
