//! The parts of the engine that every endpoint works with.

use ucs_util::MemoryError;
use uct_core::Failure;

use super::active::Completion;
use super::agenda::Agenda;
use super::event::{Count, Done, Event};
use super::exposed::Exposed;
use super::inbox::Delivery;
use super::intake::Intake;
use super::listeners::Listeners;
use super::outbox::Outbox;
use super::params::Params;
use super::report::Counters;
use super::tally::Tallies;
use super::ticker::Ticker;
use crate::link::Link;

use crate::proto::hold::Hold;

use crate::settings::Settings;

use crate::wire::number::Incarnation;

pub(super) struct Common {
    /// First, so that the link is dropped before any buffer that it may be using.
    pub outbox: Outbox,
    pub intake: Intake,
    pub params: Params,
    pub ticker: Ticker,
    pub hold: Hold,
    pub agenda: Agenda,
    pub deliveries: Vec<Delivery>,
    /// Messages for the handler that the background driver may run.
    pub async_deliveries: Vec<Delivery>,
    /// One bit for each message id that goes there.
    pub async_ids: u32,
    /// Whether what is being received now had to wait for this host.
    pub is_late: bool,
    /// Whether it is a single datagram, so that an answer has no doorbell to share.
    pub is_single_arrival: bool,
    pub exposed: Exposed,
    pub tallies: Tallies,
    pub listeners: Listeners,
    pub counters: Counters,
    pub rng: fastrand::Rng,
}

impl Common {
    pub fn new(
        mut link: Box<dyn Link>,
        settings: &Settings,
        seed: u64,
    ) -> Result<Self, MemoryError> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let params = Params::new(&*link, settings, Incarnation(rng.u32(1..)));
        let (send_pool, mut receive_pool) = params.pools()?;
        link.replenish(&mut receive_pool);
        let allowance = if settings.hold { params.link.burst.into() } else { u64::MAX };
        let first_capacity = params.link.rx_capacity.min(settings.rx_queue_len_init);
        Ok(Self {
            ticker: Ticker::new(link.clock()),
            hold: Hold::new(allowance, 5 * params.timing.jitter),
            intake: Intake::new(receive_pool, first_capacity, settings),
            outbox: Outbox::new(link, send_pool),
            params,
            agenda: Agenda::new(),
            deliveries: Vec::new(),
            async_deliveries: Vec::new(),
            async_ids: 0,
            is_late: false,
            is_single_arrival: false,
            exposed: Exposed::default(),
            tallies: Tallies::default(),
            listeners: Listeners::default(),
            counters: Counters::default(),
            rng,
        })
    }

    pub fn report(&mut self, event: Event) {
        self.deliveries.push(Delivery::Event(event));
    }

    /// Delivers what must not overtake any message, also one for the asynchronous handler.
    pub fn deliver_last(&mut self, delivery: Delivery) {
        if self.intake.deferred_async > 0 {
            self.async_deliveries.push(Delivery::Forward(Box::new(delivery)));
        } else {
            self.deliveries.push(delivery);
        }
    }

    /// Reports the operations that have ended and that the link is done with.
    pub fn settle(&mut self) {
        let Self { outbox, tallies, deliveries, .. } = self;
        outbox.settle(|Completion { ep, notify, buf }, result: Result<u64, Failure>| {
            if let Some(counter) = notify.counter {
                tallies.add(
                    counter,
                    Count { succeeded: result.is_ok().into(), failed: result.is_err().into() },
                );
            }
            if let Some(token) = notify.token {
                deliveries.push(Delivery::Event(Event::Done(Done { ep, token, result, buf })));
            }
        });
    }
}
