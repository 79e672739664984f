//! Makes address handles on other threads, since on RoCE each may block for a second.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem};

use ucs_util::spawn_without_signals;

use super::api::Device;
use super::local::Destination;
use super::mailbox::{Mail, Mailbox};
use super::sys::ibv_ah_attr;

/// A request waits for another only once this many are blocked.
const MAX_THREADS: usize = 64;
/// How long closing waits for threads that are in the driver.
const PATIENCE: Duration = Duration::from_millis(100);

/// Its threads end when no request is left, and are joined when it is dropped.
///
/// One that is still blocked then is left behind. It holds only the device, which it releases
/// along with its result when the driver returns.
pub struct Resolver(Arc<Shared>);

struct Shared {
    work: Mutex<Work>,
    thread_ended: Condvar,
    device: Arc<Device>,
    mailbox: Weak<Mailbox>,
}

#[derive(Default)]
struct Work {
    requests: VecDeque<(Destination, ibv_ah_attr)>,
    /// Threads that will look at `requests` again.
    serving: usize,
    threads: Vec<JoinHandle<()>>,
}

impl Resolver {
    pub fn new(device: Arc<Device>, mailbox: &Arc<Mailbox>) -> Self {
        let (work, mailbox) = (Mutex::default(), Arc::downgrade(mailbox));
        Self(Arc::new(Shared { work, thread_ended: Condvar::new(), device, mailbox }))
    }

    /// The answer comes as one [`Mail::Resolved`].
    pub fn request(&self, destination: Destination, attributes: io::Result<ibv_ah_attr>) {
        let attributes = match attributes {
            Ok(attributes) => attributes,
            Err(cause) => return self.0.answer(Mail::Resolved(destination, Err(cause))),
        };
        let mut work = self.0.work();
        if work.serving < MAX_THREADS {
            work.threads.retain(|thread| !thread.is_finished());
            let shared = self.0.clone();
            match spawn_without_signals("ud-resolve", move || shared.serve()) {
                Ok(thread) => {
                    work.serving += 1;
                    work.threads.push(thread);
                }
                Err(_) if work.serving > 0 => {}
                Err(cause) => return self.0.answer(Mail::Resolved(destination, Err(cause))),
            }
        }
        work.requests.push_back((destination, attributes));
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        let mut work = self.0.work();
        work.requests.clear();
        let waited = self.0.thread_ended.wait_timeout_while(work, PATIENCE, |it| it.serving > 0);
        let (mut work, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let (threads, all_ended) = (mem::take(&mut work.threads), work.serving == 0);
        drop(work);
        if all_ended {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    fn work(&self) -> MutexGuard<'_, Work> {
        self.work.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        while let Some((destination, attributes)) = self.next() {
            self.answer(Mail::Resolved(destination, self.device.address_handle(attributes)));
        }
    }

    fn next(&self) -> Option<(Destination, ibv_ah_attr)> {
        let mut work = self.work();
        let request = work.requests.pop_front();
        if request.is_none() {
            work.serving -= 1;
            self.thread_ended.notify_one();
        }
        request
    }

    fn answer(&self, mail: Mail) {
        if let Some(mailbox) = self.mailbox.upgrade() {
            mailbox.post(mail);
        }
    }
}
