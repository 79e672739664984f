//! The async endpoint: messages, flushing and closing.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use super::batch::{Batch, Received};
use super::error::{AsyncError, Result};
use super::shared::{Handle, Return};
use super::sleepers::Topic;
use super::state::{Closing, State};
use super::wait::{ready_if, wait};
use crate::{AmId, Buf, Ep, EpInfo, Flush, Operation, SendError, Tx};

/// A cloneable handle on one reliable, ordered, two-way connection.
///
/// Any number of tasks may send and receive at once; each message goes to one of them. When the
/// last clone is dropped, the endpoint is [closed](Self::close) in the background.
#[derive(Clone)]
pub struct AsyncEp(Arc<Owner>);

struct Owner {
    handle: Handle,
    key: usize,
    ep: Ep,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.give_back(Return::Ep(self.key));
    }
}

impl AsyncEp {
    /// The table must have counted this owner.
    pub(super) fn new(handle: &Handle, key: usize, ep: Ep) -> Self {
        Self(Arc::new(Owner { handle: handle.clone(), key, ep }))
    }

    #[inline(always)]
    pub(super) fn handle(&self) -> &Handle {
        &self.0.handle
    }

    #[inline(always)]
    pub(super) fn key(&self) -> usize {
        self.0.key
    }

    pub(super) async fn connected(&self) -> Result<Buf> {
        wait(self.handle(), Topic::Phase(self.key()), |_, state| {
            let state = &state.eps[self.key()];
            match (&state.greeting, &state.end) {
                (None, Some(end)) => Poll::Ready(Err(end.clone())),
                (greeting, _) => ready_if(greeting.clone()),
            }
        })
        .await
    }

    /// Repeats `call` for as long as the engine has no room for it.
    #[inline(always)]
    pub(super) fn when_writable<T>(
        &self,
        mut call: impl FnMut(&mut Tx<'_>, Ep) -> std::result::Result<T, SendError>,
    ) -> impl Future<Output = Result<T>> {
        let (key, ep) = (self.key(), self.id());
        wait(
            self.handle(),
            Topic::Writable(key),
            #[inline(always)]
            move |tx, state| state.sent(key, call(tx, ep)),
        )
    }

    /// Tells this endpoint from the others of its iface.
    #[inline(always)]
    pub fn id(&self) -> Ep {
        self.0.ep
    }

    /// The state of the connection.
    pub fn info(&self) -> Result<EpInfo> {
        self.handle().with(|tx, _| tx.ep_info(self.id()).ok_or(AsyncError::Closed))
    }

    /// Sends a copy of `data`, once there is room. If the future is dropped, nothing was sent.
    #[inline(always)]
    pub fn send(&self, id: AmId, data: &[u8]) -> impl Future<Output = Result<()>> {
        self.when_writable(
            #[inline(always)]
            move |tx, ep| tx.am_short(ep, id, data),
        )
    }

    /// Sends a copy of `parts` as one message, like [`send`](Self::send).
    #[inline]
    pub fn send_vectored(&self, id: AmId, parts: &[&[u8]]) -> impl Future<Output = Result<()>> {
        self.when_writable(move |tx, ep| tx.am_short_iov(ep, id, parts))
    }

    /// Sends as many of `messages` as there is room for, under one lock, and says how many. It
    /// waits only if there is room for none. If the future is dropped, nothing was sent.
    #[inline]
    pub fn send_some<M: AsRef<[u8]>>(
        &self,
        id: AmId,
        messages: &[M],
    ) -> impl Future<Output = Result<usize>> {
        self.when_writable(move |tx, ep| {
            for (sent, message) in messages.iter().enumerate() {
                if let Err(error) = tx.am_short(ep, id, message.as_ref()) {
                    return if sent == 0 { Err(error) } else { Ok(sent) };
                }
            }
            Ok(messages.len())
        })
    }

    /// Sends all of `messages`. If it fails or is dropped, the first few may have been sent.
    pub async fn send_batch<M: AsRef<[u8]>>(&self, id: AmId, mut messages: &[M]) -> Result<()> {
        while !messages.is_empty() {
            messages = &messages[self.send_some(id, messages).await?..];
        }
        Ok(())
    }

    /// Sends `data` on the terms of [`Tx::am_zcopy`], and gives it back once it is acknowledged.
    /// If the future is dropped, it may still be sent. To have several under way, use
    /// [`start`](Self::start).
    pub async fn send_zcopy(&self, id: AmId, data: Buf) -> Result<Buf> {
        Ok(self.start(Operation::Send(id, data), None).await?.await?.buf)
    }

    /// The next message, or `None` after the last once either side has closed. If the endpoint
    /// has failed, the error comes after the messages that had arrived.
    #[inline(always)]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Received>>> {
        let key = self.key();
        wait(
            self.handle(),
            Topic::Readable(key),
            #[inline(always)]
            move |tx, state| state.pop(tx, key),
        )
    }

    /// Replaces the contents of `batch` with every message that has arrived, waiting for one if
    /// need be. Returns how many, which is zero where [`recv`](Self::recv) gives `None`.
    pub async fn recv_batch(&self, batch: &mut Batch) -> Result<usize> {
        batch.clear();
        let key = self.key();
        wait(self.handle(), Topic::Readable(key), |tx, state| state.take(tx, key, batch)).await
    }

    /// Waits until the peer's library holds all that was sent before, and has applied its puts
    /// and atomics. It fails if one that was only posted has failed.
    pub async fn flush(&self) -> Result<()> {
        let started = self.begin(|tx, ep, token| Ok(tx.flush(ep, token)? == Flush::InProgress));
        if let Some(completion) = started.await? {
            completion.await?;
        }
        Ok(())
    }

    /// Sends what is queued and closes the connection, for every clone. It succeeds if the peer's
    /// library has queued every message for its application, within
    /// [`Options::close_deadline`](super::Options::close_deadline). Unread messages can still be
    /// received. Once polled, it goes on if the future is dropped.
    pub async fn close(&self) -> Result<()> {
        let key = self.key();
        wait(self.handle(), Topic::Phase(key), |tx, state| try_close(tx, state, key)).await
    }

    /// Ends the connection at once, as [`Tx::cancel`] does. What was not flushed may be lost.
    pub fn abort(&self) {
        // A closed iface has ended it already.
        let _ = self.handle().with(|tx, state| {
            tx.cancel(self.id());
            state.close(tx, self.key());
            Ok(())
        });
        self.handle().stand_in.call();
    }
}

pub(super) fn try_close(tx: &mut Tx<'_>, state: &mut State, key: usize) -> Poll<Result<()>> {
    state.close(tx, key);
    match &state.eps[key].closing {
        Closing::Over(result) => Poll::Ready(result.clone()),
        Closing::NotBegun | Closing::Begun => Poll::Pending,
    }
}

impl fmt::Debug for AsyncEp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Async{:?}", self.id())
    }
}
