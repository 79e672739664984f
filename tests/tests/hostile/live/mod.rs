//! Two live ifaces whose traffic is forged, damaged and replayed, as a script of bytes directs.

mod forge;
#[allow(unsafe_code)]
mod host;
mod records;
mod script;
mod tap;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use uct_ib_ud::sim::{Config, Impairments, Network, NodeId, Verdict};
use uct_ib_ud::{DeviceEvent, Interest, RemoteKey};

use forge::{Forged, Knowledge};
use host::{Host, Setup};
use script::Script;
use tap::{Damage, Tap};

const MTU: usize = 512;
const TIMEOUT: Duration = Duration::from_millis(4);
/// A little more than the network's delay.
const HOP: Duration = Duration::from_micros(6);
/// The ifaces are on the first two. Only the forger speaks for the others.
const NODES: [NodeId; 4] = [NodeId(1), NodeId(2), NodeId(3), NodeId(4)];
/// The length of some gets, so that the forger can answer them. It takes two datagrams.
const USUAL_GET: usize = 600;
const MAX_STEPS: usize = 200;
/// Datagrams in all of a script's floods: enough to pass the limit on unanswered gets.
const MAX_FLOOD: usize = 128;
/// Each of 32 endpoints may fill its queues of gets and replies, which takes under a megabyte.
const MAX_HEAP: u64 = 32 << 20;

struct World {
    network: Network,
    tap: Arc<Mutex<Tap>>,
    hosts: Vec<Host>,
    keys: [Vec<RemoteKey>; 2],
    flooded: usize,
    has_waited: bool,
}

impl World {
    /// Each iface has begun to connect to the other.
    fn new(script: &mut Script<'_>, crowd: usize) -> Self {
        let (flavour, options, habits) = (script.byte(), script.byte(), script.byte());
        let network = Network::new(Config { mtu: MTU as u16, ..Config::default() });
        assert_eq!(NODES.map(|_| network.add_node()), NODES);
        let tap = Arc::new(Mutex::new(Tap::default()));
        let shared = tap.clone();
        network.set_filter(move |datagram| shared.lock().unwrap().filter(datagram));
        let hosts = [0, 1].map(|side| {
            let is_stock = flavour >> (2 * side) & 3 == 3;
            let mut host =
                Host::open(&network, Setup { node: NODES[side], is_stock, crowd, options, habits });
            let ep = host.iface.tx().connect(&NODES[1 - side].address()).unwrap();
            host.own(ep);
            host
        });
        let keys = [0, 1].map(|side| hosts[side].keys.clone());
        let mut world =
            Self { network, tap, hosts: hosts.into(), keys, flooded: 0, has_waited: false };
        world.pass_time(usize::from(flavour >> 6) * 2, HOP);
        world
    }

