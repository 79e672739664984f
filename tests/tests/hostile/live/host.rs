//! An iface and its application, which does whatever it is told and checks what it sees.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use uct_ib_ud::sim::{Network, NodeId};
use uct_ib_ud::{
    AmId, AtomicOp, Buf, ConnectionRequest, Counter, Dialect, Ep, Event, Flush, Handler, Iface,
    Interest, Listen, Message, Notify, Operation, Pending, RemoteKey, Rights, ServiceId, Settings,
    Token, Tx, Usage, Width,
};

use super::script::Script;
use super::{MTU, NODES, TIMEOUT, USUAL_GET};

const SERVICE: ServiceId = ServiceId(1);
const LISTEN: Listen = Listen { address: None, backlog: 2, single_use: false };
const MAX_MESSAGE: usize = 4096;
const READ_ONLY: [u8; 600] = [0x11; 600];

/// What the handler does with a request.
#[derive(Clone, Copy, Default)]
enum Policy {
    #[default]
    Accept,
    AcceptInto,
    Reject,
    Drop,
    Hold,
}

#[derive(Default)]
struct App {
    eps: Vec<Ep>,
    kept: Vec<Buf>,
    /// One kind of message revokes it.
    key: Option<RemoteKey>,
    policy: Policy,
    held: Vec<ConnectionRequest>,
    /// Operations that are still to end.
    open: Vec<Token>,
    tokens: u64,
}

impl App {
    fn answer(&mut self, tx: &mut Tx<'_>, request: ConnectionRequest) {
        match self.policy {
            Policy::Accept => self.eps.extend(tx.accept(&request, b"welcome")),
            Policy::AcceptInto => {
                if let Ok(ep) = tx.create_ep() {
                    self.eps.push(ep);
                    let _ = tx.accept_into(&request, ep, &[7; 256]);
                }
            }
            Policy::Reject => drop(tx.reject(&request, 1, &[7; 256])),
            Policy::Drop => {}
            Policy::Hold => self.held.push(request),
        }
    }
}

impl Handler for App {
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        let ep = message.ep();
        let (start, len) = (message.data().as_ptr().addr(), message.data().len());
        assert!(len <= MAX_MESSAGE);
        assert!(len == 0 || !len.is_multiple_of(8) || start.is_multiple_of(8), "unaligned");
        if !self.eps.contains(&ep) {
            self.eps.push(ep);
        }
        match message.id().get() {
            1 => drop(tx.am_short(ep, AmId::new(0), message.data())),
            2 => self.kept.push(message.keep()),
            3 => tx.destroy(ep),
            4 => drop(tx.close(ep, TIMEOUT, Notify::NONE)),
            5 => tx.pause(ep),
            6 => drop(self.key.and_then(|key| tx.revoke(key))),
            _ => {}
        }
    }

    fn event(&mut self, tx: &mut Tx<'_>, event: Event) {
        match event {
            Event::Request(request) => self.answer(tx, request),
            Event::Done(done) => {
                let place = self.open.iter().position(|&token| token == done.token);
                self.open.swap_remove(place.expect("an operation ends once"));
            }
            _ => {}
        }
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, request: Token) -> Pending {
        if request.0 % 4 == 3 {
            tx.destroy(ep);
        }
        match tx.am_short(ep, AmId::new(0), b"pending") {
            Err(uct_ib_ud::SendError::NoResource) => Pending::Later,
            _ => Pending::Done,
        }
    }
}

/// How an iface is opened. Zeros are the most ordinary choices.
#[derive(Clone, Copy)]
pub struct Setup {
    pub node: NodeId,
    pub is_stock: bool,
    /// How many endpoints the limits leave for a crowd.
    pub crowd: usize,
    /// Each bit changes some settings.
    pub options: u8,
    /// Each bit gives the link a habit of real ones, which takes `--cfg fuzzing`.
    #[cfg_attr(not(fuzzing), expect(dead_code))]
    pub habits: u8,
}

fn settings(Setup { is_stock, options, crowd, .. }: Setup) -> Settings {
    let has = |bit: u8| options >> bit & 1 != 0;
    let mut settings = Settings::default();
    settings.dialect = if is_stock { Dialect::Stock } else { Dialect::Extended };
    (settings.timeout, settings.linger_timeout) = (TIMEOUT, TIMEOUT);
    (settings.timer_tick, settings.min_poke_time) = (TIMEOUT / 8, TIMEOUT / 8);
    (settings.tx_bufs_grow, settings.rx_bufs_grow) = (16, 16);
    (settings.tx_max_bufs, settings.rx_max_bufs) = (32, 64);
    (settings.max_num_eps, settings.max_half_open) = (16, 4);
    (settings.max_message_size, settings.max_reassembly) = (MAX_MESSAGE, MAX_MESSAGE);
    (settings.max_reorder, settings.max_deferred, settings.max_kept) = (4096, 4096, 4096);
    if has(0) {
        (settings.tx_queue_len, settings.tx_max_bufs, settings.rx_max_bufs) = (8, 16, 16);
    }
    if has(1) {
        (settings.max_reorder, settings.max_deferred, settings.max_kept) = (700, 200, 200);
        (settings.max_reassembly, settings.max_replies, settings.max_num_eps) = (1000, 2, 6);
    }
    settings.max_num_eps += crowd;
    settings.max_half_open += crowd;
    settings.timeout *= if has(6) { 500 } else { 1 };
    settings.max_window = if has(2) { 4 } else { settings.max_window };
    settings.keepalive_interval = has(3).then_some(TIMEOUT / 2);
    (settings.hold, settings.pack) = (!has(4), !has(5));
    settings
}

