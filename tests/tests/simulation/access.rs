//! Puts, gets and atomics, and operations that wait for a counter.

use fastrand::Rng;
use uct_ib_ud::{AmId, AtomicOp, Buf, Failure, Operation, Rights, Tx, Width};

use crate::app::App;
use crate::ledger::{EndId, Kind, LABEL_LEN, Op, payload};
use crate::memory::{CELLS, CONSTANT, Model, WRITABLE};
use crate::plan::{one_in, pick};

/// An access, and what must come of it.
struct Access {
    operation: Operation,
    op: Op,
    /// Where it writes, and what.
    effect: (usize, Vec<u8>),
}

impl App<'_> {
    /// Any access to `model`, which is at times one that the peer must refuse.
    fn any_access(&mut self, tx: &mut Tx<'_>, id: EndId, model: &Model) -> Access {
        let (right, area) = match self.rng.u32(..8) {
            0..3 => (Rights::ATOMIC, CELLS),
            3..6 => (Rights::WRITE, WRITABLE),
            _ => (Rights::READ, pick(self.rng, &[&CONSTANT, &WRITABLE]).clone()),
        };
        let width = pick(self.rng, &[Width::U32, Width::U64]);
        let width = model.width().filter(|_| !one_in(self.rng, 8)).unwrap_or(width);
        let (len, alignment) = match (right, width) {
            (Rights::ATOMIC, Width::U32) => (4, 4),
            (Rights::ATOMIC, Width::U64) => (8, 8),
            _ => (self.any_len(id).min(area.len()), 1),
        };
        let at = self.rng.usize(area.start..=area.end - len) / alignment * alignment;
        let is_denied = !model.allows(right) || model.width().is_some_and(|only| only != width);
        let (offset, doom) = match self.rng.u32(..30) {
            _ if self.ledger.ends[id].is_stock => (at, Some(Failure::Unsupported)),
            _ if is_denied => (at, Some(Failure::AccessDenied)),
            0 => (model.latest.len() + alignment - len, Some(Failure::OutOfBounds)),
            1 if alignment > 1 => (self.rng.usize(1..alignment), Some(Failure::Misaligned)),
            _ => (at, None),
        };
        let place = model.key.at(offset as u64);
        let old = if doom.is_none() { &model.latest[at..][..len] } else { &[][..] };
        let (operation, op, written) = match right {
            Rights::ATOMIC => {
                let (atomic, found, new) = any_atomic(self.rng, old);
                (Operation::Atomic(place, width, atomic), self.op(Kind::Atomic { found }), new)
            }
            Rights::WRITE => {
                let data = payload(self.next_token(id), len);
                let buf = self.lend(tx, &data);
                let op = Op { lent: Some(buf.clone()), ..self.op(Kind::Put) };
                (Operation::Put(place, buf), op, data)
            }
            _ => {
                let op = self.op(Kind::Get { expected: Buf::copy_from(old) });
                (Operation::Get(place, self.region(tx, len)), op, Vec::new())
            }
        };
        let effect = if doom.is_none() { (at, written) } else { (0, Vec::new()) };
        Access { operation, op: Op { doom, ..op }, effect }
    }

    pub fn access(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let Some(mut model) = self.ledger.ends[id].memory.take() else { return };
        let Access { operation, mut op, effect } = self.any_access(tx, id, &model);
        let (ep, notify) = (self.ledger.ends[id].ep, self.notify(id, &mut op));
        let outcome = match (operation, self.rng.u32(..3)) {
            (Operation::Put(to, data), 0) => {
                tx.put_zcopy(ep, to, data, notify).map_err(|(error, _)| error)
            }
            (Operation::Put(to, data), way) => {
                op.lent = None;
                match way {
                    1 => tx.put_short(ep, to, &data, notify),
                    _ => tx.put_bcopy(ep, to, data.len(), |out| out.copy_from_slice(&data), notify),
                }
            }
            (Operation::Get(from, into), _) => {
                let outcome = tx.get(ep, from, into, notify).map_err(|(error, _)| error);
                if outcome.is_ok() && WRITABLE.contains(&effect.0) {
                    let _ = tx.fence(ep);
                }
                outcome
            }
            (Operation::Atomic(at, width, atomic), _) => tx.atomic(ep, at, width, atomic, notify),
            (other, _) => unreachable!("{other:?} is no access"),
        };
        if outcome.is_ok() {
            model.write(self.ledger.ends[id].ops.len(), effect);
        }
        self.ledger.ends[id].memory = Some(model);
        let _ = self.attempt(id, op, outcome);
    }

    /// A deferred access keeps no order with others, so it has memory of its own.
    pub fn defer(&mut self, tx: &mut Tx<'_>, id: EndId) {
        let (token, index) = (self.next_token(id), self.ledger.ends[id].ops.len());
        let spare = self.ledger.ends[id].spare_memory.take_if(|_| !one_in(self.rng, 3));
        let (operation, op) = if let Some(mut model) = spare {
            let Access { operation, op, effect } = self.any_access(tx, id, &model);
            model.write(index, effect);
            self.ledger.ends[id].deferred_access = Some((index, model));
            (operation, op)
        } else {
            let (am, len) = (AmId::new(1), self.any_len(id).max(LABEL_LEN));
            let buf = self.lend(tx, &payload(token, len));
            let op = Op { lent: Some(buf.clone()), ..self.op(Kind::Message { id: am, len }) };
            (Operation::Send(am, buf), op)
        };
        let (trigger, threshold) = (tx.create_counter(), self.rng.u64(1..4));
        tx.defer(trigger, threshold, self.ledger.ends[id].ep, operation, token);
        tx.add_to_counter(trigger, threshold - 1);
        self.issue(id, Op { is_deferred: true, is_held: true, ..op });
        self.state.triggers.push((trigger, id, index));
    }

    /// Starts most deferred operations, and cancels the others.
    pub fn fire_triggers(&mut self, tx: &mut Tx<'_>) {
        for (trigger, id, index) in std::mem::take(&mut self.state.triggers) {
            if !one_in(self.rng, 4) {
                tx.add_to_counter(trigger, 1);
                self.ledger.ends[id].ops[index].is_held = false;
            }
            tx.destroy_counter(trigger);
            assert_eq!(tx.count(trigger), None);
        }
    }
}

