//! The iface: one link, its buffers, peers and timers, and the calls that drive them.
//!
//! `Iface` and `Tx` are the application's side, and lock the `engine`, which owns the tables.
//! A `conn` is one endpoint at work, and joins the state machines of `proto` to the link.

mod active;
mod agenda;
mod async_handler;
#[cfg(any(test, fuzzing))]
mod awkward;
mod common;
mod conn;
mod connections;
mod copy;
mod endpoint;
mod engine;
mod event;
#[allow(unsafe_code)]
mod exposed;
mod handler;
mod inbox;
mod intake;
mod job;
mod keep;
mod listeners;
#[cfg(test)]
mod model_tests;
#[allow(unsafe_code)]
mod outbox;
#[allow(unsafe_code)]
mod packer;
mod params;
mod peer;
mod report;
mod tally;
mod ticker;
mod tx;
mod tx_listen;
#[allow(unsafe_code)]
mod tx_remote;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use uct_core::{
    AsyncProgress, Busy, Descriptors, Engine as _, Error, Host, Interest, ManualProgress,
    ThreadProgress,
};

pub use engine::Server;
pub use event::{
    ConnectionRequest, Count, Counter, Done, Ep, EpError, Event, Flush, Notify, Token,
};
pub use exposed::{AtomicRegion, Rights};
pub use handler::{Handler, HandlerTable, Message, Pending};
pub use job::Operation;
pub use listeners::{Listen, MAX_PRIVATE_DATA};
pub use report::{Capabilities, Counters, Drops, EpInfo, Usage};
pub use tx::Tx;
pub use tx_remote::MemoryGuard;

use crate::link::{self, Link, sim};
use crate::settings::{Dialect, Settings};
use crate::wire::address::IfaceAddress;
use crate::wire::number::AmId;
use crate::wire::stock;
use async_handler::AsyncHandler;
use engine::{Engine, Round};
use inbox::Inbox;

/// The most turns that pending requests get in one progress call, so that it returns.
const PENDING_TURNS: usize = 1024;

/// One queue pair or socket, and all the connections through it.
///
/// Dropping it resets its extended peers, if the network allows. Flush or close first, for
/// what must arrive.
pub struct Iface {
    host: Host<Engine>,
    inbox: Inbox,
    async_handler: Option<Arc<AsyncHandler>>,
    address: IfaceAddress,
    capabilities: Capabilities,
}

