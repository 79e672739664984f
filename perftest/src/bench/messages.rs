//! The active message tests.
//!
//! A receiver replies to every half window of a stream, and each reply lets the sender go on by
//! that much. A ping-pong is the same with a window of one. At the end the sender says how many
//! messages it sent, and stops its clock when the receiver's handler has confirmed them.

use std::collections::VecDeque;
use std::marker::PhantomData;

use uct_ib_ud::{
    AmId, Buf, Ep, Event, Handler, Iface, Message, Notify, Pending, SendError, Token, Tx,
};

use super::Wiring;
use super::meter::{Meter, compute};
use super::payload::{Form, Outgoing, Payload};
use super::poller::{Poller, Workload, failure_in};
use crate::error::{Error, Kind, Result};
use crate::test::Test;

const DATA: AmId = AmId::new(5);
const REPLY: AmId = AmId::new(6);
const END: AmId = AmId::new(7);
const CONFIRM: AmId = AmId::new(8);
/// The length of a reply in a stream of messages that take several datagrams.
const SMALL_REPLY: usize = 8;
/// Trying every duty between two progress calls would take time quadratic in the endpoints.
const MOST_REFUSALS: usize = 16;

/// The counts of one endpoint.
#[derive(Clone, Copy, Default)]
struct Lane {
    sent: u64,
    /// `sent` may grow up to here.
    allowed: u64,
    received: u64,
    /// The value of `received` that calls for the next reply.
    reply_at: u64,
    replies_sent: u64,
    replies_received: u64,
}

/// Something to send that must not be forgotten if the endpoint has no room.
#[derive(Clone, Copy)]
enum Duty {
    Reply,
    End,
    Confirm,
}

/// One rank's side. Without `OPTIONS`, the loops hold no code for [`has_options`].
pub struct Messages<'a, F, const OPTIONS: bool> {
    test: &'a Test,
    payload: Payload,
    /// By [`Ep::index`].
    lanes: Vec<Lane>,
    targets: Vec<Ep>,
    /// The target whose turn it is.
    turn: usize,
    reply_every: u64,
    longest_reply: usize,
    /// How many more sends may await completion.
    completions_left: u64,
    unconfirmed: usize,
    duties: VecDeque<(Ep, Duty)>,
    kept: VecDeque<Buf>,
    since_gap: u64,
    failure: Option<Error>,
    /// Whether there may be a duty, a gap or a failure.
    needs_attention: bool,
    form: PhantomData<F>,
}

/// Whether `test` asks for work on each message that `ucx_perftest` does not do.
pub fn has_options(test: &Test) -> bool {
    test.verify
        || test.pending
        || test.keep > 0
        || test.mix_from.is_some()
        || test.peer_gap.is_some()
}

impl<'a, F: Form, const OPTIONS: bool> Messages<'a, F, OPTIONS> {
    pub fn new(test: &'a Test, iface: &mut Iface, wiring: Wiring) -> Result<Self> {
        let (mtu, is_ping_pong) = (iface.capabilities().mtu, test.pattern.is_ping_pong());
        let window = if is_ping_pong { 1 } else { test.window };
        let reply_every = window.div_ceil(2);
        let lane = Lane { allowed: window, reply_at: reply_every, ..Lane::default() };
        let lanes = wiring.eps.iter().map(|ep| ep.index() + 1).max().unwrap_or(0);
        Ok(Self {
            test,
            payload: Payload::new(test, &mut iface.tx())?,
            lanes: vec![lane; lanes],
            targets: wiring.targets,
            turn: 0,
            reply_every,
            longest_reply: if is_ping_pong || test.size <= mtu { test.size } else { SMALL_REPLY },
            completions_left: test.outstanding(mtu),
            unconfirmed: 0,
            duties: VecDeque::new(),
            kept: VecDeque::new(),
            since_gap: 0,
            failure: None,
            needs_attention: false,
            form: PhantomData,
        })
    }

