//! The memory that received bytes lie in, and how they outlast a progress call.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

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

#[derive(Debug, Default)]
struct Ledger {
    kept: AtomicUsize,
    /// Reassembly buffers that the application is done with.
    returned: Mutex<Vec<Buf>>,
}

/// Lends received bytes to the application, and counts what it has not given back.
#[derive(Clone, Debug, Default)]
pub(super) struct Keeper {
    ledger: Arc<Ledger>,
    /// Off while the receive pool is short, which kept buffers must not starve.
    pub may_share: bool,
}

impl Keeper {
    pub fn keep(&self, backing: Backing<'_>, part: &[u8]) -> Buf {
        let buf = backing.detach(part, self.may_share);
        if matches!(backing, Backing::Posted(_)) {
            return buf;
        }
        self.ledger.kept.fetch_add(buf.len() + OVERHEAD, Ordering::Relaxed);
        Bytes::from_owner(Kept {
            buf,
            is_reusable: matches!(backing, Backing::Whole(_)),
            ledger: self.ledger.clone(),
        })
        .into()
    }

    #[inline]
    pub fn kept(&self) -> usize {
        self.ledger.kept.load(Ordering::Relaxed)
    }

    /// Moves the buffers that the application has dropped to `spares`.
    pub fn collect(&self, spares: &mut Spares) {
        if let Ok(mut returned) = self.ledger.returned.try_lock() {
            returned.drain(..).for_each(|buf| spares.recycle(buf));
        }
    }
}

struct Kept {
    buf: Buf,
    is_reusable: bool,
    ledger: Arc<Ledger>,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.buf
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.ledger.kept.fetch_sub(self.buf.len() + OVERHEAD, Ordering::Relaxed);
        if self.is_reusable
            && let Ok(mut returned) = self.ledger.returned.try_lock()
            && returned.len() < Spares::SEARCH
            && returned.iter().chain([&self.buf]).map(|buf| buf.len()).sum::<usize>()
                <= Spares::MOST_BYTES
        {
            returned.push(std::mem::take(&mut self.buf));
        }
    }
}

/// Buffers for large messages, reused because fresh pages cost more than the copy into them.
#[derive(Debug, Default)]
pub(super) struct Spares {
    regions: VecDeque<Region>,
    /// Emptied buffers, which spare freezing an allocation.
    shells: Vec<Buf>,
    bytes: usize,
}

impl Spares {
    const MOST: usize = 1024;
    const SEARCH: usize = 64;
    const MOST_BYTES: usize = 64 << 20;

    /// A region that can hold `len` bytes, unless the system has no room for one.
    pub fn take(&mut self, len: usize) -> Option<Region> {
        let fits = |region: &Region| (len..=2 * len).contains(&region.capacity());
        if let Some(index) = self
            .regions
            .iter()
            .rev()
            .take(Self::SEARCH)
            .position(fits)
            .map(|back| self.regions.len() - 1 - back)
        {
            self.bytes -= self.regions[index].capacity();
            return self.regions.remove(index);
        }
        // The new one replaces one that no search reaches, or each miss would add to the hoard.
        if self.regions.len() > Self::SEARCH {
            self.drop_oldest();
        }
        let mut bytes = Vec::new();
        // Sizes are rounded, so that messages of mixed lengths find each other's buffers.
        bytes.try_reserve_exact(len.next_multiple_of((len.next_power_of_two() / 4).max(1))).ok()?;
        Some(bytes.into())
    }

    pub fn freeze(&mut self, region: Region) -> Buf {
        region.freeze_in(self.shells.pop().unwrap_or_default())
    }

    /// Takes back what `freeze` made, unless the application has kept it.
    pub fn recycle(&mut self, mut buf: Buf) {
        let Some(region) = buf.take_region() else { return };
        self.put(region);
        if self.shells.len() < Self::MOST {
            self.shells.push(buf);
        }
    }

    pub fn put(&mut self, region: Region) {
        self.bytes += region.capacity();
        self.regions.push_back(region);
        while self.regions.len() > Self::MOST || self.bytes > Self::MOST_BYTES {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        self.bytes -= self.regions.pop_front().map_or(0, |oldest| oldest.capacity());
    }
}
