//! Datagrams on their way into and out of a link.

use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

use ucs_util::{LocalKey, Skb};

use super::{RouteId, Source};

/// The most bytes that a link copies from an [`Outgoing`]. No link has a smaller MTU.
pub(crate) const MAX_HEADER: usize = 224;

/// Bytes that a link may read after `send` has returned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub start: NonNull<u8>,
    pub len: u32,
    pub key: LocalKey,
}

// SAFETY: a `Segment` is only an address. Whoever reads through it relies on `Link::send`'s terms.
unsafe impl Send for Segment {}

impl Segment {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, key: LocalKey(0) };

    #[inline]
    pub fn new(bytes: &[u8], key: LocalKey) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len() as u32, key }
    }

    /// # Safety
    /// The bytes that this was made from must be valid and unchanged while the slice lives.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

/// One datagram to send: a header that the link copies, then a payload that it may read late.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub(crate) struct Outgoing {
    /// First, so that a short one lies in one cache line.
    pub header: [u8; MAX_HEADER],
    pub payload: Segment,
    pub route: RouteId,
    pub header_len: u16,
    /// Wakes a UCX peer that is not polling.
    pub solicited: bool,
}

impl Outgoing {
    pub const EMPTY: Self = Self {
        payload: Segment::EMPTY,
        route: RouteId(0),
        header_len: 0,
        solicited: false,
        header: [0; MAX_HEADER],
    };

    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.header[..self.header_len.into()]
    }

    #[inline]
    pub fn len(&self) -> usize {
        usize::from(self.header_len) + self.payload.len as usize
    }
}

/// One received datagram. The first in each buffer starts on a multiple of 8 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Incoming {
    /// An index into [`Arrivals::buffers`]. Several datagrams may share a buffer.
    pub buffer: u32,
    pub offset: u32,
    pub len: u32,
    pub source: Source,
}

impl Incoming {
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// What a link has received.
#[derive(Debug, Default)]
pub(crate) struct Arrivals {
    pub buffers: Vec<Skb>,
    pub datagrams: Vec<Incoming>,
    /// Datagrams that the link refused: a wrong key or destination, or truncated.
    pub foreign: u64,
    /// How long the oldest of `datagrams` waited to be received, if the link knows.
    pub waited: Option<Duration>,
}

impl Arrivals {
    pub fn with_capacity(capacity: usize) -> Self {
        let (buffers, datagrams) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        Self { buffers, datagrams, ..Self::default() }
    }
}
