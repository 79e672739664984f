//! A queue of events behind a pollable descriptor.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{self, Result};

/// The descriptor counts the events, and blocks or not as the program has set it to.
pub struct Events<T> {
    pub queue: VecDeque<T>,
    pub counter: Arc<OwnedFd>,
}

impl<T> Events<T> {
    pub fn new() -> Result<Self> {
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        Ok(Self { queue: VecDeque::new(), counter: Arc::new(counter) })
    }

    pub fn fd(&self) -> RawFd {
        self.counter.as_raw_fd()
    }

    pub fn push(&mut self, event: T) {
        self.queue.push_back(event);
        io::write(&self.counter, &1u64.to_ne_bytes()).expect("the program closed our descriptor");
    }
}

/// Takes one from an [`Events::counter`]. Call it without the fabric's lock: it may block.
pub fn wait(counter: &OwnedFd) -> Result<()> {
    io::read(counter, &mut [0; 8]).map(drop)
}
