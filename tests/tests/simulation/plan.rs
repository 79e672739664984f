//! What a seed decides before the run starts.

use std::time::Duration;

use fastrand::Rng;
use uct_ib_ud::sim::{Config, Impairments};
use uct_ib_ud::{Dialect, Settings};

/// How badly the network and the hosts behave, and so which failures are excused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Only full queues lose datagrams.
    Clear,
    /// Every kind of fault, but none that lasts long enough to excuse a timeout.
    Rough,
    /// Outages beyond the timeout, and very heavy loss.
    Storm,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub network: Config,
    pub weather: Weather,
    pub nodes: Vec<Settings>,
    pub timeout: Duration,
    pub actions: usize,
    /// Whether some endpoints may speak UCX's dialect.
    pub has_stock: bool,
    /// Whether applications close and destroy endpoints in mid-run.
    pub has_endings: bool,
    pub has_crashes: bool,
    /// Whether applications keep most messages, which drains their receive pools.
    pub has_hoarders: bool,
    /// Messages sent on one endpoint ahead of the random actions.
    pub stream: usize,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, chances: u32) -> bool {
    rng.u32(..chances) == 0
}

/// From zero to `most`, with every order of magnitude likely.
pub fn span(rng: &mut Rng, most: Duration) -> Duration {
    most.mul_f64(rng.f64()) / (1 << rng.u32(..10))
}

impl Plan {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut plan = Self {
            network: Config {
                seed: rng.u64(..),
                mtu: pick(rng, &[256, 300, 512, 1024, 4096]),
                bits_per_second: pick(rng, &[10, 100]) * 1_000_000_000,
                queue_bytes: pick(rng, &[16 << 10, 2 << 20]),
                delay: Duration::from_micros(pick(rng, &[1, 5, 40])),
            },
            weather: pick(rng, &[Weather::Clear, Weather::Rough, Weather::Rough, Weather::Storm]),
            nodes: Vec::new(),
            timeout: Duration::from_millis(pick(rng, &[40, 200])),
            actions: pick(rng, &[10, 30, 100, 250]),
            has_stock: one_in(rng, 3),
            has_endings: !one_in(rng, 3),
            has_crashes: one_in(rng, 3),
            has_hoarders: one_in(rng, 4),
            stream: 0,
        };
        plan.nodes = (0..pick(rng, &[2, 2, 3, 5])).map(|_| plan.settings(rng)).collect();
        plan
    }

    /// More datagrams on one connection than a stock PSN or an extended serial can count.
    pub fn long_stream(seed: u64, dialect: Dialect) -> Self {
        let mut plan = Self::random(seed);
        plan.nodes.truncate(2);
        for settings in &mut plan.nodes {
            (settings.dialect, settings.pack) = (dialect, false);
            settings.seg_size = plan.network.mtu.into();
        }
        (plan.weather, plan.has_stock, plan.stream) =
            (Weather::Rough, dialect == Dialect::Stock, 70_000);
        for settings in &mut plan.nodes {
            settings.linger_timeout = Settings::default().linger_timeout;
        }
        plan
    }

    fn settings(&self, rng: &mut Rng) -> Settings {
        let (mut settings, mtu) = (Settings::default(), usize::from(self.network.mtu));
        if self.has_stock {
            // Stock peers agree on no MTU, and only lingering keeps an id from an old peer.
            settings.dialect = pick(rng, &[Dialect::Stock, Dialect::Extended]);
        } else {
            settings.seg_size = pick(rng, &[mtu, mtu, 256]);
            settings.linger_timeout = self.timeout * pick(rng, &[0, 1, 100]);
        }
        settings.timeout = self.timeout;
        settings.timer_tick = self.timeout / pick(rng, &[40, 200]);
        settings.timer_backoff = pick(rng, &[1.3, 2.0, 8.0]);
        settings.min_poke_time = self.timeout / 8;
        settings.keepalive_interval = one_in(rng, 4).then_some(self.timeout / 2);
        settings.max_window = pick(rng, &[2, 3, 9, 65, 1025, 1025]);
        (settings.hold, settings.pack) = (!one_in(rng, 4), !one_in(rng, 4));
        settings.max_message_size = pick(rng, &[2 * mtu, 16 * mtu]);
        settings.max_num_eps = pick(rng, &[6, 1000, 1000, 1000]);
        settings.max_half_open = pick(rng, &[1, 1000, 1000]);
        settings.max_reassembly = pick(rng, &[0, 4 * mtu, 1 << 20]);
        settings.max_reorder = pick(rng, &[0, 4 * mtu, 1 << 20, 1 << 20]);
        settings.max_deferred = pick(rng, &[1, 4 * mtu, 1 << 20]);
        settings.max_kept = pick(rng, &[1, 4 * mtu, 1 << 20]);
        settings.max_replies = pick(rng, &[1, 1000]);
        settings.tx_queue_len = pick(rng, &[8, 256]);
        settings.rx_queue_len = pick(rng, &[8, 32, 4096]);
        settings.rx_queue_len_init = pick(rng, &[1, 128]);
        settings.rx_max_poll = pick(rng, &[1, 16]);
        settings.tx_max_bufs = pick(rng, &[16, 64, 4096]);
        settings.rx_max_bufs = pick(rng, &[16, 64, 4096]);
        if self.has_hoarders {
            (settings.max_kept, settings.rx_max_bufs) = (1 << 20, 16);
        }
        (settings.tx_bufs_grow, settings.rx_bufs_grow) = (16, 16);
        settings
    }

    pub fn impairments(&self, rng: &mut Rng) -> Impairments {
        let (scale, max_long_delay) = match self.weather {
            Weather::Clear => return Impairments::default(),
            Weather::Rough => (1.0, self.timeout / 8),
            Weather::Storm => (6.0, self.timeout * 2),
        };
        let mut chance = |most: f64| pick(rng, &[0.0, 0.1, 1.0]) * most * scale;
        Impairments {
            loss: chance(0.08),
            burst: chance(0.01),
            max_burst: 4 * scale as u32,
            duplicate: chance(0.1),
            reorder: chance(0.15),
            max_reorder_delay: 4 * self.network.delay,
            // A stock datagram that outlives 2^15 later ones passes for a new one.
            long_delay: if self.has_stock && self.stream > 0 { 0.0 } else { chance(0.02) },
            max_long_delay,
            path_mtu: None,
        }
    }

    /// A length that every peer takes, in any dialect.
    pub fn safe_len(&self) -> usize {
        usize::from(self.network.mtu) - 8
    }
}
