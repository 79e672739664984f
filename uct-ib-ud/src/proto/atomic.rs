//! What each atomic operation computes.

/// The size of an atomic's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes. Operands are cut to their low half.
    U32,
    /// Eight bytes.
    U64,
}

impl Width {
    #[inline]
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }
}

/// An atomic operation. Each can report the value that it found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds, wrapping round.
    Add(u64),
    /// Bitwise and.
    And(u64),
    /// Bitwise or.
    Or(u64),
    /// Bitwise exclusive or.
    Xor(u64),
    /// `(value & and) ^ xor`.
    AndXor {
        /// Applied first.
        and: u64,
        /// Applied second.
        xor: u64,
    },
    /// Keeps the lesser, unsigned.
    Min(u64),
    /// Keeps the greater, unsigned.
    Max(u64),
    /// Keeps the lesser, signed.
    SignedMin(i64),
    /// Keeps the greater, signed.
    SignedMax(i64),
    /// Stores a value.
    Swap(u64),
    /// Changes nothing.
    Read,
    /// Stores a value, and reports zero.
    Write(u64),
    /// Stores `new` if the value is `expected`.
    CompareSwap {
        /// What must be there.
        expected: u64,
        /// What replaces it.
        new: u64,
    },
    /// Replaces the bits that are set in `mask`.
    MaskedSwap {
        /// The bits to replace.
        mask: u64,
        /// Their new values.
        new: u64,
    },
    /// Adds to an `f32` or `f64`, whose bits are what is reported.
    FloatAdd(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Atomic {
    pub op: AtomicOp,
    pub width: Width,
}

impl Atomic {
    /// The value that replaces `old`. For 32 bits, only the low half counts.
    #[inline]
    pub fn apply(self, old: u64) -> u64 {
        let spare = 64 - 8 * self.width.bytes();
        let unsigned = |value: u64| value << spare >> spare;
        let signed = |value: i64| value << spare >> spare;
        match self.op {
            AtomicOp::Add(addend) => old.wrapping_add(addend),
            AtomicOp::And(mask) => old & mask,
            AtomicOp::Or(mask) => old | mask,
            AtomicOp::Xor(mask) => old ^ mask,
            AtomicOp::AndXor { and, xor } => (old & and) ^ xor,
            AtomicOp::Min(bound) => old.min(unsigned(bound)),
            AtomicOp::Max(bound) => old.max(unsigned(bound)),
            AtomicOp::SignedMin(bound) => {
                signed(old.cast_signed()).min(signed(bound)).cast_unsigned()
            }
            AtomicOp::SignedMax(bound) => {
                signed(old.cast_signed()).max(signed(bound)).cast_unsigned()
            }
            AtomicOp::Swap(new) | AtomicOp::Write(new) => new,
            AtomicOp::CompareSwap { expected, new } if old == unsigned(expected) => new,
            AtomicOp::Read | AtomicOp::CompareSwap { .. } => old,
            AtomicOp::MaskedSwap { mask, new } => (old & !mask) | (new & mask),
            AtomicOp::FloatAdd(addend) => match self.width {
                Width::U32 => (f32::from_bits(old as u32) + addend as f32).to_bits().into(),
                Width::U64 => (f64::from_bits(old) + addend).to_bits(),
            },
        }
    }
}
