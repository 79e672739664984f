//! Bytes to typed packets and back. Nothing else knows an offset.

pub mod address;
pub mod device_address;
pub mod door;
pub mod ep_address;
pub mod extended;
pub mod handshake;
#[cfg(test)]
mod model_tests;
pub mod number;
pub mod packet;
pub mod record;
pub mod remote_key;
pub mod stock;
mod stored;
