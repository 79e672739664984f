//! Owned bytes: writable while unique, shared once frozen.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::Bytes;
use ucs_util::{LocalKey, Memory};

/// Writable memory with one owner: registered memory from an iface, or a `Vec<u8>`.
#[derive(Debug)]
pub struct Region(Storage);

#[derive(Debug)]
enum Storage {
    Heap(Vec<u8>),
    Mapped(Memory),
}

impl Region {
    /// Gives up writing, for a buffer that can be cloned, sliced and sent.
    pub fn freeze(self) -> Buf {
        Buf(Shared::Region { range: 0..self.len(), region: Arc::new(self) })
    }

    /// Like [`freeze`](Self::freeze), in the allocation that [`Buf::take_region`] left behind.
    #[doc(hidden)]
    pub fn freeze_in(self, mut shell: Buf) -> Buf {
        let Shared::Region { region, range } = &mut shell.0 else { return self.freeze() };
        let Some(region) = Arc::get_mut(region) else { return self.freeze() };
        (*range, *region) = (0..self.len(), self);
        shell
    }

    /// The bytes that the region can hold without moving.
    #[doc(hidden)]
    pub fn capacity(&self) -> usize {
        match &self.0 {
            Storage::Heap(vec) => vec.capacity(),
            Storage::Mapped(memory) => memory.len(),
        }
    }

    /// Writes `data` at `offset`, growing into spare capacity so that it is never zeroed first.
    #[doc(hidden)]
    #[inline]
    pub fn fill(&mut self, offset: usize, data: &[u8]) {
        match &mut self.0 {
            Storage::Heap(vec) if offset + data.len() > vec.len() => {
                vec.resize(offset, 0);
                vec.extend_from_slice(data);
            }
            _ => self[offset..][..data.len()].copy_from_slice(data),
        }
    }
}

impl From<Vec<u8>> for Region {
    fn from(vec: Vec<u8>) -> Self {
        Self(Storage::Heap(vec))
    }
}

impl From<Memory> for Region {
    fn from(memory: Memory) -> Self {
        Self(Storage::Mapped(memory))
    }
}

impl Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Heap(vec) => vec,
            Storage::Mapped(memory) => memory,
        }
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Heap(vec) => vec,
            Storage::Mapped(memory) => memory,
        }
    }
}

/// Immutable bytes that are cheap to clone and slice, and safe to drop on any thread.
#[derive(Clone)]
pub struct Buf(Shared);

#[derive(Clone)]
enum Shared {
    Bytes(Bytes),
    Region { region: Arc<Region>, range: Range<usize> },
}

impl Buf {
    /// A buffer that holds a copy of `data`.
    pub fn copy_from(data: &[u8]) -> Self {
        Bytes::copy_from_slice(data).into()
    }

    /// Part of the buffer, without copying.
    ///
    /// # Panics
    /// If `part` reaches outside the buffer.
    #[inline]
    pub fn slice(&self, part: Range<usize>) -> Self {
        self.clone().into_slice(part)
    }

    /// Like [`slice`](Self::slice), without touching the reference count.
    #[inline]
    pub fn into_slice(self, part: Range<usize>) -> Self {
        let len = self[part.clone()].len();
        Self(match self.0 {
            Shared::Bytes(mut bytes) => {
                bytes.truncate(part.end);
                bytes::Buf::advance(&mut bytes, part.start);
                Shared::Bytes(bytes)
            }
            Shared::Region { region, range } => {
                let start = range.start + part.start;
                Shared::Region { region, range: start..start + len }
            }
        })
    }

    /// The whole [`Region`] that this was frozen from, if no other `Buf` refers to it.
    pub fn try_into_region(self) -> Result<Region, Self> {
        match self.0 {
            Shared::Region { region, range } => {
                Arc::try_unwrap(region).map_err(|region| Self(Shared::Region { region, range }))
            }
            Shared::Bytes(_) => Err(self),
        }
    }

    /// Like [`try_into_region`](Self::try_into_region), but leaves an empty buffer to reuse.
    #[doc(hidden)]
    pub fn take_region(&mut self) -> Option<Region> {
        let Shared::Region { region, range } = &mut self.0 else { return None };
        let region = std::mem::replace(Arc::get_mut(region)?, Vec::new().into());
        *range = 0..0;
        Some(region)
    }

    /// The bytes for writing, if this was frozen from a [`Region`] and nothing else refers to it.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.0 {
            Shared::Region { region, range } => Some(&mut Arc::get_mut(region)?[range.clone()]),
            Shared::Bytes(_) => None,
        }
    }

    /// The key under which the devices of `domain` can read these bytes.
    #[doc(hidden)]
    #[inline]
    pub fn local_key(&self, domain: usize) -> Option<LocalKey> {
        let Shared::Region { region, .. } = &self.0 else { return None };
        let Storage::Mapped(memory) = &region.0 else { return None };
        memory.registration().filter(|found| found.domain == domain).map(|found| found.key)
    }
}

impl Default for Buf {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Shared::Bytes(bytes) => bytes,
            Shared::Region { region, range } => &region[range.clone()],
        }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Buf {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for Buf {}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;
        write!(f, "Buf({} bytes: \"{}\")", self.len(), self[..self.len().min(SHOWN)].escape_ascii())
    }
}

impl From<Bytes> for Buf {
    fn from(bytes: Bytes) -> Self {
        Self(Shared::Bytes(bytes))
    }
}

impl From<Vec<u8>> for Buf {
    fn from(vec: Vec<u8>) -> Self {
        Region::from(vec).freeze()
    }
}

impl From<Region> for Buf {
    fn from(region: Region) -> Self {
        region.freeze()
    }
}

impl From<Buf> for Bytes {
    fn from(buf: Buf) -> Self {
        match buf.0 {
            Shared::Bytes(bytes) => bytes,
            Shared::Region { .. } => Self::from_owner(buf),
        }
    }
}
