//! Memory that peers may access, and the checks on every access.

use std::ops::{BitOr, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use slab::Slab;
use uct_core::{Error, Region};

use super::copy::copy;
use crate::proto::atomic::{Atomic, AtomicOp, Width};
use crate::wire::record::Denial;
use crate::wire::remote_key::{Place, RemoteKey};

/// What peers may do with exposed memory. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(u8);

impl Rights {
    /// Get.
    pub const READ: Self = Self(1);
    /// Put.
    pub const WRITE: Self = Self(2);
    /// Every atomic operation, which can both read and write.
    pub const ATOMIC: Self = Self(4);
    /// All three.
    pub const ALL: Self = Self(7);
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Integers of one width that the application's threads and its peers all use atomically.
#[derive(Clone, Debug)]
pub enum AtomicRegion {
    /// For operations of [`Width::U32`].
    U32(Arc<[AtomicU32]>),
    /// For operations of [`Width::U64`].
    U64(Arc<[AtomicU64]>),
}

impl From<Arc<[AtomicU32]>> for AtomicRegion {
    fn from(cells: Arc<[AtomicU32]>) -> Self {
        Self::U32(cells)
    }
}

impl From<Arc<[AtomicU64]>> for AtomicRegion {
    fn from(cells: Arc<[AtomicU64]>) -> Self {
        Self::U64(cells)
    }
}

/// Memory under the terms of [`Tx::expose_foreign`](crate::Tx::expose_foreign).
pub(super) struct Foreign(NonNull<[u8]>);

// SAFETY: whoever exposed the memory has allowed any thread to access it.
unsafe impl Send for Foreign {}

impl Foreign {
    /// # Safety
    /// As for [`Tx::expose_foreign`](crate::Tx::expose_foreign).
    pub unsafe fn new(memory: NonNull<[u8]>) -> Self {
        Self(memory)
    }

    /// `range` has been checked against the length.
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.0.len());
        // SAFETY: the range lies within the memory.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(range.start) }, range.len())
    }
}

pub(super) enum Memory {
    Bytes(Region),
    Atomics(AtomicRegion),
    Foreign(Foreign),
}

struct Entry {
    key: RemoteKey,
    rights: Rights,
    len: usize,
    memory: Memory,
}

#[derive(Default)]
pub(super) struct Exposed(Slab<Entry>);

impl Exposed {
    pub fn insert(&mut self, memory: Memory, rights: Rights) -> Result<RemoteKey, Error> {
        let key = RemoteKey::new(self.0.vacant_key() as u32, [super::random()?, super::random()?]);
        let len = match &memory {
            Memory::Bytes(region) => region.len(),
            Memory::Atomics(AtomicRegion::U32(cells)) => size_of_val(&**cells),
            Memory::Atomics(AtomicRegion::U64(cells)) => size_of_val(&**cells),
            Memory::Foreign(foreign) => foreign.0.len(),
        };
        self.0.insert(Entry { key, rights, len, memory });
        Ok(key)
    }

    pub fn remove(&mut self, key: RemoteKey) -> Option<Memory> {
        self.0.get(key.slot()).filter(|entry| entry.key == key)?;
        Some(self.0.remove(key.slot()).memory)
    }

    pub fn region(&self, key: RemoteKey) -> Option<&Region> {
        match self.0.get(key.slot())? {
            Entry { key: found, memory: Memory::Bytes(region), .. } if *found == key => {
                Some(region)
            }
            _ => None,
        }
    }

    pub fn region_mut(&mut self, key: RemoteKey) -> Option<&mut Region> {
        match self.0.get_mut(key.slot())? {
            Entry { key: found, memory: Memory::Bytes(region), .. } if *found == key => {
                Some(region)
            }
            _ => None,
        }
    }

