//! Operations that wait for their turn, or take many datagrams.

use smallvec::SmallVec;
use uct_core::{Buf, Region};

use super::event::Notify;
use crate::proto::atomic::{Atomic, AtomicOp, Width};
use crate::wire::number::AmId;
use crate::wire::record::Record;
use crate::wire::remote_key::Place;

/// An operation that owns all it needs, so that it can be [deferred](crate::Tx::defer).
#[derive(Debug)]
#[non_exhaustive]
pub enum Operation {
    /// An active message.
    Send(AmId, Buf),
    /// A write to the peer's memory.
    Put(Place, Buf),
    /// A read of the peer's memory that fills the region.
    Get(Place, Region),
    /// An atomic operation on the peer's memory.
    Atomic(Place, Width, AtomicOp),
}

/// Where a transfer's bytes come from.
#[derive(Debug)]
pub(super) enum Content {
    None,
    Buf(Buf),
    /// A copy in a spare buffer.
    Staged(Region),
    /// Our exposed memory, read as the datagrams are made.
    Exposed(Place),
    /// Nothing is sent: the answer goes here.
    Destination(Region),
}

/// One record, and as many `More` records as its data needs.
#[derive(Debug)]
pub(super) struct Transfer {
    pub record: Record,
    /// Goes ahead of the content.
    pub header: SmallVec<[u8; 16]>,
    pub content: Content,
    /// Bytes of content.
    pub len: usize,
    /// How many of them are in datagrams, once the first record is.
    pub sent: Option<usize>,
    pub notify: Notify,
}

#[derive(Debug)]
pub(super) enum Job {
    Transfer(Transfer),
    Flush(Notify),
    /// Holds back later jobs until earlier ones are answered.
    Fence,
}

impl Transfer {
    pub fn new(record: Record, content: Content, len: usize, notify: Notify) -> Self {
        Self { record, header: SmallVec::new(), content, len, sent: None, notify }
    }

    pub fn bare(record: Record, notify: Notify) -> Self {
        Self::new(record, Content::None, 0, notify)
    }

    /// A record with a copy of a few bytes.
    pub fn greeting(record: Record, data: &[u8]) -> Self {
        Self::new(record, Content::Buf(Buf::copy_from(data)), data.len(), Notify::NONE)
    }

    /// Lengths beyond 32 bits are cut here, and refused before anything is sent.
    pub fn from_operation(operation: Operation, notify: Notify) -> Self {
        let reply = notify.is_wanted();
        let (record, len, content) = match operation {
            Operation::Send(id, buf) => {
                (Record::Message { id, total: buf.len() as u32 }, buf.len(), Content::Buf(buf))
            }
            Operation::Put(place, buf) => (
                Record::Put { place, total: buf.len() as u32, reply },
                buf.len(),
                Content::Buf(buf),
            ),
            Operation::Get(place, into) => {
                (Record::Get { place, len: into.len() as u32 }, 0, Content::Destination(into))
            }
            Operation::Atomic(place, width, op) => {
                (Record::Atomic { place, atomic: Atomic { op, width }, reply }, 0, Content::None)
            }
        };
        Self::new(record, content, len, notify)
    }

    /// What counts against the message limit.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Destination(into) => into.len(),
            _ => self.header.len() + self.len,
        }
    }

    /// The buffer that the application gave, if any.
    pub fn into_buf(self) -> Option<Buf> {
        match self.content {
            Content::Buf(buf) => Some(buf),
            Content::Destination(region) => Some(region.freeze()),
            Content::None | Content::Staged(_) | Content::Exposed(_) => None,
        }
    }
}
