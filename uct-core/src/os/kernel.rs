//! Epoll, timerfd and membarrier. Every descriptor is close-on-exec.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub(crate) fn now() -> Instant {
    Instant::now()
}

/// A pair of fences that together order like two full ones.
pub(crate) mod barrier {
    use std::sync::atomic::{Ordering, compiler_fence};

    use rustix::thread::{MembarrierCommand, membarrier};

    /// Whether [`heavy`] can be used.
    pub(crate) fn register() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited)
            .inspect_err(|error| tracing::info!(%error, "no membarrier: sends will take a mutex"))
            .is_ok()
    }

    #[inline(always)]
    pub(crate) fn light() {
        compiler_fence(Ordering::SeqCst);
    }

    /// False if the kernel refused.
    pub(crate) fn heavy() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}

/// A set of descriptors, itself readable while one of them is.
#[derive(Debug)]
pub(crate) struct Poller(OwnedFd);

impl Poller {
    const BATCH: usize = 32;

    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(key), EventFlags::IN)?)
    }

    /// Adds a descriptor that is reported once, and then not until it is renewed.
    pub(crate) fn add_once(&self, fd: impl AsFd, key: u64) -> io::Result<()> {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        Ok(epoll::add(&self.0, fd, EventData::new_u64(key), once)?)
    }

    pub(crate) fn renew(&self, fd: impl AsFd, key: u64) -> io::Result<()> {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        Ok(epoll::modify(&self.0, fd, EventData::new_u64(key), once)?)
    }

    pub(crate) fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.0, fd)?)
    }

    /// Reports the keys of readable descriptors. The kernel rotates them, so none is starved.
    pub(crate) fn poll(&self, block: bool, mut ready: impl FnMut(u64)) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); Self::BATCH];
        Ok(retry_on_intr(|| {
            let (events, _) = epoll::wait(&self.0, &mut events, (!block).then_some(&ZERO))?;
            events.iter().for_each(|event| ready(event.data.u64()));
            Ok(())
        })?)
    }
}

/// A descriptor that is readable from its expiry until it is set again.
pub(crate) struct Timer(OwnedFd);

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    pub(crate) fn set(&self, after: Option<Duration>) {
        // To the kernel, zero means never.
        let after = after.map(|after| after.max(Duration::from_nanos(1)));
        let it_value = after.and_then(|after| after.try_into().ok()).unwrap_or(ZERO);
        let setting = Itimerspec { it_interval: ZERO, it_value };
        if let Err(error) = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting) {
            tracing::error!(%error, "timerfd_settime failed");
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
