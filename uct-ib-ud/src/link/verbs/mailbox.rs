//! How other threads tell a link what has happened.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::{io, mem};

use ucs_util::Bell;

use super::api::{AddressHandle, AsyncEvent};
use super::local::Destination;
use crate::link::DeviceEvent;

pub enum Mail {
    Device(AsyncEvent),
    Resolved(Destination, io::Result<AddressHandle>),
    /// The link found for itself that it is broken.
    Died(DeviceEvent),
}

/// Its descriptor is readable while it holds mail.
pub struct Mailbox {
    mail: Mutex<Vec<Mail>>,
    bell: Bell,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self { mail: Mutex::default(), bell: Bell::new()? })
    }

    pub fn post(&self, item: Mail) {
        let mut mail = self.mail.lock().unwrap_or_else(PoisonError::into_inner);
        if mail.is_empty() {
            self.bell.ring();
        }
        mail.push(item);
    }

    pub fn take(&self) -> Vec<Mail> {
        let mut mail = self.mail.lock().unwrap_or_else(PoisonError::into_inner);
        if !mail.is_empty() {
            self.bell.silence();
        }
        mem::take(&mut mail)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
