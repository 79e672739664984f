//! A pool of equal-sized buffers in registered memory.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, process, slice};

use crate::{LocalKey, Memory, MemoryError, Registrar};

const CACHE_LINE: usize = 64;

/// The shape of a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub struct PoolLimits {
    /// Bytes in each buffer.
    pub buffer_size: u32,
    /// Buffers added when the pool runs out.
    pub grow: usize,
    /// Buffers that may exist.
    pub max: usize,
}

/// Where a buffer lies. At most one exists for each buffer.
#[derive(Clone, Copy)]
struct Place {
    start: NonNull<u8>,
    len: u32,
    key: LocalKey,
}

// SAFETY: a `Place` stands for sole ownership of its bytes, like a `Box<[u8]>`.
unsafe impl Send for Place {}
// SAFETY: as above; a shared reference only reads.
unsafe impl Sync for Place {}

/// What must outlive every buffer.
#[derive(Default)]
struct Store {
    chunks: Mutex<Vec<Memory>>,
    dropped: Mutex<Vec<Place>>,
    any_dropped: AtomicBool,
    process: u32,
}

impl Store {
    #[cold]
    fn take_back(&self, place: Place) {
        let mut dropped = match self.dropped.try_lock() {
            Ok(dropped) => dropped,
            // In a forked child, the thread that holds the lock does not exist.
            Err(_) if self.process != process::id() => return,
            Err(_) => self.dropped.lock().unwrap_or_else(PoisonError::into_inner),
        };
        dropped.push(place);
        self.any_dropped.store(true, Ordering::Release);
    }
}

/// One buffer of a [`Pool`], aligned to a cache line and holding whatever it held before.
///
/// [`Pool::put`] is the quick way back. Dropping it, on any thread, returns it too.
pub struct Skb(Box<Slot>);

/// Boxed, since a buffer is moved several times for each datagram.
struct Slot {
    place: Place,
    store: Arc<Store>,
    /// Once set, this owns the place, and the `Skb` only reads it.
    lease: OnceCell<Arc<Lease>>,
}

/// Returns its place to the pool when dropped.
struct Lease {
    place: Place,
    store: Arc<Store>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.store.take_back(self.place);
    }
}

/// The bytes of an [`Skb`], which stays out of its pool while any of these exists.
#[derive(Clone)]
pub struct SharedSkb(Arc<Lease>);

impl AsRef<[u8]> for SharedSkb {
    fn as_ref(&self) -> &[u8] {
        let place = self.0.place;
        // SAFETY: the lease keeps the chunk mapped, and nothing writes to a leased place.
        unsafe { slice::from_raw_parts(place.start.as_ptr(), place.len as usize) }
    }
}

impl Skb {
    fn new(place: Place, store: &Arc<Store>) -> Self {
        Self(Box::new(Slot { place, store: store.clone(), lease: OnceCell::new() }))
    }

    /// Lends the bytes for any length of time. Writing to the buffer then panics.
    pub fn share(&self) -> SharedSkb {
        SharedSkb(
            self.0
                .lease
                .get_or_init(|| {
                    Arc::new(Lease { place: self.0.place, store: self.0.store.clone() })
                })
                .clone(),
        )
    }

    /// The key of the memory that the buffer lies in.
    #[inline]
    pub fn key(&self) -> LocalKey {
        self.0.place.key
    }

    /// The first byte, for a device to write through while nothing borrows the buffer.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.0.place.start
    }
}

impl Deref for Skb {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `store` keeps the chunk mapped, and only this `Skb` could write to the place.
        unsafe { slice::from_raw_parts(self.0.place.start.as_ptr(), self.0.place.len as usize) }
    }
}

impl DerefMut for Skb {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(self.0.lease.get().is_none(), "the buffer is shared");
        // SAFETY: as in `deref`, `self` is borrowed exclusively, and the bytes are not lent.
        unsafe { slice::from_raw_parts_mut(self.0.place.start.as_ptr(), self.0.place.len as usize) }
    }
}

impl fmt::Debug for Skb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Skb").field("len", &self.0.place.len).finish_non_exhaustive()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.lease.get().is_none() {
            self.store.take_back(self.place);
        }
    }
}

