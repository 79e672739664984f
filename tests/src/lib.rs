//! Support code for the tests that span crates, links and processes.

#[allow(unsafe_code)]
pub mod softverbs;
pub mod world;
