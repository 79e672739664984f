//! The parts of the engine that every endpoint works with.

use std::sync::Arc;
use std::time::Duration;

use ucs_util::{MemoryError, Pool, PoolLimits, Registrar};
use uct_core::{Buf, Failure};

use super::active::Completion;
use super::agenda::Agenda;
use super::event::{Count, Done, Event};
use super::exposed::Exposed;
use super::inbox::Delivery;
use super::intake::Intake;
use super::listeners::Listeners;
use super::outbox::Outbox;
use super::report::Counters;
use super::tally::Tallies;
use super::ticker::Ticker;
use crate::link::{Link, LinkInfo, LinkKind, Segment};
use crate::proto::congestion::Limits;
use crate::proto::hold::Hold;
use crate::proto::rtt::Timing;
use crate::settings::Settings;
use crate::wire::handshake::Offer;
use crate::wire::number::{Incarnation, Tag};

/// What is fixed when the iface opens.
pub(super) struct Params {
    pub settings: Settings,
    pub link: LinkInfo,
    pub registrar: Option<Arc<dyn Registrar>>,
    pub timing: Timing,
    pub limits: Limits,
    pub incarnation: Incarnation,
    domain: Option<usize>,
}

impl Params {
    pub fn offer(&self, tag: Tag, echo: Tag) -> Offer {
        let max_message = u32::try_from(self.settings.max_message_size).unwrap_or(u32::MAX);
        Offer { mtu: self.link.mtu, max_message, incarnation: self.incarnation, tag, echo }
    }

    /// Part of `buf`, if the link can read it where it is.
    #[inline]
    pub fn segment(&self, buf: &Buf, range: std::ops::Range<usize>) -> Option<Segment> {
        let key = self.domain.map_or(Some(Default::default()), |domain| buf.local_key(domain))?;
        Some(Segment::new(&buf[range], key))
    }
}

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
        let (info, registrar) = (link.info().clone(), link.registrar());
        let first_receives = info.rx_buffers.min(settings.rx_queue_len_init);
        let mut send_pool = Pool::new(
            PoolLimits {
                buffer_size: info.mtu.into(),
                grow: settings.tx_bufs_grow,
                max: settings.tx_max_bufs,
            },
            registrar.clone(),
        );
        // Half a megabyte, unless that would take many registrations to fill the queue.
        let automatic = ((512 << 10) / info.rx_buffer_size as usize).max(info.rx_buffers / 8);
        let grow = if settings.rx_bufs_grow == 0 { automatic } else { settings.rx_bufs_grow };
        let mut receive_pool = Pool::new(
            PoolLimits { buffer_size: info.rx_buffer_size, grow, max: settings.rx_max_bufs },
            registrar.clone(),
        );
        // Here a refusal can still be reported, with its reason.
        if registrar.is_some() {
            send_pool.reserve(settings.tx_bufs_grow)?;
            receive_pool.reserve(first_receives)?;
        }
        link.replenish(&mut receive_pool);

        let mut rng = fastrand::Rng::with_seed(seed);
        // A kernel and its scheduler lie between the two ends of a socket.
        let (jitter, budget) = match info.kind {
            LinkKind::Udp => (Duration::from_micros(100), Duration::from_micros(500)),
            LinkKind::Verbs | LinkKind::Sim => {
                (Duration::from_micros(10), Duration::from_micros(30))
            }
        };
        // On a slow link, a few datagrams take longer than that to send.
        let few_datagrams = Duration::try_from_secs_f64(8.0 * f64::from(info.mtu) / info.bandwidth);
        let budget = budget.max(few_datagrams.unwrap_or_default());
        let allowance = if settings.hold { info.burst.into() } else { u64::MAX };
        Ok(Self {
            ticker: Ticker::new(link.clock()),
            hold: Hold::new(allowance, 5 * jitter),
            intake: Intake::new(
                receive_pool,
                info.rx_capacity.min(settings.rx_queue_len_init),
                settings,
            ),
            outbox: Outbox::new(link, send_pool),
            params: Params {
                timing: Timing {
                    ack_delay: jitter,
                    jitter,
                    tick: settings.timer_tick,
                    backoff: settings.timer_backoff,
                    timeout: settings.timeout,
                },
                limits: Limits { max_window: settings.max_window - 1, budget },
                incarnation: Incarnation(rng.u32(1..)),
                domain: registrar.as_ref().map(|registrar| registrar.domain()),
                settings: settings.clone(),
                link: info,
                registrar,
            },
            agenda: Agenda::new(),
            deliveries: Vec::new(),
            async_deliveries: Vec::new(),
            async_ids: 0,
            is_late: false,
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
