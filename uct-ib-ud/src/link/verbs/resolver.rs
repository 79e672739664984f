//! Makes address handles on other threads, since on RoCE each may block for a second.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::api::{Device, spawn_without_signals};
use super::local::Destination;
use super::mailbox::{Mail, Mailbox};
use super::sys::ibv_ah_attr;

/// A request waits for another only once this many are blocked.
const MAX_THREADS: usize = 64;

#[derive(Default)]
struct Work {
    requests: VecDeque<(Destination, ibv_ah_attr)>,
    threads: usize,
}

/// Its threads end when no request is left. Nobody waits for them: one that outlives its link
/// holds only the device, and throws its result away.
#[derive(Clone)]
pub struct Resolver {
    work: Arc<Mutex<Work>>,
    device: Arc<Device>,
    mailbox: Weak<Mailbox>,
}

impl Resolver {
    pub fn new(device: Arc<Device>, mailbox: &Arc<Mailbox>) -> Self {
        Self { work: Arc::default(), device, mailbox: Arc::downgrade(mailbox) }
    }

    /// The answer comes as one [`Mail::Resolved`].
    pub fn request(&self, destination: Destination, attributes: ibv_ah_attr) {
        let mut work = self.work.lock().unwrap_or_else(PoisonError::into_inner);
        if work.threads < MAX_THREADS {
            let resolver = self.clone();
            match spawn_without_signals("ud-resolve", move || resolver.serve()) {
                Ok(()) => work.threads += 1,
                Err(_) if work.threads > 0 => {}
                Err(cause) => return self.answer(Mail::Resolved(destination, Err(cause))),
            }
        }
        work.requests.push_back((destination, attributes));
    }

    fn serve(&self) {
        while let Some((destination, attributes)) = self.next() {
            self.answer(Mail::Resolved(destination, self.device.address_handle(attributes)));
        }
    }

    fn next(&self) -> Option<(Destination, ibv_ah_attr)> {
        let mut work = self.work.lock().unwrap_or_else(PoisonError::into_inner);
        let request = work.requests.pop_front().filter(|_| self.mailbox.strong_count() > 0);
        if request.is_none() {
            work.threads -= 1;
        }
        request
    }

    fn answer(&self, mail: Mail) {
        if let Some(mailbox) = self.mailbox.upgrade() {
            mailbox.post(mail);
        }
    }
}
