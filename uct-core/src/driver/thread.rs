//! The process's one event thread.

use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use slab::Slab;
use ucs_util::{PerProcess, spawn_without_signals};

use super::{AsyncProgress, Attachment, Source};
use crate::os::process::set_affinity;
use crate::os::{Bell, Poller};
use crate::sync::Mutex;

const NAME: &str = "uct-progress";
const STOP_KEY: u64 = u64::MAX;

static RUNNING: PerProcess<Mutex<Weak<EventThread>>> = PerProcess::new();

/// Background progress on a thread named `uct-progress`, which the whole process shares.
///
/// The thread starts with its first user, is joined with its last, and blocks all signals.
#[derive(Clone, Debug, Default)]
pub struct ThreadProgress {
    cpus: Option<Vec<usize>>,
}

impl ThreadProgress {
    /// Confines the thread to `cpus`, instead of those of the thread that starts it.
    ///
    /// There is only one thread, so the latest user to name CPUs decides.
    pub fn with_affinity(cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: Some(cpus.into_iter().collect()) }
    }
}

impl AsyncProgress for ThreadProgress {
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>> {
        let thread = EventThread::shared()?;
        if let (Some(cpus), Some(handle)) = (&self.cpus, &thread.handle) {
            set_affinity(handle, cpus).map_err(|error| {
                let why = format!("cannot run the progress thread on CPUs {cpus:?}: {error}");
                io::Error::new(error.kind(), why)
            })?;
        }
        let key = thread.events.insert(source)?;
        Ok(Some(Attachment::new(Registration { thread, key })))
    }
}

struct Registration {
    thread: Arc<EventThread>,
    key: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.thread.events.remove(self.key);
    }
}

struct EventThread {
    events: Arc<Events>,
    handle: Option<JoinHandle<()>>,
}

impl EventThread {
    fn shared() -> io::Result<Arc<Self>> {
        let mut running = RUNNING.get_or_init(|| Mutex::new(Weak::new())).lock();
        if let Some(thread) = running.upgrade() {
            return Ok(thread);
        }
        let events = Arc::new(Events::new()?);
        let handle = spawn_without_signals(NAME, {
            let events = Arc::clone(&events);
            move || events.serve()
        })?;
        let thread = Arc::new(Self { events, handle: Some(handle) });
        *running = Arc::downgrade(&thread);
        Ok(thread)
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        self.events.stop.ring();
        // The thread cannot join itself; it ends when it is back in its loop.
        let other = self.handle.take().filter(|it| it.thread().id() != thread::current().id());
        if other.is_some_and(|handle| handle.join().is_err()) {
            tracing::error!("the progress thread panicked");
        }
    }
}

struct Events {
    poller: Poller,
    stop: Bell,
    sources: Mutex<Slab<Source>>,
}

impl Events {
    fn new() -> io::Result<Self> {
        let (poller, stop) = (Poller::new()?, Bell::new()?);
        poller.add(&stop, STOP_KEY)?;
        Ok(Self { poller, stop, sources: Mutex::new(Slab::new()) })
    }

    fn insert(&self, source: Source) -> io::Result<usize> {
        let mut sources = self.sources.lock();
        self.poller.add(&source, sources.vacant_key() as u64)?;
        Ok(sources.insert(source))
    }

    fn remove(&self, key: usize) {
        let source = self.sources.lock().remove(key);
        if let Err(error) = self.poller.remove(&source) {
            tracing::error!(%error, "epoll_ctl failed to remove a source");
        }
    }

    fn serve(&self) {
        let mut stopped = false;
        while !stopped {
            let polled = self.poller.poll(true, |key| {
                stopped |= key == STOP_KEY;
                // A key that was reused since the event costs its new source one idle run.
                let source = self.sources.lock().get(key as usize).cloned();
                if let Some(source) = source {
                    source.run();
                }
            });
            if let Err(error) = polled {
                tracing::error!(%error, "epoll_wait failed: background progress has stopped");
                return;
            }
        }
    }
}
