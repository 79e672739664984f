//! Bytes to typed packets and back. Nothing else knows an offset.

pub mod address;
pub mod device_address;
pub mod door;
