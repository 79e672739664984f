//! What waits for the application's handler, and the loop that hands it over.

use std::collections::VecDeque;

use super::event::{Ep, Event};
use super::handler::{Handler, Message};
use super::keep::{Holder, Keeper, OVERHEAD};
use super::tx::Tx;
use crate::wire::number::{AmId, EpId};

/// Where a run's bytes are.
#[derive(Debug)]
pub(super) enum Storage {
    /// In this one of the buffers that have just arrived.
    Arrival(u32),
    Own(Holder),
}

/// `count` messages of `len` bytes each, back to back from `offset`.
#[derive(Debug)]
pub(super) struct Run {
    pub ep: Ep,
    pub id: AmId,
    pub len: u32,
    pub count: u32,
    pub offset: u32,
    pub storage: Storage,
}

#[derive(Debug)]
pub(super) enum Delivery {
    Run(Run),
    Event(Event),
    /// Everything that this endpoint's peer sent before it closed has reached the handler.
    AllDelivered(EpId, Ep),
}

impl Delivery {
    /// Frees the delivery from the buffers that have just arrived, and says what it now costs.
    pub fn defer(&mut self, arrived: &mut [Holder], may_share: bool) -> usize {
        let Self::Run(run) = self else { return OVERHEAD };
        let len = run.len as usize * run.count as usize;
        if let Storage::Arrival(index) = run.storage {
            let start = std::mem::take(&mut run.offset) as usize;
            let bytes = arrived[index as usize].detach(start..start + len, may_share);
            run.storage = Storage::Own(Holder::Shared(bytes));
        }
        len + OVERHEAD
    }
}

/// Deliveries that have left the engine. It outlives a handler's panic, so nothing is lost to one.
#[derive(Debug)]
pub(super) struct Inbox {
    pub deliveries: VecDeque<Delivery>,
    /// The buffers that have just arrived, then those that deliveries are done with.
    pub buffers: Vec<Holder>,
    pub keeper: Keeper,
}

impl Inbox {
    pub fn new(keeper: Keeper) -> Self {
        Self { deliveries: VecDeque::new(), buffers: Vec::new(), keeper }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.deliveries.is_empty() && self.buffers.is_empty()
    }

    /// Hands everything to `handler`, and returns how many calls that took.
    #[inline]
    pub fn dispatch<H: Handler + ?Sized>(&mut self, tx: &mut Tx<'_>, handler: &mut H) -> usize {
        let mut calls = 0;
        while let Some(next) = self.deliveries.front_mut() {
            if let Delivery::Run(run) = next {
                calls += run.count as usize;
                let (ep, id, len, keeper) = (run.ep, run.id, run.len, &self.keeper);
                let holder = match &mut run.storage {
                    Storage::Arrival(index) => &mut self.buffers[*index as usize],
                    Storage::Own(holder) => holder,
                };
                while run.count > 0 {
                    let start = run.offset as usize;
                    (run.count, run.offset) = (run.count - 1, run.offset.wrapping_add(len));
                    handler.message(
                        tx,
                        Message { ep, id, holder, range: start..start + len as usize, keeper },
                    );
                }
            }
            match self.deliveries.pop_front() {
                Some(Delivery::Run(Run {
                    storage: Storage::Own(holder @ Holder::Assembled(_)),
                    ..
                })) => {
                    self.buffers.push(holder);
                }
                Some(Delivery::Event(event)) => {
                    calls += 1;
                    handler.event(tx, event);
                }
                Some(Delivery::AllDelivered(id, ep)) => tx.engine().confirm_delivery(id, ep),
                Some(Delivery::Run(_)) | None => {}
            }
        }
        calls
    }
}
