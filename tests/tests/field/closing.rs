//! Closing, with peers and networks that do not help.

use uct_ib_ud::sim::Verdict;
use uct_ib_ud::{Failure, SendError, Token};
use ud_tests::cluster::{MS, NOTE, SECOND, US};

use crate::{await_failure, by_number, note, pair, results};

/// Closes after three messages. Returns the result, and how many the peer's handler has had.
fn close(is_peer_polling: bool, is_lost: impl Fn(usize) -> bool + Send + 'static) -> (bool, usize) {
    let (mut cluster, a, b, ep) = pair();
    cluster.run_for(MS);
    cluster.app(b).is_away = !is_peer_polling;
    by_number(
        &cluster,
        move |number| if is_lost(number) { Verdict::Drop } else { Verdict::Deliver },
    );
    (0..3).for_each(|_| cluster.tx(a).am_short(ep, NOTE, b"last words").unwrap());
    cluster.tx(a).close(ep, SECOND, Token(0)).unwrap();
    cluster.run_until(SECOND + MS, |cluster| !cluster.app(a).done.is_empty());
    let (result, delivered) = (results(&mut cluster, a), cluster.app(b).notes.len());
    assert!(result == [Ok(0)] || result == [Err(Failure::Deadline)], "{result:?}");
    (result[0].is_ok(), delivered)
}

#[test]
fn close_ends_by_its_deadline_and_says_whether_delivery_was_confirmed() {
    for lost in 0..10 {
        assert_eq!(close(true, move |number| number == lost), (true, 3), "losing {lost}");
        assert_eq!(close(false, move |number| number == lost), (false, 0), "losing {lost}");
        let (is_confirmed, delivered) = close(true, move |number| number >= lost);
        assert!(!is_confirmed || delivered == 3, "losing all from {lost}");
    }
}

#[test]
fn close_ends_by_its_deadline_though_the_whole_peer_stands_still() {
    let (mut cluster, a, b, ep) = pair();
    cluster.run_for(MS);
    cluster.stall(b, 10 * SECOND);
    cluster.tx(a).am_short(ep, NOTE, b"last words").unwrap();
    cluster.tx(a).close(ep, SECOND, Token(0)).unwrap();
    cluster.run_until(SECOND + MS, |cluster| !cluster.app(a).done.is_empty());
    assert_eq!(results(&mut cluster, a), [Err(Failure::Deadline)]);
}

#[test]
fn sends_to_a_closed_endpoint_fail_promptly_and_never_succeed() {
    for is_farewell_lost in [false, true] {
        let (mut cluster, a, b, ep) = pair();
        let other_end = cluster.connect(b, a);
        cluster.run_for(MS);
        if is_farewell_lost {
            cluster.network.cut(b, a);
        }
        cluster.tx(b).destroy(other_end);
        if is_farewell_lost {
            cluster.run_for(10 * SECOND);
            cluster.network.heal();
        }
        note(&mut cluster, a, ep, b"too late");
        let (cause, took) = await_failure(&mut cluster, a);
        assert!(cause == Failure::Reset && took < 500 * US, "{cause} after {took:?}");
        assert_eq!(results(&mut cluster, a), [Err(Failure::Reset)]);
        assert_eq!(cluster.tx(a).am_short(ep, NOTE, b""), Err(SendError::Failed(Failure::Reset)));
        assert!(cluster.app(b).notes.is_empty());
    }
}
