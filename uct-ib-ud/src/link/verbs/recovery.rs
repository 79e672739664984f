//! What the link does about failed work requests and device events.

use std::time::Duration;

use ucs_util::Time;

use super::VerbsLink;
use super::api::{AsyncEvent, Subject};
use super::grh::Senders;
use super::mailbox::Mail;
use super::tx::Health;
use crate::link::DeviceEvent;

/// The waits between attempts to follow a port double from the first to the last.
const FIRST_RECHECK: Duration = Duration::from_millis(50);
const LAST_RECHECK: Duration = Duration::from_secs(15);

/// A later look at whether the link has caught up with its port.
pub(super) struct Recheck {
    pub at: Time,
    wait: Duration,
    is_port_read: bool,
}

impl VerbsLink {
    /// Looks for failed sends even though no completion is due.
    pub(super) fn check_sender(&mut self) {
        self.tx.reap(&self.qp);
        self.mend_sender();
    }

    #[inline]
    pub(super) fn mend_sender(&mut self) {
        if matches!(self.tx.health(), Health::Flushed | Health::Stuck) {
            self.resume_or_restart();
        }
    }

    /// Most devices stop only the send queue, and what has been received is then kept.
    #[cold]
    fn resume_or_restart(&mut self) {
        if self.tx.health() == Health::Flushed && self.qp.resume_sending() {
            self.tx.restart(Health::Working);
        } else {
            self.restart();
        }
    }

    #[cold]
    pub(super) fn mend_receiver(&mut self) {
        if self.tx.health() != Health::Dead && self.qp.has_stopped() {
            self.restart();
        }
    }

    /// Resets the queue pair, which keeps its number. To peers this is a moment's loss.
    fn restart(&mut self) {
        let (port, pkey_index) = (self.local.port.number, self.local.pkey_index);
        match self.qp.reset().and_then(|()| self.qp.start(port, pkey_index)) {
            Ok(()) => {
                tracing::warn!(device = self.local.name, "restarted the queue pair");
                self.tx.restart(Health::Working);
                self.rx.repost(&self.qp);
            }
            Err(error) => {
                tracing::error!(%error, "cannot restart the queue pair");
                // If the device has said why, that is the better report.
                let device_died = self.device.has_died();
                let event =
                    if device_died { DeviceEvent::DeviceFatal } else { DeviceEvent::QpError };
                self.stop();
                self.mailbox.post(Mail::Died(event));
            }
        }
    }

    /// Ends all traffic for good.
    fn stop(&mut self) {
        // A device that cannot even do this has been cut off from memory by the kernel.
        if let Err(error) = self.qp.reset() {
            tracing::debug!(%error, "cannot reset the queue pair");
        }
        self.tx.restart(Health::Dead);
        self.rx.set_target(0);
        self.recheck = None;
    }

    /// Returns the event if it concerns this link. Nothing follows a fatal one.
    pub(super) fn react(
        &mut self,
        AsyncEvent { event, subject }: AsyncEvent,
    ) -> Option<DeviceEvent> {
        let ours = match subject {
            Subject::Device => true,
            Subject::Port(number) => number == self.local.port.number,
            Subject::Queue(_) => self.qp.owns(subject),
        };
        if !ours || self.tx.health() == Health::Dead {
            return None;
        }
        tracing::warn!(device = self.local.name, ?event, "device event");
        if event.is_fatal() {
            self.stop();
        } else if event != DeviceEvent::PortDown {
            self.follow_port();
        }
        Some(event)
    }

    fn follow_port(&mut self) {
        let is_port_read = self.read_port();
        self.plan_recheck(FIRST_RECHECK, is_port_read);
    }

    /// Repeats what failed after the last event, as it may while a fabric is still settling.
    pub(super) fn recheck_port(&mut self) {
        let Some(due) = self.recheck.take_if(|recheck| recheck.at <= self.clock.now()) else {
            return;
        };
        if !due.is_port_read || self.routes.renew_stale(&self.local) {
            let is_port_read = due.is_port_read || self.read_port();
            self.plan_recheck(2 * due.wait, is_port_read);
        }
    }

    fn plan_recheck(&mut self, wait: Duration, is_port_read: bool) {
        let is_useful = wait <= LAST_RECHECK && self.tx.health() != Health::Dead;
        self.recheck =
            is_useful.then(|| Recheck { at: self.clock.now() + wait, wait, is_port_read });
    }

    /// Adopts the port's present state, unless it cannot be read.
    fn read_port(&mut self) -> bool {
        let pkey_index = self.local.pkey_index;
        match self.device.port(self.local.port.number) {
            Ok(port) => self.local.update(port),
            Err(error) => {
                tracing::warn!(%error, "cannot read the port's new state");
                return false;
            }
        }
        self.rx.senders = Senders::new(&self.local.port, self.local.gid, self.check_destination);
        self.routes.renew_all(&self.local);
        // A UD queue pair takes a new P_Key index only on its way up.
        if self.local.pkey_index != pkey_index {
            self.restart();
        }
        true
    }
}
