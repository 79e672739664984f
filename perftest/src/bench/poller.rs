//! Making progress, and waiting when there is none.

use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uct_ib_ud::{Event, Handler, Iface, Interest};

use super::meter::Meter;
use crate::error::{Error, Kind, Result};
use crate::group::Alarm;
use crate::test::Wait;

/// Empty progress calls in a row before a rank looks up. That is well over a round trip, so it
/// costs nothing while traffic flows, and lets ranks share a CPU.
const SPINS: u32 = 1024;
/// How long a sleeper leaves the other ranks' news unread.
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// One rank's side of a test.
pub trait Workload: Handler {
    /// Starts operations for as long as `meter` says, and returns when their targets have them all.
    fn drive(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()>;

    /// Follows each progress call, for what a handler cannot do: fail, retry, or watch memory.
    fn attend(&mut self, iface: &mut Iface) -> Result<()>;

    /// Checks what the peer, which says that it made `operations` in all, has left here.
    fn audit(&mut self, _iface: &mut Iface, _operations: u64) -> Result<()> {
        Ok(())
    }
}

pub struct Poller {
    pub iface: Iface,
    alarm: Alarm,
    wait: Wait,
    shares_cpu: bool,
    patience: u32,
    spins: u32,
}

impl Poller {
    pub fn new(iface: Iface, alarm: Alarm, wait: Wait, shares_cpu: bool) -> Self {
        let patience = if wait == Wait::Sleep { 1 } else { SPINS };
        Self { iface, alarm, wait, shares_cpu, patience, spins: 0 }
    }

    /// One progress call. Returns whether it has been quiet for a while.
    #[inline(always)]
    pub fn poll(&mut self, workload: &mut impl Workload) -> Result<bool> {
        let work = self.iface.progress(workload);
        workload.attend(&mut self.iface)?;
        self.spins = if work == 0 { self.spins + 1 } else { 0 };
        if self.spins < self.patience { Ok(false) } else { self.rest().map(|()| true) }
    }

    /// [`poll`](Self::poll) for the places that are not worth a copy of it.
    #[inline(never)]
    pub fn serve_once(&mut self, workload: &mut impl Workload) -> Result<()> {
        self.poll(workload).map(drop)
    }

    /// Answers peers until they pause, or the alarm is raised.
    #[inline(never)]
    pub fn serve(&mut self, workload: &mut impl Workload) -> Result<()> {
        while !self.poll(workload)? && self.alarm.get().is_none() {}
        Ok(())
    }

    #[cold]
    fn rest(&mut self) -> Result<()> {
        self.spins = 0;
        if let Some(error) = self.alarm.get() {
            return Err(error.clone());
        }
        if self.wait == Wait::Poll && self.shares_cpu {
            thread::yield_now();
        } else if self.wait == Wait::Sleep && self.iface.arm(Interest::Both).is_ok() {
            // An interrupted sleep is only a short one.
            let _ = poll(&mut [PollFd::new(&self.iface, PollFlags::IN)], Some(&LONGEST_SLEEP));
        }
        Ok(())
    }
}

/// The failure that `event` reports, if it does.
#[inline]
pub fn failure_in(event: &Event) -> Option<Error> {
    match event {
        Event::Done(done) => {
            let cause = done.result.err()?;
            Some(Kind::Peer.because(format_args!("an operation failed: {cause}")))
        }
        Event::Failed(error) => Some(Kind::Peer.because(error)),
        Event::Device(event) if event.is_fatal() => {
            Some(Kind::System.because(format_args!("the device failed: {event:?}")))
        }
        _ => None,
    }
}
