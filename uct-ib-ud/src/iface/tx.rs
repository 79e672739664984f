//! The calls that start things: connections, sends and their flushes.

use std::fmt;
use std::time::Duration;

use ucs_util::Memory;
use uct_core::{Access, Buf, Error, Guard, Region, SendError};

use super::conn::MAX_ZCOPY_HEADER;
use super::copy::{copy, gather};
use super::engine::Engine;
use super::event::{Ep, Flush, Notify, Token};
use super::job::{Content, Transfer};
use super::report::{Counters, EpInfo, Usage};
use crate::settings::Dialect;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::ep_address::EpAddress;
use crate::wire::number::AmId;
use crate::wire::record::Record;

/// Acts on an iface, from inside a handler or outside. Get one from [`Iface::tx`](crate::Iface::tx).
///
/// No call blocks. A send either succeeds, or does nothing and says why; after
/// [`SendError::NoResource`], make progress and try again, or use [`pending_add`](Self::pending_add).
pub struct Tx<'a>(pub(super) Access<'a, Engine>);

impl fmt::Debug for Tx<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tx")
    }
}

/// # Connecting
impl Tx<'_> {
    /// The engine, which may then have work for the next progress call.
    #[inline(always)]
    pub(super) fn engine(&mut self) -> Guard<'_, Engine> {
        let mut engine = self.0.lock();
        engine.is_quiet = false;
        engine.catch_up();
        engine
    }

    /// Starts to connect to an iface, which need not do anything about it.
    /// [`Event::Connected`](crate::Event::Connected) or [`Failed`](crate::Event::Failed) follows.
    ///
    /// The n-th connect from here to there and the n-th from there to here are one connection.
    /// An iface starts counting again when it has no endpoint left to an extended peer.
    pub fn connect(&mut self, address: &IfaceAddress) -> Result<Ep, Error> {
        self.connect_via(address, PathIndex::default())
    }

    /// Like [`connect`](Self::connect), over a chosen network path.
    pub fn connect_via(&mut self, address: &IfaceAddress, path: PathIndex) -> Result<Ep, Error> {
        self.engine().connect(address, path)
    }

    /// Makes an endpoint with no peer, for [`connect_to_ep`](Self::connect_to_ep) or
    /// [`accept_into`](Self::accept_into).
    pub fn create_ep(&mut self) -> Result<Ep, Error> {
        self.engine().create_ep(Dialect::Extended)
    }

    /// Like [`create_ep`](Self::create_ep), for one whose address will travel in UCX's form.
    pub fn create_stock_ep(&mut self) -> Result<Ep, Error> {
        self.engine().create_ep(Dialect::Stock)
    }

    /// What the other side needs for its own [`connect_to_ep`](Self::connect_to_ep).
    pub fn ep_address(&mut self, ep: Ep) -> Result<EpAddress, Error> {
        self.engine().ep_address(ep)
    }

    /// Connects without a handshake, so sends may follow at once. The other side does the same.
    /// A stock UCX peer must have done so before anything is sent to it.
    pub fn connect_to_ep(&mut self, ep: Ep, address: &EpAddress) -> Result<(), Error> {
        self.connect_to_ep_via(ep, address, PathIndex::default())
    }

    /// Like [`connect_to_ep`](Self::connect_to_ep), over a chosen network path.
    pub fn connect_to_ep_via(
        &mut self,
        ep: Ep,
        address: &EpAddress,
        path: PathIndex,
    ) -> Result<(), Error> {
        self.engine().connect_to_ep(ep, address, path)
    }
}

