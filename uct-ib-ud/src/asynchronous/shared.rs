//! What the handles share: the iface behind one lock, and the stand-in that serves it whenever
//! no task does.
//!
//! No task is ever responsible for another, so cancelling one cannot lose a wake-up. The one
//! waker that the iface knows is [`Shared`] itself. The driver wakes it when the iface was armed
//! and something happened, when a background pass finds work undelivered, and when a handle was
//! dropped. It then makes progress on the driver's thread, and wakes just the tasks concerned.

use std::collections::VecDeque;
use std::mem;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::{Wake, Waker};
use std::time::Instant;

use uct_core::StandIn;

use super::Options;
use super::error::{AsyncError, Result};
use super::sleepers::Topic;
use super::state::State;
use crate::{AmId, Buf, Capabilities, Counter, Iface, IfaceAddress, Interest, RemoteKey, Tx};

/// Progress calls that the stand-in makes before the driver's other sources have their turn.
const STAND_IN_TURNS: usize = 8;

/// What a drop leaves for the next progress call to do.
pub(super) enum Return {
    Sleep((Topic, u64)),
    Op(usize),
    Leftovers(usize, AmId, VecDeque<Buf>),
    Ep(usize),
    Listener(usize),
    Counter(Counter),
    Memory(RemoteKey),
    LastHandle,
}

pub(super) struct Core {
    /// `None` once closed.
    pub iface: Option<Iface>,
    pub state: State,
    /// When a task last made progress, unless the iface was armed since.
    pub attended: Option<Instant>,
    /// When progress last found something.
    pub active: Option<Instant>,
    /// Progress calls since a task last yielded to its executor.
    pub streak: u32,
    has_handles: bool,
}

pub(super) struct Shared {
    core: Mutex<Core>,
    returns: Mutex<Vec<Return>>,
    has_returns: AtomicBool,
    /// The stand-in found the lock taken. This only saves time: it comes back within a tick.
    was_missed: AtomicBool,
    /// Tasks that have asked to be polled again. This too only saves time.
    pub spinners: AtomicUsize,
    pub stand_in: StandIn,
    pub address: IfaceAddress,
    pub capabilities: Capabilities,
}

/// Keeps the iface open. Every public handle holds one.
#[derive(Clone)]
pub(super) struct Handle(Arc<Anchor>);

struct Anchor(Arc<Shared>);

impl Drop for Anchor {
    fn drop(&mut self) {
        self.0.give_back(Return::LastHandle);
    }
}

impl Handle {
    pub fn new(iface: Iface, options: Options) -> Self {
        let mut state = State::default();
        state.options = options;
        let shared = Arc::new(Shared {
            stand_in: iface.stand_in(),
            address: iface.address(),
            capabilities: iface.capabilities().clone(),
            core: Mutex::new(Core {
                iface: Some(iface),
                state,
                attended: None,
                active: None,
                streak: 0,
                has_handles: true,
            }),
            returns: Mutex::default(),
            has_returns: AtomicBool::new(false),
            was_missed: AtomicBool::new(false),
            spinners: AtomicUsize::new(0),
        });
        // This cycle lets the iface outlive its handles. Dropping the iface breaks it.
        shared.stand_in.appoint(Arc::clone(&shared).into());
        shared.stand_in.call();
        Self(Arc::new(Anchor(shared)))
    }
}

