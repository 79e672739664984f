//! `Buf` and `Region` against vectors that are copied at every step.

use bytes::Bytes;
use fastrand::Rng;
use ucs_util::Memory;
use uct_core::{Buf, Region};

/// A buffer, what it must read as, and the number and contents of the region that it is part of.
#[derive(Clone)]
struct Handle {
    buf: Buf,
    bytes: Vec<u8>,
    region: Option<(usize, Vec<u8>)>,
    start: usize,
}

fn noise(rng: &mut Rng, most: usize) -> Vec<u8> {
    (0..rng.usize(..=most)).map(|_| rng.u8(..)).collect()
}

/// A region of either kind, written in random places.
fn filled_region(rng: &mut Rng) -> (Region, Vec<u8>) {
    let (len, is_mapped) = (rng.usize(..40), rng.bool());
    let mut model = vec![0; len];
    let mut region: Region =
        if is_mapped { Memory::new(len, None).unwrap().into() } else { model.clone().into() };
    for _ in 0..3 {
        // One on the heap grows, and is then written from its end onwards.
        let offset = rng.usize(..=if is_mapped { len } else { model.len() + 8 });
        let data = noise(rng, if is_mapped { len - offset } else { 20 });
        region.fill(offset, &data);
        model.resize(model.len().max(offset + data.len()), 0);
        model[offset..][..data.len()].copy_from_slice(&data);
        assert_eq!(*region, *model);
    }
    (region, model)
}

/// Does something to `handle`, and returns what is left of it.
fn change(rng: &mut Rng, mut handle: Handle, is_alone: bool) -> Option<Handle> {
    let whole = handle.region.as_ref().filter(|_| is_alone).map(|(_, whole)| whole.clone());
    match rng.u8(..5) {
        0 => {
            let start = rng.usize(..=handle.bytes.len());
            let part = start..rng.usize(start..=handle.bytes.len());
            handle.buf = handle.buf.slice(part.clone());
            (handle.bytes, handle.start) = (handle.bytes[part].to_vec(), handle.start + start);
        }
        1 => {
            let writable = handle.buf.get_mut();
            assert_eq!(writable.is_some(), whole.is_some());
            if let (Some(writable), Some((_, whole))) = (writable, &mut handle.region) {
                writable.reverse();
                handle.bytes.reverse();
                whole[handle.start..][..handle.bytes.len()].reverse();
            }
        }
        2 => {
            let region = handle.buf.try_into_region();
            assert_eq!(region.as_deref().ok(), whole.as_deref());
            handle.buf = region.err()?;
        }
        3 => {
            assert_eq!(handle.buf.take_region().as_deref(), whole.as_deref());
            if whole.is_some() {
                assert!(handle.buf.is_empty());
                return None;
            }
        }
        _ => assert_eq!(Bytes::from(handle.buf.clone()), handle.bytes),
    }
    Some(handle)
}

#[test]
fn buffers_read_as_copies_would_and_are_writable_only_when_alone() {
    for seed in 0..200 {
        let (rng, mut handles) = (&mut Rng::with_seed(seed), Vec::<Handle>::new());
        for step in 0..200 {
            let taken = rng.choice(0..handles.len()).map(|index| handles.swap_remove(index));
            match (rng.u8(..8), taken) {
                (0, _) => {
                    let bytes = noise(rng, 40);
                    let buf = Buf::copy_from(&bytes);
                    handles.push(Handle { buf, bytes, region: None, start: 0 });
                }
                (1, shell) | (_, shell @ None) => {
                    let (region, bytes) = filled_region(rng);
                    // Any buffer may be offered as a shell, even one that others still read.
                    let buf = region.freeze_in(shell.map(|shell| shell.buf).unwrap_or_default());
                    let region = Some((step, bytes.clone()));
                    handles.push(Handle { buf, bytes, region, start: 0 });
                }
                (2, Some(handle)) => handles.extend([handle.clone(), handle]),
                (_, Some(handle)) => {
                    let is_alone = handles.iter().all(|other| other.region != handle.region);
                    handles.extend(change(rng, handle, is_alone));
                }
            }
            assert!(handles.iter().all(|handle| handle.buf == handle.bytes), "seed {seed}");
        }
    }
}
