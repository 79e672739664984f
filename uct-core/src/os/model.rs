//! What loom cannot take from the kernel: time, which must repeat, and the barrier.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    // All threads of a model run on one real thread, and so share this.
    static NOW: Cell<Instant> = Cell::new(Instant::now());
}

pub(crate) fn now() -> Instant {
    NOW.get()
}

pub(crate) fn advance(by: Duration) {
    NOW.set(now() + by);
}

/// The two full fences that `membarrier(2)` promises to be equivalent to.
pub(crate) mod barrier {
    use loom::sync::atomic::{Ordering, fence};

    pub(crate) fn register() -> bool {
        true
    }

    pub(crate) fn light() {
        fence(Ordering::SeqCst);
    }

    pub(crate) fn heavy() -> bool {
        fence(Ordering::SeqCst);
        true
    }
}
