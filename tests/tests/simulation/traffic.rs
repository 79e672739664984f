//! What an application does with a connection.

use uct_ib_ud::{
    AmId, AtomicOp, Buf, Failure, Flush, Notify, Operation, SendError, Token, Tx, Width,
};

use crate::app::App;
use crate::ledger::{ASYNC_ID, EndId, Kind, LABEL_LEN, Op, payload, token};
use crate::memory::{CELL, CONSTANT, WRITABLE};
use crate::plan::{one_in, pick};

impl App<'_> {
    pub fn use_connection(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let ep = self.ledger.ends[id].ep;
        match self.rng.u32(..100) {
            0..25 => drop(self.send_any(tx, id)),
            25..35 => self.send_burst(tx, id),
            35..47 => self.send_zero_copy(tx, id),
            47..70 => (0..pick(self.rng, &[1, 1, 6])).for_each(|_| self.access(tx, id)),
            70..77 => self.flush(tx, id),
            77..80 => self.check(tx, id),
            80..84 => self.add_pending(tx, id),
            84 => {
                let (purged, end) = (tx.pending_purge(ep), &mut self.ledger.ends[id]);
                let expected = Vec::from(std::mem::take(&mut end.pending));
                assert!(purged == expected || purged.is_empty(), "end {id}: a wrong purge");
            }
            85..87 => self.defer(tx, id),
            87..89 => self.fire_triggers(tx),
            89..91 => drop(tx.post_buffer(ep, vec![0; self.rng.usize(..8192)].into())),
            91 => {
                self.ledger.trace(format_args!("end {id} is paused"));
                tx.pause(ep);
            }
            92..96 => tx.resume(ep),
            96 => drop(tx.flush_all()),
            _ => self.release_kept(),
        }
    }

    pub fn op(&self, kind: Kind) -> Op {
        Op {
            kind,
            issued: self.ledger.network.now(),
            doom: None,
            is_deferred: false,
            is_silent: false,
            is_counted: false,
            awaits_done: true,
            has_succeeded: false,
            is_delivered: false,
        }
    }

    fn next_token(&self, id: EndId) -> Token {
        token(id, self.ledger.ends[id].ops.len())
    }

    /// Chooses how the end of `op` is reported.
    fn notify(&mut self, id: EndId, op: &mut Op) -> Notify {
        (op.awaits_done, op.is_counted) = (!one_in(self.rng, 3), one_in(self.rng, 4));
        op.is_silent = !op.awaits_done && !op.is_counted;
        Notify {
            token: op.awaits_done.then(|| self.next_token(id)),
            counter: op.is_counted.then_some(self.state.counter),
        }
    }

    pub fn issue(&mut self, id: EndId, op: Op) {
        let index = self.ledger.ends[id].ops.len();
        self.ledger.trace(format_args!("end {id} issues {index}: {op:?}"));
        self.state.counted += u64::from(op.is_counted);
        self.ledger.ends[id].ops.push(op);
    }

    /// Records a send if the library took it, and checks the reason if not.
    fn attempt(
        &mut self,
        id: EndId,
        op: Op,
        outcome: Result<(), SendError>,
    ) -> Result<(), SendError> {
        let end = &self.ledger.ends[id];
        match outcome {
            Ok(()) => {
                assert!(end.pending.is_empty(), "end {id}: a send overtook a pending request");
                assert!(!end.is_released, "end {id}: a send after its release");
                self.issue(id, op);
            }
            Err(SendError::Unsupported) => assert!(end.is_stock),
            Err(SendError::TooLarge { len, limit }) => assert!(len > limit && op.doom.is_some()),
            Err(_) => {}
        }
        outcome
    }

    fn max_len(&self, id: EndId) -> usize {
        let (end, plan) = (&self.ledger.ends[id], &self.ledger.plan);
        let limits = [end.node, end.peer].map(|node| plan.nodes[node].max_message_size);
        if end.is_stock { plan.safe_len() } else { limits[0].min(limits[1]) }
    }

    /// Often within a few bytes of what fills a datagram.
    fn any_len(&mut self, id: EndId) -> usize {
        let mtu = pick(self.rng, &[256, usize::from(self.ledger.plan.network.mtu)]);
        let len = match self.rng.u32(..10) {
            0..5 => self.rng.usize(..64),
            5..7 => mtu - self.rng.usize(..72),
            7 => self.rng.usize(..mtu),
            _ => self.rng.usize(..=self.max_len(id)),
        };
        len.min(self.max_len(id))
    }

    fn any_message(&mut self, id: EndId) -> (AmId, usize) {
        // The oracle needs a label until it knows who reads.
        let least = if self.ledger.ends[id].partner.is_some() { 0 } else { LABEL_LEN };
        let am =
            pick(self.rng, &[AmId::new(0), AmId::new(0), AmId::new(0), AmId::new(9), ASYNC_ID]);
        (am, self.any_len(id).max(least))
    }

    pub fn send_any(&mut self, tx: &mut Tx<'_>, id: EndId) -> Result<(), SendError> {
        let (am, len) = self.any_message(id);
        self.send(tx, id, am, len)
    }

    pub fn send(
        &mut self,
        tx: &mut Tx<'_>,
        id: EndId,
        am: AmId,
        len: usize,
    ) -> Result<(), SendError> {
        let (ep, data) = (self.ledger.ends[id].ep, payload(self.next_token(id), len));
        let outcome = match self.rng.u32(..3) {
            0 => tx.am_short(ep, am, &data),
            1 => tx.am_short_iov(ep, am, &[&data[..len / 3], &[], &data[len / 3..]]),
            _ => tx.am_bcopy(ep, am, len, |out| out.copy_from_slice(&data)),
        };
        let op = Op { awaits_done: false, ..self.op(Kind::Message { id: am, len }) };
        self.attempt(id, op, outcome)
    }

    fn send_burst(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (am, len) = self.any_message(id);
        for _ in 0..pick(self.rng, &[4, 20, 100]) {
            if self.send(tx, id, am, len).is_err() {
                return self.add_pending(tx, id);
            }
        }
    }

    fn send_zero_copy(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (am, mut len) = self.any_message(id);
        let is_too_large = one_in(self.rng, 30);
        if is_too_large {
            len = self.max_len(id) + 1;
        }
        let mut op = self.op(Kind::Message { id: am, len });
        op.doom = is_too_large.then_some(Failure::TooLarge);
        let (data, notify) =
            (Buf::from(payload(self.next_token(id), len)), self.notify(id, &mut op));
        let cut = pick(self.rng, &[0, 8, 13, 128]).min(len);
        let outcome =
            tx.am_zcopy(self.ledger.ends[id].ep, am, &data[..cut], data.slice(cut..len), notify);
        let _ = self.attempt(id, op, outcome.map_err(|(error, _)| error));
    }

    fn access(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let end = &self.ledger.ends[id];
        let Some(memory) = &end.memory else { return };
        let (ep, key, index, is_stock) = (end.ep, memory.key, end.ops.len(), end.is_stock);
        let found = u64::from_ne_bytes(memory.latest[CELL].try_into().unwrap());
        let (choice, is_stray) = (self.rng.u32(..8), one_in(self.rng, 25));
        let area = match choice {
            3..=5 => CELL,
            6 => CONSTANT,
            _ => WRITABLE,
        };
        let len = if area == CELL { CELL.len() } else { self.any_len(id).min(area.len()) };
        let at = self.rng.usize(area.start..=area.end - len);
        let place = key.at(if is_stray { WRITABLE.end + 8 } else { at } as u64);
        let mut op = self.op(Kind::Put { len });
        op.doom =
            is_stock.then_some(Failure::Unsupported).or(is_stray.then_some(Failure::OutOfBounds));
        let (notify, mut written) = (self.notify(id, &mut op), payload(self.next_token(id), len));
        let outcome = match choice {
            0 => tx.put_short(ep, place, &written, notify),
            1 => tx.put_bcopy(ep, place, len, |out| out.copy_from_slice(&written), notify),
            2 => {
                tx.put_zcopy(ep, place, written.clone().into(), notify).map_err(|(error, _)| error)
            }
            3..6 => {
                let (atomic, result) = self.any_atomic(found);
                (op.kind, written) = (Kind::Atomic { found }, result.to_ne_bytes().into());
                tx.atomic(ep, place, Width::U64, atomic, notify)
            }
            _ => {
                let latest = &self.ledger.ends[id].memory.as_ref().unwrap().latest;
                op.kind = Kind::Get { expected: Buf::copy_from(&latest[at..][..len]) };
                written.clear();
                let outcome = tx.get(ep, place, vec![0; len].into(), notify);
                if outcome.is_ok() && area == WRITABLE {
                    let _ = tx.fence(ep);
                }
                outcome.map_err(|(error, _)| error)
            }
        };
        let has_effect = op.doom.is_none();
        if self.attempt(id, op, outcome).is_ok() && has_effect {
            self.ledger.ends[id].memory.as_mut().unwrap().write(index, at, &written);
        }
    }

    /// An operation, and what it makes of `found`.
    fn any_atomic(&mut self, found: u64) -> (AtomicOp, u64) {
        let operand = self.rng.u64(..);
        match self.rng.u32(..4) {
            0 => (AtomicOp::Xor(operand), found ^ operand),
            1 => (AtomicOp::CompareSwap { expected: found, new: operand }, operand),
            _ => (AtomicOp::Add(operand), found.wrapping_add(operand)),
        }
    }

    pub fn flush(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let mut op = self.op(Kind::Flush);
        let mut notify = self.notify(id, &mut op);
        // A counter alone would not tell the oracle which refusal the flush has taken.
        op.is_counted &= op.awaits_done;
        notify.counter.take_if(|_| !op.is_counted);
        match tx.flush(self.ledger.ends[id].ep, notify) {
            Ok(Flush::InProgress) => self.issue(id, op),
            Ok(Flush::Done) => {
                self.issue(
                    id,
                    Op { awaits_done: false, is_counted: false, has_succeeded: true, ..op },
                );
                self.ledger.confirm(id, self.ledger.ends[id].ops.len());
            }
            Err(SendError::Earlier(cause)) => {
                assert!(self.ledger.take_refusal(id, cause), "end {id}: {cause:?} from nowhere");
            }
            Err(_) => {}
        }
    }

    fn check(&mut self, tx: &mut Tx<'_>, id: EndId) {
        if tx.check(self.ledger.ends[id].ep, self.next_token(id)).is_ok() {
            self.issue(id, self.op(Kind::Flush));
        }
    }

    fn add_pending(&mut self, tx: &mut Tx<'_>, id: EndId) {
        for _ in 0..pick(self.rng, &[1, 5, 30]) {
            let (request, end) = (Token(self.rng.u64(..)), &mut self.ledger.ends[id]);
            end.pending.extend(tx.pending_add(end.ep, request).ok().map(|()| request));
        }
    }

    fn defer(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (am, len) = (AmId::new(1), self.any_len(id).max(LABEL_LEN));
        let (token, trigger) = (self.next_token(id), tx.create_counter());
        let operation = Operation::Send(am, payload(token, len).into());
        tx.defer(trigger, 1, self.ledger.ends[id].ep, operation, token);
        self.issue(id, Op { is_deferred: true, ..self.op(Kind::Message { id: am, len }) });
        self.state.triggers.push(trigger);
    }

    pub fn fire_triggers(&mut self, tx: &mut Tx<'_>) {
        for trigger in std::mem::take(&mut self.state.triggers) {
            tx.add_to_counter(trigger, u64::from(!one_in(self.rng, 4)));
            tx.destroy_counter(trigger);
        }
    }
}
