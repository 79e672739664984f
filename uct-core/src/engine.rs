//! What background progress asks of a transport.

use std::time::Duration;

/// A transport's state, as a [`Host`](crate::Host) and its driver see it.
///
/// Every method is called with the engine locked, so none may block or run application code.
pub trait Engine: Send + 'static {
    /// One bounded pass while the application is away. True if it should be called again at once.
    fn run_in_background(&mut self) -> bool;

    /// Prepares to sleep: releases held sends, arms the link's descriptors and looks once more
    /// for arrivals, queueing them.
    ///
    /// False if there is more to do right now, which includes having just queued something.
    /// Work that was queued earlier is no reason to return false. After true, the descriptors
    /// must be unreadable until something new happens.
    fn arm(&mut self) -> bool;

    /// Whether a progress call would hand the application something it is interested in.
    fn has_undelivered(&self, interest: Interest) -> bool;

    /// Time until the next timer.
    fn next_deadline(&self) -> Option<Duration>;
}

/// What an application that goes to sleep wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interest {
    /// Received messages.
    Receive,
    /// Completed sends, and room to send more.
    SendCompletion,
    /// Either.
    Both,
}

/// It is too early to sleep: call progress, then arm again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("work is pending: call progress, then arm again")]
pub struct Busy;