pub struct Host {
    pub iface: Iface,
    /// Plain bytes, bytes that are only for reading, atomics of each width, and foreign memory.
    pub keys: Vec<RemoteKey>,
    app: App,
    counter: Counter,
    limits: Settings,
    pub setup: Setup,
    _foreign: Vec<u8>,
}

impl Host {
    pub fn open(network: &Network, setup: Setup) -> Self {
        let limits = settings(setup);
        #[cfg(fuzzing)]
        let mut iface = Iface::open_awkward(network, setup.node, &limits, setup.habits).unwrap();
        #[cfg(not(fuzzing))]
        let mut iface = Iface::open_simulated(network, setup.node, &limits).unwrap();
        let mut foreign = vec![0; 100];
        iface.set_async_handler([AmId::new(7)], |tx: &mut Tx<'_>, message: Message<'_>| {
            let _ = tx.am_short(message.ep(), AmId::new(0), message.data());
        });
        let mut tx = iface.tx();
        let keys = [
            tx.expose(vec![0; 2048], Rights::ALL),
            tx.expose(READ_ONLY.to_vec(), Rights::READ),
            tx.expose_atomics(Arc::<[_]>::from([0, 0].map(AtomicU32::new))),
            tx.expose_atomics(Arc::<[_]>::from([0, 0].map(AtomicU64::new))),
            // SAFETY: the vector is dropped after the iface, and nothing else touches its bytes.
            unsafe { tx.expose_foreign(NonNull::from(&mut foreign[..]), Rights::ALL) },
        ];
        assert_eq!(tx.listen(SERVICE, LISTEN).is_ok(), limits.dialect == Dialect::Extended);
        let (keys, counter) = (keys.map(Result::unwrap), tx.create_counter());
        let app = App { key: Some(keys[0]), ..App::default() };
        Self { iface, keys: keys.into(), app, counter, limits, setup, _foreign: foreign }
    }

    pub fn own(&mut self, ep: Ep) {
        self.app.eps.push(ep);
    }

    /// Any call may be refused: the connection may be in any state.
    pub fn operate(&mut self, script: &mut Script<'_>, peer: NodeId, keys: &[RemoteKey]) {
        let (mut tx, app) = (self.iface.tx(), &mut self.app);
        let (kind, len, chosen) = (script.below(32), script.len(), script.below(app.eps.len()));
        let Some(&ep) = app.eps.iter().nth_back(chosen).filter(|_| kind % 16 > 1) else {
            let address = if kind < 16 { peer } else { NODES[2] }.address();
            return app.eps.extend(match kind % 16 {
                0 => tx.connect_service(address, SERVICE, &[7; 256][..len % 257]),
                _ => tx.connect(&address),
            });
        };
        app.tokens += 1;
        let (token, id, data) = (Token(app.tokens), AmId::new(len as u8 % 3), vec![0x5a; len]);
        let (place, counter) = (keys[0].at(len as u64 & !7), self.counter);
        let mut has_started = false;
        match kind {
            2 | 3 => drop(tx.am_short(ep, id, &data)),
            4 => has_started = tx.am_zcopy(ep, id, b"header", data.into(), token).is_ok(),
            5 => has_started = tx.put_short(ep, place, &data, token).is_ok(),
            6 => has_started = tx.get(ep, place, data.into(), token).is_ok(),
            7 => has_started = tx.atomic(ep, place, Width::U64, AtomicOp::Add(1), token).is_ok(),
            8 => has_started = tx.flush(ep, token) == Ok(Flush::InProgress),
            9 => has_started = tx.close(ep, TIMEOUT, token).is_ok(),
            10 => tx.destroy(ep),
            11 => tx.pause(ep),
            12 => tx.resume(ep),
            13 => drop(tx.post_buffer(ep, data.into())),
            14 => has_started = tx.check(ep, token).is_ok(),
            15 => app.kept.clear(),
            18 | 19 => {
                let id = AmId::new(script.byte() % 8);
                let _ = (0..script.below(48)).try_for_each(|_| tx.am_short(ep, id, &data));
            }
            20 => drop(tx.put_zcopy(ep, script.pick(keys).at(0), data.into(), Notify::NONE)),
            21 => drop(tx.put_short(ep, place, &data, Notify::NONE)),
            22 => {
                let (from, into) = (script.pick(keys).at(0), vec![0; USUAL_GET].into());
                has_started = tx.get(ep, from, into, token).is_ok();
            }
            23 => drop(tx.atomic(ep, place, Width::U32, AtomicOp::Swap(1), counter)),
            24 => {
                tx.defer(counter, len as u64 % 3, ep, Operation::Send(id, data.into()), token);
                has_started = true;
            }
            25 => drop(tx.fence(ep)),
            26 => drop(tx.pending_add(ep, token)),
            27 => tx.cancel(ep),
            28 => drop(tx.flush_all()),
            29 => drop(tx.flush(ep, Notify::NONE)),
            30 => {
                let get = |_| tx.get(ep, place, vec![0; 8].into(), Notify::NONE);
                let _ = (0..len / 7).try_for_each(get);
            }
            _ => self.administer(script),
        }
        self.app.open.extend(has_started.then_some(token));
    }