/// Hands out the most recently returned buffer first, since that one is still in the cache.
pub struct Pool {
    free: Vec<Skb>,
    store: Arc<Store>,
    registrar: Option<Arc<dyn Registrar>>,
    limits: PoolLimits,
    allocated: usize,
}

impl Pool {
    /// An empty pool, which grows on demand.
    pub fn new(limits: PoolLimits, registrar: Option<Arc<dyn Registrar>>) -> Self {
        Self {
            free: Vec::new(),
            store: Arc::new(Store { process: process::id(), ..Store::default() }),
            registrar,
            limits,
            allocated: 0,
        }
    }

    /// A buffer, unless the pool is at its limit or cannot grow.
    #[inline]
    pub fn get(&mut self) -> Option<Skb> {
        if self.free.is_empty() {
            self.refill();
        }
        self.free.pop()
    }

    /// Whether [`get`](Self::get) would succeed.
    #[inline]
    pub fn has_free(&mut self) -> bool {
        if self.free.is_empty() {
            self.refill();
        }
        !self.free.is_empty()
    }

    /// Whether [`get`](Self::get) would succeed without growing or collecting.
    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether [`get`](Self::get) may succeed, without trying to grow.
    pub fn has_spare(&self) -> bool {
        !self.free.is_empty() || self.allocated < self.limits.max
    }

    /// Takes back a buffer that came from this pool.
    #[inline]
    pub fn put(&mut self, skb: Skb) {
        debug_assert!(Arc::ptr_eq(&skb.0.store, &self.store));
        if skb.0.lease.get().is_none() {
            self.free.push(skb);
        }
    }

    /// Grows the pool until `count` buffers exist or the limit is reached.
    pub fn reserve(&mut self, count: usize) -> Result<(), MemoryError> {
        let missing = count.min(self.limits.max).saturating_sub(self.allocated);
        if missing == 0 {
            return Ok(());
        }
        let len = self.limits.buffer_size;
        // An odd number of lines, so that the buffers' heads do not all share one cache set.
        let stride = ((len as usize).div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let chunk = Memory::new(missing.saturating_mul(stride), self.registrar.as_deref())?;
        let key = chunk.registration().map(|registration| registration.key).unwrap_or_default();
        for index in (0..missing).rev() {
            // SAFETY: `index * stride + len` lies within the chunk.
            let start = unsafe { chunk.start().add(index * stride) };
            self.free.push(Skb::new(Place { start, len, key }, &self.store));
        }
        self.store.chunks.lock().unwrap_or_else(PoisonError::into_inner).push(chunk);
        self.allocated += missing;
        Ok(())
    }

    /// Like [`reserve`](Self::reserve), but when refused it halves `count` until that is granted,
    /// and makes this the pool's limit. The error is the first refusal.
    ///
    /// Growing by small steps instead would use up all that the process may register.
    pub fn reserve_or_settle(&mut self, mut count: usize) -> Result<(), MemoryError> {
        self.reserve(count).inspect_err(|_| {
            count /= 2;
            while self.reserve(count).is_err() {
                count /= 2;
            }
            self.limits.max = self.allocated;
        })
    }

    /// The pool's shape. Its `max` falls to the present size once the device refuses more.
    pub fn limits(&self) -> PoolLimits {
        self.limits
    }

    /// How many buffers exist.
    pub fn allocated(&self) -> usize {
        self.allocated
    }

    /// How many buffers are handed out.
    #[inline]
    pub fn in_use(&mut self) -> usize {
        if self.store.any_dropped.load(Ordering::Acquire) {
            self.collect_dropped();
        }
        self.allocated - self.free.len()
    }

    #[cold]
    fn collect_dropped(&mut self) {
        self.store.any_dropped.swap(false, Ordering::AcqRel);
        let mut dropped = self.store.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        self.free.extend(dropped.drain(..).map(|place| Skb::new(place, &self.store)));
    }

    #[cold]
    fn refill(&mut self) {
        let exhausted = self.in_use() == self.allocated;
        if exhausted
            && let Err(MemoryError::Register(..)) =
                self.reserve(self.allocated.saturating_add(self.limits.grow.max(1)))
        {
            // That is a fixed limit, and asking again would put slow calls on the path of every send.
            self.limits.max = self.allocated;
        }
    }
}
