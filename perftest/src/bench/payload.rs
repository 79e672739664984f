//! The bytes of every message, and the four calls that send them.
//!
//! Messages are overlapping slices of one constant buffer, each beginning with its own number. So
//! a message carries a counter and can be checked in full, though the sender writes nothing: a
//! write would stall the copy that follows it, and a zero-copy send forbids it.

use std::ops::Range;

use smallvec::SmallVec;
use uct_ib_ud::{AmId, Buf, Ep, Notify, Place, SendError, Tx};

use crate::error::{Kind, Result};
use crate::test::{Layout, Test};

/// How many sizes a mix cycles through.
const MIX: usize = 4096;

pub struct Payload {
    /// What the copying calls read. It is `registered` again, without the indirection.
    bytes: Box<[u8]>,
    /// What zero-copy calls read.
    registered: Buf,
    /// One less than the number of distinct messages.
    mask: usize,
    /// From the start of one message to the next.
    step: usize,
    size: usize,
    /// The size of each message in turn, if they differ.
    mix: Vec<usize>,
    header: usize,
    /// Where a gathered message's parts lie, from its start.
    parts: Vec<Range<usize>>,
}

impl Payload {
    pub fn new(test: &Test, tx: &mut Tx<'_>) -> Result<Self> {
        let count = if test.verify { 1 << 16 } else { 1 << 8 };
        // Small messages stay within a few cache lines, and large ones start on one.
        let step = if test.size <= 256 { 8 } else { 64 };
        let mut bytes = vec![0; count * step + test.extent()].into_boxed_slice();
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        // The last byte counts too, for a rank that watches its memory for the end of a put.
        for offset in [test.size - 1, 0] {
            (0..count).for_each(|number| bytes[number * step + offset] = number as u8);
        }
        let mut registered = Buf::default();
        if test.layout == Layout::Zcopy {
            let mut region = tx.alloc(bytes.len())?;
            region[..bytes.len()].copy_from_slice(&bytes);
            registered = region.freeze();
        }
        let mut start = 0;
        let parts = test.parts.iter().filter(|&&len| len > 0).map(|&len| {
            let part = start..start + len;
            start += test.stride.max(len);
            part
        });
        let (size, header, mix) = (test.size, test.header, mix(test));
        Ok(Self {
            bytes,
            registered,
            mask: count - 1,
            step,
            size,
            mix,
            header,
            parts: parts.collect(),
        })
    }

    /// The length of message `number`.
    #[inline(always)]
    pub fn len(&self, number: u64) -> usize {
        self.mix.get(number as usize % MIX).copied().unwrap_or(self.size)
    }

    #[inline(always)]
    fn start(&self, number: u64) -> usize {
        (number as usize & self.mask) * self.step
    }

    /// The first `len` bytes of message `number`.
    #[inline(always)]
    pub fn bytes(&self, number: u64, len: usize) -> &[u8] {
        let start = self.start(number);
        &self.bytes[start..start + len]
    }

    /// Those bytes without the first `skip`, in registered memory.
    #[inline]
    fn buf(&self, number: u64, skip: usize, len: usize) -> Buf {
        let start = self.start(number);
        self.registered.slice(start + skip..start + len)
    }

    /// The first `len` bytes of the parts of message `number`.
    #[inline]
    fn parts(&self, number: u64, mut len: usize) -> impl Iterator<Item = &[u8]> {
        let message = &self.bytes[self.start(number)..];
        self.parts.iter().map(move |part| {
            let taken = part.len().min(len);
            len -= taken;
            &message[part.start..][..taken]
        })
    }

    /// Checks that `data` is the first `len` bytes of message `number`.
    pub fn verify(&self, number: u64, len: usize, data: &[u8]) -> Result<()> {
        let mut rest = Some(data);
        self.parts(number, len)
            .for_each(|part| rest = rest.and_then(|rest| rest.strip_prefix(part)));
        if rest.is_some_and(<[u8]>::is_empty) {
            return Ok(());
        }
        let expected = self.parts(number, len).flatten();
        let at = expected.zip(data).take_while(|(expected, found)| expected == found).count();
        Err(Kind::Corrupt.because(format_args!(
            "message {number} of {len} bytes arrived with {} and differs from byte {at}",
            data.len()
        )))
    }
}

/// Sizes spread evenly over the powers of two, the same on every rank.
fn mix(test: &Test) -> Vec<usize> {
    let Some(least) = test.mix_from else { return Vec::new() };
    let mut random = fastrand::Rng::with_seed(2);
    let mut draw = || {
        let floor = 1u64 << random.u32(least.ilog2()..=test.size.ilog2());
        random.u64(floor.max(least as u64)..=(2 * floor - 1).min(test.size as u64)) as usize
    };
    (0..MIX).map(|_| draw()).collect()
}

