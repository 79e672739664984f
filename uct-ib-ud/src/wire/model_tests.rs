//! Selective acks against a list of flags, and wrapping numbers against a search.

use fastrand::Rng;

use super::extended::{MAX_SPAN, Sack};
use super::number::{ConnSn, Credit, Psn, Seq, Serial, ShortSerial, WideSeq};

/// Any number, and often one beside a multiple of `modulus / 2`.
fn edgy(rng: &mut Rng, modulus: u64) -> u64 {
    let edge = rng.u64(1..8) * (modulus / 2) + rng.u64(..5) - 2;
    if rng.bool() { edge } else { rng.u64(..4 * modulus) }
}

/// The number with the low part `short` that is closest to `near`; of two, the earlier.
fn closest(short: u64, near: u64, modulus: u64) -> Seq {
    let turns = (near / modulus).saturating_sub(1)..=near / modulus + 1;
    let best = turns.map(|turn| turn * modulus + short).min_by_key(|found| found.abs_diff(near));
    Seq::default() + best.unwrap() as usize
}

#[test]
fn a_short_sequence_number_is_restored_to_the_closest() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..20_000 {
        let (near, short) = ((1 << 32) + edgy(rng, 1 << 16), edgy(rng, 1 << 16) as u16);
        let restored = Psn(short).restore(Seq::default() + near as usize);
        assert_eq!((restored, restored.psn()), (closest(short.into(), near, 1 << 16), Psn(short)));

        let (near, short) = ((1 << 32) + edgy(rng, 1 << 32), edgy(rng, 1 << 32) as u32);
        let restored = WideSeq(short).restore(Seq::default() + near as usize);
        assert_eq!(restored, closest(short.into(), near, 1 << 32));
        assert_eq!(restored.wide(), WideSeq(short));
    }
}

#[test]
fn an_echo_is_restored_to_the_latest_serial_that_was_sent() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..20_000 {
        let (latest, short) = (edgy(rng, 1 << 16), edgy(rng, 1 << 16) as u16);
        let matching = (u64::from(short)..=latest).step_by(1 << 16).last();
        assert_eq!(ShortSerial(short).restore(Serial(latest)), Serial(matching.unwrap_or(0)));
    }
}

#[test]
fn connection_numbers_wrap_within_their_own_kind() {
    let rng = &mut Rng::with_seed(1);
    for count in (0..20_000).map(|_| edgy(rng, 1 << 32) as u32) {
        let (service, plain) = (ConnSn::for_service(count), ConnSn(count & u32::MAX >> 1));
        assert!(service.is_for_service() && service.0 != u32::MAX);
        assert_eq!(plain.successor().0, (plain.0 + 1) & u32::MAX >> 1);
    }
}

#[test]
fn credit_is_the_greatest_code_that_promises_no_more() {
    for datagrams in (0..2000).chain([usize::MAX]) {
        let best = (0..=255).map(Credit).rfind(|credit| credit.datagrams() <= datagrams);
        assert_eq!(Some(Credit::at_most(datagrams)), best);
    }
}

#[test]
fn a_selective_ack_holds_the_flags_that_fit() {
    let rng = &mut Rng::with_seed(1);
    for len in 0..MAX_SPAN + 20 {
        let mut flags: Vec<_> = (0..len).map(|_| rng.bool()).collect();
        let bytes = Sack::write(flags.iter().copied());
        flags.truncate(MAX_SPAN);
        assert_eq!(bytes.len(), flags.len().div_ceil(8));
        flags.resize(MAX_SPAN + 20, false);
        assert!((0..flags.len()).map(|index| Sack(&bytes).has(index)).eq(flags), "{len} flags");
    }
}