    fn administer(&mut self, script: &mut Script<'_>) {
        let (mut tx, app) = (self.iface.tx(), &mut self.app);
        match script.below(8) {
            0 => drop(tx.revoke(self.keys[0])),
            1 => tx.unlisten(SERVICE),
            2 => drop(tx.listen(SERVICE, Listen { single_use: true, ..LISTEN })),
            choice => {
                use Policy::*;
                app.policy = [Accept, AcceptInto, Reject, Drop, Hold][choice - 3];
                let held = std::mem::take(&mut app.held);
                held.into_iter().for_each(|request| app.answer(&mut tx, request));
            }
        }
    }

    pub fn progress(&mut self) {
        // Asking the iface would keep it off its short cuts, so the application looks first.
        let is_full =
            !self.app.kept.is_empty() && self.iface.tx().usage().kept_bytes >= self.limits.max_kept;
        self.receive(is_full, |host| _ = host.iface.progress(&mut host.app));
    }

    /// Takes in datagrams as background progress does, and leaves their messages waiting.
    pub fn arm(&mut self, interest: Interest) {
        let is_full = self.iface.tx().usage().deferred_bytes >= self.limits.max_deferred;
        self.receive(is_full, |host| _ = host.iface.arm(interest));
    }

    /// An iface that `is_full` takes no message, beyond one for each endpoint that had begun it.
    fn receive(&mut self, is_full: bool, call: impl FnOnce(&mut Self)) {
        let most = is_full.then(|| {
            let mut tx = self.iface.tx();
            tx.counters().messages_received + tx.usage().active_eps as u64
        });
        call(self);
        assert!(most.is_none_or(|most| self.iface.tx().counters().messages_received <= most));
    }

    pub fn check_limits(&mut self) {
        let (usage, limits) = (self.iface.tx().usage(), &self.limits);
        let check = |what, used, limit| assert!(used <= limit, "{what} over {limit}: {usage:?}");
        check("endpoints", usage.eps, limits.max_num_eps);
        check("half-open", usage.half_open, limits.max_half_open);
        check("reordering", usage.reorder_bytes, limits.max_reorder);
        check("reassembly", usage.reassembly_bytes, MAX_MESSAGE);
        check("send buffers", usage.send_buffers, limits.tx_max_bufs);
        check("receive buffers", usage.receive_buffers, limits.rx_max_bufs);
        check("pools", usage.pool_bytes, (limits.tx_max_bufs + limits.rx_max_bufs) * (MTU + 64));
        if self.app.tokens == 0 {
            // Each endpoint may always owe one, and more only while it awaits one itself.
            check("replies", usage.queued_replies, limits.max_replies + limits.max_num_eps);
        }
    }

    /// Whatever it was fed, an iface that is left alone gives everything back.
    pub fn drain(mut self, network: &Network) {
        self.app.policy = Policy::Drop;
        self.app.held.clear();
        self.iface.tx().destroy_counter(self.counter);
        for _ in 0..1000 {
            let has_worked = self.iface.progress(&mut self.app) > 0;
            self.app.kept.clear();
            self.app.eps.drain(..).for_each(|ep| self.iface.tx().destroy(ep));
            if has_worked {
                continue;
            }
            let timer = self.iface.next_deadline().map(|wait| network.now() + wait);
            let Some(next) = timer.into_iter().chain(network.next_event()).min() else { break };
            // In strides, since most of the time would otherwise go to probes that nobody answers.
            network.advance_to(next.max(network.now() + self.limits.timeout / 4));
        }
        self.progress();
        let usage = self.iface.tx().usage();
        let mut empty = Usage::default();
        // A stock peer's connection numbers are remembered, for each path.
        (empty.pool_bytes, empty.peers) = (usage.pool_bytes, usage.peers.min(2 * NODES.len()));
        assert_eq!(usage, empty);
        assert_eq!(self.app.open, [], "every operation ends");
        assert_eq!(*self.iface.tx().memory(self.keys[1]).unwrap(), READ_ONLY);
    }
}
