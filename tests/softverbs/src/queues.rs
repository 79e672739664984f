//! Queue pairs and completion queues: their states, their limits and what they hold.

use std::collections::VecDeque;

use rustix::io::{Errno, Result};

use crate::control::Kind;
use crate::device::{Notice, PORT};
use crate::fabric::Fabric;
use crate::objects::Id;
use crate::wire::Arrival;

/// Set in a queue pair's Q_Key, it takes privilege. Set in a send's, it selects the queue pair's.
pub const CONTROLLED_QKEY: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    SendError,
    Error,
}

/// The arguments of `ibv_modify_qp`.
pub struct Change {
    pub state: Option<State>,
    pub port: Option<u8>,
    pub pkey_index: Option<u16>,
    pub qkey: Option<u32>,
    pub has_psn: bool,
}

/// Exactly what was asked for: nothing is rounded up.
#[derive(Clone, Copy)]
pub struct Limits {
    pub sends: u32,
    pub receives: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline: u32,
    pub signal_all: bool,
}

#[derive(Clone, Copy)]
pub struct Sge {
    pub address: usize,
    pub len: usize,
    pub lkey: u32,
}

pub struct Send {
    pub wr_id: u64,
    pub ah: Id,
    pub remote_qp: u32,
    pub qkey: u32,
    pub signalled: bool,
    pub solicited: bool,
    /// Empty for an inline send.
    pub sges: Vec<Sge>,
    /// The payload as it was when posted.
    pub payload: Vec<u8>,
}

pub struct Receive {
    pub wr_id: u64,
    pub sges: Vec<Sge>,
}

pub struct Qp {
    pub device: usize,
    pub number: u32,
    pub pd: Id,
    pub send_cq: Id,
    pub receive_cq: Id,
    pub limits: Limits,
    pub state: State,
    pub qkey: u32,
    pub pkey_index: usize,
    /// Every send that holds a slot. It keeps it until its completion, or a later one, is polled.
    pub sends: VecDeque<Send>,
    /// How many of `sends`, from the front, the device has finished with.
    pub executed: usize,
    pub receives: VecDeque<Receive>,
}

impl Qp {
    /// Whether, as far as the program can know, a request still uses the handle or the lkey.
    pub fn needs(&self, ah: Id, lkey: Option<u32>) -> bool {
        let uses = |sges: &[Sge]| sges.iter().any(|sge| Some(sge.lkey) == lkey);
        self.state != State::Error
            && (self.sends.iter().any(|send| send.ah == ah || uses(&send.sges))
                || lkey.is_some() && self.receives.iter().any(|receive| uses(&receive.sges)))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Length,
    Protection,
    Flushed,
    General,
}

pub enum Done {
    Sent,
    Received(Arrival),
    Failed(Failure),
}

pub struct Completion {
    pub wr_id: u64,
    pub qp: Id,
    pub qp_number: u32,
    pub is_send: bool,
    pub done: Done,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Armed {
    Any,
    Solicited,
}

pub struct Cq {
    pub device: usize,
    pub channel: Option<Id>,
    pub capacity: usize,
    pub entries: VecDeque<Completion>,
    pub armed: Option<Armed>,
    pub broken: bool,
}

impl Fabric {
    pub fn qp(&mut self, id: Id) -> &mut Qp {
        self.objects.qps.get_mut(&id).expect("the caller checked the id")
    }

    fn cq(&mut self, id: Id) -> &mut Cq {
        self.objects.cqs.get_mut(&id).expect("the caller checked the id")
    }

    pub fn qps_where(&self, wanted: impl Fn(&Qp) -> bool) -> Vec<Id> {
        self.objects.qps.iter().filter(|(_, qp)| wanted(qp)).map(|(id, _)| *id).collect()
    }

    pub fn find_qp(&self, device: usize, number: u32) -> Option<Id> {
        self.qps_where(|qp| qp.device == device && qp.number == number).pop()
    }