/// # Sending
impl Tx<'_> {
    /// Sends a copy of `data`, which may be of any length that the peer takes.
    #[inline(always)]
    pub fn am_short(&mut self, ep: Ep, id: AmId, data: &[u8]) -> Result<(), SendError> {
        self.am_bcopy(
            ep,
            id,
            data.len(),
            #[inline(always)]
            |out| copy(data, out),
        )
    }

    /// Sends a copy of `parts`, as one message.
    #[inline]
    pub fn am_short_iov(&mut self, ep: Ep, id: AmId, parts: &[&[u8]]) -> Result<(), SendError> {
        let len = parts.iter().fold(0usize, |len, part| len.saturating_add(part.len()));
        self.am_bcopy(ep, id, len, |out| gather(parts, out))
    }

    /// Sends the `len` bytes that `pack` writes. It is called once, only if the send succeeds.
    ///
    /// It runs with the iface locked, and must write every byte: the buffer is a used one.
    #[inline(always)]
    pub fn am_bcopy(
        &mut self,
        ep: Ep,
        id: AmId,
        len: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        // Joining a run makes no new work.
        self.0.lock().send_message(ep, id, len, pack)
    }

    /// Sends `header`, which is copied, and `data`, as one message. It ends, and `data` is given
    /// back, once the peer has acknowledged it and the device has stopped reading it.
    ///
    /// On verbs, only memory from [`alloc`](Self::alloc) is sent without a copy. Unlike the
    /// copying sends, this one queues while the endpoint connects or has others under way.
    pub fn am_zcopy(
        &mut self,
        ep: Ep,
        id: AmId,
        header: &[u8],
        data: Buf,
        notify: impl Into<Notify>,
    ) -> Result<(), (SendError, Buf)> {
        if header.len() > MAX_ZCOPY_HEADER {
            return Err((SendError::TooLarge { len: header.len(), limit: MAX_ZCOPY_HEADER }, data));
        }
        let (record, len) =
            (Record::Message { id, total: (header.len() + data.len()) as u32 }, data.len());
        let transfer = Transfer {
            header: smallvec::SmallVec::from_slice(header),
            ..Transfer::new(record, Content::Buf(data), len, notify.into())
        };
        self.engine()
            .submit(ep, transfer)
            .map_err(|(error, transfer)| (error, transfer.into_buf().unwrap_or_default()))
    }

    /// Zeroed memory that the device can send from without a copy. Registering is slow, so reuse it.
    pub fn alloc(&mut self, len: usize) -> Result<Region, Error> {
        let registrar = self.engine().common.params.registrar.clone();
        Ok(Memory::new(len, registrar.as_deref())?.into())
    }

    /// Waits for all that was sent on `ep` before: until the peer's library holds it in order,
    /// and has applied its puts and atomics. Pending requests are not waited for.
    ///
    /// With [`Notify::NONE`] it can be polled until it is [`Flush::Done`].
    pub fn flush(&mut self, ep: Ep, notify: impl Into<Notify>) -> Result<Flush, SendError> {
        self.engine().flush(ep, notify.into())
    }

    /// Flushes every endpoint. Poll it, with progress calls between, until it is [`Flush::Done`].
    /// Endpoints that fail meanwhile are reported as events, and not waited for. A refused remote
    /// access shows only in its own endpoint's [`flush`](Self::flush).
    pub fn flush_all(&mut self) -> Flush {
        self.engine().flush_all()
    }

    /// Holds back later operations on `ep` until earlier gets have their data. Everything else
    /// is always applied in order.
    pub fn fence(&mut self, ep: Ep) -> Result<(), SendError> {
        self.engine().fence(ep)
    }

    /// Asks whether the peer is alive. It ends when the peer acknowledges, or the endpoint fails.
    pub fn check(&mut self, ep: Ep, notify: impl Into<Notify>) -> Result<(), SendError> {
        self.engine().check(ep, notify.into())
    }

    /// Queues a request for a turn in [`Handler::writable`](crate::Handler::writable). Endpoints
    /// take turns, one request each, and other sends on `ep` are refused until its queue is empty.
    pub fn pending_add(&mut self, ep: Ep, request: Token) -> Result<(), SendError> {
        self.engine().add_pending(ep, request)
    }

    /// Empties the pending queue of `ep`, and returns what it held, in order.
    pub fn pending_purge(&mut self, ep: Ep) -> Vec<Token> {
        self.engine().purge_pending(ep)
    }
}

/// # Receiving
impl Tx<'_> {
    /// Offers `region` for a message on `ep` that takes more than one datagram. Regions are used
    /// in order, each by the next such message that it can hold, whose
    /// [`keep`](crate::Message::keep) gives it back. Those left when the endpoint ends are dropped.
    pub fn post_buffer(&mut self, ep: Ep, region: Region) -> Result<(), (SendError, Region)> {
        self.engine().post_buffer(ep, region)
    }

    /// Stops accepting messages on `ep`, which holds its sender back. Those already accepted are
    /// still delivered. A stock peer cannot be told, and fails if this outlasts its timeout.
    pub fn pause(&mut self, ep: Ep) {
        self.engine().set_paused(ep, true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, ep: Ep) {
        self.engine().set_paused(ep, false);
    }
}

/// # Ending
impl Tx<'_> {
    /// Sends what is queued, tells the peer, and frees the endpoint. Pending requests are dropped.
    ///
    /// It ends within `deadline`: in success if the peer's handler has had every message, and
    /// otherwise with the reason why that is not known. A stock peer confirms only receipt.
    pub fn close(
        &mut self,
        ep: Ep,
        deadline: Duration,
        notify: impl Into<Notify>,
    ) -> Result<(), SendError> {
        self.engine().close(ep, deadline, notify.into())
    }

    /// Stops the endpoint: its operations end as [cancelled](crate::Failure::Cancelled), and an
    /// extended peer is reset. It is then only good for destroying.
    pub fn cancel(&mut self, ep: Ep) {
        self.engine().cancel(ep);
    }

    /// [Cancels](Self::cancel) and frees the endpoint. What was not flushed may be lost.
    pub fn destroy(&mut self, ep: Ep) {
        self.engine().destroy(ep);
    }
}

/// # Asking
impl Tx<'_> {
    /// Stores a number with `ep`.
    pub fn set_user_data(&mut self, ep: Ep, data: u64) {
        if let Some(stored) = self.engine().user_data(ep) {
            *stored = data;
        }
    }

    /// The number stored with `ep`, which starts as zero.
    pub fn user_data(&mut self, ep: Ep) -> Option<u64> {
        self.engine().user_data(ep).copied()
    }

    /// The state of `ep`, unless it is closed.
    pub fn ep_info(&mut self, ep: Ep) -> Option<EpInfo> {
        self.engine().ep_info(ep)
    }

    /// What the iface has done since it opened.
    pub fn counters(&mut self) -> Counters {
        self.engine().counters()
    }

    /// What the iface holds now.
    pub fn usage(&mut self) -> Usage {
        self.engine().usage()
    }
}
