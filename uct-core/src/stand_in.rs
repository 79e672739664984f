//! A waker that the driver turns to whenever the application leaves work undone.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::{fmt, process};

use crate::schedule::Schedule;

/// Has a [`Host`](crate::Host)'s driver wake one lasting waker, which needs no arming.
///
/// No call takes the engine's lock. Once the host is dropped, and in a forked child, none does
/// anything.
pub struct StandIn {
    schedule: Weak<Schedule>,
    pid: u32,
}

impl StandIn {
    pub(crate) fn new(schedule: &Arc<Schedule>) -> Self {
        Self { schedule: Arc::downgrade(schedule), pid: process::id() }
    }

    fn schedule(&self) -> Option<Arc<Schedule>> {
        self.schedule.upgrade().filter(|_| !self.is_inherited())
    }

    /// Has `waker` woken, outside every lock, after each background pass that leaves something
    /// undelivered, when it is called for, and one last time when the host or its driver goes.
    pub fn appoint(&self, waker: Waker) {
        drop(self.schedule().map(|schedule| schedule.appoint(waker)));
    }

    /// Has the driver wake the waker as soon as it can.
    pub fn call(&self) {
        self.schedule().inspect(|schedule| schedule.call_stand_in(0));
    }

    /// Has the driver wake the waker within a tick.
    pub fn call_later(&self) {
        self.schedule().inspect(|schedule| schedule.call_stand_in(1));
    }

    /// False if there never was a driver, or it has let go of the host, as a runtime does that
    /// shuts down.
    pub fn has_driver(&self) -> bool {
        self.schedule.upgrade().is_some_and(|schedule| schedule.has_driver())
    }

    /// Whether this is a forked child, where any lock may be held by a thread that it lacks.
    pub fn is_inherited(&self) -> bool {
        self.pid != process::id()
    }
}

impl fmt::Debug for StandIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StandIn").finish_non_exhaustive()
    }
}
