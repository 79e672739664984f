//! Background progress as a tokio task.

use std::io;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::{self, JoinHandle};

use super::{AsyncProgress, Attachment, Source};

/// Background progress as a task on a tokio runtime, with no thread of its own.
///
/// It goes on only while the runtime has a thread free. The runtime needs no time driver, but
/// as with any tokio socket, attaching panics unless it was built with I/O enabled.
#[derive(Clone, Debug, Default)]
pub struct TokioProgress {
    runtime: Option<Handle>,
}

impl TokioProgress {
    /// Uses `runtime`. The default is the runtime that is current when an engine is attached.
    pub fn new(runtime: Handle) -> Self {
        Self { runtime: Some(runtime) }
    }
}

impl AsyncProgress for TokioProgress {
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>> {
        let runtime = self.runtime.clone().map_or_else(Handle::try_current, Ok);
        let runtime = runtime.map_err(io::Error::other)?;
        let _context = runtime.enter();
        // SAFETY: a source has one descriptor, which it keeps open for as long as it lives.
        let source = unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?;
        Ok(Some(Attachment::new(AbortOnDrop(runtime.spawn(serve(source))))))
    }
}

/// Runs until it is aborted or the runtime shuts down.
async fn serve(source: AsyncFd<Source>) {
    while let Ok(mut ready) = source.readable().await {
        ready.clear_ready();
        source.get_ref().run();
        task::coop::consume_budget().await;
    }
}

struct AbortOnDrop(JoinHandle<()>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
