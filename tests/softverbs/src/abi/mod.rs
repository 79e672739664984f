//! The C face of the fabric. Each function has the contract of its libibverbs namesake, which is
//! what "the contract" means in the safety notes.

mod data;
mod device;
mod setup;
// A link to the bindings under test: unlike `#[path]`, it survives packaging.
#[allow(dead_code, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys;

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};

use rustix::io::{Errno, Result};

use crate::control::Kind;
use crate::fabric::Fabric;
use crate::objects::Id;

/// How many destroyed structures keep their address, so that a stale pointer is recognised.
const QUARANTINE: usize = 64;

/// A structure that the program holds a pointer to.
struct Lent(*mut dyn Any);

// SAFETY: these are plain C structures, which belong to no thread.
unsafe impl Send for Lent {}

impl Lent {
    fn new<T: Any>(value: T) -> (Self, *mut T) {
        let pointer = Box::into_raw(Box::new(value));
        (Self(pointer), pointer)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and only this frees it.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

struct Host {
    fabric: Fabric,
    /// An `ibv_device` for each of the fabric's devices that has been listed.
    devices: Vec<Lent>,
    lent: BTreeMap<Id, Lent>,
    destroyed: VecDeque<Lent>,
}

static HOST: LazyLock<Mutex<Host>> = LazyLock::new(|| {
    let (devices, lent, destroyed) = Default::default();
    Mutex::new(Host { fabric: Fabric::new(), devices, lent, destroyed })
});

/// Signalled after each control request.
static CHANGED: Condvar = Condvar::new();

fn host() -> MutexGuard<'static, Host> {
    // A panic cannot leave a C function, so the lock is never poisoned.
    HOST.lock().unwrap()
}

fn id<T>(pointer: *mut T) -> Id {
    Id(pointer.expose_provenance())
}

fn pointer<T>(id: Id) -> *mut T {
    std::ptr::with_exposed_provenance_mut(id.0)
}

fn set_errno(errno: Errno) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
}

/// For calls that return the `errno` value.
fn code(result: Result<()>) -> c_int {
    result.inspect_err(|errno| set_errno(*errno)).map_or_else(Errno::raw_os_error, |()| 0)
}

/// For calls that return -1.
fn minus_one(result: Result<()>) -> c_int {
    -code(result).signum()
}

impl Host {
    /// Lends the program the structure that `make` gives for its address, or null on failure.
    fn create<T: Any + Default>(
        &mut self,
        make: impl FnOnce(&mut Fabric, Id) -> Result<T>,
    ) -> *mut T {
        let (lent, pointer) = Lent::new(T::default());
        match make(&mut self.fabric, id(pointer)) {
            Ok(value) => {
                // SAFETY: `lent` keeps the allocation, which nobody else has seen.
                unsafe { *pointer = value };
                self.lent.insert(id(pointer), lent);
                pointer
            }
            Err(errno) => {
                drop(lent);
                set_errno(errno);
                null_mut()
            }
        }
    }

    fn destroy<T>(&mut self, pointer: *mut T, kind: Kind) -> Result<()> {
        self.fabric.destroy(id(pointer), kind)?;
        self.destroyed.truncate(QUARANTINE);
        self.destroyed.push_front(self.lent.remove(&id(pointer)).expect("every object is lent"));
        Ok(())
    }
}

/// Carries out a JSON `Request`, and answers in JSON for [`softverbs_free`] to release.
#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_control(request: *const c_char) -> *mut c_char {
    // SAFETY: the caller passes a C string.
    let request = serde_json::from_slice(unsafe { CStr::from_ptr(request) }.to_bytes());
    let answer = request.map_err(|error| error.to_string()).and_then(|r| host().fabric.control(r));
    CHANGED.notify_all();
    let answer = serde_json::to_vec(&answer).expect("a report is plain data");
    CString::new(answer).expect("JSON escapes NUL").into_raw()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn softverbs_free(answer: *mut c_char) {
    // SAFETY: the caller passes, once, what `softverbs_control` returned.
    drop(unsafe { CString::from_raw(answer) });
}
