//! The protocol's state machines. They do no I/O and read no clock.

pub mod atomic;
pub mod congestion;
pub mod hold;
#[cfg(test)]
mod model_tests;
pub mod reorder;
pub mod rotation;
pub mod rtt;
pub mod tolerance;
pub mod watchdog;
pub mod window;
