//! Each unit reads what people write, refuses the rest, and reads back what it shows.

use std::fmt::Debug;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucs_config::units::{Count, Flag, Hex, Limit, Names, Ranges, Real, Size, Time, Unit};

const ANY_SIZE: Size = Size(0..=usize::MAX);

#[track_caller]
fn check<T: Debug + Default + PartialEq>(unit: impl Unit<T>, good: &[(&str, T)], bad: &[&str]) {
    for (text, value) in good {
        assert_eq!(unit.read(text, T::default()).as_ref(), Some(value), "{text}");
    }
    for text in bad {
        assert_eq!(unit.read(text, T::default()), None, "{text}");
    }
}

#[test]
fn times() {
    let ms = Duration::from_millis;
    let good = [
        ("5m", ms(300_000)),
        ("2", ms(2000)),
        ("1.5 S", ms(1500)),
        ("10000.00us", ms(10)),
        ("1e-3", ms(1)),
        ("inf", Time::MAX),
    ];
    check(Time::POSITIVE, &good, &["", "0", "-1s", "1,5s", "s", "nan", "5 days", "1e999", "1m30s"]);
}

#[test]
fn sizes() {
    let good = [("8k", 8192), ("8 KB", 8192), ("2MiB", 2 << 20), ("7b", 7), ("inf", usize::MAX)];
    check(ANY_SIZE, &good, &["", "k", "1.5M", "-1", "8,192", "8ib", "8kk", "99999999999T"]);
    assert_eq!(ANY_SIZE.read("AUTO", 7), Some(7));
}

#[test]
fn numbers() {
    check(Count(0..=15), &[("010", 10u8), ("0xF", 15)], &["", "16", "256", "-1", "inf", "1.0"]);
    check(Hex { max: 0x7fff }, &[("0X7FFF", 0x7fff)], &["10", "0x8001", "0x10000", "0x"]);
    let good = [("5", 5), ("10", 9), ("-1", 9), ("INF", 9), ("99999999999999999999999", 9)];
    check(Limit(2..=9), &good, &["1", "-2", "99999999999999999999999x"]);
    check(Real(0.0..=1.0), &[(".5", 0.5), ("1", 1.0)], &["nan", "inf", "0,5", "5%", "-0.1"]);
}

#[test]
fn flags() {
    check(Flag, &[("YES", true), ("on", true), ("N", false), ("0", false)], &["", "try", "2"]);
}

#[test]
fn lists() {
    let long = "a,".repeat(1000);
    let good = [("ALL", vec![]), ("mlx5_0:1, Eth0,", vec!["mlx5_0:1".into(), "Eth0".into()])];
    check(Names, &good, &["a b", "a;b", "^a", "\"a", &long]);
    let long = "0-127,".repeat(1000);
    let bad = ["", "3-1", "128", "0-4000000000", "1-", &long];
    check(Ranges { max: 127 }, &[("0, 4 - 6", vec![0, 4, 5, 6])], &bad);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn shown_values_read_back(bits: u64, down in 0..64u32, up in 0..64u32, share in 0.0..=1.0) {
        let number = bits >> down << up;
        let size = number as usize;
        prop_assert_eq!(ANY_SIZE.parse(&ANY_SIZE.show(&size)), Some(size));
        let time = Duration::from_nanos(number).min(Time::MAX);
        prop_assert_eq!(Time::ANY.parse(&Time::ANY.show(&time)), Some(time));
        let real = Real(0.0..=1.0);
        prop_assert_eq!(real.parse(&real.show(&share)), Some(share));
    }
}
