//! The state that an endpoint has only while it is busy.

use std::collections::VecDeque;

use ucs_util::Time;
use uct_core::{Buf, Failure, Region};

use super::event::{Ep, Notify};
use super::job::Job;
use super::packer::{Body, Packer};
use crate::proto::reorder::Reorder;
use crate::proto::watchdog::Watchdog;
use crate::proto::window::SendWindow;
use crate::wire::handshake::Offer;
use crate::wire::number::{AmId, EpId, Seq, Serial};
use crate::wire::record::{Denial, Record};
use crate::wire::remote_key::Place;

/// An operation whose end is still to be reported.
#[derive(Debug)]
pub(super) struct Completion {
    pub ep: Ep,
    pub notify: Notify,
    /// Keeps alive the bytes that datagrams point into.
    pub buf: Option<Buf>,
}

/// An operation that the peer will answer.
#[derive(Debug)]
pub(super) struct Awaited {
    /// Its last datagram.
    pub seq: Seq,
    pub completion: Completion,
    /// A flush, which also reports the failures that were kept for it.
    pub is_flush: bool,
    /// Where a get's data goes.
    pub into: Option<Region>,
}

/// Where the bytes of a transfer go.
#[derive(Debug)]
pub(super) enum Target {
    Message {
        id: AmId,
        region: Region,
        is_posted: bool,
    },
    Put {
        place: Place,
        reply: bool,
        outcome: Result<(), Denial>,
    },
    /// The buffer of the oldest [`Awaited`].
    Fetched,
    /// A request, accept or reject record, and its private data.
    Greeting(Box<(Record, Vec<u8>)>),
}

/// A transfer that has begun to arrive.
#[derive(Debug)]
pub(super) struct Assembly {
    pub target: Target,
    pub filled: usize,
    pub total: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AckOwed {
    #[default]
    No,
    /// When the ack delay is over, unless data carries it first.
    Soon,
    /// By the end of this progress call.
    Now,
    /// As `Now`, and a stock peer must be told of a gap.
    Nak,
}

/// The transmission whose round trip is being measured.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timed {
    pub serial: Serial,
    pub seq: Seq,
    pub sent: Time,
}

/// The endpoint whose extended request was answered last. It has yet to show that it is alive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub ep: EpId,
    pub offer: Offer,
}

/// A close that is under way.
#[derive(Debug)]
pub(super) struct Closing {
    pub deadline: Time,
    pub notify: Notify,
}

/// Which of the agenda's lists the endpoint is on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Listed {
    pub ready: bool,
    pub at_peer: bool,
    pub resend: bool,
    pub stalled: bool,
    pub rationed: bool,
    pub lazy_ack: bool,
    pub busy: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Alarm {
    /// Unset, or set far ahead: new data needs a new one.
    #[default]
    Far,
    /// To be set when the clock is next read.
    Wanted,
    /// Within a round trip or so.
    Near,
}

/// Plain values, which start afresh each time the block is attached.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Status {
    pub listed: Listed,
    pub ack: AckOwed,
    pub saw_duplicate: bool,
    /// Counted among the senders that share the receive queue.
    pub is_receiving: bool,
    /// How many of the peer's endpoints had joined them when this endpoint last looked.
    pub senders_seen: u8,
    /// A record was refused for want of memory, so the peer is told that we are busy.
    pub is_stuck: bool,
    /// Where in the next datagram that record is.
    pub resume_at: u16,
    /// Something could not be sent, and is sent as soon as it can be.
    pub is_blocked: bool,
    pub handshake_due: bool,
    /// Datagrams sent since the last that asked for an ack.
    pub unasked: u32,
    /// Datagrams that count against the peer's congestion window.
    pub charged: u32,
    pub has_resent: bool,
    pub timed: Option<Timed>,
    /// The first probe after a silence. Once it is echoed, all before it has arrived or is lost.
    pub probe: Option<Serial>,
    /// What is still in flight from before this transmission is lost when the reorder timer ends.
    pub suspects: Option<Serial>,
    /// Where a stock endpoint last went back to, since a gap draws many NAKs.
    pub went_back: Option<Seq>,
    pub watchdog: Watchdog,
    pub alarm: Alarm,
    pub alarm_at: Time,
    /// Whether a packet came or went since the alarm last rang.
    pub was_used: bool,
    /// The endpoint's place in the engine's list of active ones.
    pub position: u32,
}

#[derive(Debug, Default)]
pub(super) struct Active {
    pub packer: Packer,
    pub status: Status,
    pub window: SendWindow<Body>,
    /// Operations that end when their last datagram is acknowledged.
    pub unacked: VecDeque<(Seq, Completion, Result<u64, Failure>)>,
    /// The application's operations that are not all in datagrams yet.
    pub jobs: VecDeque<Job>,
    /// Answers to the peer. They pass `jobs`, which may be waiting for the peer's answers.
    pub replies: VecDeque<Job>,
    pub awaited: VecDeque<Awaited>,
    pub reorder: Reorder<Buf>,
    pub assembly: Option<Assembly>,
    pub posted: VecDeque<Region>,
    pub caller: Option<Caller>,
    pub closing: Option<Closing>,
}

impl Active {
    /// Whether the peer has everything that was sent, and has answered it.
    pub fn is_flushed(&self) -> bool {
        self.window.is_empty()
            && !self.packer.is_open()
            && self.jobs.is_empty()
            && self.awaited.is_empty()
    }

    /// Whether nothing can go on without a packet from the peer.
    pub fn depends_on_peer(&self) -> bool {
        // What still waits for its turn has asked nothing yet, and a crowd of those must not probe.
        let has_asked = if self.status.listed.at_peer {
            self.awaited.front().is_some_and(|awaited| awaited.seq <= self.window.last())
        } else {
            !self.awaited.is_empty() || self.closing.is_some()
        };
        has_asked
            || !self.window.is_empty()
            || !self.reorder.is_empty()
            || self.assembly.is_some()
            || self.status.is_stuck
    }

    pub fn longest_queue(&self) -> usize {
        let queues = [
            self.unacked.capacity(),
            self.jobs.capacity(),
            self.replies.capacity(),
            self.awaited.capacity(),
        ];
        queues.into_iter().fold(self.window.capacity(), usize::max)
    }

    pub fn is_idle(&self) -> bool {
        self.is_flushed()
            && !self.depends_on_peer()
            && self.closing.is_none()
            && self.replies.is_empty()
            && self.posted.is_empty()
            && self.status.ack == AckOwed::No
            && self.status.resume_at == 0
            && !self.status.listed.ready
            && !self.status.listed.stalled
            && !self.status.listed.rationed
    }
}
