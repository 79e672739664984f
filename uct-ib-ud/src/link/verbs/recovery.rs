//! What the link does about failed work requests and device events.

use super::VerbsLink;
use super::api::{AsyncEvent, Subject};
use super::grh::Senders;
use super::mailbox::Mail;
use super::tx::Health;
use crate::link::DeviceEvent;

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
                self.device.dispatch_events();
                let device_died = self.device.is_dead();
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
        let pkey_index = self.local.pkey_index;
        match self.device.port(self.local.port.number) {
            Ok(port) => self.local.update(port),
            Err(error) => tracing::warn!(%error, "cannot read the port's new state"),
        }
        self.rx.senders = Senders::new(&self.local.port, self.local.gid, self.check_destination);
        self.routes.renew_all(&self.local);
        // A UD queue pair takes a new P_Key index only on its way up.
        if self.local.pkey_index != pkey_index {
            self.restart();
        }
    }
}
