//! The memory that received bytes lie in, and how they outlast a progress call.

use std::mem;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use ucs_util::Skb;
use uct_core::{Buf, Region};

/// Roughly what the allocator and the bookkeeping add to each thing that is stored.
pub(super) const OVERHEAD: usize = 128;
/// A part this much smaller than its buffer is copied, so that it cannot pin the rest.
const PIN_FACTOR: usize = 4;

#[derive(Debug)]
pub(super) enum Holder {
    Skb(Skb),
    Shared(Buf),
    /// One message, in a buffer of ours that is reused unless it is kept.
    Assembled(Region),
    /// One message, in a buffer that the application posted.
    Posted(Region),
}

impl Deref for Holder {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Skb(skb) => skb,
            other => other.uncommon_bytes(),
        }
    }
}

impl Holder {
    #[inline(never)]
    fn uncommon_bytes(&self) -> &[u8] {
        match self {
            Self::Skb(skb) => skb,
            Self::Shared(buf) => buf,
            Self::Assembled(region) | Self::Posted(region) => region,
        }
    }

    /// `range`, in memory that outlives the holder. Unless `may_share`, that is not the pool's.
    pub fn detach(&mut self, range: Range<usize>, may_share: bool) -> Buf {
        let pooled = matches!(self, Self::Skb(_) | Self::Shared(_));
        if pooled && !(may_share && range.len() * PIN_FACTOR >= self.len()) {
            return Buf::copy_from(&self[range]);
        }
        let whole = match mem::replace(self, Self::Shared(Buf::default())) {
            Self::Assembled(region) | Self::Posted(region) => {
                return region.freeze().into_slice(range);
            }
            Self::Skb(skb) => Bytes::from_owner(skb).into(),
            Self::Shared(buf) => buf,
        };
        let part = whole.slice(range);
        *self = Self::Shared(whole);
        part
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
    pub fn keep(&self, holder: &mut Holder, range: Range<usize>) -> Buf {
        let is_posted = matches!(holder, Holder::Posted(_));
        let buf = holder.detach(range, self.may_share);
        if is_posted {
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
