//! An endpoint as a `Stream` and a `Sink`.

use std::collections::VecDeque;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;

use super::batch::{MAX_COPIED, Received};
use super::ep::{AsyncEp, try_close};
use super::error::{AsyncError, Result};
use super::shared::Return;
use super::sleepers::Topic;
use super::state::State;
use super::wait::Waiter;
use crate::{AmId, Buf, Notify, SendError, Tx};

const MOST_UNSENT: usize = 128;
const MOST_UNSENT_BYTES: usize = 64 << 10;

/// A [`Stream`] of an endpoint's messages, whatever their ids, and a [`Sink`] for it.
///
/// The sink gathers messages until it is flushed, so that they can share datagrams. Flushing it
/// hands them to the transport, as flushing a socket does; [`AsyncEp::flush`] waits for the peer.
/// While received messages wait to be read, the tail of a burst may still be held for packing.
/// Closing it closes the endpoint, in both directions. The stream ends after its first error.
#[derive(Debug)]
pub struct Channel {
    ep: AsyncEp,
    id: AmId,
    unsent: VecDeque<Buf>,
    unsent_bytes: usize,
    /// Whether the sink was given a message since the stream was last polled.
    was_fed: bool,
    has_ended: bool,
    reader: Waiter,
    writer: Waiter,
}

impl AsyncEp {
    /// The endpoint as a stream and a sink, which sends with `id`.
    pub fn into_channel(self, id: AmId) -> Channel {
        Channel {
            ep: self,
            id,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            was_fed: false,
            has_ended: false,
            reader: Waiter::Idle,
            writer: Waiter::Idle,
        }
    }
}

impl Channel {
    /// The endpoint.
    pub fn ep(&self) -> &AsyncEp {
        &self.ep
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { ep, id, unsent, unsent_bytes, writer, .. } = self;
        let key = ep.key();
        let mut send_all = |tx: &mut Tx<'_>, state: &mut State| {
            while let Some(data) = unsent.front() {
                let result = send(tx, ep, *id, data);
                let result = ready!(state.sent(key, result));
                *unsent_bytes -= data.len();
                unsent.pop_front();
                result?;
            }
            Poll::Ready(Ok(()))
        };
        writer.poll(ep.handle(), cx, Topic::Writable(key), &mut send_all)
    }
}

fn send(tx: &mut Tx<'_>, ep: &AsyncEp, id: AmId, data: &Buf) -> std::result::Result<(), SendError> {
    if data.len() <= MAX_COPIED {
        return tx.am_short(ep.id(), id, data);
    }
    tx.am_zcopy(ep.id(), id, &[], data.clone(), Notify::NONE).map_err(|(error, _)| error)
}

impl Stream for Channel {
    type Item = Result<Buf>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { ep, was_fed, has_ended, reader, .. } = self.get_mut();
        if *has_ended {
            return Poll::Ready(None);
        }
        let key = ep.key();
        let mut pop = |tx: &mut Tx<'_>, state: &mut State| state.pop(tx, key);
        // Many users look at the stream after each message that they feed the sink. Making
        // progress for each would cost a system call, so that is left to the next poll.
        let next = ready!(if mem::take(was_fed) {
            reader.glance(ep.handle(), cx, Topic::Readable(key), &mut pop)
        } else {
            reader.poll(ep.handle(), cx, Topic::Readable(key), &mut pop)
        });
        *has_ended = !matches!(next, Ok(Some(_)));
        Poll::Ready(next.map(|message| message.map(Received::into_buf)).transpose())
    }
}

impl Sink<Buf> for Channel {
    type Error = AsyncError;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.unsent.len() < MOST_UNSENT && self.unsent_bytes < MOST_UNSENT_BYTES {
            return Poll::Ready(Ok(()));
        }
        self.get_mut().poll_send(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, data: Buf) -> Result<()> {
        self.unsent_bytes += data.len();
        self.unsent.push_back(data);
        self.was_fed = true;
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.was_fed = false;
        if self.unsent.is_empty() {
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_send(cx))?;
        let shared = self.ep.handle();
        let mut core = shared.lock();
        // Progress releases what the engine holds. While requests are waiting, their answers can
        // share that system call: reading past the last of them makes progress.
        if core.state.eps[self.ep.key()].queue.as_ref().is_none_or(|queue| queue.is_empty()) {
            shared.progress(&mut core);
        }
        shared.unlock(core);
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let Self { ep, writer, .. } = self.get_mut();
        let key = ep.key();
        let mut close = |tx: &mut Tx<'_>, state: &mut State| try_close(tx, state, key);
        writer.poll(ep.handle(), cx, Topic::Phase(key), &mut close)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let shared = self.ep.handle();
        self.reader.cancel(shared);
        self.writer.cancel(shared);
        if !self.unsent.is_empty() {
            shared.give_back(Return::Leftovers(
                self.ep.key(),
                self.id,
                mem::take(&mut self.unsent),
            ));
        }
    }
}
