//! Software verbs devices for tests: a library to load in place of libibverbs.
//!
//! The devices carry unreliable datagrams within one process, and take every liberty that the verbs
//! allow a NIC. They read a send buffer late, round no limit up, and fill undefined fields with
//! noise. Misuse that hardware might let pass is recorded as a violation. Tests drive them through
//! `ud_tests::softverbs`.

#[allow(unsafe_code)]
mod abi;
#[allow(dead_code, reason = "the constructors serve the tests' side")]
mod control;
mod device;
mod events;
mod fabric;
#[allow(unsafe_code)]
mod memory;
mod objects;
mod queues;
mod wire;
