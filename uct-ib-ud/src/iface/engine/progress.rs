//! The steps of a progress call, and of the passes that stand in for one.

use std::mem;
use std::time::Duration;

use ucs_util::{Skb, Time};
use uct_core::Interest;

use super::Engine;
use crate::iface::active::AckOwed;
use crate::iface::common::Common;
use crate::iface::event::Event;
use crate::iface::inbox::{Delivery, Inbox};
use crate::iface::peer::{PeerId, RouteState, Waiter};
use crate::link::Arrivals;
use crate::wire::number::EpId;

/// Datagrams that an endpoint sends before the next that waits for the same peer has its turn.
const QUANTUM: u32 = 8;

/// What a progress call found when it looked at the clock and the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::iface) enum Round {
    /// Nothing that is not in the inbox's arrivals.
    Quiet,
    Busy,
    /// The clock was read, so timers may be due.
    Ticked,
}

impl Engine {
    /// The start of a progress call, and all of one that finds nothing.
    #[inline(always)]
    pub fn poll(&mut self, inbox: &mut Inbox) -> Round {
        let round = match self.common.ticker.skip() {
            true if self.is_quiet => Round::Quiet,
            true => Round::Busy,
            false => self.tick_for(inbox),
        };
        self.common.outbox.link.receive(&mut self.common.intake.pool, &mut inbox.arrivals);
        round
    }

    #[inline(never)]
    fn tick_for(&mut self, inbox: &mut Inbox) -> Round {
        self.tick();
        self.enable_receive();

        self.common.counters.drops.foreign += mem::take(&mut inbox.arrivals.foreign);
        Round::Ticked
    }

    /// Takes in what has arrived, and moves what there is for the handler into `inbox`.
    #[inline(never)]
    pub fn fill(&mut self, inbox: &mut Inbox) {
        self.common.hold.on_progress(self.common.ticker.now());
        self.on_arrivals(&mut inbox.arrivals);
        inbox.keeper.may_share = self.common.intake.keeper.may_share;
        if self.common.outbox.is_settling() {
            self.common.settle();
        }
        if !self.common.deliveries.is_empty() {
            mem::swap(&mut self.common.deliveries, &mut inbox.deliveries);
            self.deferred = 0;
        }
    }

    /// The end of a progress call: takes back the inbox's buffers, and sends what is due.
    #[inline(never)]
    pub fn finish_progress(&mut self, inbox: &mut Inbox, round: Round) {
        // A lone message has not been through `on_arrivals`.
        self.note_wait(&mut inbox.arrivals);
        self.catch_up();
        if self.common.intake.deferred > 0 {
            self.forget_delivered();
        }
        while let Some(buf) = inbox.spent.pop() {
            self.common.intake.spares.recycle(buf);
        }
        self.finish(&mut inbox.arrivals, round == Round::Ticked);
        self.common.intake.review_sharing();
        let common = &self.common;
        inbox.keeper.may_share = common.intake.keeper.may_share;
        self.is_quiet = common.deliveries.is_empty()
            && common.intake.deferred_async == 0
            && common.agenda.pending.scheduled() == 0
            && !common.outbox.is_settling()
            && !self.has_errands()
            && !self.has_sends();
    }

    #[cold]
    fn forget_delivered(&mut self) {
        let waiting = self.common.deliveries.iter_mut().take(self.deferred);
        self.common.intake.deferred = waiting.map(|delivery| delivery.set_aside(&[], false)).sum();
        self.common.intake.review();
    }

    #[inline(always)]
    fn finish(&mut self, arrivals: &mut Arrivals, has_ticked: bool) {
        if has_ticked {
            self.run_timers();
        }
        if self.has_errands() {
            self.run_errands();
        }
        if self.has_sends() {
            self.serve();
        }
        if !arrivals.buffers.is_empty() || has_ticked {
            self.recycle(arrivals);
        }
        if !self.common.agenda.unarmed.is_empty() {
            self.set_alarms();
        }
    }

    #[inline]
    fn tick(&mut self) {
        let gap = self.common.ticker.tick();
        self.common.is_late = gap > self.common.params.limits.budget;
        self.common.hold.on_tick(self.common.ticker.now());
        self.common.intake.review();
    }

    #[inline]
    pub fn enable_receive(&mut self) {
        if !mem::replace(&mut self.is_receive_enabled, true) {
            self.fill_receive_queue();
        }
    }

    #[inline(always)]
    fn note_wait(&mut self, arrivals: &mut Arrivals) {
        if let Some(waited) = arrivals.waited.take() {
            self.common.is_late = waited > self.common.params.limits.budget;
        }
    }

    #[inline(always)]
    fn on_arrivals(&mut self, arrivals: &mut Arrivals) {
        self.note_wait(arrivals);
        self.common.counters.datagrams_received += arrivals.datagrams.len() as u64;
        self.common.intake.review_sharing();
        self.common.is_single_arrival = arrivals.datagrams.len() == 1;
        for incoming in &arrivals.datagrams {
            self.on_datagram(&arrivals.buffers[incoming.buffer as usize], incoming);
        }
    }

