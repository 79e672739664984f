//! Exposed memory of each kind, against a list of plain copies.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use fastrand::Rng;

use super::{STEPS, for_each_seed, noise};
use crate::iface::exposed::{AtomicRegion, Exposed, Foreign, Memory, Rights};
use crate::proto::atomic::{Atomic, AtomicOp, Width};
use crate::wire::record::Denial;
use crate::wire::remote_key::{Place, RemoteKey};

const RIGHTS: [Rights; 3] = [Rights::READ, Rights::WRITE, Rights::ATOMIC];
const MAX_LEN: usize = 32;

struct Replica {
    key: RemoteKey,
    rights: [Rights; 2],
    bytes: Vec<u8>,
    /// Set if it takes only atomics of this width.
    cells: Option<Width>,
    /// How far the first byte is beyond an aligned address.
    skew: usize,
}

/// Exposes new memory. Foreign memory is taken from `arena`, which must outlive `exposed`.
fn expose(rng: &mut Rng, exposed: &mut Exposed, arena: &mut Vec<ucs_util::Memory>) -> Replica {
    let (mut len, mut cells, mut skew) = (rng.usize(..=MAX_LEN), None, 0);
    let memory = match rng.u8(..4) {
        0 => {
            (len, cells) = (len / 4 * 4, Some(Width::U32));
            Memory::Atomics((0..len / 4).map(|_| AtomicU32::new(0)).collect::<Arc<_>>().into())
        }
        1 => {
            (len, cells) = (len / 8 * 8, Some(Width::U64));
            Memory::Atomics((0..len / 8).map(|_| AtomicU64::new(0)).collect::<Arc<_>>().into())
        }
        2 => {
            let mut mapping = ucs_util::Memory::new(MAX_LEN + 8, None).unwrap();
            skew = rng.usize(..3) * 2;
            // SAFETY: the mapping stays in `arena`, where nothing else touches it.
            let foreign = unsafe { Foreign::new(NonNull::from(&mut mapping[skew..][..len])) };
            arena.push(mapping);
            Memory::Foreign(foreign)
        }
        _ => Memory::Bytes(vec![0; len].into()),
    };
    let rights = [(); 2].map(|()| rng.choice(RIGHTS).unwrap());
    let key = exposed.insert(memory, rights[0] | rights[1]).unwrap();
    Replica { key, rights, bytes: vec![0; len], cells, skew }
}

/// The bytes that an access reaches. `width` is that of an atomic.
fn reach(
    copies: &mut [Replica],
    place: Place,
    len: usize,
    right: Rights,
    width: Option<Width>,
) -> Result<&mut [u8], Denial> {
    let copy = copies.iter_mut().find(|copy| copy.key == place.key).ok_or(Denial::BadKey)?;
    if !copy.rights.contains(&right) {
        Err(Denial::Rights)
    } else if u128::from(place.offset) + len as u128 > copy.bytes.len() as u128 {
        Err(Denial::Bounds)
    } else if width.is_some() && !(copy.skew + place.offset as usize).is_multiple_of(len) {
        Err(Denial::Alignment)
    } else if copy.cells.is_some() && copy.cells != width {
        Err(Denial::Rights)
    } else {
        Ok(&mut copy.bytes[place.offset as usize..][..len])
    }
}

/// Adds `addend` to the integer that fills `bytes`, and returns what it was.
fn add(bytes: &mut [u8], addend: u64) -> u64 {
    if let Ok(old) = bytes.try_into().map(u32::from_ne_bytes) {
        bytes.copy_from_slice(&old.wrapping_add(addend as u32).to_ne_bytes());
        return old.into();
    }
    let old = u64::from_ne_bytes(bytes.try_into().unwrap());
    bytes.copy_from_slice(&old.wrapping_add(addend).to_ne_bytes());
    old
}

fn contents(memory: &Memory) -> Option<Vec<u8>> {
    let order = Ordering::Relaxed;
    Some(match memory {
        Memory::Bytes(region) => region.to_vec(),
        Memory::Atomics(AtomicRegion::U32(cells)) => {
            cells.iter().flat_map(|cell| cell.load(order).to_ne_bytes()).collect()
        }
        Memory::Atomics(AtomicRegion::U64(cells)) => {
            cells.iter().flat_map(|cell| cell.load(order).to_ne_bytes()).collect()
        }
        Memory::Foreign(_) => return None,
    })
}

#[test]
fn accesses_reach_exactly_what_their_key_and_rights_allow() {
    for_each_seed(|rng| {
        let mut arena = Vec::new();
        let (mut exposed, mut copies, mut keys) = (Exposed::default(), Vec::new(), Vec::new());
        for step in 0..3 * STEPS {
            if step % 60 == 0 {
                copies.push(expose(rng, &mut exposed, &mut arena));
                keys.extend(copies.last().map(|copy| copy.key));
            }
            // Some keys are revoked, with their slots in use again, and some are one bit off.
            let mut words = rng.choice(&keys).unwrap().to_words();
            words[rng.usize(..2)] ^= u64::from(rng.u8(..8) == 0) << rng.u8(..64);
            let offset = [rng.u64(..40), rng.u64(..8) * 4, u64::MAX - rng.u64(..9)][rng.usize(..3)];
            let (key, len) = (RemoteKey::from_words(words), rng.usize(..12));
            let place = key.at(offset);
            match rng.u8(..40) {
                0 => {
                    let copy = copies.extract_if(.., |copy| copy.key == key).next();
                    let memory = exposed.remove(key);
                    assert_eq!(memory.is_some(), copy.is_some());
                    let bytes = memory.as_ref().and_then(contents);
                    assert!(bytes.is_none_or(|bytes| bytes == copy.unwrap().bytes));
                }
                1..12 => {
                    let expected = reach(&mut copies, place, len, Rights::READ, None);
                    assert_eq!(exposed.read(place, len), expected.map(|bytes| &*bytes));
                }
                12..24 => {
                    let data = noise(rng, len);
                    let expected = reach(&mut copies, place, len, Rights::WRITE, None)
                        .map(|bytes| bytes.copy_from_slice(&data));
                    assert_eq!(exposed.write(place, &data), expected);
                }
                _ => {
                    let (width, addend) = ([Width::U32, Width::U64][rng.usize(..2)], rng.u64(..));
                    let expected =
                        reach(&mut copies, place, width.bytes(), Rights::ATOMIC, Some(width))
                            .map(|bytes| add(bytes, addend));
                    let atomic = Atomic { op: AtomicOp::Add(addend), width };
                    assert_eq!(exposed.update(place, atomic), expected);
                }
            }
            if let Some(region) = exposed.region(key) {
                assert_eq!(**region, *copies.iter().find(|copy| copy.key == key).unwrap().bytes);
            }
        }
    });
}
