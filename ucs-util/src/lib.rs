//! Building blocks that know nothing of networks.

mod clock;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod pool;

pub use clock::{Clock, Time, VirtualClock};
pub use memory::{LocalKey, Memory, MemoryError, Registrar, Registration};
pub use pool::{Pool, PoolLimits, Skb};
