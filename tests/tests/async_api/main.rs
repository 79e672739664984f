//! The async API, on each link, executor and driver.

mod connections;
mod lifetimes;
mod messages;
mod remote;
mod rig;
