//! Support code for the tests that span crates, links and processes.

pub mod cluster;
#[allow(unsafe_code)]
pub mod softverbs;
pub mod station;
pub mod world;
