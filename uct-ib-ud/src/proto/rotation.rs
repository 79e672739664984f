//! Decides how many endpoints may wait with a datagram that is still being filled.
//!
//! Waiting pays if the application comes back to the endpoint meanwhile. If it goes round more
//! endpoints than may wait, each only holds a buffer until that has left the cache.

use crate::wire::number::EpId;

// A fuzzer has few endpoints.
const SHORT_LINE: usize = if cfg!(fuzzing) { 1 } else { 128 };
pub(crate) const LONG_LINE: usize = if cfg!(fuzzing) { 4 } else { 2048 };

/// Measures the round by watching one endpoint.
#[derive(Debug)]
pub(crate) struct Rotation {
    current: EpId,
    witness: EpId,
    /// Changes of the sending endpoint since the witness sent.
    turns: usize,
    line: usize,
}

impl Rotation {
    pub fn new() -> Self {
        Self { current: EpId::NONE, witness: EpId::NONE, turns: LONG_LINE, line: SHORT_LINE }
    }

    /// How many endpoints may wait.
    #[inline]
    pub fn line(&self) -> usize {
        self.line
    }

    #[inline]
    pub fn on_datagram(&mut self, from: EpId) {
        if from != self.current {
            self.on_turn(from);
        }
    }

    fn on_turn(&mut self, from: EpId) {
        (self.current, self.turns) = (from, self.turns + 1);
        if self.turns > LONG_LINE {
            (self.witness, self.turns, self.line) = (from, 0, SHORT_LINE);
        } else if from == self.witness {
            // With a margin, since a short line can itself keep the round from being longer.
            if self.turns > SHORT_LINE / 2 {
                self.line = LONG_LINE;
            }
            self.turns = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_is_long_only_while_a_round_needs_that_and_fits_it() {
        let mut rotation = Rotation::new();
        for (eps, line) in [
            (0..64, SHORT_LINE),
            (5000..5128, LONG_LINE),
            (0..2049, SHORT_LINE),
            (3000..5048, LONG_LINE),
            (0..100_000, SHORT_LINE),
        ] {
            for ep in eps.clone().cycle().take(3 * LONG_LINE) {
                (0..8).for_each(|_| rotation.on_datagram(EpId(ep)));
            }
            assert_eq!(rotation.line(), line, "{eps:?}");
        }
    }
}
