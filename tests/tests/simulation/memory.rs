//! Memory that one endpoint accesses at its peer, and a model of what it must hold.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use fastrand::Rng;
use uct_ib_ud::{RemoteKey, Rights, Tx, Width};

use crate::plan::{one_in, pick};

/// The targets of atomics.
pub const CELLS: Range<usize> = 0..16;
/// Never written, so that a get needs no fence.
pub const CONSTANT: Range<usize> = 16..1024;
pub const WRITABLE: Range<usize> = 1024..6144;

/// The ways to expose memory.
enum Backing {
    Bytes,
    Foreign(Arc<[AtomicU64]>),
    Atomics32(Arc<[AtomicU32]>),
    Atomics64(Arc<[AtomicU64]>),
}

/// What a put or an atomic leaves behind.
struct Write {
    operation: usize,
    at: usize,
    bytes: Vec<u8>,
}

/// It must outlive the iface that exposes the memory.
pub struct Model {
    pub key: RemoteKey,
    backing: Backing,
    rights: Rights,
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
    /// Exposes random bytes in any way, with any rights.
    pub fn expose(tx: &mut Tx<'_>, rng: &mut Rng) -> Self {
        let mut any_right = || pick(rng, &[Rights::READ, Rights::WRITE, Rights::ATOMIC]);
        let restricted = any_right() | any_right();
        let mut rights = if one_in(rng, 5) { restricted } else { Rights::ALL };
        let mut words = |len: usize| (0..len / 8).map(|_| rng.u64(..).into()).collect();
        let (small, large): (Arc<[AtomicU64]>, _) = (words(CELLS.end), words(WRITABLE.end));
        let (key, backing) = match rng.u32(..12) {
            0 => {
                let cells: Arc<[AtomicU32]> = [(); 4].map(|()| rng.u32(..).into()).into();
                rights = Rights::ATOMIC;
                (tx.expose_atomics(cells.clone()), Backing::Atomics32(cells))
            }
            1 => {
                rights = Rights::ATOMIC;
                (tx.expose_atomics(small.clone()), Backing::Atomics64(small))
            }
            2..5 => {
                let start = NonNull::from(&*large).cast();
                let bytes = NonNull::slice_from_raw_parts(start, WRITABLE.end);
                // SAFETY: atomics may be written through a shared reference, the model keeps them
                // for longer than the iface lives, and the whole run is on one thread.
                (unsafe { tx.expose_foreign(bytes, rights) }, Backing::Foreign(large))
            }
            _ => {
                let key = tx.expose(vec![0; WRITABLE.end], rights);
                let mut bytes = tx.memory(*key.as_ref().unwrap()).unwrap();
                bytes.copy_from_slice(&bytes_of(&large));
                (key, Backing::Bytes)
            }
        };
        let key = RemoteKey::from_bytes(&key.unwrap().to_bytes()).unwrap();
        let seen = backing.read(tx, key);
        let (latest, writes) = (seen.clone(), Vec::new());
        Self { key, backing, rights, is_stale: false, latest, seen, applied: 0, writes }
    }

    pub fn revoke(&mut self, tx: &mut Tx<'_>) {
        let is_returned = !self.is_stale && matches!(self.backing, Backing::Bytes);
        assert_eq!(tx.revoke(self.key).is_some(), is_returned);
        assert!(tx.memory(self.key).is_none());
        self.is_stale = true;
    }

    pub fn allows(&self, right: Rights) -> bool {
        self.rights | right == self.rights
    }

    /// The only width of atomic that it takes, if it does not take both.
    pub fn width(&self) -> Option<Width> {
        match self.backing {
            Backing::Atomics32(_) => Some(Width::U32),
            Backing::Atomics64(_) => Some(Width::U64),
            Backing::Bytes | Backing::Foreign(_) => None,
        }
    }

    pub fn write(&mut self, operation: usize, (at, bytes): (usize, Vec<u8>)) {
        self.latest[at..][..bytes.len()].copy_from_slice(&bytes);
        self.writes.push(Write { operation, at, bytes });
    }

    /// Whether the memory is what the writes up to some point leave, once each and in order. That
    /// point never moves back, and is not before operation `due`.
    pub fn is_explained(&mut self, tx: &mut Tx<'_>, due: usize) -> bool {
        let actual = self.backing.read(tx, self.key);
        while let Some(Write { operation, at, bytes }) = self.writes.get(self.applied) {
            let range = *at..at + bytes.len();
            if *operation >= due && self.is_under_way(&actual, range.clone(), bytes) {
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

impl Backing {
    fn read(&self, tx: &mut Tx<'_>, key: RemoteKey) -> Vec<u8> {
        match self {
            Self::Bytes => tx.memory(key).unwrap().to_vec(),
            Self::Foreign(words) | Self::Atomics64(words) => bytes_of(words),
            Self::Atomics32(words) => {
                words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
            }
        }
    }
}

fn bytes_of(words: &[AtomicU64]) -> Vec<u8> {
    words.iter().map(|word| word.load(Relaxed).to_ne_bytes()).collect::<Vec<_>>().into_flattened()
}