impl Iface {
    /// Opens an iface whose acks and resends go on in the process's one background thread
    /// whenever the application is not polling.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::open_with(settings, &ThreadProgress::default())
    }

    /// Like [`open`](Self::open), with a choice of background progress.
    pub fn open_with(settings: &Settings, progress: &dyn AsyncProgress) -> Result<Self, Error> {
        settings.validate()?;
        let iface = Self::over(link::choose::open(settings)?, settings, random()?, progress)?;
        tracing::info!("opened {}: {}", iface.capabilities.device, iface.capabilities.description);
        Ok(iface)
    }

    /// Opens an iface on a node of a simulated network. It does nothing between progress calls.
    pub fn open_simulated(
        network: &sim::Network,
        node: sim::NodeId,
        settings: &Settings,
    ) -> Result<Self, Error> {
        settings.validate()?;
        let (link, seed) = network.attach(node, settings)?;
        Self::over(link::faults::wrap(link, settings), settings, seed, &ManualProgress)
    }

    fn over(
        link: Box<dyn Link>,
        settings: &Settings,
        seed: u64,
        progress: &dyn AsyncProgress,
    ) -> Result<Self, Error> {
        let info = link.info().clone();
        let failed = |cause| Error::System {
            call: "starting background progress",
            device: info.device.clone(),
            cause,
        };
        let descriptors = Descriptors::new().map_err(failed)?;
        let needs_registration = link.registrar().is_some();
        let engine = Engine::new(link, settings, seed, descriptors.clone())?;
        let inbox = Inbox::new(engine.common.intake.keeper.clone());
        let host =
            Host::new(engine, descriptors, progress, settings.async_timer_tick).map_err(failed)?;
        let (mtu, extended) = (usize::from(info.mtu), settings.dialect == Dialect::Extended);
        let max_stock_message = usize::from(info.safe_mtu) - stock::HEADER_LEN;
        let capabilities = Capabilities {
            link: info.kind,
            device: info.device,
            description: info.description,
            mtu,
            max_inline: info.max_inline.saturating_sub(if extended {
                conn::MESSAGE_OVERHEAD
            } else {
                stock::HEADER_LEN
            }),
            max_stock_message,
            max_message: if extended { settings.max_message_size } else { max_stock_message },
            max_zcopy_header: conn::MAX_ZCOPY_HEADER,
            max_sge: info.max_sge,
            num_paths: info.num_paths,
            max_eps: settings.ep_limit(),
            extended,
            needs_registration,
            latency: info.latency,
            bandwidth: info.bandwidth,
        };
        Ok(Self { host, inbox, async_handler: None, address: info.address, capabilities })
    }

    /// What peers connect to.
    pub fn address(&self) -> IfaceAddress {
        self.address
    }

    /// The link that was chosen, its limits and its speed.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Connects, sends, and everything else that starts something.
    #[inline(always)]
    pub fn tx(&mut self) -> Tx<'_> {
        Tx(self.host.access())
    }

    /// Takes in what has arrived, hands messages and events to `handler`, and sends what is due.
    /// Never blocks. Returns zero if nothing happened.
    #[inline]
    pub fn progress(&mut self, handler: &mut (impl Handler + ?Sized)) -> usize {
        self.host.note_progress();
        let (mut tx, inbox) = (Tx(self.host.access()), &mut self.inbox);
        if inbox.is_open
            && let calls @ 1.. = resume(&mut tx, inbox, handler)
        {
            return calls;
        }
        let mut engine = tx.0.lock();
        let round = engine.poll(inbox);
        if round == Round::Quiet && inbox.arrivals.buffers.is_empty() {
            return 0;
        }
        inbox.is_open = true;
        let mut work = inbox.arrivals.buffers.len();
        if let Some(message) = engine.take_lone_message(&inbox.arrivals, &inbox.keeper) {
            drop(engine);
            handler.message(&mut tx, message);
            engine = tx.0.lock();
            if engine.may_put_off() {
                inbox.has_ticked = round == Round::Ticked;
                return work;
            }
        } else {
            engine.fill(inbox);
            if !inbox.deliveries.is_empty() || engine.common.intake.deferred_async > 0 {
                drop(engine);
                work += self
                    .async_handler
                    .as_ref()
                    .map_or(0, |async_handler| async_handler.run(&mut tx));
                work += inbox.dispatch(&mut tx, handler);
                engine = tx.0.lock();
            }
        }
        engine.finish_progress(inbox, round);
        inbox.is_open = false;
        let is_heartbeat = round == Round::Ticked && engine.take_heartbeat();
        let has_pending = engine.common.agenda.pending.scheduled() > 0;
        drop(engine);
        if has_pending {
            work += run_pending(&mut tx, handler);
        }
        if is_heartbeat {
            self.host.put_off_tick();
        }
        work
    }

    /// Fills the receive queue, which starts short. The first progress call does so too.
    pub fn enable_progress(&mut self) {
        self.tx().engine().enable_receive();
    }

    /// Has messages with these `ids` go to `handler`, which background progress runs while the
    /// application is away. They may overtake messages with other ids. Replaces any earlier one.
    pub fn set_async_handler(
        &mut self,
        ids: impl IntoIterator<Item = AmId>,
        handler: impl Handler + Send + 'static,
    ) {
        let runner = self
            .async_handler
            .get_or_insert_with(|| Arc::new(AsyncHandler::new(self.inbox.keeper.clone())))
            .clone();
        runner.set(Box::new(handler));
        self.host.set_after_background(Arc::new(move |access| {
            runner.run(&mut Tx(access));
        }));
        let ids = ids.into_iter().fold(0, |ids, id| ids | 1 << id.get());
        self.tx().engine().common.async_ids = ids;
    }

    /// Prepares to sleep on the iface's [descriptor](AsFd), which becomes readable when a
    /// progress call has something to do, timers included, and at times for nothing.
    ///
    /// After [`Busy`], make progress and arm again.
    pub fn arm(&mut self, interest: Interest) -> Result<(), Busy> {
        self.finish_last_call()?;
        self.host.arm(interest)
    }

    /// Like [`arm`](Self::arm), but background progress wakes `waker`, once. Only the latest waker
    /// is kept. With [`ManualProgress`] nothing could wake it, and the answer is always [`Busy`].
    pub fn arm_waker(&mut self, interest: Interest, waker: &Waker) -> Result<(), Busy> {
        self.finish_last_call()?;
        self.host.arm_waker(interest, waker)
    }

    pub(crate) fn stand_in(&self) -> uct_core::StandIn {
        self.host.stand_in()
    }

    /// Fails if that needs a handler.
    fn finish_last_call(&mut self) -> Result<(), Busy> {
        if !self.inbox.deliveries.is_empty() {
            return Err(Busy);
        }
        if self.inbox.is_open {
            resume(&mut Tx(self.host.access()), &mut self.inbox, &mut ());
        }
        Ok(())
    }

    /// How long until a progress call has something to do even if nothing arrives.
    pub fn next_deadline(&mut self) -> Option<Duration> {
        let (is_interrupted, mut access) = (self.finish_last_call().is_err(), self.host.access());
        let engine = access.lock();
        if is_interrupted || engine.has_undelivered(Interest::Both) {
            Some(Duration::ZERO)
        } else {
            engine.next_deadline()
        }
    }
}

