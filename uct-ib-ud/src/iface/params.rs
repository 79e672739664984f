//! The settings, and what follows from them and the link.

use std::sync::Arc;
use std::time::Duration;

use ucs_util::{MemoryError, Pool, PoolLimits, Registrar};
use uct_core::Buf;

use super::peer::Peer;
use crate::link::{Link, LinkInfo, LinkKind, Segment};
use crate::proto::congestion::Limits;
use crate::proto::rtt::Timing;
use crate::settings::{Dialect, Settings};
use crate::wire::handshake::Offer;
use crate::wire::number::{Incarnation, Tag};

/// A fuzzer has few endpoints.
const LEAST_FLYING: usize = if cfg!(fuzzing) { 1 } else { 64 };

/// What is fixed when the iface opens.
pub(super) struct Params {
    pub settings: Settings,
    pub link: LinkInfo,
    pub registrar: Option<Arc<dyn Registrar>>,
    pub timing: Timing,
    pub limits: Limits,
    /// The most endpoints with datagrams in flight to one peer. Each draws an ack of its own, and
    /// has credit of its own, so a window's worth would overflow both receive queues.
    pub most_flying: u16,
    pub incarnation: Incarnation,
    domain: Option<usize>,
}

impl Params {
    pub fn new(link: &dyn Link, settings: &Settings, incarnation: Incarnation) -> Self {
        let (info, registrar) = (link.info().clone(), link.registrar());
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
        Self {
            timing: Timing {
                ack_delay: jitter,
                jitter,
                tick: settings.timer_tick,
                backoff: settings.timer_backoff,
                timeout: settings.timeout,
            },
            limits: Limits { max_window: settings.max_window - 1, budget },
            most_flying: (info.rx_capacity / 4).clamp(LEAST_FLYING, u16::MAX.into()) as u16,
            incarnation,
            domain: registrar.as_ref().map(|registrar| registrar.domain()),
            settings: settings.clone(),
            link: info,
            registrar,
        }
    }

    /// The send pool and the receive pool.
    pub fn pools(&self) -> Result<(Pool, Pool), MemoryError> {
        let (info, settings) = (&self.link, &self.settings);
        let pool = |buffer_size, grow, max| {
            Pool::new(PoolLimits { buffer_size, grow, max }, self.registrar.clone())
        };
        // Half a megabyte, unless that would take many registrations to fill the queue.
        let automatic = ((512 << 10) / info.rx_buffer_size as usize).max(info.rx_buffers / 8);
        let grow = if settings.rx_bufs_grow == 0 { automatic } else { settings.rx_bufs_grow };
        let mut send_pool = pool(info.mtu.into(), settings.tx_bufs_grow, settings.tx_max_bufs);
        let mut receive_pool = pool(info.rx_buffer_size, grow, settings.rx_max_bufs);
        // Here a refusal can still be reported, with its reason.
        if self.registrar.is_some() {
            send_pool.reserve(settings.tx_bufs_grow)?;
            receive_pool.reserve(info.rx_buffers.min(settings.rx_queue_len_init))?;
        }
        Ok((send_pool, receive_pool))
    }

    /// The lesser of both sides' limits.
    #[inline]
    pub fn max_message(&self, peer: &Peer, dialect: Dialect) -> usize {
        peer.max_message(dialect).min(self.settings.max_message_size)
    }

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