    fn ping_pong(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()> {
        while meter.next_group().is_some() {
            let ep = self.next_target();
            while self.send_some(&mut poller.iface.tx(), ep, 1)? == 0 {
                poller.serve_once(self)?;
            }
            meter.lap_after_send()?;
            let sent = self.lanes[ep.index()].sent;
            while self.lanes[ep.index()].allowed == sent {
                poller.poll(self)?;
            }
            meter.gap(self.test);
        }
        meter.end_round_trips()
    }

    fn stream(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()> {
        // Several endpoints take turns, a message each.
        let turn_length = if self.targets.len() == 1 { u64::MAX } else { 1 };
        while let Some(group) = meter.next_group() {
            let mut left = group;
            while left > 0 {
                let (ep, mut wanted) = (self.next_target(), left.min(turn_length));
                left -= wanted;
                loop {
                    wanted -= self.send_some(&mut poller.iface.tx(), ep, wanted)?;
                    if wanted == 0 {
                        break;
                    }
                    poller.poll(self)?;
                }
            }
            meter.lap(group)?;
            meter.gap(self.test);
        }
        self.confirm(poller)
    }

    /// Waits until every target's handler has had all that was sent.
    fn confirm(&mut self, poller: &mut Poller) -> Result<()> {
        self.unconfirmed = self.targets.len();
        self.duties.extend(self.targets.iter().map(|&ep| (ep, Duty::End)));
        self.catch_up(&mut poller.iface)?;
        while self.unconfirmed > 0 {
            poller.serve_once(self)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn next_target(&mut self) -> Ep {
        let ep = self.targets[self.turn];
        self.turn = if self.turn + 1 == self.targets.len() { 0 } else { self.turn + 1 };
        ep
    }

    /// Sends as many of `wanted` messages as the window and the endpoint take, and says how many.
    #[inline(always)]
    fn send_some(&mut self, tx: &mut Tx<'_>, ep: Ep, mut wanted: u64) -> Result<u64> {
        let Lane { sent: first, allowed, .. } = self.lanes[ep.index()];
        if F::COMPLETES {
            wanted = wanted.min(self.completions_left);
        }
        let (mut number, end) = (first, allowed.min(first + wanted));
        while number < end {
            let outcome = if OPTIONS && self.test.pending {
                tx.pending_add(ep, Token(number))
            } else {
                self.send_data(tx, ep, number)
            };
            match outcome {
                Ok(()) => number += 1,
                Err(SendError::NoResource) => break,
                Err(error) => return Err(error.into()),
            }
        }
        self.lanes[ep.index()].sent = number;
        if F::COMPLETES {
            self.completions_left -= number - first;
        }
        Ok(number - first)
    }

    #[inline(always)]
    fn len(&self, number: u64) -> usize {
        if OPTIONS { self.payload.len(number) } else { self.test.size }
    }

    #[inline(always)]
    fn reply_len(&self, number: u64) -> usize {
        if OPTIONS { self.len(number).min(self.longest_reply) } else { self.longest_reply }
    }

    #[inline(always)]
    fn send_data(&self, tx: &mut Tx<'_>, ep: Ep, number: u64) -> Result<(), SendError> {
        let (len, notify) = (self.len(number), Token(number).into());
        F::send(tx, &self.payload, Outgoing { ep, id: DATA, number, len, notify })
    }

    #[inline(always)]
    fn send_reply(&mut self, tx: &mut Tx<'_>, ep: Ep) -> Result<(), SendError> {
        let number = self.lanes[ep.index()].replies_sent;
        let (len, notify) = (self.reply_len(number), Notify::NONE);
        F::send(tx, &self.payload, Outgoing { ep, id: REPLY, number, len, notify })?;
        self.lanes[ep.index()].replies_sent = number + 1;
        Ok(())
    }

    /// Out of line, to keep the handler small for the messages that need no reply.
    #[inline(never)]
    fn reply(&mut self, tx: &mut Tx<'_>, ep: Ep) {
        self.lanes[ep.index()].reply_at += self.reply_every;
        if self.send_reply(tx, ep).is_err() {
            self.postpone(ep, Duty::Reply);
        }
    }

    #[cold]
    fn postpone(&mut self, ep: Ep, duty: Duty) {
        self.duties.push_back((ep, duty));
        self.needs_attention = true;
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.needs_attention = true;
    }

    #[cold]
    fn out_of_order(&mut self, number: u64) {
        self.fail(Kind::Corrupt.because(format_args!("another message came in place of {number}")));
    }

    /// Checks the counter of a message that should be `number`, and does what the options ask.
    #[inline(always)]
    fn consume(&mut self, message: Message<'_>, number: u64, len: usize) {
        if message.data().first() != Some(&(number as u8)) {
            self.out_of_order(number);
        }
        if !OPTIONS {
            return;
        }
        if self.test.verify
            && let Err(error) = self.payload.verify(number, len, message.data())
        {
            self.fail(error);
        }
        if self.test.keep > 0 {
            if self.kept.len() == self.test.keep {
                self.kept.pop_front();
            }
            self.kept.push_back(message.keep());
        }
    }

    #[cold]
    fn control(&mut self, message: &Message<'_>) {
        let (ep, received) = (message.ep(), self.lanes[message.ep().index()].received);
        if message.id() == CONFIRM {
            self.unconfirmed = self.unconfirmed.saturating_sub(1);
        } else if message.id() == END && message.data() == received.to_le_bytes() {
            self.postpone(ep, Duty::Confirm);
        } else {
            let cause =
                format_args!("{received} messages arrived, which is not how many were sent");
            self.fail(Kind::Corrupt.because(cause));
        }
    }

    #[cold]
    fn catch_up(&mut self, iface: &mut Iface) -> Result<()> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let tx = &mut iface.tx();
        let mut refusals_left = self.duties.len().min(MOST_REFUSALS);
        while refusals_left > 0
            && let Some((ep, duty)) = self.duties.pop_front()
        {
            let outcome = match duty {
                Duty::Reply => self.send_reply(tx, ep),
                Duty::End => tx.am_short(ep, END, &self.lanes[ep.index()].sent.to_le_bytes()),
                Duty::Confirm => tx.am_short(ep, CONFIRM, &[]),
            };
            match outcome {
                Err(SendError::NoResource) => {
                    self.duties.push_back((ep, duty));
                    refusals_left -= 1;
                }
                other => other?,
            }
        }
        self.needs_attention = !self.duties.is_empty();
        if let Some(gap) = self.test.peer_gap.filter(|_| self.since_gap >= self.test.gap_every) {
            self.since_gap = 0;
            compute(gap);
        }
        Ok(())
    }
}

impl<F: Form, const OPTIONS: bool> Handler for Messages<'_, F, OPTIONS> {
    #[inline(always)]
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        let ep = message.ep();
        // Anyone may connect to an iface, but only the test's own endpoints count.
        let Some(lane) = self.lanes.get_mut(ep.index()) else { return };
        if message.id() == DATA {
            let number = lane.received;
            lane.received += 1;
            if lane.received == lane.reply_at {
                self.reply(tx, ep);
            }
            self.consume(message, number, self.len(number));
            if OPTIONS && self.test.peer_gap.is_some() {
                self.since_gap += 1;
                self.needs_attention |= self.since_gap >= self.test.gap_every;
            }
        } else if message.id() == REPLY {
            let number = lane.replies_received;
            lane.replies_received += 1;
            lane.allowed += self.reply_every;
            self.consume(message, number, self.reply_len(number));
        } else {
            self.control(&message);
        }
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        if let Some(error) = failure_in(&event) {
            self.fail(error);
        } else if let Event::Done(_) = event {
            self.completions_left += 1;
        }
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, Token(number): Token) -> Pending {
        match self.send_data(tx, ep, number) {
            Ok(()) => {}
            Err(SendError::NoResource) => return Pending::Later,
            Err(error) => self.fail(error.into()),
        }
        Pending::Done
    }
}

impl<F: Form, const OPTIONS: bool> Workload for Messages<'_, F, OPTIONS> {
    fn drive(&mut self, poller: &mut Poller, meter: &mut Meter<'_>) -> Result<()> {
        if self.test.pattern.is_ping_pong() {
            self.ping_pong(poller, meter)
        } else {
            self.stream(poller, meter)
        }
    }

    #[inline(always)]
    fn attend(&mut self, iface: &mut Iface) -> Result<()> {
        if self.needs_attention { self.catch_up(iface) } else { Ok(()) }
    }
}
