//! The calls that expose memory to peers, and access theirs.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use uct_core::{Buf, Error, Failure, Guard, Region, SendError};

use super::copy::copy;
use super::engine::Engine;
use super::event::{Count, Counter, Ep, Notify};
use super::exposed::{AtomicRegion, Foreign, Memory, Rights};
use super::job::{Content, Operation, Transfer};
use super::tx::Tx;
use crate::proto::atomic::{Atomic, AtomicOp, Width};
use crate::wire::record::Record;
use crate::wire::remote_key::{Place, RemoteKey};

/// Exposed bytes, while the application looks at them. The iface stands still meanwhile, also in
/// the background, so keep it briefly.
pub struct MemoryGuard<'a> {
    engine: Guard<'a, Engine>,
    key: RemoteKey,
}

impl Deref for MemoryGuard<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.engine.common.exposed.region(self.key).expect("nothing can revoke it meanwhile")
    }
}

impl DerefMut for MemoryGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.engine.common.exposed.region_mut(self.key).expect("nothing can revoke it meanwhile")
    }
}

impl fmt::Debug for MemoryGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MemoryGuard({} bytes)", self.len())
    }
}

/// # Exposing memory
///
/// Any peer that is shown the key may access the memory, also while the application computes.
impl Tx<'_> {
    /// Exposes bytes, which the application then reaches through [`memory`](Self::memory).
    pub fn expose(
        &mut self,
        region: impl Into<Region>,
        rights: Rights,
    ) -> Result<RemoteKey, Error> {
        self.engine().common.exposed.insert(Memory::Bytes(region.into()), rights)
    }

    /// Exposes integers to atomic operations of their width. The application keeps using its own
    /// clone of them, from any thread.
    pub fn expose_atomics(&mut self, cells: impl Into<AtomicRegion>) -> Result<RemoteKey, Error> {
        self.engine().common.exposed.insert(Memory::Atomics(cells.into()), Rights::ATOMIC)
    }

    /// Exposes memory that the library does not own.
    ///
    /// # Safety
    /// Until [`revoke`](Self::revoke) returns or the iface is dropped, `memory` must be
    /// initialised and valid, from any thread, for the accesses that `rights` allow. The
    /// application must see to it that no put overlaps in time with another access to the same
    /// bytes, nor a get with a write, and that bytes which peers update atomically are meanwhile
    /// accessed only by atomics of the same width.
    pub unsafe fn expose_foreign(
        &mut self,
        memory: NonNull<[u8]>,
        rights: Rights,
    ) -> Result<RemoteKey, Error> {
        // SAFETY: the caller's promise.
        let foreign = unsafe { Foreign::new(memory) };
        self.engine().common.exposed.insert(Memory::Foreign(foreign), rights)
    }

    /// The bytes that [`expose`](Self::expose) gave `key` for.
    #[inline]
    pub fn memory(&mut self, key: RemoteKey) -> Option<MemoryGuard<'_>> {
        let engine = self.engine();
        engine.common.exposed.region(key).is_some().then_some(MemoryGuard { engine, key })
    }

    /// Ends all access through `key`, also any that is under way. Returns the region, if the key
    /// came from [`expose`](Self::expose).
    pub fn revoke(&mut self, key: RemoteKey) -> Option<Region> {
        let memory = self.engine().common.exposed.remove(key)?;
        if let Memory::Bytes(region) = memory { Some(region) } else { None }
    }
}

