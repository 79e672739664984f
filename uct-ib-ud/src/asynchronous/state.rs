//! The queues behind the handles, and the handler that fills them.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Poll;

use hashbrown::HashMap;
use slab::Slab;

use super::Options;
use super::batch::{Batch, MAX_COPIED, Received};
use super::error::{AsyncError, Result};
use super::sleepers::{Sleepers, Topic};
use crate::{
    AmId, Buf, ConnectionRequest, DeviceEvent, Done, Ep, Event, Failure, Flush, Handler, Listen,
    Message, Notify, Pending, SendError, ServiceId, Token, Tx,
};

/// Sets our tokens apart from those of operations that began before the iface became async.
const OUR_TOKEN: u64 = 0xA57C << 48;
const MOST_SPARE_QUEUES: usize = 16;
const LARGEST_SPARE_QUEUE: usize = 4 << 20;
const MOST_DEVICE_EVENTS: usize = 256;

pub(super) enum Closing {
    NotBegun,
    Begun,
    Over(Result<()>),
}

pub(super) struct EpState {
    pub ep: Ep,
    /// Only while there are messages, so that idle endpoints hold no buffers.
    pub queue: Option<Box<Batch>>,
    /// What it was accepted with, once it is connected.
    pub greeting: Option<Buf>,
    pub end: Option<AsyncError>,
    pub closing: Closing,
    owners: usize,
    is_unclaimed: bool,
    is_paused: bool,
    wants_room: bool,
}

impl EpState {
    fn is_wanted(&self) -> bool {
        self.owners > 0 || self.is_unclaimed
    }

    /// What receiving gives once the queue is empty.
    fn end_of_messages(&self) -> Poll<Result<()>> {
        match &self.end {
            None => Poll::Pending,
            Some(AsyncError::Closed) => Poll::Ready(Ok(())),
            Some(end) if end.failure() == Some(Failure::PeerClosed) => Poll::Ready(Ok(())),
            Some(end) => Poll::Ready(Err(end.clone())),
        }
    }
}

pub(super) enum Op {
    Running,
    Finished(Done),
    /// Nobody waits for it any more.
    Detached,
    Close(usize),
}

pub(super) struct ListenerState {
    pub service: ServiceId,
    pub options: Listen,
    pub requests: VecDeque<ConnectionRequest>,
}

#[derive(Default)]
pub(super) struct State {
    pub options: Options,
    pub eps: Slab<EpState>,
    keys: HashMap<Ep, usize>,
    unclaimed: VecDeque<usize>,
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_queues: Vec<Box<Batch>>,
    pub ops: Slab<Op>,
    pub listeners: Slab<ListenerState>,
    /// The listeners that are open.
    pub services: HashMap<ServiceId, usize>,
    pub device_events: VecDeque<DeviceEvent>,
    pub sleepers: Sleepers,
    /// Endpoints whose close has begun and is not over.
    pub closes: usize,
    pub is_closing: bool,
    /// The first close that failed since the iface began to close.
    pub close_error: Option<AsyncError>,
}

/// The life of an endpoint.
impl State {
    fn insert(&mut self, ep: Ep, greeting: Option<Buf>) -> usize {
        let key = self.eps.insert(EpState {
            ep,
            queue: None,
            greeting,
            end: None,
            closing: Closing::NotBegun,
            owners: 0,
            is_unclaimed: false,
            is_paused: false,
            wants_room: false,
        });
        self.keys.insert(ep, key);
        key
    }

    /// Counts a new owner of `ep`. Connecting may give an endpoint that the peer made first.
    pub fn own(&mut self, ep: Ep, greeting: Option<Buf>) -> usize {
        let key = self.keys.get(&ep).copied().unwrap_or_else(|| self.insert(ep, greeting));
        self.eps[key].owners += 1;
        if mem::take(&mut self.eps[key].is_unclaimed) {
            self.unclaimed.retain(|&other| other != key);
        }
        key
    }

