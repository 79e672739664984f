//! The safe wrapper over [`sys`](super::sys). Each object keeps alive what it was made from.

mod device;
mod memory;
mod os;
mod queues;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, process};

pub use device::{AddressHandle, AsyncEvent, Device, DeviceList, Subject};
pub use memory::Domain;
pub use os::memlock_limit;
pub use queues::{PostError, QKEY, QueueLimits, QueuePair};

/// A verbs object that is destroyed when dropped, except in a forked child.
struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use any object, and locks what needs it.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Makes an object with a call that returns null when it fails.
    ///
    /// # Safety
    /// `create` must return null, or a new object of `device` that `destroy` destroys.
    unsafe fn new(
        create: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        device: &Arc<Device>,
    ) -> io::Result<Self> {
        Ok(Self { raw: non_null(create)?, destroy, device: device.clone() })
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.device.process != process::id() {
            return;
        }
        // SAFETY: the object is ours, and whatever was made from it has been dropped.
        if let Err(cause) = status(unsafe { (self.destroy)(self.as_ptr()) }) {
            let object = std::any::type_name::<T>();
            tracing::warn!(device = self.device.name(), object, %cause, "cannot destroy");
        }
    }
}

fn non_null<T>(create: impl FnOnce() -> *mut T) -> io::Result<NonNull<T>> {
    os::clear_errno();
    NonNull::new(create()).ok_or_else(|| match io::Error::last_os_error() {
        cause if cause.raw_os_error() == Some(0) => io::Error::other("the driver gave no reason"),
        cause => cause,
    })
}

/// Most calls return an `errno` value; some return -1 and set `errno`, and a few negate it.
fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}
