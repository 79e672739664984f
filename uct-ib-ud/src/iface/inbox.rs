//! What waits for the application's handler, and the loop that hands it over.

use std::mem;

use ucs_util::Skb;
use uct_core::Buf;

use super::event::{Ep, Event};
use super::handler::{Handler, Message};
use super::keep::{Backing, Keeper, OVERHEAD};
use super::tx::Tx;
use crate::link::Arrivals;
use crate::wire::number::{AmId, EpId};

/// Where a run's bytes are.
#[derive(Debug)]
pub(super) enum Storage {
    /// In this one of the buffers that have just arrived.
    Arrival(u32),
    Shared(Buf),
    /// One message, in a buffer of ours that is reused unless it is kept.
    Assembled(Buf),
    /// One message, in a buffer that the application posted.
    Posted(Buf),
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
    /// Goes on to the ordinary handler, once the asynchronous one has got this far.
    Forward(Box<Delivery>),
    Made,
}

impl Delivery {
    /// Frees the delivery from the buffers that have just arrived, and says what it now costs.
    pub fn set_aside(&mut self, arrived: &[Skb], may_share: bool) -> usize {
        let Self::Run(run) = self else { return OVERHEAD };
        let len = run.len as usize * run.count as usize;
        if let Storage::Arrival(index) = run.storage {
            let (skb, start) = (&arrived[index as usize], mem::take(&mut run.offset) as usize);
            run.storage =
                Storage::Shared(Backing::Skb(skb).detach(&skb[start..][..len], may_share));
        }
        len + OVERHEAD
    }
}

/// What has left the engine for a handler. It outlives the handler's panic, so nothing is lost.
#[derive(Debug)]
pub(super) struct Inbox {
    pub arrivals: Arrivals,
    pub deliveries: Vec<Delivery>,
    made: usize,
    /// Buffers of large messages that were delivered.
    pub spent: Vec<Buf>,
    pub keeper: Keeper,
    /// Whether a progress call has yet to finish. Between calls, it was put off or it panicked.
    pub is_open: bool,
    /// Whether the call that was put off had read the clock.
    pub has_ticked: bool,
}

impl Inbox {
    pub fn new(keeper: Keeper) -> Self {
        let arrivals = Arrivals::with_capacity(64);
        Self {
            arrivals,
            deliveries: Vec::new(),
            made: 0,
            spent: Vec::new(),
            keeper,
            is_open: false,
            has_ticked: false,
        }
    }

    /// Hands everything to `handler`, and returns how many calls that took.
    #[inline]
    pub fn dispatch<H: Handler + ?Sized>(&mut self, tx: &mut Tx<'_>, handler: &mut H) -> usize {
        let mut calls = 0;
        while let Some(next) = self.deliveries.get_mut(self.made) {
            if let Delivery::Run(run) = next {
                calls += run.count as usize;
                let (ep, id, len, keeper) = (run.ep, run.id, run.len, &self.keeper);
                let backing = match &run.storage {
                    Storage::Arrival(index) => {
                        Backing::Skb(&self.arrivals.buffers[*index as usize])
                    }
                    Storage::Shared(buf) => Backing::Shared(buf),
                    Storage::Assembled(buf) => Backing::Whole(buf),
                    Storage::Posted(buf) => Backing::Posted(buf),
                };
                let mut rest = &backing.bytes()[run.offset as usize..];
                if handler.take_run(
                    tx,
                    ep,
                    id,
                    run.count,
                    &rest[..len as usize * run.count as usize],
                ) {
                    run.count = 0;
                }
                for left in (0..run.count).rev() {
                    let data;
                    (data, rest) = rest.split_at(len as usize);
                    (run.count, run.offset) = (left, run.offset.wrapping_add(len));
                    handler.message(tx, Message { ep, id, data, backing, keeper });
                }
                if matches!(run.storage, Storage::Arrival(_)) {
                    self.made += 1;
                    continue;
                }
            }
            self.made += 1;
            match mem::replace(next, Delivery::Made) {
                Delivery::Run(Run { storage: Storage::Assembled(buf), .. }) => self.spent.push(buf),
                Delivery::Event(event) => {
                    calls += 1;
                    handler.event(tx, event);
                }
                Delivery::AllDelivered(id, ep) => tx.engine().confirm_delivery(id, ep),
                Delivery::Forward(delivery) => tx.engine().common.deliveries.push(*delivery),
                Delivery::Run(_) | Delivery::Made => {}
            }
        }
        // What is left owns nothing.
        self.deliveries.drain(..).for_each(mem::forget);
        self.made = 0;
        calls
    }
}
