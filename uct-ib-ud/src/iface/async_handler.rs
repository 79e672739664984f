//! The handler that background progress may run.

use std::sync::{Mutex, PoisonError, TryLockError};

use super::handler::Handler;
use super::inbox::Inbox;
use super::keep::Keeper;
use super::tx::Tx;

type Boxed = Box<dyn Handler + Send>;

pub(super) struct AsyncHandler {
    running: Mutex<(Boxed, Inbox)>,
    /// Takes over at the next run, so that replacing a handler never waits for it.
    next: Mutex<Option<Boxed>>,
}

impl AsyncHandler {
    pub fn new(keeper: Keeper) -> Self {
        Self { running: Mutex::new((Box::new(()), Inbox::new(keeper))), next: Mutex::default() }
    }

    pub fn set(&self, handler: Boxed) {
        let _replaced = self.next.lock().unwrap_or_else(PoisonError::into_inner).replace(handler);
    }

    /// Runs the handler on what is queued for it, unless another thread is doing so.
    pub fn run(&self, tx: &mut Tx<'_>) -> usize {
        let mut state = match self.running.try_lock() {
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
            let next = self.next.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(next) = next {
                *handler = next;
            }
            calls += inbox.dispatch(tx, &mut **handler);
            inbox.spent.clear();
            tx.engine().serve();
        }
    }
}
