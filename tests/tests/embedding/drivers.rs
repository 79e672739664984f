//! What background progress does while the application is away, whoever drives it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use uct_ib_ud::progress::{AsyncProgress, Attachment, Source};
use uct_ib_ud::{Message, Tx};
use ud_tests::station::{PATIENCE, Station, eventually};
use ud_tests::world::{ID, pattern};

use crate::{Link, on_each_link, os};

on_each_link!(crate::in_this_process:
    a_driver_from_outside_the_crate_repairs_loss_and_runs_async_handlers,
    messages_that_wait_for_the_application_are_bounded,
);

/// Gives each source a thread, which ends when its pipe is closed.
#[derive(Default)]
struct ThreadEach {
    running: Arc<AtomicUsize>,
}

impl AsyncProgress for ThreadEach {
    fn attach(&self, source: Source) -> io::Result<Option<Attachment>> {
        let ((stopped, stop), running) = (io::pipe()?, self.running.clone());
        running.fetch_add(1, Relaxed);
        thread::spawn(move || {
            while os::wait([source.as_fd(), stopped.as_fd()], PATIENCE) == [true, false] {
                source.run();
            }
            running.fetch_sub(1, Relaxed);
        });
        Ok(Some(Attachment::new(stop)))
    }
}

fn a_driver_from_outside_the_crate_repairs_loss_and_runs_async_handlers(link: &Link) {
    let driver = ThreadEach::default();
    let [mut a, mut b] = link.settings().map(|mut settings| {
        settings.fault_loss = 0.1;
        Station::open_with(&settings, &driver)
    });
    let ep = a.connect(&mut b);
    b.iface.set_async_handler([ID], |tx: &mut Tx<'_>, message: Message<'_>| {
        tx.am_zcopy(message.ep(), ID, &[], message.keep(), uct_ib_ud::Notify::NONE).unwrap();
    });
    let messages: Vec<_> = (0..50).map(|number| pattern(number, 3000)).collect();
    messages.iter().for_each(|data| eventually(|| a.try_send(ep, data)));
    eventually(|| a.iface.tx().counters().messages_received == 50);
    assert!(a.iface.tx().counters().resends > 0);
    a.poll();
    assert!(a.log.messages == messages);
    drop((a, b));
    eventually(|| driver.running.load(Relaxed) == 0);
}

fn messages_that_wait_for_the_application_are_bounded(link: &Link) {
    const LIMIT: usize = 256 << 10;
    for len in [1, 3000] {
        let [mut a, mut b] = link.settings().map(|mut settings| {
            settings.max_deferred = LIMIT;
            Station::open(&settings)
        });
        let (ep, mut sent, mut refusals) = (a.connect(&mut b), 0, 0);
        eventually(|| {
            a.poll();
            while a.try_send(ep, &pattern(sent as u64, len)) {
                sent += 1;
                assert!(sent * len < 64 * LIMIT, "the sender is not held back");
            }
            // The limit is looked at between batches, so one batch may pass it.
            let deferred = b.iface.tx().usage().deferred_bytes;
            assert!(deferred <= LIMIT + (2 << 20), "{deferred} bytes wait");
            refusals += usize::from(deferred >= LIMIT);
            refusals == 200
        });
        assert!(!a.is_flushed(ep));
        a.run(&mut b, |a, b| a.is_flushed(ep) && b.log.messages.len() >= sent);
        assert!(b.log.messages.drain(..).eq((0..sent as u64).map(|number| pattern(number, len))));
        assert_eq!(b.iface.tx().usage().deferred_bytes, 0);
    }
}
