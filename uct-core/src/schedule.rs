//! Decides who wakes when: the application, its task or the driver.
//!
//! ```text
//! application's descriptor = { engine's descriptors, alarm, bell }
//! driver's descriptor      = { engine's descriptors (one shot, only when wanted), alarm }
//! ```
//!
//! The driver *ticks* while the application makes progress calls, unless that keeps putting the
//! tick off. A tick that finds none runs
//! the engine and *parks* on its descriptors and deadline, until the owner locks it again.
//!
//! Whatever takes an engine as an argument is called with that engine locked. This orders going
//! to sleep against background passes, so that no wake-up is lost.

use std::os::fd::{AsFd, BorrowedFd};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, process};

use crate::os::{Alarm, Bell, Poller, now};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicU64, Ordering};
use crate::{Busy, Descriptors, Engine, Interest};

const ENGINE_KEY: u64 = 0;
const OTHER_KEY: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Ticking { next: Instant },
    Parked { until: Option<Instant> },
}

/// Whether the engine's descriptors wake the driver.
#[derive(Clone, Copy, PartialEq)]
enum Watch {
    /// Out of the set, where they add nothing to the kernel's work per packet.
    Absent,
    Active,
    /// In the set, but their one shot is used.
    Spent,
}

/// An application that sleeps on its descriptor.
struct Sleeper {
    interest: Interest,
    /// The count of progress calls when it armed. Any later call means that it is awake.
    calls: u64,
    /// The driver has yet to leave an arrival to it.
    has_first_turn: bool,
}

/// A task that waits for its waker.
struct Task {
    waker: Waker,
    interest: Interest,
    calls: u64,
    deadline: Option<Instant>,
}

struct State {
    pace: Pace,
    watch: Watch,
    /// The count of progress calls when the driver last looked.
    seen_calls: u64,
    driver_alarm: Alarm,
    task: Option<Task>,
    stand_in: Option<Waker>,
    stand_in_due: Option<Instant>,
    has_driver: bool,
    sleeper: Option<Sleeper>,
    sleeper_alarm: Alarm,
    ever_slept: bool,
    bell_ringing: bool,
}

/// What a driver has to do, now that its descriptor is readable.
pub(crate) enum Duty {
    Nothing,
    Wake(Waker),
    /// Run the engine for as long as the count of progress calls stays at `calls`, and end with
    /// [`Schedule::park`], [`Schedule::come_back_now`] or [`Schedule::come_back_later`].
    Run {
        calls: u64,
    },
}

pub(crate) struct Schedule {
    calls: AtomicU64,
    pid: u32,
    tick: Duration,
    engine: Descriptors,
    application: Poller,
    bell: Bell,
    driver: Poller,
    state: Mutex<State>,
}

impl Schedule {
    pub(crate) fn new(engine: Descriptors, tick: Duration) -> io::Result<Self> {
        let (application, driver, bell) = (Poller::new()?, Poller::new()?, Bell::new()?);
        application.add(&bell, OTHER_KEY)?;
        let state = Mutex::new(State {
            pace: Pace::Parked { until: None },
            watch: Watch::Absent,
            seen_calls: 0,
            driver_alarm: Alarm::new(&driver, OTHER_KEY)?,
            task: None,
            stand_in: None,
            stand_in_due: None,
            has_driver: true,
            sleeper: None,
            sleeper_alarm: Alarm::new(&application, OTHER_KEY)?,
            ever_slept: false,
            bell_ringing: false,
        });
        let this = Self {
            calls: AtomicU64::new(0),
            pid: process::id(),
            tick,
            engine,
            application,
            bell,
            driver,
            state,
        };
        this.unpark(&mut this.state.lock());
        Ok(this)
    }

    /// False in a forked child, which must leave the descriptors and locks alone.
    pub(crate) fn is_ours(&self) -> bool {
        self.pid == process::id()
    }