    pub fn modify_qp(&mut self, id: Id, change: Change) -> Result<State> {
        use State::*;
        let device = self.enter("ibv_modify_qp", id, Kind::Qp)?;
        self.execute_sends(id);
        let from = self.qp(id).state;
        let to = change.state.unwrap_or(from);
        let Change { port, pkey_index, qkey, has_psn, .. } = change;
        // The required and optional attributes of each transition, as the kernel has them for UD.
        let given = (port.is_some(), pkey_index.is_some(), qkey.is_some(), has_psn);
        if !matches!(
            (from, to, given),
            (_, Reset | Error, (false, false, false, false))
                | (Reset, Init, (true, true, true, false))
                | (Init, Init, (_, _, _, false))
                | (Init, ReadyToReceive, (false, _, _, false))
                | (ReadyToReceive, ReadyToSend, (false, false, _, true))
                | (ReadyToSend | SendError, ReadyToSend, (false, false, _, false))
        ) {
            let what = format!("asked for {from:?} to {to:?}, or gave it the wrong attributes");
            // The program cannot know that the device has just moved the queue pair to an error.
            return Err(if from == Error { Errno::INVAL } else { self.report.violation(what) });
        }
        let pkeys = self.devices[device].spec.pkeys.len();
        if port.is_some_and(|port| port != PORT) || pkey_index.is_some_and(|i| pkeys <= i.into()) {
            return Err(Errno::INVAL);
        }
        if qkey.is_some_and(|qkey| qkey & CONTROLLED_QKEY != 0) {
            return Err(Errno::PERM);
        }
        let qp = self.qp(id);
        qp.state = to;
        qp.qkey = qkey.unwrap_or(qp.qkey);
        qp.pkey_index = pkey_index.map_or(qp.pkey_index, usize::from);
        if to == Reset {
            (qp.sends, qp.executed, qp.receives) = Default::default();
            self.objects.discard_completions(id);
        }
        self.flush(id);
        Ok(to)
    }

    /// Takes one send. `inline` says that its payload is already copied.
    pub fn post_send(&mut self, id: Id, mut send: Send, inline: bool) -> Result<()> {
        let device = self.device_of(id, Kind::Qp)?;
        let handle_pd = self.object(send.ah, Kind::Ah)?.parents[0];
        let qp = &self.objects.qps[&id];
        if !matches!(qp.state, State::ReadyToSend | State::SendError | State::Error) {
            return Err(self.report.violation("posted a send before the queue pair was ready"));
        }
        if handle_pd != qp.pd {
            return Err(self.report.violation("posted a handle of another protection domain"));
        }
        if send.sges.len() > qp.limits.send_sges as usize
            || inline && send.payload.len() > qp.limits.inline as usize
        {
            return Err(self.report.violation("posted too many entries or inline bytes"));
        }
        if qp.sends.len() == qp.limits.sends as usize {
            self.report.violation("posted to a full send queue");
            return Err(Errno::NOMEM);
        }
        if self.devices[device].faults.refuse_send.fires() {
            return Err(Errno::NOMEM);
        }
        send.signalled |= qp.limits.signal_all;
        if inline {
            send.sges.clear();
        } else {
            // A bad lkey is reported by a completion, when the send is executed.
            send.payload = self.gather(qp.pd, &send.sges).unwrap_or_default();
        }
        self.qp(id).sends.push_back(send);
        Ok(())
    }

    pub fn post_receive(&mut self, id: Id, receive: Receive) -> Result<()> {
        let device = self.device_of(id, Kind::Qp)?;
        let qp = &self.objects.qps[&id];
        if qp.state == State::Reset || receive.sges.len() > qp.limits.receive_sges as usize {
            return Err(self
                .report
                .violation("posted a receive too early or with too many entries"));
        }
        if qp.receives.len() == qp.limits.receives as usize {
            self.report.violation("posted to a full receive queue");
            return Err(Errno::NOMEM);
        }
        if self.devices[device].faults.refuse_receive.fires() {
            return Err(Errno::NOMEM);
        }
        self.qp(id).receives.push_back(receive);
        self.flush(id);
        Ok(())
    }

