//! One node: how its iface is driven, and what must hold after each call.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::task::Waker;

use uct_ib_ud::sim::Time;
use uct_ib_ud::{AmId, Dialect, HandlerTable, Iface, Interest, Tx, Usage};

use crate::app::{App, Interruption, State, node_id};
use crate::ledger::{ASYNC_ID, Ledger};
use crate::memory::Model;
use crate::plan::one_in;
use crate::world::World;

pub struct Node {
    pub iface: Iface,
    pub state: State,
    pub due: Time,
    /// Until then nothing runs.
    pub stalled_until: Time,
    /// Until then the application computes, and only background passes run.
    pub away_until: Time,
    turned_away: u64,
}

impl Node {
    pub fn open(ledger: &Ledger, node: usize) -> Self {
        let settings = &ledger.plan.nodes[node];
        let mut iface = Iface::open_simulated(&ledger.network, node_id(node), settings).unwrap();
        assert_eq!(iface.address(), node_id(node).address());
        assert_eq!(iface.capabilities().extended, settings.dialect == Dialect::Extended);
        let state = State {
            ends: Default::default(),
            connects: Default::default(),
            requests: Vec::new(),
            kept: Vec::new(),
            triggers: Vec::new(),
            counter: iface.tx().create_counter(),
            counted: 0,
            count_seen: Default::default(),
            received: 0,
            forwarded: mpsc::channel(),
            device_events: Default::default(),
        };
        iface.set_async_handler([ASYNC_ID], state.forwarder(ASYNC_ID));
        let (stalled_until, away_until) = (Time(0), Time(0));
        Self { iface, state, due: Time::NEVER, stalled_until, away_until, turned_away: 0 }
    }

    pub fn next_run(&self) -> Time {
        self.due.max(self.stalled_until)
    }
}

impl World {
    pub fn run_node(&mut self, node: usize, now: Time) {
        self.nodes[node].due = Time::NEVER;
        let Node { ref mut iface, away_until, .. } = self.nodes[node];
        if now < away_until {
            let _ = iface.arm(Interest::SendCompletion);
            self.after_call(node);
            // Its deadline may be zero for the application, which is not there.
            self.nodes[node].due = away_until.min(now + self.ledger.plan.timeout / 100);
            return;
        }
        match self.rng.u32(..100) {
            0..2 => drop(iface.arm(Interest::Both)),
            // Nothing runs in the background that could wake it.
            2 => assert!(iface.arm_waker(Interest::Both, Waker::noop()).is_err()),
            _ => {}
        }
        self.progress(node);
    }

    pub fn progress(&mut self, node: usize) {
        let (mut app, iface) = self.app(node);
        let id = AmId::new(9);
        app.diverted = one_in(app.rng, 4).then_some(id);
        let mut table = HandlerTable::new(app);
        table.set(id, |_, _| panic!("a callback that was removed has run"));
        match table.rest.diverted {
            Some(id) => table.set(id, table.rest.state.forwarder(id)),
            None => table.clear(id),
        }
        match catch_unwind(AssertUnwindSafe(|| iface.progress(&mut table))) {
            Err(panic) if !panic.is::<Interruption>() => resume_unwind(panic),
            _ => table.rest.collect_forwarded(),
        }
        self.after_call(node);
    }

    fn app(&mut self, node: usize) -> (App<'_>, &mut Iface) {
        let Node { iface, state, .. } = &mut self.nodes[node];
        let (ledger, rng, is_lively) = (&mut self.ledger, &mut self.rng, self.is_lively);
        (App { node, state, ledger, rng, is_lively, diverted: None }, iface)
    }

    pub fn with_app<R>(
        &mut self,
        node: usize,
        call: impl FnOnce(&mut App<'_>, &mut Tx<'_>) -> R,
    ) -> R {
        let (mut app, iface) = self.app(node);
        let result = call(&mut app, &mut iface.tx());
        self.after_call(node);
        result
    }

    pub fn on_each_node(&mut self, call: impl Fn(&mut App<'_>, &mut Tx<'_>)) {
        (0..self.nodes.len()).for_each(|node| self.with_app(node, &call));
    }

    pub fn after_call(&mut self, node: usize) {
        let (now, settings) = (self.ledger.network.now(), &self.ledger.plan.nodes[node]);
        let Node { iface, due, turned_away, .. } = &mut self.nodes[node];
        *due = iface.next_deadline().map_or(*due, |wait| (now + wait).min(*due));
        let (usage, counters) = (iface.tx().usage(), iface.tx().counters());
        assert!(usage.eps <= settings.max_num_eps && usage.half_open <= settings.max_half_open);
        assert!(usage.reorder_bytes <= settings.max_reorder);
        assert!(usage.reassembly_bytes <= settings.max_reassembly.max(settings.max_message_size));
        assert_eq!(counters.drops.malformed, 0);
        let is_full =
            usage.kept_bytes >= settings.max_kept || usage.deferred_bytes >= settings.max_deferred;
        let is_at_limit =
            usage.eps == settings.max_num_eps || usage.half_open == settings.max_half_open;
        self.ledger.histories[node].full.note(now, is_full);
        if std::mem::replace(turned_away, counters.drops.over_limit) < counters.drops.over_limit {
            // A limit may be reached and left within one call.
            self.ledger.histories[node].crowded.note(now, true);
        }
        self.ledger.histories[node].crowded.note(now, is_full || is_at_limit);
        self.equip_new_ends();
        self.audit_memory();
    }

    fn equip_new_ends(&mut self) {
        for end in &mut self.ledger.ends[self.equipped..] {
            let mut tx = self.nodes[end.peer].iface.tx();
            [end.memory, end.spare_memory] =
                [(); 2].map(|()| Some(Model::expose(&mut tx, &mut self.rng)));
        }
        self.equipped = self.ledger.ends.len();
    }

    fn audit_memory(&mut self) {
        self.ledger.to_audit.dedup();
        for id in self.ledger.to_audit.drain(..) {
            let end = &mut self.ledger.ends[id];
            let due = end.confirmed.max(end.arrived[0]).max(end.arrived[1]);
            let ordered = end.memory.as_mut().map(|model| (model, due));
            let deferred = end
                .deferred_access
                .as_mut()
                .map(|(index, model)| (model, *index + usize::from(end.ops[*index].has_succeeded)));
            for (model, due) in ordered.into_iter().chain(deferred) {
                assert!(
                    model.is_stale || model.is_explained(&mut self.nodes[end.peer].iface.tx(), due),
                    "end {id}: its accesses were not applied once and in order"
                );
            }
        }
    }

    pub fn check_empty(&mut self, node: usize) {
        let Node { iface, state, .. } = &mut self.nodes[node];
        let (usage, mut empty) = (iface.tx().usage(), Usage::default());
        empty.pool_bytes = usage.pool_bytes;
        // A stock peer's connection numbers are remembered.
        empty.peers = if self.ledger.plan.has_stock { usage.peers } else { 0 };
        assert_eq!(usage, empty, "node {node} holds something still");
        assert_eq!(state.device_events, [], "node {node} was not told");
        assert_eq!(iface.tx().counters().messages_received, state.received, "node {node}");
        let (count, seen) = (iface.tx().count(state.counter).unwrap(), state.count_seen);
        assert_eq!(count.succeeded + count.failed, state.counted, "node {node} has miscounted");
        assert!(count.succeeded >= seen.succeeded && count.failed >= seen.failed);
    }
}
