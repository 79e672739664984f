//! The application's side of a progress call.

use std::fmt;

use uct_core::{Buf, Region};

use super::event::{Ep, Event, Token};
use super::keep::{Backing, Keeper};
use super::tx::Tx;
use crate::wire::number::AmId;

/// Receives what a progress call finds. It runs outside the engine's lock, may borrow the
/// application's state, and may do anything with the [`Tx`] that it is given.
///
/// A closure that takes a `Tx` and a [`Message`] is a handler that logs failures and ignores
/// other events. So is `()`, which ignores messages too.
pub trait Handler {
    /// A message has arrived. Those of one endpoint come once, whole and in order.
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>);

    /// Is offered `count` messages of one length, which lie back to back in `data`. If it takes
    /// them, [`message`](Self::message) is not called for them.
    #[doc(hidden)]
    #[inline(always)]
    fn take_run(&mut self, _: &mut Tx<'_>, _: Ep, _: AmId, _count: u32, _data: &[u8]) -> bool {
        false
    }

    /// Something else has happened.
    fn event(&mut self, _tx: &mut Tx<'_>, event: Event) {
        if let Event::Failed(error) = event {
            tracing::info!("{error}");
        }
    }

    /// It is the turn of a request that was queued by [`Tx::pending_add`], and sends on `ep` are
    /// likely to succeed.
    fn writable(&mut self, _tx: &mut Tx<'_>, _ep: Ep, _request: Token) -> Pending {
        Pending::Done
    }
}

/// What becomes of a queued request after its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    /// It leaves the queue.
    Done,
    /// It stays first in its endpoint's queue, for another turn.
    Later,
}

impl<F: FnMut(&mut Tx<'_>, Message<'_>)> Handler for F {
    #[inline]
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        self(tx, message);
    }
}

impl Handler for () {
    fn message(&mut self, _: &mut Tx<'_>, _: Message<'_>) {}
}

/// A received message, read in place.
pub struct Message<'a> {
    pub(super) ep: Ep,
    pub(super) id: AmId,
    pub(super) data: &'a [u8],
    pub(super) backing: Backing<'a>,
    pub(super) keeper: &'a Keeper,
}

impl Message<'_> {
    /// The endpoint that it came through. If the peer made that, it can still be sent on.
    #[inline]
    pub fn ep(&self) -> Ep {
        self.ep
    }

    /// The id that it was sent with.
    #[inline]
    pub fn id(&self) -> AmId {
        self.id
    }

    /// The payload. It is aligned to 8 bytes if its length is a multiple of 8.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.data
    }

    /// The payload, for as long as it is wanted. A large one is not copied.
    ///
    /// While more than `max_kept` bytes are kept, senders are held back.
    pub fn keep(self) -> Buf {
        self.keeper.keep(self.backing, self.data)
    }

    /// A copy of the payload, after `headroom` zeroed bytes for the application's own header.
    pub fn keep_with_headroom(self, headroom: usize) -> Region {
        let mut bytes = Vec::with_capacity(headroom + self.data.len());
        bytes.resize(headroom, 0);
        bytes.extend_from_slice(self.data());
        bytes.into()
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes, {:?}, {:?})", self.data.len(), self.id, self.ep)
    }
}

type MessageFn<'a> = Box<dyn FnMut(&mut Tx<'_>, Message<'_>) + 'a>;

/// A replaceable callback for each message id, as in UCX. Messages without one, and all
/// events, go to another handler.
pub struct HandlerTable<'a, H = ()> {
    callbacks: [Option<MessageFn<'a>>; AmId::COUNT],
    /// Gets everything else.
    pub rest: H,
}

impl<'a, H> HandlerTable<'a, H> {
    /// A table with no callbacks.
    pub fn new(rest: H) -> Self {
        Self { callbacks: Default::default(), rest }
    }

    /// Sets or replaces the callback for `id`.
    pub fn set(&mut self, id: AmId, callback: impl FnMut(&mut Tx<'_>, Message<'_>) + 'a) {
        self.callbacks[usize::from(id.get())] = Some(Box::new(callback));
    }

    /// Removes the callback for `id`.
    pub fn clear(&mut self, id: AmId) {
        self.callbacks[usize::from(id.get())] = None;
    }
}

impl<H: Handler> Handler for HandlerTable<'_, H> {
    #[inline]
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        match &mut self.callbacks[usize::from(message.id.get())] {
            Some(callback) => callback(tx, message),
            None => self.rest.message(tx, message),
        }
    }

    fn event(&mut self, tx: &mut Tx<'_>, event: Event) {
        self.rest.event(tx, event);
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, request: Token) -> Pending {
        self.rest.writable(tx, ep, request)
    }
}
