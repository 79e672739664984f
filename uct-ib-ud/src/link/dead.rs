//! What is left of a link after a fatal event.

use ucs_util::{Clock, Pool};
use uct_core::Error;

use super::{Arrivals, Link, LinkInfo, Outgoing, Route, RouteId, Ticket};
use crate::wire::address::{IfaceAddress, PathIndex};

/// Stands in for a broken link, so that the real one can be dropped and its buffers returned.
pub(crate) struct DeadLink {
    info: LinkInfo,
    clock: Clock,
}

impl DeadLink {
    pub fn after(link: &dyn Link) -> Self {
        Self { info: link.info().clone(), clock: link.clock() }
    }
}

impl Link for DeadLink {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn open_route(
        &mut self,
        _: RouteId,
        _: &IfaceAddress,
        _: PathIndex,
        _: Option<&[u8]>,
    ) -> Result<Route, Error> {
        Err(Error::Device(format!("{} has failed", self.info.device)))
    }

    fn close_route(&mut self, _: RouteId) {}

    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        batch.len()
    }

    fn completed(&mut self) -> Ticket {
        Ticket(u64::MAX)
    }

    fn receive(&mut self, _: &mut Pool, _: &mut Arrivals) {}
}