    pub(crate) fn application_fd(&self) -> BorrowedFd<'_> {
        self.application.as_fd()
    }

    pub(crate) fn driver_fd(&self) -> BorrowedFd<'_> {
        self.driver.as_fd()
    }

    #[inline(always)]
    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set_calls(&self, calls: u64) {
        self.calls.store(calls, Ordering::Relaxed);
    }

    #[cfg(all(test, loom))]
    pub(crate) fn driver_due(&self) -> Option<Instant> {
        self.state.lock().driver_alarm.due()
    }

    /// Wakes whoever sleeps, for good.
    pub(crate) fn close(&self) -> Option<Waker> {
        self.bell.ring();
        self.state.lock().task.take().map(|task| task.waker)
    }

    fn watch(&self, state: &mut State) -> Result<(), Busy> {
        match state.watch {
            Watch::Absent => self.driver.add_once(self.engine.poller(), ENGINE_KEY),
            Watch::Spent => self.driver.renew(self.engine.poller(), ENGINE_KEY),
            Watch::Active => Ok(()),
        }
        .map_err(cannot_sleep)?;
        state.watch = Watch::Active;
        Ok(())
    }

    /// Only sets a timer, so the driver's thread is not woken before it has something to do.
    fn unpark(&self, state: &mut State) {
        if let Pace::Parked { until } = state.pace {
            let now = now();
            let next = until.map_or(now + self.tick, |until| until.min(now + self.tick));
            state.pace = Pace::Ticking { next };
            state.seen_calls = self.calls();
            state.driver_alarm.ring_by(Some(next), now);
        }
    }
}

/// The application's side.
impl Schedule {
    pub(crate) fn arm(&self, engine: &mut impl Engine, interest: Interest) -> Result<(), Busy> {
        self.quiesce(engine, interest)?;
        let mut state = self.state.lock();
        if !state.ever_slept {
            self.application.add(self.engine.poller(), ENGINE_KEY).map_err(cannot_sleep)?;
            state.ever_slept = true;
        }
        if std::mem::take(&mut state.bell_ringing) {
            self.bell.silence();
        }
        let now = now();
        state.sleeper_alarm.restart(deadline(engine, now), now);
        state.sleeper = Some(Sleeper { interest, calls: self.calls(), has_first_turn: true });
        Ok(())
    }

    /// Returns the waker that this one replaces, to be dropped outside the locks.
    pub(crate) fn arm_waker(
        &self,
        engine: &mut impl Engine,
        interest: Interest,
        waker: &Waker,
    ) -> Result<Option<Waker>, Busy> {
        self.quiesce(engine, interest)?;
        let mut state = self.state.lock();
        self.watch(&mut state)?;
        let now = now();
        let deadline = deadline(engine, now);
        state.driver_alarm.ring_by(deadline, now);
        let task = Task { waker: waker.clone(), interest, calls: self.calls(), deadline };
        Ok(state.task.replace(task).map(|task| task.waker))
    }

    fn quiesce(&self, engine: &mut impl Engine, interest: Interest) -> Result<(), Busy> {
        // Arming may start a timer or consume an event that a parked driver counts on.
        self.unpark(&mut self.state.lock());
        let quiet =
            !engine.has_undelivered(interest) && engine.arm() && !engine.has_undelivered(interest);
        if quiet { Ok(()) } else { Err(Busy) }
    }

    /// Moves the driver's next look a whole tick away, if that is all that it waits for.
    pub(crate) fn put_off_tick(&self) {
        let state = &mut *self.state.lock();
        let only_ticks =
            state.watch == Watch::Absent && state.task.is_none() && state.stand_in_due.is_none();
        if only_ticks && let Pace::Ticking { next } = &mut state.pace {
            let now = now();
            *next = now + self.tick;
            state.driver_alarm.set(Some(*next), now);
        }
    }

    /// The owner has used the engine for the first time since it armed or the driver ran.
    pub(crate) fn owner_returned(&self, engine: &impl Engine) {
        let state = &mut *self.state.lock();
        self.unpark(state);
        let calls = self.calls();
        // Whoever armed and has made no progress call since is sending before going to sleep.
        // Further sends will not be seen here, so the sleep may last a tick at most.
        let soon = |now| earlier(deadline(engine, now), Some(now + self.tick));
        if state.sleeper.as_ref().is_some_and(|sleeper| sleeper.calls == calls) {
            let now = now();
            state.sleeper_alarm.ring_by(soon(now), now);
        }
        if let Some(task) = state.task.as_mut().filter(|task| task.calls == calls) {
            let now = now();
            task.deadline = earlier(task.deadline, soon(now));
            state.driver_alarm.ring_by(task.deadline, now);
        }
    }
}

/// The stand-in's side.
impl Schedule {
    pub(crate) fn appoint(&self, waker: Waker) -> Option<Waker> {
        self.state.lock().stand_in.replace(waker)
    }

    pub(crate) fn call_stand_in(&self, ticks: u32) {
        let (mut state, now) = (self.state.lock(), now());
        let due = earlier(state.stand_in_due, Some(now + self.tick * ticks));
        state.stand_in_due = due;
        state.driver_alarm.ring_by(due, now);
    }