    #[inline]
    fn recycle(&mut self, arrivals: &mut Arrivals) {
        let pool = &mut self.common.intake.pool;

        arrivals.datagrams.clear();
        while let Some(skb) = arrivals.buffers.pop() {
            pool.put(skb);
        }
        self.common.outbox.link.replenish(pool);
    }

    #[inline(always)]
    fn has_errands(&self) -> bool {
        let common = &self.common;
        (common.intake.has_relief && !common.agenda.busy.is_empty())
            | !common.agenda.relieved.is_empty()
            | !common.tallies.triggered.is_empty()
            | !common.agenda.idle_peers.is_empty()
            | !common.listeners.undecided.is_empty()
    }

    #[cold]
    fn run_errands(&mut self) {
        while let Some(id) = self.common.agenda.relieved.pop() {
            self.relieve(id);
        }
        if !self.common.intake.is_full && mem::take(&mut self.common.intake.has_relief) {
            self.relieve_all();
        }
        while let Some((ep, transfer)) = self.common.tallies.triggered.pop_front() {
            self.trigger(ep, transfer);
        }
        self.refuse_dropped_requests();
        self.remove_idle_peers();
    }

    fn relieve(&mut self, id: EpId) {
        if let Some(Err(failure)) = self.active_conn(id).map(|mut conn| conn.relieve()) {
            self.fail(id, failure);
        }
    }

    /// Lets busy endpoints try again, in the order that they stopped.
    fn relieve_all(&mut self) {
        for _ in 0..self.common.agenda.busy.len() {
            let Some(id) = self.common.agenda.busy.pop_front() else { break };
            if let Some(conn) = self.active_conn(id) {
                conn.active.status.listed.busy = false;
            }
            self.relieve(id);
            // No space for this one is none for those behind it. The end of a message brings more.
            let busy = &mut self.common.agenda.busy;
            if self.common.intake.is_next_in_line(id) && busy.back() == Some(&id) {
                return busy.rotate_right(1);
            }
        }
    }

    #[inline(always)]
    fn has_sends(&self) -> bool {
        let agenda = &self.common.agenda;
        !(agenda.ready.is_empty()
            & agenda.peers.is_empty()
            & agenda.stalled.is_empty()
            & agenda.rationed.is_empty()
            & self.common.outbox.is_empty())
    }

    /// Lets every endpoint that has something to send do so, and rings the doorbell once.
    #[inline(never)]
    pub fn serve(&mut self) {
        for _ in 0..self.common.agenda.stalled.len() {
            if !self.common.outbox.make_room() {
                break;
            }
            if let Some(mut conn) =
                self.common.agenda.stalled.pop_front().and_then(|id| self.active_conn(id))
            {
                conn.active.status.listed.stalled = false;
                conn.serve();
                // It stalls again if it needs a buffer, and there is none for the others either.
                if conn.active.status.listed.stalled {
                    break;
                }
            }
        }
        while let Some(id) = self.next_rationed() {
            self.common.agenda.rationed.pop_front();
            if let Some(mut conn) = self.active_conn(id) {
                conn.active.status.listed.rationed = false;
                conn.serve();
            }
        }
        while let Some(id) = self.common.agenda.ready.pop_front() {
            if let Some(mut conn) = self.active_conn(id) {
                conn.active.status.listed.ready = false;
                conn.serve();
            }
        }
        if !self.common.agenda.peers.is_empty() {
            self.serve_peers();
        }
        self.common.outbox.ring();
    }

    /// The endpoint that has waited longest for its peer's share of the pool, if it need wait no more.
    #[inline]
    fn next_rationed(&self) -> Option<EpId> {
        let &(peer, id) = self.common.agenda.rationed.front()?;
        self.peers
            .get(peer)
            .is_none_or(|peer| self.common.outbox.is_within_share(peer))
            .then_some(id)
    }

    fn serve_peers(&mut self) {
        while let Some(&peer_id) = self.common.agenda.peers.front() {
            if !self.common.outbox.make_room() {
                return;
            }
            let peer = self.peers.get_mut(peer_id);
            let next = peer.and_then(|peer| {
                let has_room =
                    peer.has_room(&self.common.params) && peer.route == RouteState::Ready;
                let next = peer.waiting.pop_front_if(|_| has_room);
                peer.is_scheduled = next.is_some();
                peer.admits_newcomer |= next.is_some();
                if peer.waiting.is_empty() {
                    peer.waiting.shrink_to(QUANTUM as usize);
                }
                next
            });
            let Some(waiter) = next else {
                self.common.agenda.peers.pop_front();
                continue;
            };
            self.common.agenda.quantum = QUANTUM;
            self.give_turn(peer_id, waiter);
            self.common.agenda.quantum = 0;
            self.common.agenda.peers.rotate_left(1);
        }
    }

