//! The input, read as a series of choices.

/// Reads as zeros after its end, and zero is always the most ordinary choice.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit.max(1)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// A length of up to four datagrams, and most often a short one.
    pub fn len(&mut self) -> usize {
        self.below(256).pow(2) / 32
    }

    /// `right` half the time. Otherwise it is a little off, or at the edge of some range.
    pub fn near(&mut self, right: u64) -> u64 {
        const FAR: [u64; 8] = [64, 256, 1024, 4096, 1 << 15, 1 << 16, 1 << 31, 1 << 63];
        let choice = u64::from(self.byte());
        match choice {
            0..128 => right,
            128..192 => right.wrapping_add(choice % 8 + 1),
            192..224 => right.wrapping_sub(choice % 8 + 1),
            224..248 => right.wrapping_add(FAR[choice as usize % 8] + choice / 8 % 3 - 1),
            _ => [0, u64::MAX, u64::MAX - 7, u64::MAX >> 1][choice as usize % 4],
        }
    }
}
