//! Memory that a device may read and write.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::{fmt, io, process, slice};

const HUGE_PAGE: usize = 2 << 20;

/// The number by which a device knows registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalKey(pub u32);

/// Proof that memory is registered.
pub struct Registration {
    /// What the device wants to be shown with each access.
    pub key: LocalKey,
    /// The [`Registrar::domain`] in which `key` is valid.
    pub domain: usize,
    /// Ends the registration when dropped.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// A device that must be told of memory before it can use it.
pub trait Registrar: Send + Sync {
    /// Tells apart the registrars whose keys are not interchangeable.
    fn domain(&self) -> usize;

    /// Registers `memory` for local reads and writes.
    ///
    /// # Safety
    /// `memory` must stay mapped until the registration is dropped.
    unsafe fn register(&self, memory: NonNull<[u8]>) -> io::Result<Registration>;
}

/// Why [`Memory`] could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The system has no room for it.
    #[error("cannot map {0} bytes: {1}")]
    Map(usize, io::Error),
    /// The device refused it.
    #[error("cannot register {0} bytes: {1}")]
    Register(usize, io::Error),
}

/// A zeroed, page-aligned mapping of its own, which a forked child does not inherit.
///
/// Were it inherited, the parent's next write would move it to a page unknown to the device.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    registration: Option<Registration>,
    process: u32,
}

// SAFETY: `Memory` owns its mapping, as a `Box<[u8]>` owns its allocation.
unsafe impl Send for Memory {}
// SAFETY: as above; a shared reference only reads.
unsafe impl Sync for Memory {}

impl Memory {
    /// Maps `len` bytes, and registers them if there is a `registrar`.
    pub fn new(len: usize, registrar: Option<&dyn Registrar>) -> Result<Self, MemoryError> {
        let mapped = len.max(1);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), mapped, access, flags, -1, 0) };
        let start = NonNull::new(address.cast::<u8>())
            .filter(|_| address != libc::MAP_FAILED)
            .ok_or_else(|| MemoryError::Map(len, io::Error::last_os_error()))?;
        let mut memory = Self { start, len, registration: None, process: process::id() };

        // SAFETY: the range is the mapping made above, and the advice keeps its contents.
        if unsafe { libc::madvise(address, mapped, libc::MADV_DONTFORK) } != 0 {
            return Err(MemoryError::Map(len, io::Error::last_os_error()));
        }
        if len >= HUGE_PAGE {
            // SAFETY: as above. A kernel without huge pages refuses, which only costs speed.
            unsafe { libc::madvise(address, mapped, libc::MADV_HUGEPAGE) };
        }
        if let Some(registrar) = registrar {
            // SAFETY: `drop` ends the registration before it unmaps.
            let registered =
                unsafe { registrar.register(NonNull::slice_from_raw_parts(start, mapped)) };
            memory.registration = Some(registered.map_err(|e| MemoryError::Register(len, e))?);
        }
        Ok(memory)
    }

    /// The memory's registration, if it has one.
    #[inline]
    pub fn registration(&self) -> Option<&Registration> {
        self.registration.as_ref()
    }

    /// The first byte, for owners that hand out disjoint parts themselves.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let registration = self.registration.take();
        if self.process != process::id() {
            // In a forked child the registration is the parent's, and the range may be reused.
            std::mem::forget(registration);
            return;
        }
        drop(registration);
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len.max(1)) };
    }
}
