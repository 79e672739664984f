//! Operations that end later: zero-copy sends, puts, gets and atomics, their counters, and the
//! memory that they reach.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ep::AsyncEp;
use super::error::{AsyncError, Result};
use super::iface::AsyncIface;
use super::shared::{Handle, Return};
use super::sleepers::Topic;
use super::state::{Op, State};
use super::wait::{Waiter, ready_if, wait};
use crate::{
    AtomicOp, AtomicRegion, Buf, Count, Counter, Ep, Error, Notify, Operation, Place, Region,
    RemoteKey, Rights, SendError, Token, Tx, Width,
};

/// What an operation that succeeded leaves.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The value that an atomic found; zero for the other operations.
    pub value: u64,
    /// The buffer that was sent from or fetched into; empty if there was none.
    pub buf: Buf,
}

/// The end of an operation that is under way. The operation goes on if this is dropped.
pub struct Completion {
    handle: Handle,
    /// `None` once it has been reported.
    op: Option<usize>,
    waiter: Waiter,
}

impl Completion {
    /// For the operation that was just started with [`State::next_token`].
    fn new(handle: &Handle, state: &mut State) -> Self {
        Self {
            handle: handle.clone(),
            op: Some(state.ops.insert(Op::Running)),
            waiter: Waiter::Idle,
        }
    }
}