    fn tap(&self) -> MutexGuard<'_, Tap> {
        self.tap.lock().unwrap()
    }

    fn pass_time(&mut self, rounds: usize, step: Duration) {
        for _ in 0..rounds {
            self.network.advance(step);
            self.hosts.iter_mut().for_each(Host::progress);
        }
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let step = script.byte();
        let (side, other) = (usize::from(step >> 7), usize::from(!step >> 7));
        match step % 32 {
            0..=4 => self.hosts[side].operate(script, NODES[other], &self.keys[other]),
            5..=7 => self.pass_time(1 + script.below(4), HOP),
            8 => self.pass_time(1, TIMEOUT / 256 * script.byte().into()),
            9 => {
                self.network.advance(HOP);
                let interests = [Interest::Both, Interest::Receive, Interest::SendCompletion];
                self.hosts[side].arm(interests[usize::from(step >> 5 & 3) % 3]);
            }
            10 => self.network.inject(NODES[other], NODES[side], script.bytes()),
            11 => self.tap().fates = vec![Verdict::Drop; script.below(4)],
            12 | 13 => self.tap().damage.push(Damage::read(script)),
            14 | 15 => self.replay(script),
            16 => {
                let late = Verdict::Delay(HOP * script.byte().into());
                let fate =
                    script.pick(&[late, Verdict::Duplicate, Verdict::Deliver, Verdict::Drop]);
                self.tap().fates.push(fate);
            }
            17 => self.pair(script),
            // The forger can then take over a connection without being contradicted.
            18 => self.network.cut(NODES[other], NODES[side]),
            19 => self.upset(script, side),
            20 => self.flood(script),
            21 | 22 => self.send(Some(Knowledge::request(script, NODES[side])), step),
            23 | 24 => {
                let reply = self.tap().knowledge.reply(script);
                self.send(reply, step);
            }
            _ => {
                let packet = self.tap().knowledge.packet(script, &self.keys);
                self.send(packet, step);
            }
        }
        // Asking makes the next progress call take the general path, so it is not always done.
        if step & 0x20 != 0 {
            self.hosts.iter_mut().for_each(Host::check_limits);
        }
    }

    /// One bit of `step` says whether it arrives alone, or with whatever is sent next.
    fn send(&mut self, forged: Option<Forged>, step: u8) {
        let Some((from, to, bytes)) = forged else { return };
        self.tap().note(from, to, &bytes);
        self.network.inject(from, to, &bytes);
        self.pass_time(if step & 0x40 == 0 { 2 } else { 0 }, HOP);
    }

    fn gather(&mut self, crowd: usize) {
        for stranger in 0..crowd {
            let (from, to, bytes) = Knowledge::request_from(NodeId(100 + stranger as u32));
            self.network.inject(from, to, &bytes);
            self.pass_time(usize::from(stranger % 16 == 15), HOP / 6);
        }
    }

    fn upset(&mut self, script: &mut Script<'_>, side: usize) {
        match script.below(8) {
            4 => self
                .network
                .set_impairments(Impairments { path_mtu: Some(300), ..Impairments::default() }),
            5 => {
                let event = script.pick(&[
                    DeviceEvent::PortDown,
                    DeviceEvent::PortUp,
                    DeviceEvent::QpError,
                ]);
                self.network.device_event(NODES[side], event);
            }
            6 => {
                // The iface restarts on the same address.
                let setup = self.hosts.remove(side).setup;
                self.hosts.insert(side, Host::open(&self.network, setup));
                self.keys[side] = self.hosts[side].keys.clone();
            }
            // Long enough for a timeout, with probes answered meanwhile.
            7 if !std::mem::replace(&mut self.has_waited, true) => {
                for _ in 0..40 {
                    self.pass_time(1, TIMEOUT / 8);
                    self.pass_time(2, HOP);
                }
            }
            _ => self.network.heal(),
        }
    }

    fn replay(&mut self, script: &mut Script<'_>) {
        let seen = &self.tap().seen;
        if let Some((from, to, mut bytes)) = seen.get(script.below(seen.len())).cloned() {
            (0..script.below(4)).for_each(|_| Damage::read(script).apply(&mut bytes));
            self.network.inject(from, to, &bytes);
        }
    }

    /// Forges the same packet many times, each with the next sequence number.
    fn flood(&mut self, script: &mut Script<'_>) {
        let (count, pattern) = (script.below(96).min(MAX_FLOOD - self.flooded), script.0);
        self.flooded += count;
        for _ in 0..count {
            script.0 = pattern;
            let packet = self.tap().knowledge.packet(script, &self.keys);
            packet.iter().for_each(|(from, to, bytes)| self.network.inject(*from, *to, bytes));
        }
        self.pass_time(count / 16, HOP);
    }

    /// Connects two endpoints by their addresses. One may be left unconnected.
    fn pair(&mut self, script: &mut Script<'_>) {
        let choice = script.byte();
        let made = [0, 1].map(|side| {
            let host = &mut self.hosts[side];
            let mut tx = host.iface.tx();
            let ep = if choice & 1 == 0 { tx.create_ep() } else { tx.create_stock_ep() }.ok()?;
            let address = tx.ep_address(ep).unwrap();
            host.own(ep);
            Some((ep, address))
        });
        let [Some(first), Some(second)] = made else { return };
        self.tap().knowledge.learn_pair([&first.1, &second.1]);
        self.hosts[0].iface.tx().connect_to_ep(first.0, &second.1).unwrap();
        if choice & 2 == 0 {
            self.hosts[1].iface.tx().connect_to_ep(second.0, &first.1).unwrap();
        }
    }

    fn finish(mut self) {
        self.pass_time(4, HOP);
        self.hosts.iter_mut().for_each(Host::check_limits);
        self.network.set_filter(|_| Verdict::Drop);
        self.hosts.into_iter().for_each(|host| host.drain(&self.network));
    }
}

/// Runs `input` as a script. Nothing may panic, outgrow a limit, or stay behind.
pub fn run(input: &[u8]) {
    run_in_crowd(input, 0);
}

/// As [`run`], after `crowd` strangers have asked to connect. That is too slow for the fuzzer.
pub fn run_in_crowd(input: &[u8], crowd: usize) {
    let heap = allocation_counter::measure(|| {
        let mut script = Script(input);
        let mut world = World::new(&mut script, crowd);
        world.gather(crowd);
        for _ in 0..MAX_STEPS {
            if !script.0.is_empty() {
                world.step(&mut script);
            }
        }
        world.finish();
    });
    assert!(heap.bytes_max <= MAX_HEAP, "{heap:?}");
    assert_eq!(heap.bytes_current, 0, "the heap is as it was");
}