/// An operation on `cell`, what it reports, and what it leaves there.
fn any_atomic(rng: &mut Rng, cell: &[u8]) -> (AtomicOp, u64, Vec<u8>) {
    let (a, b, addend) = (rng.u64(..), rng.u64(..), rng.f64());
    let narrow = cell.try_into().ok().map(u32::from_ne_bytes);
    let old = narrow.map_or(cell.try_into().map_or(0, u64::from_ne_bytes), u64::from);
    // The high half of an operand must not count for a narrow cell.
    let (unsigned, is_less_signed, sum) = match narrow {
        Some(old) => {
            let sum = f32::from_bits(old) + addend as f32;
            (u64::from(a as u32), (a as i32) < old as i32, sum.to_bits().into())
        }
        None => (a, (a as i64) < old as i64, (f64::from_bits(old) + addend).to_bits()),
    };
    let choices = [
        (AtomicOp::Add(a), old.wrapping_add(a)),
        (AtomicOp::And(a), old & a),
        (AtomicOp::Or(a), old | a),
        (AtomicOp::Xor(a), old ^ a),
        (AtomicOp::AndXor { and: a, xor: b }, (old & a) ^ b),
        (AtomicOp::Min(a), old.min(unsigned)),
        (AtomicOp::Max(a), old.max(unsigned)),
        (AtomicOp::SignedMin(a as i64), if is_less_signed { a } else { old }),
        (AtomicOp::SignedMax(a as i64), if is_less_signed { old } else { a }),
        (AtomicOp::Swap(a), a),
        (AtomicOp::Read, old),
        (AtomicOp::Write(a), a),
        (AtomicOp::CompareSwap { expected: old, new: a }, a),
        (AtomicOp::CompareSwap { expected: !old, new: a }, old),
        (AtomicOp::MaskedSwap { mask: a, new: b }, old ^ ((old ^ b) & a)),
        (AtomicOp::FloatAdd(addend), sum),
    ];
    let (atomic, new) = pick(rng, &choices);
    let left = narrow.map_or(new.to_ne_bytes().into(), |_| (new as u32).to_ne_bytes().into());
    (atomic, if atomic == AtomicOp::Write(a) { 0 } else { old }, left)
}
