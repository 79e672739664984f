//! The protocol's numbers, and the arithmetic that shortens and restores them.

use std::ops::{Add, Sub};

/// Queue pair numbers and endpoint ids travel in three bytes.
pub(super) fn to_u24(value: u32) -> [u8; 3] {
    let [low, middle, high, _] = value.to_le_bytes();
    [low, middle, high]
}

pub(super) fn from_u24([low, middle, high]: [u8; 3]) -> u32 {
    u32::from_le_bytes([low, middle, high, 0])
}

/// The place of a datagram in its endpoint's stream. Only its low bits travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seq(u64);

impl Seq {
    /// UCX's PSN 0, high enough that restoring an older number cannot underflow.
    pub const STOCK_ORIGIN: Self = Self(1 << 32);
    /// Just short of a 32-bit wrap, so that every busy connection exercises one.
    pub const EXTENDED_ORIGIN: Self = Self((2 << 32) - 256);

    #[inline]
    pub fn psn(self) -> Psn {
        Psn(self.0 as u16)
    }

    #[inline]
    pub fn wide(self) -> WideSeq {
        WideSeq(self.0 as u32)
    }
}

impl Add<usize> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, count: usize) -> Self {
        Self(self.0 + count as u64)
    }
}

impl Sub for Seq {
    type Output = usize;

    /// How far `self` is beyond `earlier`; zero if it is not.
    #[inline]
    fn sub(self, earlier: Self) -> usize {
        self.0.saturating_sub(earlier.0) as usize
    }
}

/// A [`Seq`] as UCX sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Psn(pub u16);

impl Psn {
    /// The matching sequence number closest to `near`.
    #[inline]
    pub fn restore(self, near: Seq) -> Seq {
        Seq(near.0.wrapping_add_signed(self.0.wrapping_sub(near.psn().0).cast_signed().into()))
    }
}

/// A [`Seq`] as the extended dialect sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WideSeq(pub u32);

impl WideSeq {
    /// The matching sequence number closest to `near`.
    #[inline]
    pub fn restore(self, near: Seq) -> Seq {
        Seq(near.0.wrapping_add_signed(self.0.wrapping_sub(near.wide().0).cast_signed().into()))
    }
}

/// Counts an endpoint's transmissions. A resend has its datagram's [`Seq`] but a new serial,
/// so an echo says exactly which transmission arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub u64);

impl Serial {
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline]
    pub fn advance(&mut self) -> Self {
        *self = self.next();
        *self
    }

    #[inline]
    pub fn short(self) -> ShortSerial {
        ShortSerial(self.0 as u16)
    }
}

/// A [`Serial`] on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShortSerial(pub u16);

impl ShortSerial {
    /// The last matching serial up to `latest`.
    #[inline]
    pub fn restore(self, latest: Serial) -> Serial {
        Serial(latest.0.saturating_sub(latest.short().0.wrapping_sub(self.0).into()))
    }
}

/// An endpoint's 24-bit number at its own iface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EpId(pub u32);

impl EpId {
    pub const NONE: Self = Self(0xFF_FFFF);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether an endpoint can have this id: the top two are the wire's.
    pub fn is_valid(self) -> bool {
        self.0 < Self::NONE.0 - 1
    }
}

/// Pairs the n-th connect from one iface to another with the n-th in the other direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ConnSn(pub u32);

impl ConnSn {
    const SERVICE: u32 = 1 << 31;

    /// A number for a connection to a listener, which pairs with nothing.
    pub fn for_service(count: u32) -> Self {
        // UCX aborts on all ones.
        Self(Self::SERVICE | (count % (Self::SERVICE - 1)))
    }

    pub fn is_for_service(self) -> bool {
        self.0 & Self::SERVICE != 0
    }

    pub fn successor(self) -> Self {
        Self((self.0 + 1) % Self::SERVICE)
    }
}

/// A random number that tells an endpoint, or a connection, from earlier ones with its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub u32);

impl Tag {
    /// The tag of the connection between two endpoints.
    #[inline]
    pub fn join(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

/// A random number that tells an iface from earlier ones at its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Incarnation(pub u32);

/// An answer that has no connection carries its incarnation in place of a sequence number.
impl From<Incarnation> for WideSeq {
    fn from(incarnation: Incarnation) -> Self {
        Self(incarnation.0)
    }
}

/// How many datagrams beyond its acknowledgement a receiver will take. None means busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Credit(pub u8);

impl Credit {
    pub const BUSY: Self = Self(0);
    const EXACT: usize = 128;
    const STEP: usize = 8;

    /// The greatest credit of at most `datagrams`.
    pub const fn at_most(datagrams: usize) -> Self {
        let code = match datagrams.checked_sub(Self::EXACT) {
            Some(beyond) => Self::EXACT + beyond / Self::STEP,
            None => datagrams,
        };
        Self(if code > 255 { 255 } else { code as u8 })
    }

    #[inline]
    pub fn datagrams(self) -> usize {
        let code = usize::from(self.0);
        code + code.saturating_sub(Self::EXACT) * (Self::STEP - 1)
    }
}

/// Chooses one of an iface's 32 kinds of active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AmId(u8);

impl AmId {
    /// How many ids there are.
    pub const COUNT: usize = 32;

    /// The id numbered `id`.
    ///
    /// # Panics
    /// If `id` is above 31; in a constant, at compile time. [`checked`](Self::checked) does not.
    pub const fn new(id: u8) -> Self {
        Self::checked(id).expect("active message ids are 0 to 31")
    }

    /// The id numbered `id`, if that is at most 31.
    #[inline]
    pub const fn checked(id: u8) -> Option<Self> {
        if (id as usize) < Self::COUNT { Some(Self(id)) } else { None }
    }

    /// The id's number.
    #[inline]
    pub const fn get(self) -> u8 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_numbers_are_restored_across_wraps() {
        for start in (0..200_000).step_by(997) {
            for origin in [Seq::STOCK_ORIGIN, Seq::EXTENDED_ORIGIN] {
                let (early, late) = (origin + start, origin + start + 30_000);
                assert_eq!(late.psn().restore(early), late);
                assert_eq!(early.psn().restore(late), early);
                assert_eq!(late.wide().restore(early), late);
                assert_eq!(early.wide().restore(late), early);
            }
            let serial = Serial(start as u64);
            assert_eq!(serial.short().restore(Serial(serial.0 + 60_000)), serial);
        }
    }

    #[test]
    fn credit_never_promises_more_than_was_meant() {
        for datagrams in 0..=1024 {
            let granted = Credit::at_most(datagrams).datagrams();
            assert!(granted <= datagrams && granted + Credit::STEP > datagrams);
        }
    }
}
