//! The one-sided tests: puts, gets and atomics on memory that every rank exposes.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use uct_ib_ud::{
    AtomicOp, AtomicRegion, Done, Ep, Event, Flush, Handler, Iface, Message, Notify, Place, Region,
    RemoteKey, Rights, SendError, Token, Tx, Width,
};

use super::meter::Meter;
use super::payload::{Form, Payload};
use super::poller::{Poller, Workload, failure_in};
use crate::error::{Error, Kind, Result};
use crate::test::{Pattern, Test};

/// The message that exposed bytes hold at first: the one before message 0.
const INITIAL: u64 = u64::MAX;

/// What a rank exposes.
pub struct Exposed {
    pub key: RemoteKey,
    cell: Option<AtomicRegion>,
}

impl Exposed {
    pub fn new(test: &Test, payload: &Payload, tx: &mut Tx<'_>) -> Result<Self> {
        if test.pattern.is_atomic() {
            let cell: AtomicRegion = match test.size {
                4 => Arc::<[_]>::from([AtomicU32::new(0)]).into(),
                _ => Arc::<[_]>::from([AtomicU64::new(0)]).into(),
            };
            return Ok(Self { key: tx.expose_atomics(cell.clone())?, cell: Some(cell) });
        }
        let mut region = tx.alloc(test.size)?;
        region[..test.size].copy_from_slice(payload.bytes(INITIAL, test.size));
        Ok(Self { key: tx.expose(region, Rights::READ | Rights::WRITE)?, cell: None })
    }
}

/// One rank's side. `F` is the call that puts.
pub struct Remote<'a, F> {
    test: &'a Test,
    payload: Payload,
    own: Exposed,
    theirs: Place,
    eps: Vec<Ep>,
    turn: usize,
    is_sender: bool,
    /// The operations started here.
    started: u64,
    /// The puts of a ping-pong that have landed here.
    landed: u64,
    awaited: u64,
    outstanding: u64,
    /// Where gets may go.
    spares: Vec<Region>,
    failure: Option<Error>,
    form: PhantomData<F>,
}

impl<'a, F: Form> Remote<'a, F> {
    pub fn new(
        test: &'a Test,
        iface: &Iface,
        wiring: super::Wiring,
        payload: Payload,
        (own, theirs): (Exposed, RemoteKey),
    ) -> Self {
        Self {
            test,
            payload,
            own,
            theirs: theirs.at(0),
            is_sender: !wiring.targets.is_empty(),
            eps: wiring.eps,
            turn: 0,
            started: 0,
            landed: 0,
            awaited: 0,
            outstanding: test.outstanding(iface.capabilities().mtu),
            spares: Vec::new(),
            failure: None,
            form: PhantomData,
        }
    }

    #[inline(always)]
    fn put(&mut self, tx: &mut Tx<'_>, ep: Ep) -> Result<(), SendError> {
        // In a ping-pong, the put that comes back is the completion.
        let is_awaited = F::COMPLETES && self.test.pattern == Pattern::PutBw;
        let notify = if is_awaited { Token(self.started).into() } else { Notify::NONE };
        F::put(tx, &self.payload, ep, self.theirs, self.started, notify)?;
        self.awaited += u64::from(is_awaited);
        Ok(())
    }

    #[inline(always)]
    fn get(&mut self, tx: &mut Tx<'_>, ep: Ep) -> Result<(), SendError> {
        let into = self.spares.pop().unwrap_or_else(|| vec![0; self.test.size].into());
        tx.get(ep, self.theirs, into, Token(self.started)).map_err(|(error, into)| {
            self.spares.push(into);
            error
        })?;
        self.awaited += 1;
        Ok(())
    }

    #[inline(always)]
    fn width(&self) -> Width {
        if self.test.size == 4 { Width::U32 } else { Width::U64 }
    }

    #[inline(always)]
    fn add(&mut self, tx: &mut Tx<'_>, ep: Ep) -> Result<(), SendError> {
        tx.atomic(ep, self.theirs, self.width(), AtomicOp::Add(1), Notify::NONE)
    }

    /// Each kind finds its own number in the cell, and leaves the next.
    #[inline(always)]
    fn fetch(&mut self, tx: &mut Tx<'_>, ep: Ep) -> Result<(), SendError> {
        let number = self.started;
        let op = match self.test.pattern {
            Pattern::Swap => AtomicOp::Swap(number + 1),
            Pattern::Cswap => AtomicOp::CompareSwap { expected: number, new: number + 1 },
            _ => AtomicOp::Add(1),
        };
        tx.atomic(ep, self.theirs, self.width(), op, Token(number))?;
        self.awaited += 1;
        Ok(())
    }

