//! How every future waits: try, make progress, spin for a while, sleep.

use std::mem;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll};
use std::time::Instant;

use super::error::{AsyncError, Result};
use super::shared::{Core, Return, Shared};
use super::sleepers::Topic;
use super::state::State;
use crate::Tx;

/// Progress calls after which a task yields, even if it would never have to wait.
const LONGEST_STREAK: u32 = 32;

/// One try at what a future is for. It has no effect unless it is ready, or says otherwise.
pub(super) trait Attempt<T>: FnMut(&mut Tx<'_>, &mut State) -> Poll<Result<T>> {}

impl<T, F: FnMut(&mut Tx<'_>, &mut State) -> Poll<Result<T>>> Attempt<T> for F {}

/// How far a wait has got. Its owner must [cancel](Self::cancel) it when dropped.
#[derive(Debug, Default)]
pub(super) enum Waiter {
    #[default]
    Idle,
    Spinning {
        since: Instant,
    },
    Asleep((Topic, u64)),
}

#[inline(always)]
fn try_once<T>(core: &mut Core, topic: Topic, attempt: &mut impl Attempt<T>) -> Poll<Result<T>> {
    match &mut core.iface {
        Some(iface) if !core.state.is_closing || matches!(topic, Topic::AllClosed) => {
            attempt(&mut iface.tx(), &mut core.state)
        }
        _ => Poll::Ready(Err(AsyncError::IfaceClosed)),
    }
}

impl Waiter {
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        shared: &Arc<Shared>,
        cx: &mut Context<'_>,
        topic: Topic,
        attempt: &mut impl Attempt<T>,
    ) -> Poll<Result<T>> {
        let mut core = shared.lock();
        let outcome = try_once(&mut core, topic, attempt);
        if outcome.is_pending() {
            std::hint::cold_path();
            return self.poll_with_progress(shared, core, cx, topic, attempt);
        }
        if !matches!(self, Self::Idle) {
            self.finish(shared, &mut core);
        }
        shared.unlock(core);
        outcome
    }

    /// Like [`poll`](Self::poll), but leaves progress to the next poll, which it asks for.
    pub fn glance<T>(
        &mut self,
        shared: &Arc<Shared>,
        cx: &mut Context<'_>,
        topic: Topic,
        attempt: &mut impl Attempt<T>,
    ) -> Poll<Result<T>> {
        let mut core = shared.lock();
        let outcome = try_once(&mut core, topic, attempt);
        if outcome.is_ready() {
            self.finish(shared, &mut core);
        }
        shared.unlock(core);
        if outcome.is_pending() {
            cx.waker().wake_by_ref();
        }
        outcome
    }

    #[inline(never)]
    fn poll_with_progress<T>(
        &mut self,
        shared: &Arc<Shared>,
        mut core: MutexGuard<'_, Core>,
        cx: &mut Context<'_>,
        topic: Topic,
        attempt: &mut impl Attempt<T>,
    ) -> Poll<Result<T>> {
        let now = Instant::now();
        core.attended = Some(now);
        if shared.progress(&mut core) > 0 {
            core.active = Some(now);
        }
        core.streak += 1;
        let must_yield = core.streak > LONGEST_STREAK;
        let outcome = if must_yield { Poll::Pending } else { try_once(&mut core, topic, attempt) };
        let mut polls_again = false;
        if outcome.is_ready() {
            self.finish(shared, &mut core);
        } else {
            core.streak = 0;
            polls_again = must_yield || self.spin_or_sleep(shared, &mut core, cx, topic, now);
        }
        shared.unlock(core);
        if polls_again {
            cx.waker().wake_by_ref();
        }
        outcome
    }

    /// Returns whether the task has to be polled again at once.
    fn spin_or_sleep(
        &mut self,
        shared: &Arc<Shared>,
        core: &mut Core,
        cx: &mut Context<'_>,
        topic: Topic,
        now: Instant,
    ) -> bool {
        let spin = core.state.options.spin;
        let is_recent = |at: Instant| now.saturating_duration_since(at) < spin;
        let since = match *self {
            Self::Spinning { since } if is_recent(since) => return true,
            Self::Spinning { since } => Some(since),
            // Polled for the sake of another future of its task.
            Self::Asleep(ticket) if core.state.sleepers.remove(ticket) => None,
            Self::Idle | Self::Asleep(_) => Some(now),
        };
        self.finish(shared, core);
        let is_last = shared.spinners.load(Relaxed) == 0;
        // The last to spin stays on while there is traffic, which is cheaper than arming for it.
        let traffic = core.active.filter(|&at| is_last && is_recent(at));
        if let Some(since) = since.filter(|&at| is_recent(at)).or(traffic) {
            shared.spinners.fetch_add(1, Relaxed);
            *self = Self::Spinning { since };
            return true;
        }
        if let (Topic::Writable(key), Some(iface)) = (topic, &mut core.iface) {
            core.state.ask_for_room(&mut iface.tx(), key);
        }
        *self = Self::Asleep(core.state.sleepers.insert(topic, cx.waker()));
        is_last && !shared.arm(core)
    }

    fn finish(&mut self, shared: &Shared, core: &mut Core) {
        match mem::take(self) {
            Self::Idle => {}
            Self::Spinning { .. } => drop(shared.spinners.fetch_sub(1, Relaxed)),
            Self::Asleep(ticket) => drop(core.state.sleepers.remove(ticket)),
        }
    }

    #[inline(always)]
    pub fn cancel(&mut self, shared: &Shared) {
        match *self {
            Self::Idle => return,
            Self::Spinning { .. } => drop(shared.spinners.fetch_sub(1, Relaxed)),
            Self::Asleep(ticket) => shared.give_back(Return::Sleep(ticket)),
        }
        *self = Self::Idle;
    }
}

/// Repeats an attempt until it is ready.
pub(super) struct Wait<'a, F> {
    shared: &'a Arc<Shared>,
    topic: Topic,
    attempt: F,
    waiter: Waiter,
}

#[inline(always)]
pub(super) fn wait<T, F>(shared: &Arc<Shared>, topic: Topic, attempt: F) -> Wait<'_, F>
where
    F: FnMut(&mut Tx<'_>, &mut State) -> Poll<Result<T>>,
{
    Wait { shared, topic, attempt, waiter: Waiter::Idle }
}

impl<F> Unpin for Wait<'_, F> {}

impl<T, F: FnMut(&mut Tx<'_>, &mut State) -> Poll<Result<T>>> Future for Wait<'_, F> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { shared, topic, attempt, waiter } = self.get_mut();
        waiter.poll(shared, cx, *topic, attempt)
    }
}

impl<F> Drop for Wait<'_, F> {
    #[inline(always)]
    fn drop(&mut self) {
        self.waiter.cancel(self.shared);
    }
}

/// Ready with what `option` holds, if anything.
pub(super) fn ready_if<T>(option: Option<T>) -> Poll<Result<T>> {
    option.map_or(Poll::Pending, |value| Poll::Ready(Ok(value)))
}
