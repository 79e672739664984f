//! One suite for every link.
//!
//! A scenario is a function of a [`Case`]. The macro at the head of its file lists where it runs,
//! and makes tests with names like `send::every_form_delivers_the_same_bytes::udp4_stock`.

#[macro_use]
mod case;

mod atomics;
mod background;
mod connect;
mod end;
#[allow(unsafe_code)]
mod foreign;
mod handshake;
mod listen;
mod pending;
mod receive;
mod remote;
mod send;
mod window;