    pub fn claim(&mut self) -> Option<usize> {
        let key = self.unclaimed.pop_front()?;
        (self.eps[key].is_unclaimed, self.eps[key].owners) = (false, 1);
        Some(key)
    }

    #[cold]
    fn meet(&mut self, tx: &mut Tx<'_>, ep: Ep) -> usize {
        let key = self.insert(ep, Some(Buf::default()));
        if self.is_closing || self.unclaimed.len() >= self.options.backlog {
            tx.cancel(ep);
            self.close(tx, key);
        } else {
            self.eps[key].is_unclaimed = true;
            self.unclaimed.push_back(key);
            self.sleepers.wake(Topic::Unclaimed);
        }
        key
    }

    pub fn disown(&mut self, tx: &mut Tx<'_>, key: usize) {
        self.eps[key].owners -= 1;
        if !self.eps[key].is_wanted() {
            self.discard_messages(tx, key);
            self.close(tx, key);
            self.remove_if_over(key);
        }
    }

    fn discard_messages(&mut self, tx: &mut Tx<'_>, key: usize) {
        self.eps[key].queue.iter_mut().for_each(|queue| queue.clear());
        self.after_reading(tx, key);
    }

    pub fn close(&mut self, tx: &mut Tx<'_>, key: usize) {
        let state = &mut self.eps[key];
        if !matches!(state.closing, Closing::NotBegun) {
            return;
        }
        if state.greeting.is_none() {
            tx.cancel(state.ep);
        }
        // If the peer closed first, all is well only if it had acknowledged everything.
        let ended_well = state.end.as_ref().and_then(AsyncError::failure)
            == Some(Failure::PeerClosed)
            && tx.flush(state.ep, Notify::NONE) == Ok(Flush::Done);
        let op = self.ops.vacant_entry();
        if ended_well {
            tx.destroy(state.ep);
            state.closing = Closing::Over(Ok(()));
        } else if tx.close(state.ep, self.options.close_deadline, token(op.key())).is_ok() {
            op.insert(Op::Close(key));
            state.closing = Closing::Begun;
            self.closes += 1;
        } else {
            // The peer made it and it has ended, so the engine has freed it.
            state.closing = Closing::Over(Err(state.end.clone().unwrap_or(AsyncError::Closed)));
        }
        self.sleepers.wake(Topic::Writable(key));
    }

    pub fn close_all(&mut self, tx: &mut Tx<'_>) {
        if mem::replace(&mut self.is_closing, true) {
            return;
        }
        self.services.drain().for_each(|(service, _)| tx.unlisten(service));
        let open = self.eps.iter().filter(|(_, state)| state.end.is_none());
        for key in open.map(|(key, _)| key).collect::<Vec<_>>() {
            self.discard_messages(tx, key);
            self.close(tx, key);
        }
        self.sleepers.wake_all();
    }

    fn on_closed(&mut self, key: usize, result: Result<()>) {
        self.closes -= 1;
        if self.closes == 0 {
            self.sleepers.wake(Topic::AllClosed);
        }
        // Either of these means that the application, or the peer, had lost interest.
        if let Err(error) = &result
            && !matches!(error.failure(), Some(Failure::Cancelled | Failure::PeerClosed))
            && self.is_closing
        {
            self.close_error.get_or_insert_with(|| error.clone());
        }
        self.eps[key].closing = Closing::Over(result.clone());
        self.end(key, result.err().unwrap_or(AsyncError::Closed));
    }

    fn end(&mut self, key: usize, cause: AsyncError) {
        self.eps[key].end.get_or_insert(cause);
        for topic in [Topic::Readable, Topic::Writable, Topic::Phase] {
            self.sleepers.wake(topic(key));
        }
        self.remove_if_over(key);
    }

    /// Until the engine has reported the end, messages may come that must not look like news.
    fn remove_if_over(&mut self, key: usize) {
        let state = &self.eps[key];
        if !state.is_wanted() && state.end.is_some() && matches!(state.closing, Closing::Over(_)) {
            self.keys.remove(&self.eps.remove(key).ep);
        }
    }
}

