//! What every endpoint costs, even while it is idle.

use uct_core::Failure;

use super::active::Active;
use super::connections::Number;
use super::event::Ep;
use super::peer::{Peer, PeerId};
use crate::settings::Dialect;
use crate::wire::extended::{self, Flags};
use crate::wire::number::{ConnSn, Credit, EpId, Incarnation, Seq, Serial, ShortSerial, Tag};
use crate::wire::record::Denial;
use crate::wire::stock;

/// What an endpoint may send before it has heard from its peer.
const FIRST_CREDIT: Credit = Credit::at_most(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Has no peer yet.
    Unconnected,
    /// Waits for a listener's door to say where its iface is.
    Resolving,
    /// Sends connect requests.
    Requesting,
    /// Made by an extended request, whose sender has yet to show that it is alive.
    Answering,
    /// A listener's side, before the client's request.
    Admitting,
    /// A listener's side, until the application accepts.
    Deciding,
    /// A client's side, until the listener accepts.
    Applying,
    Open,
    Ended(Failure),
    /// The application's handle for the endpoint `remote_id` of this iface, which a listener made.
    Alias,
}

impl State {
    /// Whether sequenced packets flow.
    #[inline]
    pub fn is_linked(self) -> bool {
        matches!(self, Self::Open | Self::Admitting | Self::Deciding | Self::Applying)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Application,
    /// Made by the peer, and freed without the application unless that adopts it.
    Peer,
    /// Closed or destroyed, and freed once the peer needs no more answers.
    Nobody,
}

/// What an extended peer is told about the end of the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Parting {
    Reset,
    /// Nothing yet: it has closed, and its last messages have not reached the handler.
    Later,
    /// That they have.
    Delivered,
}

#[derive(Debug)]
pub(super) struct Endpoint {
    pub core: EpCore,
    pub active: Option<Box<Active>>,
}

#[derive(Debug)]
pub(super) struct EpCore {
    pub handle: Ep,
    pub state: State,
    pub owner: Owner,
    pub dialect: Dialect,
    pub parting: Parting,
    pub peer: PeerId,
    /// The neighbours in the ring of the peer's endpoints.
    pub ring: [EpId; 2],
    pub remote_id: EpId,
    pub conn_sn: ConnSn,
    pub local_tag: Tag,
    pub remote_tag: Tag,
    /// While requesting, that of a request which this endpoint has answered.
    pub remote_life: Incarnation,
    /// The last datagram that the peer has acknowledged; stale while a window is attached.
    pub acked: Seq,
    /// The last datagram taken in.
    pub head: Seq,
    pub serial: Serial,
    pub echo: ShortSerial,
    pub credit: Credit,
    /// The first refusal among the peer's accesses that asked for no reply.
    pub denial: Option<Denial>,
    /// The first failure among our own operations that asked for no report.
    pub unreported: Option<Failure>,
    pub marks: Marks,
    pub user_data: u64,
}

/// Facts that are independent of [`State`] and of each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Marks(u16);

impl Marks {
    /// The peer has sent something to this very endpoint.
    pub const CONFIRMED: Self = Self(1);
    /// Counted against `max_half_open`.
    pub const HALF_OPEN: Self = Self(1 << 1);
    /// A peer may know the id and has not been told of the end, so it is not reused yet.
    pub const KNOWN: Self = Self(1 << 2);
    pub const HAS_PENDING: Self = Self(1 << 3);
    pub const PAUSED: Self = Self(1 << 4);
    /// Remote accesses were made whose failure only a flush would show.
    pub const UNSYNCED: Self = Self(1 << 5);
    /// The endpoint ended with everything acknowledged.
    pub const LOST_NOTHING: Self = Self(1 << 6);
    /// A stock peer's PSN 1 was data, and came before its connect reply.
    pub const EARLY_DATA: Self = Self(1 << 7);
    /// Its last pending request has had its turn, and may have left the send to a task that it woke.
    pub const HAD_TURN: Self = Self(1 << 8);
    /// It waits in its peer's backlog, and has asked nothing yet.
    pub const UNSTARTED: Self = Self(1 << 9);

