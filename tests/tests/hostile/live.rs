//! Two live ifaces whose traffic is forged, damaged and replayed, as a script of bytes directs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use uct_ib_ud::sim::{Config, Network, NodeId, Verdict};
use uct_ib_ud::{
    AmId, AtomicOp, Buf, Dialect, Ep, Event, Handler, Iface, Interest, Listen, Message, RemoteKey,
    Rights, ServiceId, Settings, Token, Tx, Usage, Width,
};

const MTU: usize = 512;
const SERVICE: ServiceId = ServiceId(1);
const TIMEOUT: Duration = Duration::from_millis(4);
const MAX_STEPS: usize = 200;
/// The extended header, and where its sequence number lies.
const HEADER_LEN: usize = 24;
const SEQ_AT: usize = 12;

/// Reads as zeros after its end.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit.max(1)
    }

    fn bytes(&mut self) -> &[u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}

/// A change to a genuine datagram, which leaves the rest of it, and so its tag, intact.
enum Damage {
    Add {
        at: usize,
        amount: u8,
    },
    Resize(usize),
    Body(Vec<u8>),
    /// Makes it pass for a later one.
    Renumber(u8),
}

impl Damage {
    fn read(script: &mut Script<'_>) -> Self {
        match script.below(6) {
            0 => Self::Resize(2 * script.below(256)),
            1 => Self::Body(script.bytes().to_vec()),
            2 => Self::Renumber(script.byte() % 8),
            _ => Self::Add { at: script.below(96), amount: script.byte() },
        }
    }

    fn apply(&self, datagram: &mut Vec<u8>) {
        match *self {
            Self::Add { at, amount } => {
                let at = at % datagram.len().max(1);
                if let Some(byte) = datagram.get_mut(at) {
                    *byte = byte.wrapping_add(amount);
                }
            }
            Self::Resize(len) => datagram.resize(len, 0),
            Self::Body(ref body) => {
                datagram.truncate(HEADER_LEN);
                datagram.extend(body);
            }
            Self::Renumber(step) => Self::Add { at: SEQ_AT, amount: step }.apply(datagram),
        }
    }
}

#[derive(Default)]
struct Tap {
    seen: Vec<(NodeId, NodeId, Vec<u8>)>,
    damage: Vec<Damage>,
    losses: usize,
}

#[derive(Default)]
struct App {
    eps: Vec<Ep>,
    kept: Vec<Buf>,
    /// Operations that are still to end.
    open: Vec<Token>,
    tokens: u64,
}

impl Handler for App {
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        assert!(message.data().len() <= settings(0).max_message_size);
        if !self.eps.contains(&message.ep()) {
            self.eps.push(message.ep());
        }
        match message.id().get() {
            1 => drop(tx.am_short(message.ep(), AmId::new(0), message.data())),
            2 => self.kept.push(message.keep()),
            _ => {}
        }
    }

    fn event(&mut self, tx: &mut Tx<'_>, event: Event) {
        match event {
            Event::Request(request) => self.eps.extend(tx.accept(&request, b"welcome")),
            Event::Done(done) => {
                let place = self.open.iter().position(|&token| token == done.token);
                self.open.swap_remove(place.expect("an operation ends once"));
            }
            _ => {}
        }
    }
}

struct Host {
    node: NodeId,
    iface: Iface,
    app: App,
    key: RemoteKey,
}

fn settings(flavour: u8) -> Settings {
    let mut settings = Settings::default();
    settings.dialect = if flavour & 3 == 3 { Dialect::Stock } else { Dialect::Extended };
    (settings.timeout, settings.linger_timeout) = (TIMEOUT, TIMEOUT);
    (settings.timer_tick, settings.min_poke_time) = (TIMEOUT / 8, TIMEOUT / 8);
    (settings.tx_bufs_grow, settings.rx_bufs_grow) = (16, 16);
    (settings.tx_max_bufs, settings.rx_max_bufs) = (32, 64);
    (settings.max_num_eps, settings.max_half_open) = (16, 4);
    (settings.max_message_size, settings.max_reassembly) = (4096, 4096);
    (settings.max_reorder, settings.max_deferred, settings.max_kept) = (4096, 4096, 4096);
    settings
}

impl Host {
    fn open(network: &Network, flavour: u8) -> Self {
        let node = network.add_node();
        let mut iface = Iface::open_simulated(network, node, &settings(flavour)).unwrap();
        let key = iface.tx().expose(vec![0; 2048], Rights::ALL).unwrap();
        let listening = iface.tx().listen(SERVICE, Listen::default());
        assert_eq!(listening.is_ok(), iface.capabilities().extended);
        Self { node, iface, app: App::default(), key }
    }

