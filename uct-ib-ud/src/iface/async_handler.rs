//! The handler that background progress may run.

use std::sync::{Mutex, TryLockError};

use super::handler::Handler;
use super::inbox::Inbox;
use super::keep::Keeper;
use super::tx::Tx;

pub(super) struct AsyncHandler(Mutex<(Box<dyn Handler + Send>, Inbox)>);

impl AsyncHandler {
    pub fn new(handler: Box<dyn Handler + Send>, keeper: Keeper) -> Self {
        Self(Mutex::new((handler, Inbox::new(keeper))))
    }

    /// Runs the handler on what is queued for it, unless another thread is doing so.
    pub fn run(&self, tx: &mut Tx<'_>) -> usize {
        let mut state = match self.0.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return 0,
        };
        let (handler, inbox) = &mut *state;
        let mut calls = 0;
        loop {
            {
                let common = &mut tx.engine().common;
                inbox.deliveries.append(&mut common.async_deliveries);
                if inbox.deliveries.is_empty() {
                    common.intake.deferred_async = 0;
                    return calls;
                }
            }
            calls += inbox.dispatch(tx, &mut **handler);
            inbox.spent.clear();
            tx.engine().serve();
        }
    }
}