    #[inline]
    pub fn has(self, mark: Self) -> bool {
        self.0 & mark.0 != 0
    }

    #[inline]
    pub fn set(&mut self, mark: Self, on: bool) {
        self.0 = if on { self.0 | mark.0 } else { self.0 & !mark.0 };
    }

    /// Clears `mark`, and says whether it was set.
    #[inline]
    pub fn take(&mut self, mark: Self) -> bool {
        let was_set = self.has(mark);
        self.set(mark, false);
        was_set
    }
}

impl EpCore {
    pub fn new(handle: Ep, owner: Owner, dialect: Dialect, local_tag: Tag) -> Self {
        Self {
            handle,
            state: State::Unconnected,
            owner,
            dialect,
            parting: Parting::Reset,
            peer: PeerId::NOBODY,
            ring: [handle.id; 2],
            remote_id: EpId::NONE,
            conn_sn: ConnSn::default(),
            local_tag,
            remote_tag: Tag::default(),
            remote_life: Incarnation::default(),
            acked: Seq::default(),
            head: Seq::default(),
            serial: Serial::default(),
            echo: ShortSerial::default(),
            credit: FIRST_CREDIT,
            denial: None,
            unreported: None,
            marks: Marks::default(),
            user_data: 0,
        }
    }

    pub fn number(&self) -> Number {
        (self.peer, self.conn_sn)
    }

    pub fn set_owner(&mut self, owner: Owner, peer: &mut Peer) {
        peer.unadopted -= u32::from(std::mem::replace(&mut self.owner, owner) == Owner::Peer);
    }

    #[inline]
    pub fn is_stock(&self) -> bool {
        self.dialect == Dialect::Stock
    }

    /// Whether a peer may be connected to this endpoint, which does not know that peer's tag yet.
    pub fn may_have_unseen_peer(&self) -> bool {
        !self.is_stock()
            && match self.state {
                State::Unconnected => self.marks.has(Marks::KNOWN),
                State::Requesting => self.remote_life != Incarnation::default(),
                _ => false,
            }
    }

    /// Whether it ended with a connect request sent and not answered.
    pub fn has_abandoned_request(&self) -> bool {
        matches!(self.state, State::Ended(_)) && !self.has_remote() && self.marks.has(Marks::KNOWN)
    }

    #[inline]
    pub fn has_remote(&self) -> bool {
        self.remote_id != EpId::NONE
    }

    #[inline]
    pub fn tag(&self) -> Tag {
        self.local_tag.join(self.remote_tag)
    }

    /// Whether `header` is for this endpoint, which is open and needs no special care.
    #[inline(always)]
    pub fn expects(&self, header: &extended::Header) -> bool {
        self.tag() == header.tag && self.is_established() && !self.is_stock()
    }

    #[inline(always)]
    pub fn is_established(&self) -> bool {
        self.state == State::Open && self.marks.has(Marks::CONFIRMED)
    }

    #[inline]
    pub fn extended_header(
        &self,
        kind: extended::Kind,
        flags: Flags,
        seq: Seq,
        credit: Credit,
    ) -> extended::Header {
        extended::Header {
            kind,
            flags,
            to: self.remote_id,
            credit,
            tag: self.tag(),
            seq: seq.wide(),
            ack: self.head.wide(),
            serial: self.serial.short(),
            echo: self.echo,
        }
    }

    #[inline]
    pub fn stock_header(&self, kind: stock::Kind, ack_request: bool, seq: Seq) -> stock::Header {
        stock::Header {
            to: self.remote_id,
            kind,
            ack_request,
            psn: seq.psn(),
            ack: self.head.psn(),
        }
    }
}

const _: () = assert!(size_of::<Endpoint>() <= 96, "an idle endpoint must stay small");