    pub fn poll(&mut self, id: Id, most: usize) -> Result<Vec<Completion>> {
        let device = self.device_of(id, Kind::Cq)?;
        self.execute_all_sends();
        if self.devices[device].dead || self.cq(id).broken {
            return Err(Errno::IO);
        }
        let entries = &mut self.cq(id).entries;
        let polled: Vec<_> = entries.drain(..most.min(entries.len())).collect();
        for completion in polled.iter().filter(|completion| completion.is_send) {
            let qp = self.qp(completion.qp);
            let freed = qp.sends.iter().position(|send| send.signalled).map_or(0, |at| at + 1);
            qp.sends.drain(..freed);
            qp.executed -= freed;
        }
        Ok(polled)
    }

    pub fn arm(&mut self, id: Id, armed: Armed) -> Result<()> {
        let device = self.device_of(id, Kind::Cq)?;
        // These complete just too early to raise an event, so the program has to poll once more.
        self.execute_all_sends();
        if self.devices[device].dead {
            return Err(Errno::IO);
        }
        let cq = self.cq(id);
        cq.armed = cq.armed.filter(|earlier| *earlier == Armed::Any).or(Some(armed));
        Ok(())
    }

    /// Ends the oldest send that is not yet executed.
    pub fn complete_send(&mut self, id: Id, done: Done) {
        let qp = self.qp(id);
        let send = &mut qp.sends[qp.executed];
        qp.executed += 1;
        send.signalled |= matches!(done, Done::Failed(_));
        if send.signalled {
            let wr_id = send.wr_id;
            self.complete(id, wr_id, true, done);
        }
    }

    pub fn complete(&mut self, qp: Id, wr_id: u64, is_send: bool, done: Done) {
        let &mut Qp { number, send_cq, receive_cq, .. } = self.qp(qp);
        let id = if is_send { send_cq } else { receive_cq };
        let cq = self.cq(id);
        if cq.broken {
            return;
        }
        if cq.entries.len() == cq.capacity {
            self.report.violation("overran a completion queue");
            return self.break_cq(id);
        }
        let urgent =
            matches!(done, Done::Failed(_) | Done::Received(Arrival { solicited: true, .. }));
        cq.entries.push_back(Completion { wr_id, qp, qp_number: number, is_send, done });
        let fired = cq.armed.take_if(|armed| urgent || *armed == Armed::Any);
        if let (Some(_), Some(channel)) = (fired, cq.channel) {
            self.objects.channels.entry(channel).and_modify(|events| events.push(id));
        }
    }

    /// Fails whatever a queue pair in an error state can no longer do.
    pub fn flush(&mut self, id: Id) {
        while let qp = self.qp(id)
            && matches!(qp.state, State::SendError | State::Error)
            && qp.executed < qp.sends.len()
        {
            self.complete_send(id, Done::Failed(Failure::Flushed));
        }
        while self.qp(id).state == State::Error
            && let Some(receive) = self.qp(id).receives.pop_front()
        {
            self.complete(id, receive.wr_id, false, Done::Failed(Failure::Flushed));
        }
    }

    pub fn break_qp(&mut self, id: Id) {
        if std::mem::replace(&mut self.qp(id).state, State::Error) != State::Error {
            self.notify(id, Notice::Qp(id));
            self.flush(id);
        }
    }

    pub fn break_cq(&mut self, id: Id) {
        self.cq(id).broken = true;
        self.notify(id, Notice::Cq(id));
        for qp in self.qps_where(|qp| qp.send_cq == id || qp.receive_cq == id) {
            self.break_qp(qp);
        }
    }
}
