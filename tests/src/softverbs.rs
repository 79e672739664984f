//! Software verbs devices that misbehave on request.
//!
//! ```no_run
//! use ud_tests::softverbs::{DeviceSpec, Event, Fabric, Fault};
//!
//! let fabric = Fabric::new([DeviceSpec::infiniband("a", 1), DeviceSpec::infiniband("b", 2)]);
//! // Open ifaces on "a" and "b", with `fabric.library()` as their verbs library.
//! fabric.inject("a", Fault::Loss(0.1));
//! fabric.raise("b", Event::PortDown);
//! // Drop the ifaces.
//! fabric.assert_clean();
//! ```

// A link to the library's own file: unlike `#[path]`, it survives packaging.
mod control;

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, mem, process, thread};

use control::Request;
pub use control::{DeviceSpec, Dropped, Event, Fault, Gid, GidKind, Kind, Report};

/// A private copy of the library, whose device list holds only the devices added here.
///
/// Dropping it fails the test if the verbs were misused, unless [`Fabric::violations`] has taken
/// the evidence. Its methods panic on a request that makes no sense, such as an unknown device.
pub struct Fabric {
    library: PathBuf,
    control: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    free: unsafe extern "C" fn(*mut c_char),
}

/// Cargo puts the library in `deps`, beside the tests.
fn built_library() -> PathBuf {
    let program = env::current_exe().expect("the test has a path");
    let folders = program.ancestors().skip(1).take(3);
    let mut paths = folders.map(|folder| folder.join("deps/libsoftverbs.so"));
    paths.find(|path| path.exists()).expect("cargo builds libsoftverbs.so along with the tests")
}

impl Fabric {
    /// Makes a fabric of these devices.
    pub fn new(devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        static COPIES: AtomicU32 = AtomicU32::new(0);
        let copy = COPIES.fetch_add(1, Ordering::Relaxed);
        let built = built_library();
        let library = env::temp_dir().join(format!("softverbs-{}-{copy}.so", process::id()));
        // A killed process with our id may have left one.
        let _ = fs::remove_file(&library);
        // The loader gives each file its own statics.
        let mut file = fs::File::create_new(&library).expect("the temporary folder is writable");
        std::io::copy(&mut fs::File::open(built).unwrap(), &mut file).expect("there is room");
        // SAFETY: this is our own library, which exports these functions with these types. It is
        // never unloaded, so they stay valid.
        let fabric = unsafe {
            let loaded = libloading::Library::new(&library).expect("the copy loads");
            let control = *loaded.get("softverbs_control").unwrap();
            let free = *loaded.get("softverbs_free").unwrap();
            mem::forget(loaded);
            Self { library, control, free }
        };
        devices.into_iter().for_each(|device| fabric.add(device));
        fabric
    }

    /// The path to load in place of libibverbs.
    pub fn library(&self) -> &Path {
        &self.library
    }

    /// Plugs in another device.
    pub fn add(&self, device: DeviceSpec) {
        self.request(Request::Add(device));
    }

    /// Makes a device misbehave without saying so.
    pub fn inject(&self, device: &str, fault: Fault) {
        self.request(Request::Inject(device.to_owned(), fault));
    }

    /// Changes a device, and raises the asynchronous event for it.
    pub fn raise(&self, device: &str, event: Event) {
        self.request(Request::Raise(device.to_owned(), event));
    }

    /// Lets `after` calls that list, open, query, create or modify succeed, and fails the next.
    /// [`Report::failed_call`] then names it.
    pub fn fail_call(&self, after: u32, errno: i32) {
        self.request(Request::FailCall { after, errno });
    }

    /// The counts so far.
    pub fn report(&self) -> Report {
        self.request(Request::Report)
    }

    /// Takes the violations so far, for a test that means to cause them.
    pub fn violations(&self) -> Vec<String> {
        self.request(Request::TakeViolations).violations
    }

    /// Asserts that every object has been destroyed, and nothing misused.
    #[track_caller]
    pub fn assert_clean(&self) {
        let Report { violations, live, .. } = self.report();
        assert!(violations.is_empty(), "the verbs were misused: {violations:?}");
        assert!(live.is_empty(), "verbs objects leaked: {live:?}");
    }

    fn request(&self, request: Request) -> Report {
        let request = CString::new(serde_json::to_vec(&request).unwrap()).unwrap();
        // SAFETY: the library takes a C string and returns one, which is read before it is freed.
        let answer: Result<Report, String> = unsafe {
            let text = (self.control)(request.as_ptr());
            let answer = serde_json::from_slice(CStr::from_ptr(text).to_bytes());
            (self.free)(text);
            answer.expect("both sides are built from one definition")
        };
        answer.unwrap_or_else(|why| panic!("softverbs: {why}"))
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.library);
        let violations = self.violations();
        assert!(
            thread::panicking() || violations.is_empty(),
            "the verbs were misused: {violations:?}"
        );
    }
}
