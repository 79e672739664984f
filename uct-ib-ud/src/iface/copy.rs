//! Copies of payloads, which are often so short that calling `memcpy` is most of their cost.

/// `from` and `to` are equally long.
#[inline(always)]
pub(super) fn copy(from: &[u8], to: &mut [u8]) {
    match from.len() {
        8..=16 => copy_ends::<8>(from, to),
        17..=32 => copy_ends::<16>(from, to),
        _ => to.copy_from_slice(from),
    }
}

/// Covers between `N` and `2 * N` bytes with two moves that may overlap.
#[inline(always)]
fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..]);
}

/// Copies `parts`, which are as long as `out` together, one after the other.
#[inline]
pub(super) fn gather(parts: &[&[u8]], mut out: &mut [u8]) {
    for part in parts.iter().filter(|part| !part.is_empty()) {
        let (front, rest) = out.split_at_mut(part.len());
        copy(part, front);
        out = rest;
    }
}