/// The bytes in an average message of `test`.
pub fn mean_size(test: &Test) -> f64 {
    match test.mix_from {
        Some(_) => mix(test).iter().sum::<usize>() as f64 / MIX as f64,
        None => test.size as f64,
    }
}

/// One message to send.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub ep: Ep,
    pub id: AmId,
    pub number: u64,
    pub len: usize,
    /// Heeded only by a form that [completes](Form::COMPLETES).
    pub notify: Notify,
}

/// A send call, as a type, so that each gets measuring loops of its own.
pub trait Form {
    /// Whether a send ends later, with an event.
    const COMPLETES: bool = false;

    fn send(tx: &mut Tx<'_>, payload: &Payload, message: Outgoing) -> Result<(), SendError>;

    /// Puts the whole of message `number`.
    #[inline(always)]
    fn put(
        tx: &mut Tx<'_>,
        payload: &Payload,
        ep: Ep,
        to: Place,
        number: u64,
        notify: Notify,
    ) -> Result<(), SendError> {
        tx.put_short(ep, to, payload.bytes(number, payload.size), notify)
    }
}

pub struct Short;
pub struct ShortIov;
pub struct Bcopy;
pub struct Zcopy;

impl Form for Short {
    #[inline(always)]
    fn send(tx: &mut Tx<'_>, payload: &Payload, message: Outgoing) -> Result<(), SendError> {
        tx.am_short(message.ep, message.id, payload.bytes(message.number, message.len))
    }
}

impl Form for ShortIov {
    #[inline(always)]
    fn send(tx: &mut Tx<'_>, payload: &Payload, message: Outgoing) -> Result<(), SendError> {
        let mut parts = SmallVec::<[&[u8]; 64]>::new();
        parts.extend(payload.parts(message.number, message.len));
        tx.am_short_iov(message.ep, message.id, &parts)
    }
}

impl Form for Bcopy {
    #[inline(always)]
    fn send(tx: &mut Tx<'_>, payload: &Payload, message: Outgoing) -> Result<(), SendError> {
        let bytes = payload.bytes(message.number, message.len);
        tx.am_bcopy(message.ep, message.id, bytes.len(), |out| out.copy_from_slice(bytes))
    }

    #[inline(always)]
    fn put(
        tx: &mut Tx<'_>,
        payload: &Payload,
        ep: Ep,
        to: Place,
        number: u64,
        notify: Notify,
    ) -> Result<(), SendError> {
        let bytes = payload.bytes(number, payload.size);
        tx.put_bcopy(ep, to, bytes.len(), |out| out.copy_from_slice(bytes), notify)
    }
}

impl Form for Zcopy {
    const COMPLETES: bool = true;

    #[inline(always)]
    fn send(tx: &mut Tx<'_>, payload: &Payload, message: Outgoing) -> Result<(), SendError> {
        let Outgoing { ep, id, number, len, notify } = message;
        let header = payload.bytes(number, payload.header.min(len));
        let rest = payload.buf(number, header.len(), len);
        tx.am_zcopy(ep, id, header, rest, notify).map_err(|(error, _)| error)
    }

    #[inline(always)]
    fn put(
        tx: &mut Tx<'_>,
        payload: &Payload,
        ep: Ep,
        to: Place,
        number: u64,
        notify: Notify,
    ) -> Result<(), SendError> {
        tx.put_zcopy(ep, to, payload.buf(number, 0, payload.size), notify)
            .map_err(|(error, _)| error)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use uct_ib_ud::{Iface, LinkChoice, Settings};

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn verify_notices_any_byte_the_length_and_the_order() {
        let cli = Cli::parse_from("ud_perftest -t am_bw -s 300 --verify".split(' '));
        let mut settings = Settings::default();
        (settings.link, settings.net_devices) = (LinkChoice::Udp, vec!["lo".into()]);
        let mut iface = Iface::open(&settings).unwrap();
        let payload =
            Payload::new(&crate::plan::tests(&cli, 2).unwrap()[0], &mut iface.tx()).unwrap();
        let message = payload.bytes(7, 300);
        assert_eq!(message[0], 7);
        payload.verify(7, 300, message).unwrap();
        for at in 0..300 {
            let mut changed = message.to_vec();
            changed[at] ^= 1;
            let error = payload.verify(7, 300, &changed).unwrap_err();
            assert!(error.to_string().ends_with(&format!("from byte {at}")), "{error}");
        }
        for (number, data) in
            [(8, message), (7 + 256, message), (7, &message[..299]), (7, payload.bytes(7, 301))]
        {
            assert_eq!(payload.verify(number, 300, data).unwrap_err().kind(), Kind::Corrupt);
        }
    }
}
