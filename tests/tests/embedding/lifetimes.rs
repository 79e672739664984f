//! Dropping things in any order and anywhere.

use std::sync::mpsc;
use std::task::{Wake, Waker};
use std::{sync, thread};

use uct_ib_ud::{Buf, Ep, Interest, Message, Token, Tx};
use ud_tests::softverbs::Fault;
use ud_tests::station::{PATIENCE, Station, eventually};
use ud_tests::world::{ID, pattern};

use crate::{Link, on_each_link};

on_each_link!(crate::in_this_process:
    things_drop_in_any_order_on_any_thread,
    an_async_handler_may_drop_its_own_iface,
    a_handler_may_destroy_its_endpoint_and_drop_other_ifaces,
    dropping_an_iface_wakes_its_waiter,
);

/// A message that is read in place, one that was reassembled, and one that was copied.
const KEPT_LENS: [usize; 3] = [3500, 40_000, 8];

fn keep_some(a: &mut Station, ep: Ep, b: &mut Station) -> Vec<Buf> {
    for len in KEPT_LENS {
        a.run(b, |a, _| a.try_send(ep, &pattern(0, len)));
    }
    a.run(b, |_, b| b.log.messages.len() == KEPT_LENS.len());
    std::mem::take(&mut b.log.messages)
}

fn assert_intact(kept: Vec<Buf>) {
    assert!(kept == KEPT_LENS.map(|len| pattern(0, len)), "kept messages have changed");
}

fn things_drop_in_any_order_on_any_thread(link: &Link) {
    for order in 0..24 {
        let [mut a, mut b] = link.stations();
        let ep = a.connect(&mut b);
        let kept = keep_some(&mut a, ep, &mut b);
        // Half of the time, the device still holds the sends from the region.
        let hold = |held| link.0.iter().for_each(|it| it.inject("a", Fault::HoldSends(held)));
        hold(order % 2 == 0);
        let mut region = a.iface.tx().alloc(100_000).unwrap();
        region.copy_from_slice(&pattern(1, 100_000));
        let sent = region.freeze();
        a.iface.tx().am_zcopy(ep, ID, &[], sent.clone(), Token(0)).unwrap();
        let mut spare = b.iface.tx().alloc(100).unwrap();

        let mut drops: Vec<Box<dyn FnOnce() + Send>> = vec![
            Box::new(|| drop(a)),
            Box::new(|| drop(b)),
            Box::new(|| assert_intact(kept)),
            Box::new(move || {
                spare.copy_from_slice(&sent[..100]);
                assert!(sent == pattern(1, 100_000));
            }),
        ];
        let mut rest = order;
        for left in (1..=drops.len()).rev() {
            let next = drops.remove(rest % left);
            rest /= left;
            if (order / 2 + left) % 2 == 0 { next() } else { thread::spawn(next).join().unwrap() }
        }
        hold(false);
    }
}

fn an_async_handler_may_drop_its_own_iface(link: &Link) {
    for is_last_iface in [false, true] {
        let [mut a, mut b] = link.stations();
        let ep = a.connect(&mut b);
        let kept = keep_some(&mut a, ep, &mut b);
        let (give, take) = mpsc::channel::<Box<dyn Send>>();
        let (report, reported) = mpsc::channel();
        let (enter, entered) = mpsc::channel();
        let region = b.iface.tx().alloc(100).unwrap();
        b.iface.set_async_handler([ID], move |tx: &mut Tx<'_>, message: Message<'_>| {
            enter.send(()).unwrap();
            drop(take.recv_timeout(PATIENCE).unwrap());
            let _ = tx.am_short(message.ep(), ID, b"after the drop");
            report.send((thread::current().name().map(String::from), message.keep())).unwrap();
        });
        assert!(a.try_send(ep, &pattern(2, 3500)));
        entered.recv_timeout(PATIENCE).unwrap();
        let mut a = Some(a);
        give.send(Box::new((b, region, a.take_if(|_| is_last_iface)))).unwrap();

        let (thread, message) = reported.recv_timeout(PATIENCE).unwrap();
        assert_eq!(thread.as_deref(), Some("uct-progress"));
        assert_eq!(reported.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
        assert!(message == pattern(2, 3500));
        assert_intact(kept);
    }
}

fn a_handler_may_destroy_its_endpoint_and_drop_other_ifaces(link: &Link) {
    let [mut a, mut b] = link.stations();
    let ep = a.connect(&mut b);
    let mut kept = Some(keep_some(&mut a, ep, &mut b));
    assert!(a.try_send(ep, b"last"));
    let mut sender = Some(a);
    eventually(|| {
        b.iface.progress(&mut |tx: &mut Tx<'_>, message: Message<'_>| {
            tx.destroy(message.ep());
            sender = None;
            assert_intact(kept.take().unwrap());
            assert_eq!(message.data(), b"last");
        });
        sender.is_none()
    });
    assert_eq!(b.iface.tx().usage().kept_bytes, 0);
}

fn dropping_an_iface_wakes_its_waiter(link: &Link) {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: sync::Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let [mut a, _] = link.stations();
    let (signal, woken) = mpsc::channel();
    let waker = Waker::from(sync::Arc::new(Signal(signal)));
    eventually(|| a.iface.arm_waker(Interest::Both, &waker).is_ok());
    drop(a);
    assert_eq!(woken.recv_timeout(PATIENCE), Ok(()));
}
