//! Runs an engine on a driver's thread, and stops doing so.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::driver::{Attachment, Runnable};
use crate::lock::Visitor;
use crate::os::now;
use crate::schedule::{Duty, Schedule};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Condvar, Mutex, contain_panic};
use crate::{Access, Engine, Interest};

/// Passes that one engine gets before the driver's other sources have their turn.
const PASSES_PER_TURN: usize = 8;

/// How long closing waits for a hook, which may itself be waiting for the thread that closes.
const HOOK_PATIENCE: Duration = Duration::from_secs(1);

/// Application code that a driver runs after each background pass.
pub type Hook<E> = Arc<dyn Fn(Access<'_, E>) + Send + Sync>;

struct State<E> {
    /// `None` once closed. A driver may outlive the host, and must not keep the engine alive.
    engine: Option<Visitor<E>>,
    hook: Option<Hook<E>>,
    running_on: Option<ThreadId>,
    /// Left by a close that could not wait for the turn to end.
    orphan: Option<Attachment>,
}

enum Outcome {
    Parked,
    MoreToDo,
    /// The application is using the engine, or has closed it.
    Displaced,
}

pub(crate) struct Background<E> {
    schedule: Arc<Schedule>,
    state: Mutex<State<E>>,
    turn_ended: Condvar,
}

impl<E> Background<E> {
    pub(crate) fn new(engine: Visitor<E>, schedule: Arc<Schedule>) -> Self {
        let state = State { engine: Some(engine), hook: None, running_on: None, orphan: None };
        Self { schedule, state: Mutex::new(state), turn_ended: Condvar::new() }
    }

    pub(crate) fn replace_hook(&self, hook: Hook<E>) -> Option<Hook<E>> {
        self.state.lock().hook.replace(hook)
    }

    /// Lets go of the engine and the driver; or, if a hook is in the way, has that done as soon
    /// as the hook returns.
    pub(crate) fn close(&self, mut attachment: Option<Attachment>) {
        let mut state = self.state.lock();
        let released = (state.engine.take(), state.hook.take());
        if state.running_on.is_some_and(|id| id != thread::current().id()) {
            let give_up = now() + HOOK_PATIENCE;
            while state.running_on.is_some()
                && let Some(left) = give_up.checked_duration_since(now())
            {
                let waited = self.turn_ended.wait_timeout(state, left);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        if state.running_on.is_some() {
            state.orphan = attachment.take();
        }
        drop(state);
        drop((attachment, released));
    }

    fn begin_turn(&self) -> Option<(Visitor<E>, Option<Hook<E>>)> {
        let mut state = self.state.lock();
        let engine = state.engine.as_ref().filter(|_| state.running_on.is_none())?.clone();
        state.running_on = Some(thread::current().id());
        Some((engine, state.hook.clone()))
    }

    fn end_turn(&self) {
        let mut state = self.state.lock();
        state.running_on = None;
        let orphan = state.orphan.take();
        if state.engine.is_none() {
            self.turn_ended.notify_all();
        }
        drop(state);
        drop(orphan);
    }
}

impl<E: Engine> Background<E> {
    fn turn(&self, calls: u64) -> Option<Outcome> {
        let (engine, hook) = self.begin_turn()?;
        // The closure owns both, so they are released before a close is told that they are.
        let outcome = contain_panic("background progress", move || {
            for _ in 0..PASSES_PER_TURN {
                match self.pass(&engine, hook.as_ref(), calls) {
                    Outcome::MoreToDo => {}
                    outcome => return outcome,
                }
            }
            Outcome::MoreToDo
        });
        self.end_turn();
        outcome
    }

    fn pass(&self, visitor: &Visitor<E>, hook: Option<&Hook<E>>, calls: u64) -> Outcome {
        let lock = || {
            let wanted = self.schedule.calls() == calls && self.state.lock().engine.is_some();
            wanted.then(|| visitor.try_lock()).flatten()
        };
        let Some(mut engine) = lock() else { return Outcome::Displaced };
        let more = engine.run_in_background();
        if let Some(hook) = hook {
            drop(engine);
            contain_panic("a background handler", || hook(visitor.access()));
            let Some(again) = lock() else { return Outcome::Displaced };
            engine = again;
        }
        // Armed last, so that what the hook has sent leaves and has its timer.
        let quiet = !more && Self::arm(&mut engine, hook.is_some());
        let waker = self.schedule.announce(&*engine);
        if quiet {
            self.schedule.park(&*engine);
        }
        drop(engine);
        waker.into_iter().for_each(wake);
        if quiet { Outcome::Parked } else { Outcome::MoreToDo }
    }

    /// A message that arming finds must be offered to the hook before the driver sleeps.
    fn arm(engine: &mut E, has_hook: bool) -> bool {
        let drained = has_hook && !engine.has_undelivered(Interest::Receive);
        engine.arm() && !(drained && engine.has_undelivered(Interest::Receive))
    }
}

/// The driver's share of a [`Background`], whose drop shows that the driver has gone.
pub(crate) struct Driven<E>(pub Arc<Background<E>>);

impl<E: Engine> Runnable for Driven<E> {
    fn fd(&self) -> BorrowedFd<'_> {
        self.0.schedule.driver_fd()
    }

    fn run(&self) {
        let schedule = &self.0.schedule;
        let stand_in = schedule.take_call();
        match schedule.duty() {
            Duty::Nothing => {}
            Duty::Wake(waker) => wake(waker),
            Duty::Run { calls } => match self.0.turn(calls) {
                Some(Outcome::Parked) => {}
                Some(Outcome::MoreToDo) => schedule.come_back_now(),
                Some(Outcome::Displaced) | None => schedule.come_back_later(),
            },
        }
        stand_in.into_iter().for_each(wake);
    }
}

impl<E> Drop for Driven<E> {
    fn drop(&mut self) {
        if self.0.schedule.is_ours() {
            self.0.schedule.lose_driver().into_iter().for_each(wake);
        }
    }
}

fn wake(waker: Waker) {
    contain_panic("a waker", || waker.wake());
}