impl Future for Completion {
    type Output = Result<Outcome>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { handle, op, waiter } = self.get_mut();
        let key = op.expect("a completion is not polled after its end");
        waiter.poll(handle, cx, Topic::Done(key), &mut |_: &mut Tx<'_>, state: &mut State| {
            let Op::Finished(done) = &mut state.ops[key] else { return Poll::Pending };
            let (result, buf) = (done.result, done.buf.take().unwrap_or_default());
            state.ops.remove(key);
            *op = None;
            Poll::Ready(result.map(|value| Outcome { value, buf }).map_err(AsyncError::Failed))
        })
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.waiter.cancel(&self.handle);
        if let Some(op) = self.op {
            self.handle.give_back(Return::Op(op));
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

/// Gives `operation` back if it is refused.
fn submit(
    tx: &mut Tx<'_>,
    ep: Ep,
    operation: Operation,
    notify: Notify,
) -> std::result::Result<(), (SendError, Operation)> {
    match operation {
        Operation::Send(id, data) => tx
            .am_zcopy(ep, id, &[], data, notify)
            .map_err(|(error, data)| (error, Operation::Send(id, data))),
        Operation::Put(to, data) => tx
            .put_zcopy(ep, to, data, notify)
            .map_err(|(error, data)| (error, Operation::Put(to, data))),
        Operation::Get(from, into) => tx
            .get(ep, from, into, notify)
            .map_err(|(error, into)| (error, Operation::Get(from, into))),
        Operation::Atomic(at, width, op) => {
            tx.atomic(ep, at, width, op, notify).map_err(|error| (error, operation))
        }
    }
}

/// # Accessing the peer's memory
///
/// An operation whose future is dropped may or may not be applied, and is never applied in part.
impl AsyncEp {
    /// Repeats `call` until there is room. It says whether its token will be reported.
    pub(super) fn begin(
        &self,
        mut call: impl FnMut(&mut Tx<'_>, Ep, Token) -> std::result::Result<bool, SendError>,
    ) -> impl Future<Output = Result<Option<Completion>>> {
        wait(self.handle(), Topic::Writable(self.key()), move |tx, state| {
            let started = state.sent(self.key(), call(tx, self.id(), state.next_token()));
            started.map_ok(|is_reported| is_reported.then(|| Completion::new(self.handle(), state)))
        })
    }

    async fn launch(
        &self,
        mut call: impl FnMut(&mut Tx<'_>, Ep, Token) -> std::result::Result<(), SendError>,
    ) -> Result<Completion> {
        let started = self.begin(|tx, ep, token| call(tx, ep, token).map(|()| true)).await?;
        Ok(started.expect("its token is reported"))
    }

    /// Starts `operation` once there is room, without waiting for its end, which bumps `counter`.
    /// Operations and messages take effect in the order in which they were started.
    pub async fn start(
        &self,
        operation: Operation,
        counter: Option<&AsyncCounter>,
    ) -> Result<Completion> {
        let counter = counter.map(|counter| counter.on(self.handle())).transpose()?;
        let mut unsent = Some(operation);
        self.launch(move |tx, ep, token| {
            let operation = unsent.take().expect("a refused operation is put back");
            submit(tx, ep, operation, Notify { token: Some(token), counter }).map_err(
                |(error, operation)| {
                    unsent = Some(operation);
                    error
                },
            )
        })
        .await
    }

    /// Starts `operation` once `trigger` has `threshold` successes, also in the background. Its
    /// end bumps `counter`. It is cancelled if `trigger` is dropped first.
    pub fn defer(
        &self,
        trigger: &AsyncCounter,
        threshold: u64,
        operation: Operation,
        counter: Option<&AsyncCounter>,
    ) -> Result<Completion> {
        let trigger = trigger.on(self.handle())?;
        let counter = counter.map(|counter| counter.on(self.handle())).transpose()?;
        self.handle().with(|tx, state| {
            let notify = Notify { token: Some(state.next_token()), counter };
            tx.defer(trigger, threshold, self.id(), operation, notify);
            Ok(Completion::new(self.handle(), state))
        })
    }

    /// Writes a copy of `data`, and waits until the peer has applied it.
    pub async fn put(&self, to: Place, data: &[u8]) -> Result<()> {
        self.launch(|tx, ep, token| tx.put_short(ep, to, data, token)).await?.await.map(drop)
    }

    /// Writes `data` on the terms of [`Tx::put_zcopy`], and gives it back once it is applied.
    pub async fn put_zcopy(&self, to: Place, data: Buf) -> Result<Buf> {
        Ok(self.start(Operation::Put(to, data), None).await?.await?.buf)
    }

    /// Fills `into`, and gives it back.
    pub async fn get(&self, from: Place, into: impl Into<Region>) -> Result<Buf> {
        Ok(self.start(Operation::Get(from, into.into()), None).await?.await?.buf)
    }

    /// Applies `op` exactly once, and returns the value that it found.
    pub async fn atomic(&self, at: Place, width: Width, op: AtomicOp) -> Result<u64> {
        let completion = self.launch(|tx, ep, token| tx.atomic(ep, at, width, op, token)).await?;
        Ok(completion.await?.value)
    }

    /// Like [`put`](Self::put), but waits only for room. A refusal shows in the next
    /// [`flush`](Self::flush).
    #[inline]
    pub fn post_put(&self, to: Place, data: &[u8]) -> impl Future<Output = Result<()>> {
        self.when_writable(move |tx, ep| tx.put_short(ep, to, data, Notify::NONE))
    }

    /// Like [`atomic`](Self::atomic), on the terms of [`post_put`](Self::post_put).
    #[inline]
    pub fn post_atomic(
        &self,
        at: Place,
        width: Width,
        op: AtomicOp,
    ) -> impl Future<Output = Result<()>> {
        self.when_writable(move |tx, ep| tx.atomic(ep, at, width, op, Notify::NONE))
    }

    /// Holds back later operations until earlier gets have their data.
    pub async fn fence(&self) -> Result<()> {
        self.when_writable(|tx, ep| tx.fence(ep)).await
    }

    /// Waits for the peer to show that it is alive.
    pub async fn check(&self) -> Result<()> {
        self.launch(|tx, ep, token| tx.check(ep, token)).await?.await.map(drop)
    }
}

/// # Exposing memory, and counting
impl AsyncIface {
    /// Lets any peer that is shown the key access `region`, as `rights` allow.
    pub fn expose(&self, region: impl Into<Region>, rights: Rights) -> Result<Exposed> {
        let region = region.into();
        let key = self.handle.with(|tx, _| Ok(tx.expose(region, rights)?))?;
        Ok(Exposed { handle: self.handle.clone(), key })
    }

    /// Exposes integers to atomic operations. The application keeps using its own clone of them.
    pub fn expose_atomics(&self, cells: impl Into<AtomicRegion>) -> Result<Exposed> {
        let cells = cells.into();
        let key = self.handle.with(|tx, _| Ok(tx.expose_atomics(cells)?))?;
        Ok(Exposed { handle: self.handle.clone(), key })
    }

    /// A counter at zero.
    pub fn create_counter(&self) -> Result<AsyncCounter> {
        let counter = self.handle.with(|tx, _| Ok(tx.create_counter()))?;
        Ok(AsyncCounter(Arc::new(CounterOwner { handle: self.handle.clone(), counter })))
    }
}

/// Memory that peers may access. Dropping it ends that soon; [`revoke`](Self::revoke) at once.
pub struct Exposed {
    handle: Handle,
    key: RemoteKey,
}

impl Exposed {
    /// What a peer needs.
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// Lends out the bytes that were given to [`AsyncIface::expose`].
    ///
    /// The iface is locked meanwhile, so `look` must be brief and must not use it.
    pub fn with<T>(&self, look: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        self.handle.with(|tx, _| {
            let unfit = Error::Usage("exposed atomics are reached through the application's clone");
            Ok(look(&mut tx.memory(self.key).ok_or(unfit)?))
        })
    }

    /// Ends all access. Returns the region, if it was one and the iface is still open.
    pub fn revoke(self) -> Option<Region> {
        self.handle.with(|tx, _| Ok(tx.revoke(self.key))).ok()?
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.handle.give_back(Return::Memory(self.key));
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").finish_non_exhaustive()
    }
}

/// A cloneable handle on a count of finished operations, which can set off deferred ones.
#[derive(Clone)]
pub struct AsyncCounter(Arc<CounterOwner>);

struct CounterOwner {
    handle: Handle,
    counter: Counter,
}

impl Drop for CounterOwner {
    fn drop(&mut self) {
        self.handle.give_back(Return::Counter(self.counter));
    }
}

impl AsyncCounter {
    fn on(&self, iface: &Handle) -> Result<Counter> {
        if !Arc::ptr_eq(iface, &self.0.handle) {
            return Err(Error::Usage("the counter belongs to another iface").into());
        }
        Ok(self.0.counter)
    }

    /// What it has counted.
    pub fn count(&self) -> Result<Count> {
        self.0.handle.with(|tx, _| tx.count(self.0.counter).ok_or(AsyncError::Closed))
    }

    /// Adds to its successes.
    pub fn add(&self, successes: u64) -> Result<()> {
        self.0.handle.with(|tx, state| {
            tx.add_to_counter(self.0.counter, successes);
            state.sleepers.wake(Topic::Counters);
            Ok(())
        })
    }

    /// Waits until its successes and failures together reach `total`.
    pub async fn reached(&self, total: u64) -> Result<Count> {
        wait(&self.0.handle, Topic::Counters, |tx, _| {
            let count = tx.count(self.0.counter);
            ready_if(count.filter(|count| count.succeeded.saturating_add(count.failed) >= total))
        })
        .await
    }
}

impl fmt::Debug for AsyncCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Async{:?}", self.0.counter)
    }
}
