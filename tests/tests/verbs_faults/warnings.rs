//! What the library has warned of, in any test of this process.

use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

use tracing::{Level, Metadata, span};

static ALL: LazyLock<Arc<Warnings>> = LazyLock::new(|| {
    let warnings = Arc::new(Warnings::default());
    tracing::subscriber::set_global_default(warnings.clone()).unwrap();
    warnings
});

/// Starts to collect, unless another test has.
pub fn collect() {
    LazyLock::force(&ALL);
}

/// The warnings so far, one to a line.
pub fn text() -> String {
    ALL.0.lock().unwrap().clone()
}

#[derive(Default)]
struct Warnings(Mutex<String>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let mut text = self.0.lock().unwrap();
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            *text += &format!("{value:?} ");
        });
        text.push('\n');
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