    /// Any call may be refused: the connection may be in any state.
    fn operate(&mut self, script: &mut Script<'_>, (peer, key): (NodeId, RemoteKey)) {
        let (mut tx, app) = (self.iface.tx(), &mut self.app);
        let (kind, len) = (script.below(16), script.below(256).pow(2) / 32);
        let Some(&ep) = app.eps.iter().nth_back(script.below(app.eps.len())).filter(|_| kind > 1)
        else {
            return app.eps.extend(match kind {
                0 => tx.connect_service(peer.address(), SERVICE, &[7; 256][..len % 257]),
                _ => tx.connect(&peer.address()),
            });
        };
        app.tokens += 1;
        let (token, id, data) = (Token(app.tokens), AmId::new(len as u8 % 3), vec![0x5a; len]);
        let place = key.at(len as u64 & !7);
        let mut has_started = false;
        match kind {
            2 | 3 => drop(tx.am_short(ep, id, &data)),
            4 => has_started = tx.am_zcopy(ep, id, b"header", data.into(), token).is_ok(),
            5 => has_started = tx.put_short(ep, place, &data, token).is_ok(),
            6 => has_started = tx.get(ep, place, data.into(), token).is_ok(),
            7 => has_started = tx.atomic(ep, place, Width::U64, AtomicOp::Add(1), token).is_ok(),
            8 => has_started = tx.flush(ep, token) == Ok(uct_ib_ud::Flush::InProgress),
            9 => has_started = tx.close(ep, TIMEOUT, token).is_ok(),
            10 => tx.destroy(ep),
            11 => tx.pause(ep),
            12 => tx.resume(ep),
            13 => drop(tx.post_buffer(ep, data.into())),
            14 => has_started = tx.check(ep, token).is_ok(),
            _ => app.kept.clear(),
        }
        app.open.extend(has_started.then_some(token));
    }

    fn progress(&mut self) {
        self.iface.progress(&mut self.app);
        let (usage, limits) = (self.iface.tx().usage(), settings(0));
        assert!(usage.eps <= limits.max_num_eps && usage.half_open <= limits.max_half_open);
        assert!(usage.reorder_bytes <= limits.max_reorder);
        assert!(usage.reassembly_bytes <= limits.max_reassembly);
    }

    /// Whatever it was fed, an iface that is left alone gives everything back.
    fn drain(mut self, network: &Network) {
        for _ in 0..10_000 {
            self.progress();
            self.app.kept.clear();
            self.app.eps.drain(..).for_each(|ep| self.iface.tx().destroy(ep));
            let timer = self.iface.next_deadline().map(|wait| network.now() + wait);
            let Some(next) = timer.into_iter().chain(network.next_event()).min() else { break };
            network.advance_to(next);
        }
        self.progress();
        let usage = self.iface.tx().usage();
        let mut empty = Usage::default();
        // A stock peer's connection numbers are remembered.
        (empty.pool_bytes, empty.peers) = (usage.pool_bytes, usage.peers.min(1));
        assert_eq!(usage, empty);
        assert_eq!(self.app.open, [], "every operation ends");
    }
}

fn tap(network: &Network) -> Arc<Mutex<Tap>> {
    let shared = Arc::new(Mutex::new(Tap::default()));
    let tap = shared.clone();
    network.set_filter(move |datagram| {
        let mut tap = tap.lock().unwrap();
        tap.seen.push((datagram.from, datagram.to, datagram.bytes.clone()));
        tap.damage.drain(..).for_each(|damage| damage.apply(datagram.bytes));
        let is_lost = tap.losses > 0;
        tap.losses -= usize::from(is_lost);
        if is_lost { Verdict::Drop } else { Verdict::Deliver }
    });
    shared
}

fn pass_time(network: &Network, hosts: &mut [Host], rounds: usize, step: Duration) {
    for _ in 0..rounds {
        network.advance(step);
        hosts.iter_mut().for_each(Host::progress);
    }
}

/// Runs `input` as a script. Nothing may panic, outgrow a limit, or stay behind.
pub fn run(input: &[u8]) {
    let mut script = Script(input);
    let network = Network::new(Config { mtu: MTU as u16, ..Config::default() });
    let (tap, flavour, hop) = (tap(&network), script.byte(), Duration::from_micros(6));
    let mut hosts = [flavour, flavour >> 2].map(|flavour| Host::open(&network, flavour));
    let targets = [1, 0].map(|other| (hosts[other].node, hosts[other].key));
    for (host, (peer, _)) in hosts.iter_mut().zip(targets) {
        host.app.eps.push(host.iface.tx().connect(&peer.address()).unwrap());
    }
    pass_time(&network, &mut hosts, usize::from(flavour >> 6) * 2, hop);

    for _ in 0..MAX_STEPS {
        if script.0.is_empty() {
            break;
        }
        let step = script.byte();
        let side = usize::from(step >> 7);
        match step % 16 {
            0..=4 => hosts[side].operate(&mut script, targets[side]),
            5..=7 => pass_time(&network, &mut hosts, 1 + script.below(4), hop),
            8 => pass_time(&network, &mut hosts, 1, TIMEOUT / 256 * script.byte().into()),
            9 => {
                network.advance(hop);
                let _ = hosts[side].iface.arm(Interest::Both);
            }
            10 => network.inject(targets[side].0, hosts[side].node, script.bytes()),
            11 => tap.lock().unwrap().losses = script.below(4),
            12 | 13 => tap.lock().unwrap().damage.push(Damage::read(&mut script)),
            _ => {
                let seen = &tap.lock().unwrap().seen;
                let chosen = seen.iter().nth_back(script.below(seen.len()));
                if let Some((from, to, mut bytes)) = chosen.cloned() {
                    (0..script.below(4)).for_each(|_| Damage::read(&mut script).apply(&mut bytes));
                    network.inject(from, to, &bytes);
                }
            }
        }
    }
    pass_time(&network, &mut hosts, 4, hop);
    network.set_filter(|_| Verdict::Drop);
    hosts.into_iter().for_each(|host| host.drain(&network));
}
