//! Building blocks that know nothing of networks.

mod arbiter;
mod clock;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod os;
#[allow(unsafe_code)]
mod pool;
mod wheel;

pub use arbiter::Arbiter;
pub use clock::{Clock, Time, VirtualClock};
pub use memory::{LocalKey, Memory, MemoryError, Registrar, Registration};
pub use os::{Bell, PerProcess, spawn_without_signals};
pub use pool::{Pool, PoolLimits, SharedSkb, Skb};
pub use wheel::TimerWheel;
