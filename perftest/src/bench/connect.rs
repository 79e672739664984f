//! The connect test: how fast endpoints are made and closed, and what they weigh.

use std::time::{Duration, Instant};

use uct_ib_ud::{Ep, Event, Failure, Handler, Iface, IfaceAddress, Message, Token, Tx};

use super::meter::Meter;
use super::poller::{Poller, Workload, failure_in};
use crate::error::{Context, Error, Kind, Result};

const CLOSE_DEADLINE: Duration = Duration::from_secs(30);

pub struct Connect {
    peer: IfaceAddress,
    eps: Vec<Ep>,
    /// Connects or closes that have not ended.
    awaited: u64,
    outstanding: u64,
    /// How much this process's resident memory grew while it connected.
    pub grown_bytes: usize,
    failure: Option<Error>,
}

impl Connect {
    pub fn new(peer: IfaceAddress, outstanding: u64) -> Self {
        Self { peer, eps: Vec::new(), awaited: 0, outstanding, grown_bytes: 0, failure: None }
    }

    /// Closes every endpoint, and says how long that took.
    pub fn close(&mut self, poller: &mut Poller) -> Result<Duration> {
        let start = Instant::now();
        while let Some(ep) = self.eps.pop() {
            poller.iface.tx().close(ep, CLOSE_DEADLINE, Token::default())?;
            self.awaited += 1;
            self.wait_for_fewer_than(self.outstanding, poller)?;
        }
        self.wait_for_fewer_than(1, poller)?;
        Ok(start.elapsed())
    }

    fn wait_for_fewer_than(&mut self, limit: u64, poller: &mut Poller) -> Result<()> {
        while self.awaited >= limit {
            poller.serve_once(self)?;
        }
        Ok(())
    }
}

fn resident_bytes() -> Result<usize> {
    let statm = std::fs::read_to_string("/proc/self/statm")
        .context(Kind::System, "cannot read /proc/self/statm")?;
    let pages = statm.split(' ').nth(1).unwrap_or_default().parse::<usize>();
    Ok(pages.context(Kind::System, "/proc/self/statm")? * rustix::param::page_size())
}

impl Handler for Connect {
    fn message(&mut self, _: &mut Tx<'_>, _: Message<'_>) {}

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match (failure_in(&event), event) {
            (_, Event::Failed(end)) if end.cause == Failure::PeerClosed => {}
            (Some(error), _) => self.failure = self.failure.take().or(Some(error)),
            (_, Event::Connected { .. } | Event::Done(_)) => self.awaited -= 1,
            _ => {}
        }
    }
}

impl Workload for Connect {
    fn drive(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()> {
        let before = resident_bytes()?;
        while let Some(group) = meter.next_group() {
            for _ in 0..group {
                self.eps.push(poller.iface.tx().connect(&self.peer)?);
                self.awaited += 1;
                self.wait_for_fewer_than(self.outstanding, poller)?;
            }
            meter.lap(group)?;
        }
        self.wait_for_fewer_than(1, poller)?;
        self.grown_bytes = resident_bytes()?.saturating_sub(before + size_of_val(&self.eps[..]));
        Ok(())
    }

    fn attend(&mut self, _: &mut Iface) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
