//! Sizes, times and shares as people write them.

use std::time::Duration;

const MAX_PARTS: usize = 1024;

/// What `-s` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sizes {
    /// One message, gathered from these parts.
    Parts(Vec<usize>),
    /// From the first size to the second.
    Range(usize, usize),
}

/// `8`, `16,48,8k`, `1024:16` (sixteen parts) or `8..1M`.
pub fn sizes(text: &str) -> Result<Sizes, String> {
    if let Some((least, most)) = text.split_once("..") {
        let (least, most) = (size(least)?, size(most)?);
        return if (1..=most).contains(&least) {
            Ok(Sizes::Range(least, most))
        } else {
            Err("a range goes upwards from at least 1".into())
        };
    }
    let mut parts = Vec::new();
    for part in text.split(',') {
        let (len, times) = part.split_once(':').unwrap_or((part, "1"));
        let times = size(times)?;
        if times > MAX_PARTS - parts.len() {
            return Err(format!("a message has at most {MAX_PARTS} parts"));
        }
        parts.extend(std::iter::repeat_n(size(len)?, times));
    }
    Ok(Sizes::Parts(parts))
}

/// Bytes, with `k`, `M` and `G` as powers of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = split_unit(text);
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let bytes = shift.and_then(|shift| number.parse::<usize>().ok()?.checked_mul(1 << shift));
    bytes.ok_or_else(|| "expected a size such as 8, 4k or 1M".into())
}

/// The shortest exact form that [`size`] reads.
pub fn size_label(bytes: usize) -> String {
    let units = [(30, 'G'), (20, 'M'), (10, 'k')];
    match units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

/// A time, in seconds unless it has a unit.
pub fn time(text: &str) -> Result<Duration, String> {
    let (number, unit) = split_unit(text);
    let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let unit = if unit.is_empty() { "s" } else { unit };
    let scale = units.into_iter().find(|&(name, _)| name == unit);
    scale
        .and_then(|(_, scale)| {
            Duration::try_from_secs_f64(number.parse::<f64>().ok()? * scale).ok()
        })
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "expected a positive time such as 50us, 10ms or 2s".into())
}

/// `0.01` or `1%`.
pub fn share(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / whole);
    share
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or_else(|| "expected a share below 1, such as 0.01 or 1%".into())
}

/// A percentile's rank.
pub fn rank(text: &str) -> Result<f64, String> {
    let rank = text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or_else(|| "expected a number from 0 to 100".into())
}

fn split_unit(text: &str) -> (&str, &str) {
    text.split_at(text.trim_end_matches(|c: char| c.is_ascii_alphabetic()).len())
}