impl Deref for Handle {
    type Target = Arc<Shared>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl Shared {
    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, Core> {
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Releases the lock, and then wakes the tasks that something has happened for.
    #[inline(always)]
    pub fn unlock(self: &Arc<Self>, core: MutexGuard<'_, Core>) {
        release(core);
        if self.was_missed.load(Relaxed) {
            self.serve();
        }
    }

    /// Runs a call that never waits.
    pub fn with<T>(
        self: &Arc<Self>,
        call: impl FnOnce(&mut Tx<'_>, &mut State) -> Result<T>,
    ) -> Result<T> {
        let mut core = self.lock();
        self.take_returns(&mut core);
        let Core { iface, state, .. } = &mut *core;
        let result = match iface {
            Some(iface) if !state.is_closing => call(&mut iface.tx(), state),
            _ => Err(AsyncError::IfaceClosed),
        };
        self.unlock(core);
        result
    }

    pub fn progress(&self, core: &mut Core) -> usize {
        self.take_returns(core);
        core.iface.as_mut().map_or(0, |iface| iface.progress(&mut core.state))
    }

    /// Whether the stand-in will now be woken by the next packet or timer.
    pub fn arm(self: &Arc<Self>, core: &mut Core) -> bool {
        core.attended = None;
        let waker = Waker::from(Arc::clone(self));
        core.iface.as_mut().is_none_or(|iface| iface.arm_waker(Interest::Both, &waker).is_ok())
    }

    pub fn give_back(&self, item: Return) {
        if self.stand_in.is_inherited() {
            return mem::forget(item);
        }
        let can_wait = matches!(item, Return::Sleep(_) | Return::Op(_));
        let mut returns = self.returns.lock().unwrap_or_else(PoisonError::into_inner);
        returns.push(item);
        self.has_returns.store(true, Relaxed);
        drop(returns);
        if !can_wait {
            self.stand_in.call();
        }
    }

    #[inline]
    fn take_returns(&self, core: &mut Core) {
        if !self.has_returns.load(Relaxed) {
            return;
        }
        let mut queue = self.returns.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_returns.store(false, Relaxed);
        let returns = mem::take(&mut *queue);
        drop(queue);
        let Core { iface: Some(iface), state, has_handles, .. } = core else { return };
        let tx = &mut iface.tx();
        for item in returns {
            match item {
                Return::Sleep(ticket) => drop(state.sleepers.remove(ticket)),
                Return::Op(op) => state.detach(op),
                Return::Leftovers(key, id, bufs) => state.send_leftovers(tx, key, id, bufs),
                Return::Ep(key) => state.disown(tx, key),
                Return::Listener(key) => {
                    state.unlisten(tx, key);
                    state.listeners.remove(key);
                }
                Return::Counter(counter) => tx.destroy_counter(counter),
                Return::Memory(key) => drop(tx.revoke(key)),
                Return::LastHandle => {
                    *has_handles = false;
                    state.close_all(tx);
                }
            }
        }
    }

    /// Drops the iface, outside the lock because that wakes the stand-in.
    pub fn shut(&self, mut core: MutexGuard<'_, Core>) {
        let iface = core.iface.take();
        let mut state = mem::take(&mut core.state);
        (core.state.is_closing, core.state.close_error) = (true, state.close_error.take());
        drop(core);
        drop(iface);
        state.sleepers.wake_all();
        state.sleepers.woken.drain(..).for_each(Waker::wake);
    }

    /// Makes progress in place of the tasks, and arms the iface if any of them sleeps.
    #[cold]
    fn serve(self: &Arc<Self>) {
        for _ in 0..STAND_IN_TURNS {
            let mut core = match self.core.try_lock() {
                Ok(core) => core,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => {
                    self.was_missed.store(true, Relaxed);
                    return self.stand_in.call_later();
                }
            };
            self.was_missed.store(false, Relaxed);
            let work = self.progress(&mut core);
            if !core.has_handles && core.state.closes == 0 {
                return self.shut(core);
            }
            let is_attended =
                core.attended.is_some_and(|at| at.elapsed() < core.state.options.spin);
            let is_awaited = !core.state.sleepers.is_empty() || core.state.closes > 0;
            // Tasks are woken before the system calls of arming, which the next turn makes.
            let is_done = is_attended || (work == 0 && (!is_awaited || self.arm(&mut core)));
            release(core);
            if is_done {
                return;
            }
        }
        self.stand_in.call();
    }
}

#[inline(always)]
fn release(core: MutexGuard<'_, Core>) {
    if !core.state.sleepers.woken.is_empty() {
        release_and_wake(core);
    }
}

#[inline(never)]
fn release_and_wake(mut core: MutexGuard<'_, Core>) {
    let woken: smallvec::SmallVec<[Waker; 8]> = core.state.sleepers.woken.drain(..).collect();
    drop(core);
    woken.into_iter().for_each(Waker::wake);
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        if self.stand_in.has_driver() {
            return self.serve();
        }
        // Nothing could wake a task any more, so none may go on waiting.
        let mut core = self.lock();
        self.take_returns(&mut core);
        if core.iface.is_some() {
            core.state.close_error = Some(AsyncError::IfaceClosed);
            self.shut(core);
        }
    }
}