    /// Starts `operation` on the next endpoint, as soon as that can be done.
    #[inline(always)]
    fn start(&mut self, poller: &mut Poller, operation: impl Operation<Self>) -> Result<()> {
        let ep = self.eps[self.turn];
        self.turn = if self.turn + 1 == self.eps.len() { 0 } else { self.turn + 1 };
        loop {
            if self.awaited < self.outstanding {
                match operation(self, &mut poller.iface.tx(), ep) {
                    Ok(()) => break,
                    Err(SendError::NoResource) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            poller.serve_once(self)?;
        }
        self.started += 1;
        Ok(())
    }

    fn round_trips(
        &mut self,
        poller: &mut Poller,
        meter: &mut Meter<'_>,
        operation: impl Operation<Self>,
    ) -> Result<()> {
        let is_ping_pong = self.test.pattern.is_ping_pong();
        while meter.next_group().is_some() {
            self.start(poller, operation)?;
            meter.lap_after_send()?;
            while self.awaited == self.outstanding || is_ping_pong && self.landed < self.started {
                poller.poll(self)?;
            }
            meter.gap(self.test);
        }
        self.drain(poller)?;
        meter.end_round_trips()
    }

    fn stream(
        &mut self,
        poller: &mut Poller,
        meter: &mut Meter<'_>,
        operation: impl Operation<Self>,
    ) -> Result<()> {
        while let Some(group) = meter.next_group() {
            for _ in 0..group {
                self.start(poller, operation)?;
            }
            meter.lap(group)?;
            meter.gap(self.test);
        }
        for index in 0..self.eps.len() {
            while !is_flushed(&mut poller.iface, self.eps[index])? {
                poller.serve_once(self)?;
            }
        }
        self.drain(poller)
    }

    fn drain(&mut self, poller: &mut Poller) -> Result<()> {
        while self.awaited > 0 {
            poller.serve_once(self)?;
        }
        Ok(())
    }

    /// Looks for the last byte of the next put of a ping-pong, and answers if that is our part.
    #[inline(always)]
    fn watch(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let size = self.test.size;
        let last = self.payload.bytes(self.landed, size)[size - 1];
        if let Some(memory) = tx.memory(self.own.key).filter(|memory| memory[size - 1] == last) {
            if self.test.verify {
                self.payload.verify(self.landed, size, &memory[..size])?;
            }
            self.landed += 1;
        }
        if !self.is_sender && self.started < self.landed {
            match self.put(tx, self.eps[0]) {
                Ok(()) => self.started += 1,
                Err(SendError::NoResource) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn complete(&mut self, done: Done) -> Result<()> {
        self.awaited -= 1;
        let (pattern, verify) = (self.test.pattern, self.test.verify);
        if pattern.is_atomic() && verify {
            return self.check_cell(done.result.unwrap_or_default(), done.token.0);
        }
        let fetched = done.buf.filter(|_| pattern.is_get());
        if let Some(mut region) = fetched.and_then(|buf| buf.try_into_region().ok()) {
            if verify {
                self.payload.verify(INITIAL, self.test.size, &region)?;
                region.fill_with(Default::default);
            }
            self.spares.push(region);
        }
        Ok(())
    }

    fn check_cell(&self, found: u64, operations: u64) -> Result<()> {
        if found == operations & (u64::MAX >> (64 - 8 * self.test.size)) {
            return Ok(());
        }
        Err(Kind::Corrupt.because(format_args!("{operations} atomics have left {found}")))
    }
}

/// Tries to start one operation.
trait Operation<W>: Fn(&mut W, &mut Tx<'_>, Ep) -> Result<(), SendError> + Copy {}
impl<W, T: Fn(&mut W, &mut Tx<'_>, Ep) -> Result<(), SendError> + Copy> Operation<W> for T {}

fn is_flushed(iface: &mut Iface, ep: Ep) -> Result<bool> {
    match iface.tx().flush(ep, Notify::NONE) {
        Err(SendError::NoResource) => Ok(false),
        other => Ok(other? == Flush::Done),
    }
}

impl<F: Form> Handler for Remote<'_, F> {
    fn message(&mut self, _: &mut Tx<'_>, _: Message<'_>) {}

    #[inline]
    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        let failure = match (failure_in(&event), event) {
            (None, Event::Done(done)) => self.complete(done).err(),
            (failure, _) => failure,
        };
        if let Some(error) = failure {
            self.failure.get_or_insert(error);
        }
    }
}

impl<F: Form> Workload for Remote<'_, F> {
    fn drive(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()> {
        match self.test.pattern {
            Pattern::PutLat => self.round_trips(poller, meter, Self::put),
            Pattern::PutBw => self.stream(poller, meter, Self::put),
            Pattern::Get => self.round_trips(poller, meter, Self::get),
            Pattern::GetBw => self.stream(poller, meter, Self::get),
            Pattern::AddMr => self.stream(poller, meter, Self::add),
            _ => self.round_trips(poller, meter, Self::fetch),
        }
    }

    #[inline(always)]
    fn attend(&mut self, iface: &mut Iface) -> Result<()> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        if self.test.pattern == Pattern::PutLat { self.watch(&mut iface.tx()) } else { Ok(()) }
    }

    fn audit(&mut self, iface: &mut Iface, operations: u64) -> Result<()> {
        let size = self.test.size;
        match &self.own.cell {
            _ if !self.test.verify || self.test.pattern.is_get() => Ok(()),
            Some(AtomicRegion::U32(cell)) => {
                self.check_cell(cell[0].load(Relaxed).into(), operations)
            }
            Some(AtomicRegion::U64(cell)) => self.check_cell(cell[0].load(Relaxed), operations),
            // Each put of a ping-pong was checked as it landed.
            None if self.test.pattern == Pattern::PutLat => Ok(()),
            None => iface.tx().memory(self.own.key).map_or(Ok(()), |memory| {
                self.payload.verify(operations.wrapping_sub(1), size, &memory[..size])
            }),
        }
    }
}
