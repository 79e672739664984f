//! The request, accept and reject that open a connection to a listener.

use std::time::Duration;

use ucs_util::Time;
use uct_core::{Buf, Failure};

use super::Conn;
use crate::iface::active::Closing;
use crate::iface::agenda::Timer;
use crate::iface::endpoint::{Owner, State};
use crate::iface::event::{ConnectionRequest, Event, Notify};
use crate::iface::job::{Job, Transfer};
use crate::wire::record::{Record, Refusal};

impl Conn<'_> {
    pub(super) fn on_greeting(&mut self, record: Record, data: Buf) -> Result<(), Failure> {
        let ep = self.ep.handle;
        match record {
            Record::Request { service, .. } => {
                self.ep.state = State::Deciding;
                match self.common.listeners.admit(self.id, service) {
                    Ok(()) => {
                        let (client, dropped) =
                            (self.peer.address, self.common.listeners.dropped.clone());
                        self.common.report(Event::Request(ConnectionRequest {
                            service,
                            client,
                            data,
                            ep,
                            dropped,
                        }));
                    }
                    Err(refusal) => self.refuse(refusal, &[]),
                }
            }
            Record::Reject { refusal, .. } => {
                if self.ep.owner == Owner::Application {
                    self.common.report(Event::Rejected { ep, refusal, data });
                }
                return Err(Failure::Refused);
            }
            _ => self.open(data),
        }
        Ok(())
    }

    /// Lets the application's operations flow, and tells it so.
    pub fn open(&mut self, data: Buf) {
        self.ep.state = State::Open;
        if self.ep.owner == Owner::Application {
            self.common.report(Event::Connected { ep: self.ep.handle, data });
        }
        self.schedule();
    }

    pub fn accept(&mut self, data: &[u8]) {
        self.ep.state = State::Open;
        let accept = Transfer::greeting(Record::Accept { total: data.len() as u32 }, data);
        self.queue_job(Job::Transfer(accept), true);
    }

    /// The client resets the connection once it has the refusal.
    pub fn refuse(&mut self, refusal: Refusal, data: &[u8]) {
        let reject = Transfer::greeting(Record::Reject { refusal, total: data.len() as u32 }, data);
        self.active.jobs.push_back(Job::Transfer(reject));
        self.schedule();
        let deadline = self.common.ticker.now() + self.common.params.timing.timeout;
        self.begin_closing(deadline, Notify::NONE);
    }

    pub fn begin_closing(&mut self, deadline: Time, notify: Notify) {
        self.ep.set_owner(Owner::Nobody, self.peer);
        self.active.closing = Some(Closing { deadline, notify });
        self.set_close_timer(deadline);
    }

    /// True if a close has run out of time.
    pub fn watch_close_deadline(&mut self) -> bool {
        let Some(deadline) = self.active.closing.as_ref().map(|closing| closing.deadline) else {
            return false;
        };
        let is_over = self.common.ticker.now() >= deadline;
        if !is_over {
            self.set_close_timer(deadline);
        }
        is_over
    }

    /// In steps, since a timer cannot be cancelled and most closes end long before their deadline.
    fn set_close_timer(&mut self, deadline: Time) {
        let at = deadline.min(self.common.ticker.now() + Duration::from_secs(1));
        self.common.agenda.timers.insert(at, Timer::CloseDeadline(self.id));
    }
}