    fn give_turn(&mut self, peer: PeerId, waiter: Waiter) {
        let (Waiter::Ep(id) | Waiter::Resend(id)) = waiter else { return self.serve_backlog(peer) };
        let Some(mut conn) = self.active_conn(id).filter(|conn| conn.ep.peer == peer) else {
            return;
        };
        if matches!(waiter, Waiter::Resend(_)) {
            conn.active.status.listed.resend = false;
            // If it is blocked, it is on a list again.
            let _ = conn.resend_lost();
        } else {
            conn.active.status.listed.at_peer = false;
            conn.serve();
        }
    }

    pub(super) fn send_lazy_acks(&mut self) {
        self.common.agenda.lazy_acks_due = Time::NEVER;
        while let Some(id) = self.common.agenda.lazy_acks.pop() {
            if let Some(mut conn) = self.active_conn(id) {
                conn.active.status.listed.lazy_ack = false;
                if conn.active.status.ack == AckOwed::Soon {
                    conn.owe_ack(AckOwed::Now);
                }
            }
        }
    }

    /// A pass without the application. Returns how many datagrams it took in.
    fn pass(&mut self) -> usize {
        self.is_quiet = false;
        self.catch_up();
        self.tick();
        let mut arrivals = mem::take(&mut self.background_arrivals);
        self.common.outbox.link.receive(&mut self.common.intake.pool, &mut arrivals);
        // A batch that the link refused whole may have ours behind it, which will not notify.
        let datagrams =
            arrivals.datagrams.len().max(arrivals.buffers.len()) + arrivals.foreign as usize;
        self.common.counters.drops.foreign += mem::take(&mut arrivals.foreign);
        self.on_arrivals(&mut arrivals);
        self.defer_deliveries(&arrivals.buffers);
        self.send_lazy_acks();
        self.finish(&mut arrivals, true);
        self.common.settle();
        self.defer_deliveries(&[]);
        self.background_arrivals = arrivals;
        self.common.ticker.stop_skipping();
        datagrams
    }

    fn defer_deliveries(&mut self, arrived: &[Skb]) {
        let (intake, deliveries) = (&mut self.common.intake, &mut self.common.deliveries);
        for delivery in &mut deliveries[self.deferred..] {
            intake.deferred += delivery.set_aside(arrived, intake.keeper.may_share);
        }
        self.deferred = deliveries.len();
        intake.review();
    }

    /// Whether a pass would do something right now, without a packet or a timer.
    fn has_work(&self) -> bool {
        let (common, agenda) = (&self.common, &self.common.agenda);
        let may_send = common.outbox.has_room();
        self.receipt.is_some()
            || !agenda.ready.is_empty()
            || !agenda.unarmed.is_empty()
            || !agenda.relieved.is_empty()
            || !common.tallies.triggered.is_empty()
            || (may_send && !agenda.peers.is_empty())
            || (may_send && !agenda.stalled.is_empty() && common.outbox.pool.has_spare())
            || (common.intake.has_relief && !common.intake.is_full && !agenda.busy.is_empty())
            || self.next_rationed().is_some()
            || common.outbox.is_unattended()
    }
}

impl uct_core::Engine for Engine {
    fn run_in_background(&mut self) -> bool {
        self.common.hold.on_progress(self.common.ticker.now());
        self.next_slow_poll = Time(0);
        let mut budget = self.common.params.settings.rx_async_max_poll;
        loop {
            match self.pass() {
                0 => return self.has_work(),
                datagrams if datagrams >= budget => return true,
                datagrams => budget -= datagrams,
            }
        }
    }

    fn arm(&mut self) -> bool {
        let queued = |common: &Common| {
            common.deliveries.len()
                + common.async_deliveries.len()
                + common.agenda.pending.scheduled()
        };
        let queued_before = queued(&self.common);
        self.common.hold.on_sleep();
        self.common.outbox.link.arm();
        self.next_slow_poll = Time(0);
        let datagrams = self.pass();

        datagrams == 0 && queued(&self.common) == queued_before && !self.has_work()
    }

    fn has_undelivered(&self, interest: Interest) -> bool {
        let is_about_sending =
            |delivery: &Delivery| matches!(delivery, Delivery::Event(Event::Done(_)));
        let (deliveries, has_pending) =
            (&self.common.deliveries, self.common.agenda.pending.scheduled() > 0);
        match interest {
            Interest::Both => {
                has_pending || !deliveries.is_empty() || !self.common.async_deliveries.is_empty()
            }
            Interest::Receive => {
                !self.common.async_deliveries.is_empty() || !deliveries.iter().all(is_about_sending)
            }
            Interest::SendCompletion => {
                has_pending
                    || deliveries.iter().any(|delivery| matches!(delivery, Delivery::Event(_)))
            }
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        if self.has_work() {
            return Some(Duration::ZERO);
        }
        let agenda = &self.common.agenda;
        let deadlines = [
            agenda.timers.next_deadline(),
            self.common.outbox.link.next_deadline(),
            self.doors.next_deadline(),
        ];
        let earliest = deadlines.into_iter().flatten().fold(agenda.lazy_acks_due, Time::min);
        (earliest != Time::NEVER).then(|| earliest - self.common.ticker.peek())
    }
}
