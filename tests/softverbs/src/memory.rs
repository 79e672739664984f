//! The device's access to the program's memory.

/// A registered range of the program's memory.
pub struct Region {
    start: usize,
    len: usize,
}

impl Region {
    /// # Safety
    ///
    /// The range stays mapped while the region exists. The program leaves alone the parts that it
    /// has posted, until their requests complete.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn contains(&self, address: usize, len: usize) -> bool {
        address.checked_sub(self.start).is_some_and(|at| at <= self.len && len <= self.len - at)
    }

    pub fn read(&self, address: usize, len: usize, into: &mut Vec<u8>) {
        assert!(self.contains(address, len));
        let start = std::ptr::with_exposed_provenance(address);
        // SAFETY: the bytes are inside the region, which is mapped.
        into.extend_from_slice(unsafe { std::slice::from_raw_parts(start, len) });
    }

    pub fn write(&self, address: usize, bytes: &[u8]) {
        assert!(self.contains(address, bytes.len()));
        let start = std::ptr::with_exposed_provenance_mut::<u8>(address);
        // SAFETY: the bytes are inside the region, and the program has lent them to the device.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}
