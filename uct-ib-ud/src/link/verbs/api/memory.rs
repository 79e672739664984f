//! Memory registration.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ucs_util::{LocalKey, Registrar, Registration};

use super::{Device, Owned, memlock_limit};
use crate::link::verbs::sys::{ibv_access_flags, ibv_mr};

/// Registers memory in a device's one protection domain.
pub struct Domain(pub Arc<Device>);

struct MemoryRegion {
    raw: Owned<ibv_mr>,
    len: usize,
}

impl Registrar for Domain {
    fn domain(&self) -> usize {
        self.0.pd.addr().get()
    }

    unsafe fn register(&self, memory: NonNull<[u8]>) -> io::Result<Registration> {
        let (device, len) = (&self.0, memory.len());
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0.cast_signed();
        // SAFETY: the caller keeps `memory` mapped for as long as the region lives.
        let raw = unsafe {
            let start = memory.as_ptr().cast();
            let create = || (device.library.ibv_reg_mr)(device.pd.as_ptr(), start, len, access);
            Owned::new(create, device.library.ibv_dereg_mr, device)
        };
        let raw = raw.map_err(|cause| {
            let cause = blame_memlock(cause, len + device.registered.load(Relaxed));
            io::Error::new(cause.kind(), device.failed("ibv_reg_mr", cause))
        })?;
        device.registered.fetch_add(len, Relaxed);
        // SAFETY: the region is live, and its key never changes.
        let key = LocalKey(unsafe { (*raw.as_ptr()).lkey });
        Ok(Registration { key, domain: self.domain(), guard: Box::new(MemoryRegion { raw, len }) })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.raw.device.registered.fetch_sub(self.len, Relaxed);
    }
}

/// Adds the likely reason to the errors with which the kernel refuses to pin pages.
pub(super) fn blame_memlock(cause: io::Error, needed: usize) -> io::Error {
    if !matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) {
        return cause;
    }
    let limit = match memlock_limit() {
        Some(allowed) => format!("allows {allowed}: raise it with `ulimit -l`"),
        None => "is unlimited".into(),
    };
    let message = format!("{cause}; at least {needed} bytes must be locked, and memlock {limit}");
    io::Error::new(cause.kind(), message)
}