/// # Accessing a peer's memory
///
/// An operation ends when the peer has applied or refused it. Without a [`Notify`] the peer sends
/// no answer, and a refusal shows in the next [`flush`](Self::flush) or close. Later messages on the
/// endpoint see its effect. While the endpoint connects, operations queue.
impl Tx<'_> {
    /// Writes a copy of `data`.
    #[inline]
    pub fn put_short(
        &mut self,
        ep: Ep,
        to: Place,
        data: &[u8],
        notify: impl Into<Notify>,
    ) -> Result<(), SendError> {
        self.put_bcopy(ep, to, data.len(), |out| copy(data, out), notify)
    }

    /// Writes the `len` bytes that `pack` writes, on the terms of [`am_bcopy`](Self::am_bcopy).
    #[inline]
    pub fn put_bcopy(
        &mut self,
        ep: Ep,
        to: Place,
        len: usize,
        pack: impl FnOnce(&mut [u8]),
        notify: impl Into<Notify>,
    ) -> Result<(), SendError> {
        let notify = notify.into();
        let record = Record::Put { place: to, total: len as u32, reply: notify.is_wanted() };
        self.engine().sender(ep)?.send_access(record, len, notify, pack)
    }

    /// Writes `data`, on the terms of [`am_zcopy`](Self::am_zcopy).
    pub fn put_zcopy(
        &mut self,
        ep: Ep,
        to: Place,
        data: Buf,
        notify: impl Into<Notify>,
    ) -> Result<(), (SendError, Buf)> {
        let transfer = Transfer::from_operation(Operation::Put(to, data), notify.into());
        self.engine()
            .submit(ep, transfer)
            .map_err(|(error, transfer)| (error, transfer.into_buf().unwrap_or_default()))
    }

    /// Fills `into`, which comes back as [`Done::buf`](crate::Done::buf), so `notify` needs a token.
    /// Later puts may show in it, unless a [`fence`](Self::fence) lies between.
    pub fn get(
        &mut self,
        ep: Ep,
        from: Place,
        into: Region,
        notify: impl Into<Notify>,
    ) -> Result<(), (SendError, Region)> {
        let transfer = Transfer::from_operation(Operation::Get(from, into), notify.into());
        self.engine().submit(ep, transfer).map_err(|(error, transfer)| match transfer.content {
            Content::Destination(into) => (error, into),
            _ => unreachable!("a get has a destination"),
        })
    }

    /// Applies `op` exactly once. With a [`Token`](crate::Token) it fetches: the value that it
    /// found is [`Done::result`](crate::Done::result).
    #[inline]
    pub fn atomic(
        &mut self,
        ep: Ep,
        at: Place,
        width: Width,
        op: AtomicOp,
        notify: impl Into<Notify>,
    ) -> Result<(), SendError> {
        let notify = notify.into();
        let record =
            Record::Atomic { place: at, atomic: Atomic { op, width }, reply: notify.is_wanted() };
        self.engine().sender(ep)?.send_access(record, 0, notify, |_| ())
    }
}

/// # Counters
impl Tx<'_> {
    /// A counter at zero, for operations to bump through their [`Notify`].
    pub fn create_counter(&mut self) -> Counter {
        self.engine().common.tallies.create()
    }

    /// What `counter` has counted, unless it is destroyed.
    pub fn count(&mut self, counter: Counter) -> Option<Count> {
        self.engine().common.tallies.get(counter)
    }

    /// Adds to the successes of `counter`.
    pub fn add_to_counter(&mut self, counter: Counter, successes: u64) {
        self.engine().common.tallies.add(counter, Count { succeeded: successes, failed: 0 });
    }

    /// Frees `counter`. Operations that wait for it end as cancelled.
    pub fn destroy_counter(&mut self, counter: Counter) {
        let mut engine = self.engine();
        for (ep, transfer) in engine.common.tallies.destroy(counter) {
            engine.drop_transfer(ep, transfer, Failure::Cancelled);
        }
    }

    /// Starts `operation` on `ep` once `counter` has `threshold` successes, also in the
    /// background. Whatever goes wrong with it is reported through `notify`; the failure of
    /// `ep`, once the threshold is reached or the counter destroyed.
    pub fn defer(
        &mut self,
        counter: Counter,
        threshold: u64,
        ep: Ep,
        operation: Operation,
        notify: impl Into<Notify>,
    ) {
        self.engine().defer(
            counter,
            threshold,
            ep,
            Transfer::from_operation(operation, notify.into()),
        );
    }
}