/// Finishes the last progress call, which was put off or which a handler's panic interrupted.
#[inline(never)]
fn resume(tx: &mut Tx<'_>, inbox: &mut Inbox, handler: &mut (impl Handler + ?Sized)) -> usize {
    let calls = if inbox.deliveries.is_empty() { 0 } else { inbox.dispatch(tx, handler) };
    let round = if std::mem::take(&mut inbox.has_ticked) { Round::Ticked } else { Round::Busy };
    tx.0.lock().finish_progress(inbox, round);
    inbox.is_open = false;
    calls
}

/// Ends a pending request's turn, also if its handler panics.
struct Turn<'a, 'b> {
    tx: &'a mut Tx<'b>,
    outcome: Pending,
}

impl Drop for Turn<'_, '_> {
    fn drop(&mut self) {
        self.tx.engine().end_pending_turn(self.outcome);
    }
}

#[inline(never)]
fn run_pending(tx: &mut Tx<'_>, handler: &mut (impl Handler + ?Sized)) -> usize {
    // Each endpoint has one turn, and a request that is done earns another.
    let mut turns = tx.engine().common.agenda.pending.scheduled();
    let mut calls = 0;
    while calls < turns.min(PENDING_TURNS) {
        let Some((ep, request)) = tx.engine().begin_pending_turn() else { break };
        let mut turn = Turn { tx, outcome: Pending::Done };
        turn.outcome = handler.writable(turn.tx, ep, request);
        turns += usize::from(turn.outcome == Pending::Done);
        calls += 1;
    }
    tx.engine().serve();
    calls
}

fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|cause| Error::System {
        call: "getrandom",
        device: "this host".to_owned(),
        cause: std::io::Error::other(cause.to_string()),
    })
}

impl AsFd for Iface {
    /// The one descriptor to sleep on after [`Iface::arm`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.host.as_fd()
    }
}

impl fmt::Debug for Iface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Iface({}, {:?})", self.capabilities.device, self.address)
    }
}