    /// The stand-in, if it was called for now. [`duty`](Self::duty) must follow, to set the alarm.
    pub(crate) fn take_call(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        state.stand_in_due.take_if(|due| *due <= now())?;
        state.stand_in.clone()
    }

    pub(crate) fn has_driver(&self) -> bool {
        self.state.lock().has_driver
    }

    /// Returns the stand-in, for its last call.
    pub(crate) fn lose_driver(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        state.has_driver = false;
        state.stand_in.take()
    }
}

/// The driver's side.
impl Schedule {
    pub(crate) fn duty(&self) -> Duty {
        let state = &mut *self.state.lock();
        let arrived = self.take_arrival(state);
        let (now, calls) = (now(), self.calls());
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        state.sleeper.take_if(|sleeper| sleeper.calls != calls);

        // Whoever waits is told first, and has a tick to do the work without us in its way.
        let task = state.task.take_if(|task| arrived || is_due(task.deadline));
        let sleeper = state.sleeper.as_mut().filter(|_| arrived);
        if task.is_some() || sleeper.is_some_and(|it| std::mem::take(&mut it.has_first_turn)) {
            self.unpark(state);
            state.restart_driver_alarm(now);
            return task.map_or(Duty::Nothing, |task| Duty::Wake(task.waker));
        }

        let turn = match state.pace {
            Pace::Ticking { next } => next <= now,
            Pace::Parked { until } => arrived || is_due(until),
        };
        if turn {
            state.pace = Pace::Ticking { next: now + self.tick };
            if std::mem::replace(&mut state.seen_calls, calls) == calls {
                return Duty::Run { calls };
            }
            if state.task.is_none()
                && state.watch != Watch::Absent
                && self.driver.remove(self.engine.poller()).is_ok()
            {
                state.watch = Watch::Absent;
            }
        }
        state.restart_driver_alarm(now);
        Duty::Nothing
    }

    fn take_arrival(&self, state: &mut State) -> bool {
        let mut arrived = false;
        if state.watch == Watch::Active {
            let polled = self.driver.poll(false, |key| arrived |= key == ENGINE_KEY);
            arrived |= polled.is_err();
        }
        if arrived {
            state.watch = Watch::Spent;
        }
        arrived
    }

    /// Tells those who sleep about what a background pass has queued for them.
    pub(crate) fn announce(&self, engine: &impl Engine) -> Option<Waker> {
        let mut state = self.state.lock();
        if state.sleeper.take_if(|sleeper| engine.has_undelivered(sleeper.interest)).is_some() {
            state.bell_ringing = true;
            self.bell.ring();
        }
        match state.task.take_if(|task| engine.has_undelivered(task.interest)) {
            Some(task) => Some(task.waker),
            None => {
                state.stand_in.as_ref().filter(|_| engine.has_undelivered(Interest::Both)).cloned()
            }
        }
    }

    /// Sleeps on an armed engine's descriptors and deadline.
    pub(crate) fn park(&self, engine: &impl Engine) {
        let mut state = self.state.lock();
        let now = now();
        if self.watch(&mut state).is_ok() {
            state.pace = Pace::Parked { until: deadline(engine, now) };
            if let Some(task) = &mut state.task {
                task.deadline = None;
            }
        }
        state.restart_driver_alarm(now);
    }

    /// Goes on as soon as the driver's other sources have had their turn.
    pub(crate) fn come_back_now(&self) {
        self.come_back(Duration::ZERO);
    }

    pub(crate) fn come_back_later(&self) {
        self.come_back(self.tick);
    }

    fn come_back(&self, after: Duration) {
        let mut state = self.state.lock();
        let now = now();
        state.pace = Pace::Ticking { next: now + after };
        state.restart_driver_alarm(now);
    }
}

impl State {
    fn restart_driver_alarm(&mut self, now: Instant) {
        let own = match self.pace {
            Pace::Ticking { next } => Some(next),
            Pace::Parked { until } => until,
        };
        let task = self.task.as_ref().and_then(|task| task.deadline);
        self.driver_alarm.restart(earlier(earlier(own, task), self.stand_in_due), now);
    }
}

fn deadline(engine: &impl Engine, now: Instant) -> Option<Instant> {
    now.checked_add(engine.next_deadline()?)
}

fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

fn cannot_sleep(error: io::Error) -> Busy {
    tracing::warn!(%error, "epoll_ctl failed: polling instead of sleeping");
    Busy
}