/// Sending and receiving.
impl State {
    /// What a call on the endpoint gives, now that the engine has answered with `result`.
    #[inline(always)]
    pub fn sent<T>(
        &self,
        key: usize,
        result: std::result::Result<T, SendError>,
    ) -> Poll<Result<T>> {
        match result {
            Ok(value) => Poll::Ready(Ok(value)),
            Err(error) => self.refusal(key, error).map(Err),
        }
    }

    #[cold]
    fn refusal(&self, key: usize, error: SendError) -> Poll<AsyncError> {
        let state = &self.eps[key];
        match (error, &state.end, &state.closing) {
            (SendError::NoResource, ..) => Poll::Pending,
            (SendError::Closed | SendError::Failed(_), Some(end), _) => Poll::Ready(end.clone()),
            // The event that says why is on its way.
            (SendError::Closed | SendError::Failed(_), None, Closing::NotBegun) => Poll::Pending,
            _ => Poll::Ready(error.into()),
        }
    }

    /// Has the engine say when sends are worth trying again.
    pub fn ask_for_room(&mut self, tx: &mut Tx<'_>, key: usize) {
        let state = &mut self.eps[key];
        state.wants_room = state.wants_room || tx.pending_add(state.ep, Token(OUR_TOKEN)).is_ok();
    }

    /// Queues what a dropped sink had not flushed, as far as the engine takes it.
    pub fn send_leftovers(&mut self, tx: &mut Tx<'_>, key: usize, id: AmId, bufs: VecDeque<Buf>) {
        let ep = self.eps[key].ep;
        tx.pending_purge(ep);
        self.on_room(key);
        let _ = bufs.into_iter().try_for_each(|buf| tx.am_zcopy(ep, id, &[], buf, Notify::NONE));
    }

    fn on_room(&mut self, key: usize) {
        self.eps[key].wants_room = false;
        self.sleepers.wake(Topic::Writable(key));
    }

    #[inline(always)]
    pub fn pop(&mut self, tx: &mut Tx<'_>, key: usize) -> Poll<Result<Option<Received>>> {
        let state = &mut self.eps[key];
        let Some(queue) = &mut state.queue else {
            return state.end_of_messages().map_ok(|()| None);
        };
        let message = queue.pop();
        if queue.is_empty() || state.is_paused {
            self.after_reading(tx, key);
        }
        Poll::Ready(Ok(message))
    }

    /// Exchanges the endpoint's queue for `batch`, which is empty.
    pub fn take(&mut self, tx: &mut Tx<'_>, key: usize, batch: &mut Batch) -> Poll<Result<usize>> {
        let state = &mut self.eps[key];
        let Some(queue) = &mut state.queue else { return state.end_of_messages().map_ok(|()| 0) };
        mem::swap(&mut **queue, batch);
        self.after_reading(tx, key);
        Poll::Ready(Ok(batch.len()))
    }

    fn after_reading(&mut self, tx: &mut Tx<'_>, key: usize) {
        let state = &mut self.eps[key];
        if let Some(mut queue) = state.queue.take_if(|queue| queue.is_empty())
            && self.spare_queues.len() < MOST_SPARE_QUEUES
            && queue.capacity() <= LARGEST_SPARE_QUEUE
        {
            queue.clear();
            self.spare_queues.push(queue);
        }
        let weight = state.queue.as_ref().map_or(0, |queue| queue.weight());
        if weight <= self.options.receive_queue / 2 && mem::take(&mut state.is_paused) {
            tx.resume(state.ep);
        }
    }

    #[inline]
    fn push(&mut self, tx: &mut Tx<'_>, ep: Ep, add: impl FnOnce(&mut Batch)) {
        let key = self.keys.get(&ep).copied().unwrap_or_else(|| self.meet(tx, ep));
        let state = &mut self.eps[key];
        if self.is_closing || !state.is_wanted() {
            return;
        }
        let queue = state.queue.get_or_insert_with(|| {
            self.sleepers.wake(Topic::Readable(key));
            self.spare_queues.pop().unwrap_or_default()
        });
        add(queue);
        if queue.weight() >= self.options.receive_queue && !mem::replace(&mut state.is_paused, true)
        {
            tx.pause(ep);
        }
    }
}

