//! The same iface for `async` code, on any executor.
//!
//! ```
//! use uct_ib_ud::{AmId, Iface, Settings};
//!
//! # futures::executor::block_on(async {
//! let mut settings = Settings::default();
//! settings.net_devices = vec!["lo".into()];
//! let client = Iface::open(&settings)?.into_async()?;
//! let server = Iface::open(&settings)?.into_async()?;
//!
//! let ep = client.connect(&server.address()).await?;
//! ep.send(AmId::new(0), b"hello").await?;
//! let message = server.accept().await?.recv().await?;
//! assert_eq!(message.as_deref(), Some(&b"hello"[..]));
//! client.close().await?;
//! # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
//! ```
//!
//! # Progress
//! A future that cannot finish makes progress itself, for every task of the iface. It then asks
//! to be polled again for [`Options::spin`], and after that sleeps until the iface's
//! [background progress](crate::progress) has something for it. Background progress also takes
//! over, within two `async_timer_tick`s, from a task that stops polling.
//!
//! As with the polling API, the tail of a burst of sends may be held so that it can be packed.
//! It leaves when any task next has to wait, or else with background progress.
//!
//! # Dropping
//! Any future may be dropped, and no received message is lost by that. Handles may be dropped in
//! any order, on any thread, and never wait for the iface. Once an endpoint's last handle is
//! gone it is closed in the background, so what was sent still arrives, and the iface follows
//! its last handle of any kind. A process that is about to exit awaits [`AsyncIface::close`].

mod batch;
mod channel;
mod ep;
mod error;
mod iface;
mod listener;
#[cfg(test)]
mod model_tests;
mod remote;
mod shared;
mod sleepers;
mod state;
mod wait;

use std::time::Duration;

pub use batch::{Batch, Messages, Received};
pub use channel::Channel;
pub use ep::AsyncEp;
pub use error::AsyncError;
pub use iface::{AsyncIface, UnconnectedEp};
pub use listener::{AsyncListener, Incoming};
pub use remote::{AsyncCounter, Completion, Exposed, Outcome};

/// The choices of [`Iface::into_async_with`](crate::Iface::into_async_with).
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How long a task goes on polling, yielding to its executor each time, before it sleeps.
    ///
    /// Sleeping costs several system calls and two thread wake-ups, so the default of 200 µs
    /// outlasts a peer's work on a batch of requests. Zero saves processor time at the price of latency.
    pub spin: Duration,
    /// The unread bytes at which an endpoint holds its sender back; 1 MiB by default. What the
    /// iface had taken in by then is queued too.
    pub receive_queue: usize,
    /// How many endpoints that peers made may wait for [`AsyncIface::accept`]; 16,384 by default.
    /// Further ones are reset.
    pub backlog: usize,
    /// How long closing, or dropping, waits for a peer to confirm delivery; 10 s by default.
    pub close_deadline: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            spin: Duration::from_micros(200),
            receive_queue: 1 << 20,
            backlog: 1 << 14,
            close_deadline: Duration::from_secs(10),
        }
    }
}
