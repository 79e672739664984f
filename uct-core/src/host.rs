//! The application's handle on an engine.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io, mem};

use crate::background::{Background, Driven, Hook};
use crate::lock::Owner;
use crate::schedule::Schedule;
use crate::{
    Access, AsyncProgress, Attachment, Busy, Descriptors, Engine, Interest, Source, StandIn,
};

const LONGEST_TICK: Duration = Duration::from_secs(3600);

/// Shares an engine between the application and the driver that runs it in its absence.
///
/// Dropping the host wakes whoever sleeps on it, detaches it from the driver and drops the
/// engine. A running [hook](Self::set_after_background) may still need the engine, so the drop
/// waits for it. If it comes from the hook itself, or has waited a second, it returns, and the
/// rest happens when the hook does.
///
/// In a forked child an inherited host may only be dropped, which forgets the engine and leaves
/// everything that is shared with the parent alone.
pub struct Host<E> {
    engine: Owner<E>,
    calls: u64,
    pub(crate) schedule: Arc<Schedule>,
    background: Arc<Background<E>>,
    attachment: Option<Attachment>,
}

impl<E: Engine> Host<E> {
    /// Attaches `engine` to `driver`, which takes over whenever a `tick` passes without a
    /// progress call. A millisecond is a good tick.
    pub fn new(
        engine: E,
        descriptors: Descriptors,
        driver: &dyn AsyncProgress,
        tick: Duration,
    ) -> io::Result<Self> {
        if tick.is_zero() || tick > LONGEST_TICK {
            let why = format!("the progress tick must be above zero and at most 1 h, not {tick:?}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let schedule = Arc::new(Schedule::new(descriptors, tick)?);
        let engine = Owner::new(engine, {
            let schedule = Arc::clone(&schedule);
            move |engine| schedule.owner_returned(engine)
        });
        let background = Arc::new(Background::new(engine.visitor(), Arc::clone(&schedule)));
        let source = Source::new(Arc::new(Driven(background.clone())));
        let mut host = Self { engine, calls: 0, schedule, background, attachment: None };
        host.attachment = driver.attach(source)?;
        Ok(host)
    }

    /// The right to lock the engine.
    #[inline(always)]
    pub fn access(&mut self) -> Access<'_, E> {
        self.engine.access()
    }

    /// Looks at the engine, at the price of a mutex. `f` must not inspect it again.
    pub fn inspect<R>(&self, f: impl FnOnce(&E) -> R) -> R {
        f(&self.engine.lock_shared())
    }

    /// Keeps the driver away for another tick. Call it at the start of each progress call,
    /// before locking.
    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        self.schedule.set_calls(self.calls);
    }

    /// Spares the driver its next look at whether the application still polls. Called a little more
    /// often than the tick, it keeps the driver asleep, for a tenth of the cost of waking it.
    pub fn put_off_tick(&mut self) {
        if self.has_driver() {
            self.schedule.put_off_tick();
        }
    }

    /// Prepares to sleep on this host's descriptor, until the next progress call.
    ///
    /// The descriptor becomes readable when a packet arrives, a timer is due or the driver has
    /// queued something of `interest`, and at times for nothing. Sending in between is allowed.
    /// It may stay readable until the next `arm` that succeeds.
    pub fn arm(&mut self, interest: Interest) -> Result<(), Busy> {
        self.schedule.arm(&mut *self.engine.lock_and_leave(), interest)
    }

    /// Like [`arm`](Self::arm), but has the driver wake `waker`, once.
    ///
    /// The driver does so without touching the engine, and leaves the work to the woken task for
    /// up to a tick. Only the latest waker is kept. Progress calls do not cancel it, and dropping
    /// the host wakes it, so it must not take a lock that is held around the host.
    ///
    /// Without a [driver](Self::has_driver) nobody would wake it, so the answer is always `Busy`.
    pub fn arm_waker(&mut self, interest: Interest, waker: &Waker) -> Result<(), Busy> {
        if !self.has_driver() {
            return Err(Busy);
        }
        let replaced = self.schedule.arm_waker(&mut *self.engine.lock_and_leave(), interest, waker);
        replaced.map(drop)
    }

    /// Whether anything runs the engine in the background.
    pub fn has_driver(&self) -> bool {
        self.attachment.is_some()
    }

    /// The means to have the driver call on a stand-in for the application.
    pub fn stand_in(&self) -> StandIn {
        StandIn::new(&self.schedule)
    }

    /// Has the driver run `hook` after each background pass, outside the lock, which the hook
    /// may take through its argument. A panic in it is caught and logged.
    pub fn set_after_background(&mut self, hook: Hook<E>) {
        drop(self.background.replace_hook(hook));
        // Brings back a parked driver, to offer the hook what is queued already.
        drop(self.access().lock());
    }
}

impl<E> AsFd for Host<E> {
    /// The one descriptor to sleep on after [`Host::arm`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.schedule.application_fd()
    }
}

impl<E> fmt::Debug for Host<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("fd", &self.as_fd()).finish_non_exhaustive()
    }
}

impl<E> Drop for Host<E> {
    fn drop(&mut self) {
        let attachment = self.attachment.take();
        if !self.schedule.is_ours() {
            // The epoll sets and the device are the parent's too, and any lock may be held by a
            // thread that this process lacks.
            mem::forget((attachment, Arc::clone(&self.background)));
            return;
        }
        self.background.close(attachment);
        self.schedule.close().into_iter().chain(self.schedule.lose_driver()).for_each(Waker::wake);
    }
}