    /// The memory and the range of an access that is allowed.
    #[inline]
    pub fn check(
        &mut self,
        place: Place,
        len: usize,
        needed: Rights,
    ) -> Result<(&mut Memory, Range<usize>), Denial> {
        let entry = self.0.get_mut(place.key.slot()).filter(|entry| entry.key == place.key);
        let entry = entry.ok_or(Denial::BadKey)?;
        if entry.rights.0 & needed.0 == 0 {
            return Err(Denial::Rights);
        }
        let start = usize::try_from(place.offset).map_err(|_| Denial::Bounds)?;
        let end = start.checked_add(len).filter(|&end| end <= entry.len).ok_or(Denial::Bounds)?;
        Ok((&mut entry.memory, start..end))
    }

    #[inline]
    pub fn read(&mut self, place: Place, len: usize) -> Result<&[u8], Denial> {
        match self.check(place, len, Rights::READ)? {
            (Memory::Bytes(region), range) => Ok(&region[range]),
            // SAFETY: the memory is valid, and nobody writes what a peer is reading.
            (Memory::Foreign(foreign), range) => Ok(unsafe { foreign.part(range).as_ref() }),
            (Memory::Atomics(_), _) => Err(Denial::Rights),
        }
    }

    #[inline]
    pub fn write(&mut self, place: Place, data: &[u8]) -> Result<(), Denial> {
        let target = match self.check(place, data.len(), Rights::WRITE)? {
            (Memory::Bytes(region), range) => &mut region[range],
            // SAFETY: the memory is valid, and nobody else touches what a peer is writing.
            (Memory::Foreign(foreign), range) => unsafe { foreign.part(range).as_mut() },
            (Memory::Atomics(_), _) => return Err(Denial::Rights),
        };
        copy(data, target);
        Ok(())
    }

    /// Applies `atomic`, and returns what it reports.
    #[inline]
    pub fn update(&mut self, place: Place, atomic: Atomic) -> Result<u64, Denial> {
        let size = atomic.width.bytes();
        let (memory, range) = self.check(place, size, Rights::ATOMIC)?;
        let position = match memory {
            Memory::Foreign(foreign) => foreign.part(range.clone()).addr().get(),
            _ => range.start,
        };
        if position % size != 0 {
            return Err(Denial::Alignment);
        }
        let old = match (memory, atomic.width) {
            (Memory::Bytes(region), _) => update_bytes(&mut region[range], atomic),
            (Memory::Atomics(AtomicRegion::U32(cells)), Width::U32) => {
                update_32(&cells[position / size], atomic)
            }
            (Memory::Atomics(AtomicRegion::U64(cells)), Width::U64) => {
                update_64(&cells[position / size], atomic)
            }
            (Memory::Atomics(_), _) => return Err(Denial::Rights),
            (Memory::Foreign(foreign), Width::U32) => {
                // SAFETY: the cell is valid and aligned, and others access it only atomically.
                update_32(
                    unsafe { AtomicU32::from_ptr(foreign.part(range).cast().as_ptr()) },
                    atomic,
                )
            }
            (Memory::Foreign(foreign), Width::U64) => {
                // SAFETY: as above.
                update_64(
                    unsafe { AtomicU64::from_ptr(foreign.part(range).cast().as_ptr()) },
                    atomic,
                )
            }
        };
        Ok(if matches!(atomic.op, AtomicOp::Write(_)) { 0 } else { old })
    }
}

fn update_32(cell: &AtomicU32, atomic: Atomic) -> u64 {
    cell.update(Ordering::SeqCst, Ordering::SeqCst, |old| atomic.apply(old.into()) as u32).into()
}

fn update_64(cell: &AtomicU64, atomic: Atomic) -> u64 {
    cell.update(Ordering::SeqCst, Ordering::SeqCst, |old| atomic.apply(old))
}

/// Plain accesses do: the application sees these bytes only while it holds the engine's lock.
#[inline]
fn update_bytes(bytes: &mut [u8], atomic: Atomic) -> u64 {
    if let Ok(cell) = <&mut [u8; 8]>::try_from(&mut *bytes) {
        let old = u64::from_ne_bytes(*cell);
        *cell = atomic.apply(old).to_ne_bytes();
        return old;
    }
    let cell: &mut [u8; 4] = bytes.try_into().expect("the other width");
    let old = u32::from_ne_bytes(*cell).into();
    *cell = (atomic.apply(old) as u32).to_ne_bytes();
    old
}
