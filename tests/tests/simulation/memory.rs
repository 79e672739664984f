//! A model of the memory that one endpoint accesses at its peer.

use std::ops::Range;

use uct_ib_ud::RemoteKey;

/// The target of atomics.
pub const CELL: Range<usize> = 0..8;
/// Never written, so that a get needs no fence.
pub const CONSTANT: Range<usize> = 8..1024;
pub const WRITABLE: Range<usize> = 1024..6144;

/// What a put or an atomic leaves behind.
struct Write {
    operation: usize,
    at: usize,
    bytes: Vec<u8>,
}

pub struct Model {
    pub key: RemoteKey,
    /// The key was revoked, or its iface is gone.
    pub is_stale: bool,
    /// The contents once every write so far is applied.
    pub latest: Vec<u8>,
    /// The contents after the first `applied` writes.
    seen: Vec<u8>,
    applied: usize,
    writes: Vec<Write>,
}

impl Model {
    pub fn new(key: RemoteKey, contents: Vec<u8>) -> Self {
        let (latest, seen) = (contents.clone(), contents);
        Self { key, is_stale: false, latest, seen, applied: 0, writes: Vec::new() }
    }

    pub fn write(&mut self, operation: usize, at: usize, bytes: &[u8]) {
        self.latest[at..][..bytes.len()].copy_from_slice(bytes);
        self.writes.push(Write { operation, at, bytes: bytes.to_vec() });
    }

    /// Whether `actual` is what the writes up to some point leave, once each and in order. That
    /// point never moves back, and is not before operation `due`.
    pub fn explains(&mut self, actual: &[u8], due: usize) -> bool {
        while let Some(Write { operation, at, bytes }) = self.writes.get(self.applied) {
            let range = *at..at + bytes.len();
            if *operation >= due && self.is_under_way(actual, range.clone(), bytes) {
                return true;
            }
            self.seen[range].copy_from_slice(bytes);
            self.applied += 1;
        }
        actual == self.seen
    }

    /// Whether a front part of `bytes`, which may be empty, is all that has changed.
    fn is_under_way(&self, actual: &[u8], range: Range<usize>, bytes: &[u8]) -> bool {
        let written = actual[range.clone()].iter().zip(bytes).take_while(|(a, b)| a == b).count();
        let rest = range.start + written;
        actual[..range.start] == self.seen[..range.start] && actual[rest..] == self.seen[rest..]
    }
}
