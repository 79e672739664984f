//! The memory that received bytes lie in, and how they outlast a progress call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use ucs_util::Skb;
use uct_core::{Buf, Region};

/// Roughly what the allocator and the bookkeeping add to each thing that is stored.
pub(super) const OVERHEAD: usize = 128;
/// A part this much smaller than its buffer is copied, so that it cannot pin the rest.
const PIN_FACTOR: usize = 4;

/// The buffer that received bytes are part of.
#[derive(Clone, Copy, Debug)]
pub(super) enum Backing<'a> {
    Skb(&'a Skb),
    Shared(&'a Buf),
    /// Holds one message and little else.
    Whole(&'a Buf),
    /// As `Whole`, and is the application's own memory.
    Posted(&'a Buf),
}

impl<'a> Backing<'a> {
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Skb(skb) => skb,
            Self::Shared(buf) | Self::Whole(buf) | Self::Posted(buf) => buf,
        }
    }

    /// `part` of the bytes, for any length of time. Unless `may_share`, not in the pool's memory.
    pub fn detach(self, part: &[u8], may_share: bool) -> Buf {
        let whole = self.bytes();
        let start = part.as_ptr().addr() - whole.as_ptr().addr();
        let is_worth_sharing = may_share && part.len() * PIN_FACTOR >= whole.len();
        let shared = match self {
            Self::Skb(_) | Self::Shared(_) if !is_worth_sharing => return Buf::copy_from(part),
            Self::Skb(skb) => Bytes::from_owner(skb.share()).into(),
            Self::Shared(buf) | Self::Whole(buf) | Self::Posted(buf) => buf.clone(),
        };
        shared.into_slice(start..start + part.len())
    }
}

/// Lends received bytes to the application, and counts what it has not given back.
#[derive(Clone, Debug, Default)]
pub(super) struct Keeper {
    kept: Arc<AtomicUsize>,
    /// Off while the receive pool is short, which kept buffers must not starve.
    pub may_share: bool,
}

impl Keeper {
    pub fn keep(&self, backing: Backing<'_>, part: &[u8]) -> Buf {
        let buf = backing.detach(part, self.may_share);
        if matches!(backing, Backing::Posted(_)) {
            return buf;
        }
        self.kept.fetch_add(buf.len() + OVERHEAD, Ordering::Relaxed);
        Bytes::from_owner(Kept { buf, kept: self.kept.clone() }).into()
    }

    #[inline]
    pub fn kept(&self) -> usize {
        self.kept.load(Ordering::Relaxed)
    }
}

struct Kept {
    buf: Buf,
    kept: Arc<AtomicUsize>,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.buf
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.kept.fetch_sub(self.buf.len() + OVERHEAD, Ordering::Relaxed);
    }
}

/// Buffers for large messages, reused because fresh pages cost more than the copy into them.
#[derive(Debug, Default)]
pub(super) struct Spares {
    regions: Vec<Region>,
    bytes: usize,
}

impl Spares {
    const MOST: usize = 32;
    const MOST_BYTES: usize = 64 << 20;

    /// A region that can hold `len` bytes, unless the system has no room for one.
    pub fn take(&mut self, len: usize) -> Option<Region> {
        let fits = |region: &Region| (len..=2 * len).contains(&region.capacity());
        if let Some(index) = self.regions.iter().rposition(fits) {
            self.bytes -= self.regions[index].capacity();
            return Some(self.regions.remove(index));
        }
        let mut bytes = Vec::new();
        // Sizes are rounded, so that messages of mixed lengths find each other's buffers.
        bytes.try_reserve_exact(len.next_multiple_of((len.next_power_of_two() / 4).max(1))).ok()?;
        Some(bytes.into())
    }

    pub fn put(&mut self, region: Region) {
        self.bytes += region.capacity();
        self.regions.push(region);
        while self.regions.len() > Self::MOST || self.bytes > Self::MOST_BYTES {
            self.bytes -= self.regions.remove(0).capacity();
        }
    }
}
