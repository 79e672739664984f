//! A lock biased towards one owner, who takes it with plain loads and stores.
//!
//! An atomic read-modify-write drains the store buffer and would cost more than the send it
//! protects. So the two sides run Dekker's protocol, and the rare side pays for both fences:
//!
//! ```text
//! owner                        visitor, holding the mutex
//! inside = true                revoked = true
//! compiler fence               membarrier: a full fence on every thread of the process
//! enter unless revoked         enter unless inside
//! ```
//!
//! The bias stays revoked until the owner comes back through the mutex. Repeated visits
//! therefore need no further barrier, and the owner's return can be observed for free.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, ptr};

use crate::os::barrier;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{Mutex, MutexGuard, UnsafeCell, thread};

struct Gate {
    inside: AtomicBool,
    revoked: AtomicBool,
}

impl Gate {
    fn revoked() -> Self {
        Self { inside: AtomicBool::new(false), revoked: AtomicBool::new(true) }
    }
}

struct Bias {
    /// The owner may be entering without the mutex.
    granted: bool,
    /// The kernel has never refused the barrier.
    available: bool,
    /// It is the returning owner who holds the mutex.
    owner_returning: bool,
}

struct Lock<T> {
    owner: Gate,
    /// Revoked for ever, so that [`Access::lock`] need not ask whom it serves.
    visitors: Gate,
    bias: Mutex<Bias>,
    on_return: Box<dyn Fn(&T) + Send + Sync>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a `Guard`, and one guard exists at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    #[cold]
    #[inline(never)]
    fn lock_slow(&self, gate: &Gate) -> MutexGuard<'_, Bias> {
        // A visitor may be holding the mutex while it waits for this.
        gate.inside.store(false, Ordering::Release);
        if !ptr::eq(gate, &self.owner) {
            return self.wait_as_visitor();
        }
        let mut bias = self.bias.lock();
        bias.granted = bias.available;
        bias.owner_returning = true;
        self.owner.revoked.store(!bias.granted, Ordering::Relaxed);
        bias
    }

    #[cold]
    #[inline(never)]
    fn unlock_slow(&self, mut bias: MutexGuard<'_, Bias>) {
        if std::mem::take(&mut bias.owner_returning) {
            // SAFETY: the owner is here, and the mutex keeps visitors out.
            (self.on_return)(self.value.with_mut(|value| unsafe { &*value }));
        }
    }

    fn wait_as_visitor(&self) -> MutexGuard<'_, Bias> {
        loop {
            let mut bias = self.bias.lock();
            if self.revoke(&mut bias) {
                while self.owner.inside.load(Ordering::Acquire) {
                    thread::yield_now();
                }
                return bias;
            }
            drop(bias);
            thread::yield_now();
        }
    }

    /// True once the owner cannot enter unseen. If the barrier is refused, as by a seccomp
    /// filter installed late, that is only after the owner has given up the bias itself.
    fn revoke(&self, bias: &mut Bias) -> bool {
        if bias.granted {
            self.owner.revoked.store(true, Ordering::Relaxed);
            bias.granted = !barrier::heavy();
            bias.available &= !bias.granted;
        }
        !bias.granted
    }

    fn guard<'a>(&'a self, bias: MutexGuard<'a, Bias>) -> Guard<'a, T> {
        Guard { lock: self, gate: &self.visitors, bias: Some(bias), value: PhantomData }
    }
}

/// The one handle that the lock is biased towards.
pub(crate) struct Owner<T>(Arc<Lock<T>>);

impl<T> Owner<T> {
    /// `on_return` runs, still locked, at the end of the owner's first access after a visit or
    /// after [`Self::lock_and_leave`]. Without a barrier, that is every access.
    pub(crate) fn new(value: T, on_return: impl Fn(&T) + Send + Sync + 'static) -> Self {
        let bias = Bias { granted: false, available: barrier::register(), owner_returning: false };
        Self(Arc::new(Lock {
            owner: Gate::revoked(),
            visitors: Gate::revoked(),
            bias: Mutex::new(bias),
            on_return: Box::new(on_return),
            value: UnsafeCell::new(value),
        }))
    }

    pub(crate) fn visitor(&self) -> Visitor<T> {
        Visitor(Arc::clone(&self.0))
    }

    #[inline(always)]
    pub(crate) fn access(&mut self) -> Access<'_, T> {
        Access { lock: &self.0, gate: &self.0.owner }
    }

    /// Leaves the bias alone: while the owner is borrowed shared, it cannot be inside.
    pub(crate) fn lock_shared(&self) -> Guard<'_, T> {
        self.0.guard(self.0.bias.lock())
    }

    /// Locks and gives up the bias, which takes no barrier when the owner does it.
    pub(crate) fn lock_and_leave(&mut self) -> Guard<'_, T> {
        let mut bias = self.0.bias.lock();
        bias.granted = false;
        self.0.owner.revoked.store(true, Ordering::Relaxed);
        self.0.guard(bias)
    }
}

/// Anyone but the owner.
pub(crate) struct Visitor<T>(Arc<Lock<T>>);

impl<T> Visitor<T> {
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let mut bias = self.0.bias.try_lock()?;
        let free = self.0.revoke(&mut bias) && !self.0.owner.inside.load(Ordering::Acquire);
        free.then(|| self.0.guard(bias))
    }

    pub(crate) fn access(&self) -> Access<'_, T> {
        Access { lock: &self.0, gate: &self.0.visitors }
    }
}

impl<T> Clone for Visitor<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// The right to lock an engine, held by the application or by a background hook.
pub struct Access<'a, E> {
    lock: &'a Lock<E>,
    gate: &'a Gate,
}

impl<E> Access<'_, E> {
    /// Locks the engine, waiting for a background pass if one is under way.
    #[inline(always)]
    pub fn lock(&mut self) -> Guard<'_, E> {
        let Self { lock, gate } = *self;
        gate.inside.store(true, Ordering::Relaxed);
        barrier::light();
        let bias = gate.revoked.load(Ordering::Relaxed).then(|| lock.lock_slow(gate));
        Guard { lock, gate, bias, value: PhantomData }
    }

    /// Lends this access out.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Access<'_, E> {
        Access { lock: self.lock, gate: self.gate }
    }
}

impl<E> fmt::Debug for Access<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

/// A locked engine. Dropping the guard unlocks it, also in a panic: nothing is poisoned.
#[must_use]
pub struct Guard<'a, E> {
    lock: &'a Lock<E>,
    gate: &'a Gate,
    /// `None` for an owner who came in on the bias.
    bias: Option<MutexGuard<'a, Bias>>,
    /// Makes the guard `Sync` only if the engine is.
    value: PhantomData<&'a mut E>,
}

impl<E> Deref for Guard<'_, E> {
    type Target = E;

    #[inline(always)]
    fn deref(&self) -> &E {
        // SAFETY: this is the only guard, and the reference cannot outlive it.
        self.lock.value.with_mut(|value| unsafe { &*value })
    }
}

impl<E> DerefMut for Guard<'_, E> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut E {
        // SAFETY: this is the only guard, and it stays borrowed exclusively.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<E> Drop for Guard<'_, E> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.bias.take() {
            None => self.gate.inside.store(false, Ordering::Release),
            Some(bias) => self.lock.unlock_slow(bias),
        }
    }
}