fn token(op: usize) -> Token {
    Token(OUR_TOKEN ^ op as u64)
}

/// Operations and listeners.
impl State {
    /// The token for an operation that, if the engine takes it, is the next in `ops`.
    pub fn next_token(&self) -> Token {
        token(self.ops.vacant_key())
    }

    pub fn detach(&mut self, op: usize) {
        if let Op::Finished(_) = mem::replace(&mut self.ops[op], Op::Detached) {
            self.ops.remove(op);
        }
    }

    fn on_done(&mut self, done: Done) {
        let op = (done.token.0 ^ OUR_TOKEN) as usize;
        self.sleepers.wake(Topic::Counters);
        match self.ops.get_mut(op) {
            Some(running @ Op::Running) => {
                *running = Op::Finished(done);
                self.sleepers.wake(Topic::Done(op));
            }
            Some(Op::Detached) => drop(self.ops.remove(op)),
            Some(&mut Op::Close(key)) => {
                self.ops.remove(op);
                self.on_closed(key, done.result.map(drop).map_err(AsyncError::Failed));
            }
            Some(Op::Finished(_)) | None => {}
        }
    }

    pub fn is_listening(&self, key: usize) -> bool {
        self.services.get(&self.listeners[key].service) == Some(&key)
    }

    pub fn unlisten(&mut self, tx: &mut Tx<'_>, key: usize) {
        if self.is_listening(key) {
            let listener = &mut self.listeners[key];
            self.services.remove(&listener.service);
            tx.unlisten(listener.service);
            listener.requests.clear();
            self.sleepers.wake(Topic::Request(key));
        }
    }

    fn on_request(&mut self, request: ConnectionRequest) {
        let Some(&key) = self.services.get(&request.service) else { return };
        let listener = &mut self.listeners[key];
        // The engine's own backlog does not count requests whose clients have gone.
        push_bounded(&mut listener.requests, request, listener.options.backlog);
        self.sleepers.wake(Topic::Request(key));
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() >= most {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Handler for State {
    #[inline]
    fn take_run(&mut self, tx: &mut Tx<'_>, ep: Ep, id: AmId, count: u32, data: &[u8]) -> bool {
        let count = count as usize;
        let Some(len @ ..=MAX_COPIED) = data.len().checked_div(count) else { return false };
        self.push(tx, ep, |queue| queue.push_copies(id, len, count, data));
        true
    }

    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        let (ep, id) = (message.ep(), message.id());
        if !self.take_run(tx, ep, id, 1, message.data()) {
            self.push(tx, ep, |queue| queue.push_kept(id, message.keep()));
        }
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match event {
            Event::Done(done) => self.on_done(done),
            Event::Connected { ep, data } => {
                if let Some(&key) = self.keys.get(&ep) {
                    self.eps[key].greeting = Some(data);
                    self.sleepers.wake(Topic::Phase(key));
                }
            }
            Event::Failed(error) => {
                if let Some(&key) = self.keys.get(&error.ep) {
                    self.end(key, AsyncError::Ended(Arc::new(error)));
                }
            }
            Event::Rejected { ep, refusal, data } => {
                if let Some(&key) = self.keys.get(&ep) {
                    self.end(key, AsyncError::Rejected { refusal, data });
                }
            }
            Event::Request(request) => self.on_request(request),
            Event::Device(event) => {
                push_bounded(&mut self.device_events, event, MOST_DEVICE_EVENTS);
                self.sleepers.wake(Topic::Device);
            }
        }
    }

    fn writable(&mut self, _: &mut Tx<'_>, ep: Ep, _: Token) -> Pending {
        if let Some(&key) = self.keys.get(&ep) {
            self.on_room(key);
        }
        Pending::Done
    }
}
