//! Numbers, sizes and times.

use std::num::IntErrorKind;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Unit, is_any};

/// A whole number in a range, in decimal or after `0x`.
#[derive(Clone, Debug)]
pub struct Count(pub RangeInclusive<u64>);

impl<T: Copy + ToString + TryFrom<u64> + TryInto<u64>> Unit<T> for Count {
    fn parse(&self, text: &str) -> Option<T> {
        hexadecimal(text).or_else(|| text.parse().ok())?.try_into().ok()
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }

    fn allows(&self, &value: &T) -> bool {
        value.try_into().is_ok_and(|value| self.0.contains(&value))
    }
}

/// A 16-bit number that must be written after `0x`, since `10` could be meant either way.
#[derive(Clone, Copy, Debug)]
pub struct Hex {
    /// The greatest number allowed.
    pub max: u16,
}

impl Unit<u16> for Hex {
    fn parse(&self, text: &str) -> Option<u16> {
        hexadecimal(text)?.try_into().ok()
    }

    fn show(&self, value: &u16) -> String {
        format!("{value:#x}")
    }

    fn allowed(&self) -> String {
        format!("a hexadecimal number from 0x0 to {:#x}", self.max)
    }

    fn allows(&self, &value: &u16) -> bool {
        value <= self.max
    }
}

/// An upper bound on a number of things. `inf`, `-1` and anything larger mean the range's end.
#[derive(Clone, Debug)]
pub struct Limit(pub RangeInclusive<usize>);

impl Unit<usize> for Limit {
    fn parse(&self, text: &str) -> Option<usize> {
        let end = *self.0.end();
        match text.parse::<usize>() {
            Ok(value) => Some(value.min(end)),
            Err(error) => {
                let huge = *error.kind() == IntErrorKind::PosOverflow
                    && text.bytes().all(|byte| byte.is_ascii_digit());
                (huge || is_any(text, &["inf", "-1"])).then_some(end)
            }
        }
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        format!("a whole number from {}, or inf for {}", self.0.start(), self.0.end())
    }

    fn allows(&self, value: &usize) -> bool {
        value >= self.0.start()
    }
}

/// A finite number in a range, with a decimal point if need be.
#[derive(Clone, Debug)]
pub struct Real(pub RangeInclusive<f64>);

impl Unit<f64> for Real {
    fn parse(&self, text: &str) -> Option<f64> {
        text.parse().ok()
    }

    fn show(&self, value: &f64) -> String {
        value.to_string()
    }

    fn allowed(&self) -> String {
        format!("a number from {:?} to {:?}", self.0.start(), self.0.end())
    }

    fn allows(&self, value: &f64) -> bool {
        self.0.contains(value)
    }
}

/// Bytes in a range, such as `8k` for 8192. `inf` is the range's end and `auto` the default.
#[derive(Clone, Debug)]
pub struct Size(pub RangeInclusive<usize>);

const SIZE_SUFFIXES: [(&str, u64); 5] =
    [("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10), ("", 1)];

impl Unit<usize> for Size {
    fn parse(&self, text: &str) -> Option<usize> {
        if is_any(text, &["inf"]) {
            return Some(*self.0.end());
        }
        let (number, suffix) = split_suffix(text);
        let suffix = suffix.to_ascii_uppercase();
        let multiple = suffix.strip_suffix("IB").filter(|multiple| !multiple.is_empty());
        let multiple = multiple.or(suffix.strip_suffix('B')).unwrap_or(&suffix);
        number.parse::<u64>().ok()?.checked_mul(scale(multiple, &SIZE_SUFFIXES)?)?.try_into().ok()
    }

    fn show(&self, &value: &usize) -> String {
        if value == usize::MAX { "inf".into() } else { with_suffix(value as u128, &SIZE_SUFFIXES) }
    }

    fn allowed(&self) -> String {
        let (start, end) = (self.show(self.0.start()), self.show(self.0.end()));
        format!("whole bytes, K, M, G or T, from {start} to {end}")
    }

    fn allows(&self, value: &usize) -> bool {
        self.0.contains(value)
    }

    fn means_default(&self, text: &str) -> bool {
        is_any(text, &["auto"])
    }
}

/// A time such as `1.5ms`; a bare number is seconds. `inf` is [`Time::MAX`].
#[derive(Clone, Copy, Debug)]
pub struct Time {
    may_be_zero: bool,
}

const SECOND: u64 = 1_000_000_000;
const TIME_SUFFIXES: [(&str, u64); 6] =
    [("m", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1000), ("ns", 1), ("", SECOND)];

impl Time {
    /// Any time.
    pub const ANY: Self = Self { may_be_zero: true };
    /// Any time but zero.
    pub const POSITIVE: Self = Self { may_be_zero: false };
    /// 100 days: far from overflow in any arithmetic, and exact in an `f64` of nanoseconds.
    pub const MAX: Duration = Duration::from_secs(100 * 24 * 3600);
}

impl Unit<Duration> for Time {
    fn parse(&self, text: &str) -> Option<Duration> {
        if is_any(text, &["inf"]) {
            return Some(Self::MAX);
        }
        let (number, suffix) = split_suffix(text);
        let nanos = number.parse::<f64>().ok()? * scale(suffix, &TIME_SUFFIXES)? as f64;
        (nanos >= 0.0).then(|| Duration::from_nanos(nanos.round() as u64))
    }

    fn show(&self, value: &Duration) -> String {
        with_suffix(value.as_nanos(), &TIME_SUFFIXES)
    }

    fn allowed(&self) -> String {
        let least = if self.may_be_zero { "from 0" } else { "above 0" };
        format!("a time in m, s, ms, us or ns, {least} up to 100 days")
    }

    fn allows(&self, value: &Duration) -> bool {
        *value <= Self::MAX && (self.may_be_zero || !value.is_zero())
    }
}

fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x").or(text.strip_prefix("0X"))?, 16).ok()
}

fn split_suffix(text: &str) -> (&str, &str) {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    (number.trim_end(), &text[number.len()..])
}

fn scale(suffix: &str, suffixes: &[(&str, u64)]) -> Option<u64> {
    suffixes.iter().find(|(each, _)| each.eq_ignore_ascii_case(suffix)).map(|&(_, scale)| scale)
}

/// Writes `value` with the first suffix that leaves a whole number.
fn with_suffix(value: u128, suffixes: &[(&str, u64)]) -> String {
    match suffixes.iter().find(|&&(_, scale)| value != 0 && value.is_multiple_of(scale.into())) {
        Some(&(suffix, scale)) => format!("{}{suffix}", value / u128::from(scale)),
        None => value.to_string(),
    }
}
