//! The records that fill an extended data packet.
//!
//! ```text
//! kind u8 | arg u8 | len u16 | word u32 | parameters, 8 bytes each | data | padding to 8
//! ```

use uct_core::Failure;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::number::AmId;
use super::remote_key::{Place, RemoteKey};
use crate::proto::atomic::{Atomic, AtomicOp, Width};

pub(crate) const HEADER_LEN: usize = size_of::<Raw>();
pub(crate) const ALIGN: usize = 8;

const RUN: u8 = 0;
const MESSAGE: u8 = 1;
const MORE: u8 = 2;
const PUT: u8 = 3;
const GET: u8 = 4;
const ATOMIC: u8 = 5;
const SYNC: u8 = 6;
const REPLY: u8 = 7;
const FETCHED: u8 = 8;
const REQUEST: u8 = 9;
const ACCEPT: u8 = 10;
const REJECT: u8 = 11;
const CLOSE: u8 = 12;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    kind: u8,
    arg: u8,
    len: U16,
    word: U32,
}

/// Why a target refused a remote access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    BadKey = 1,
    Rights,
    Bounds,
    Alignment,
}

impl From<Denial> for Failure {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::BadKey => Self::BadKey,
            Denial::Rights => Self::AccessDenied,
            Denial::Bounds => Self::OutOfBounds,
            Denial::Alignment => Self::Misaligned,
        }
    }
}

/// Names a listener on an iface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct ServiceId(pub u64);

/// Why a connection to a listener was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The server rejected the request, with this reason.
    #[error("the server rejected the request with reason {0}")]
    Rejected(u32),
    /// The iface has never listened under that service id.
    #[error("the server has no such service")]
    UnknownService,
    /// The listener is closed, or was for a single use.
    #[error("the listener is closed")]
    ListenerClosed,
    /// The server dropped the request unanswered.
    #[error("the server dropped the request unanswered")]
    Dropped,
    /// Too many requests are waiting for the server's answer.
    #[error("the listener's backlog is full")]
    BacklogFull,
    /// Nothing listens at that host and port.
    #[error("nothing listens at that host and port")]
    NoListener,
}

/// What a record says. Those with a `total` start a transfer, which `More` records continue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Record {
    /// `count` whole messages of one length, back to back.
    Run {
        id: AmId,
        count: u32,
    },
    Message {
        id: AmId,
        total: u32,
    },
    More,
    Put {
        place: Place,
        total: u32,
        reply: bool,
    },
    Get {
        place: Place,
        len: u32,
    },
    Atomic {
        place: Place,
        atomic: Atomic,
        reply: bool,
    },
    /// Asks for the first denial among the accesses that wanted no reply.
    Sync,
    /// Answers the oldest unanswered request, and ends a `Fetched` that cannot go on.
    Reply(Result<u64, Denial>),
    /// Answers a `Get`.
    Fetched {
        total: u32,
    },
    Request {
        service: ServiceId,
        total: u32,
    },
    Accept {
        total: u32,
    },
    Reject {
        refusal: Refusal,
        total: u32,
    },
    Close,
}

impl Record {
    /// Whether the peer answers it with a `Reply` or a `Fetched`.
    #[inline]
    pub fn is_answered(&self) -> bool {
        matches!(
            self,
            Self::Put { reply: true, .. }
                | Self::Atomic { reply: true, .. }
                | Self::Get { .. }
                | Self::Sync
        )
    }

    /// Whether a receiver that is short of memory may put it off.
    pub fn may_be_refused(&self) -> bool {
        self.is_answered() || matches!(self, Self::Run { .. } | Self::Message { .. })
    }

    #[inline]
    pub fn accesses_memory(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Atomic { .. } | Self::Get { .. })
    }

    /// The bytes ahead of the record's data.
    #[inline]
    pub fn head_len(&self) -> usize {
        let parameters = match self {
            Self::Put { .. } | Self::Get { .. } => 3,
            Self::Atomic { atomic, .. } => {
                4 + usize::from(has_two_operands(atomic_words(atomic.op).0))
            }
            Self::Reply(_) | Self::Request { .. } | Self::Reject { .. } => 1,
            _ => 0,
        };
        HEADER_LEN + parameters * size_of::<U64>()
    }

    /// Writes [`head_len`](Self::head_len) bytes. `len` is that of the data, or of each message.
    #[inline(always)]
    pub fn write(&self, len: usize, out: &mut [u8]) {
        let mut write = |kind, arg, word: u32, parameters: &[u64]| {
            let raw = Raw { kind, arg, len: (len as u16).into(), word: word.into() };
            let (header, rest) =
                out[..HEADER_LEN + size_of_val(parameters)].split_at_mut(HEADER_LEN);
            header.copy_from_slice(raw.as_bytes());
            for (out, parameter) in rest.as_chunks_mut().0.iter_mut().zip(parameters) {
                *out = parameter.to_le_bytes();
            }
        };
        match *self {
            Self::Run { id, count } => write(RUN, id.get(), count, &[]),
            Self::Message { id, total } => write(MESSAGE, id.get(), total, &[]),
            Self::More => write(MORE, 0, 0, &[]),
            Self::Put { place, total, reply } => {
                write(PUT, reply.into(), total, &place_words(place))
            }
            Self::Get { place, len } => write(GET, 0, len, &place_words(place)),
            Self::Atomic { place, atomic, reply } => {
                let ([key, secret, offset], (code, [a, b])) =
                    (place_words(place), atomic_words(atomic.op));
                let word = code | (atomic.width.bytes() as u32) << 8;
                if has_two_operands(code) {
                    write(ATOMIC, reply.into(), word, &[key, secret, offset, a, b])
                } else {
                    write(ATOMIC, reply.into(), word, &[key, secret, offset, a])
                }
            }
            Self::Sync => write(SYNC, 0, 0, &[]),
            Self::Reply(Ok(value)) => write(REPLY, 0, 0, &[value]),
            Self::Reply(Err(denial)) => write(REPLY, denial as u8, 0, &[0]),
            Self::Fetched { total } => write(FETCHED, 0, total, &[]),
            Self::Request { service, total } => write(REQUEST, 0, total, &[service.0]),
            Self::Accept { total } => write(ACCEPT, 0, total, &[]),
            Self::Reject { refusal, total } => {
                let (code, reason) = refusal_words(refusal);
                write(REJECT, code, total, &[reason.into()]);
            }
            Self::Close => write(CLOSE, 0, 0, &[]),
        }
    }

    /// The record at the front of `bytes`, and its data.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (raw, rest) = Raw::ref_from_prefix(bytes).ok()?;
        let (len, word) = (usize::from(raw.len.get()), raw.word.get());
        if raw.kind == RUN {
            // Empty messages take no room, so nothing else would bound their number.
            let plausible = word == 1 || (word > 1 && len > 0);
            let data = rest.get(..len.checked_mul(word as usize)?).filter(|_| plausible)?;
            return Some((Self::Run { id: AmId::checked(raw.arg)?, count: word }, data));
        }
        let record = Self::parse_other(raw, rest)?;
        Some((record, bytes.get(record.head_len()..)?.get(..len)?))
    }

    /// The message in `bytes`, if they are a run of one and nothing else.
    #[inline(always)]
    pub fn parse_lone_message(bytes: &[u8]) -> Option<(AmId, &[u8])> {
        let (raw, data) = Raw::ref_from_prefix(bytes).ok()?;
        let is_lone =
            raw.kind == RUN && raw.word.get() == 1 && usize::from(raw.len.get()) == data.len();
        Some((AmId::checked(raw.arg).filter(|_| is_lone)?, data))
    }

    #[inline]
    fn parse_other(raw: &Raw, rest: &[u8]) -> Option<Self> {
        let word = raw.word.get();
        let parameter =
            |index: usize| rest.as_chunks().0.get(index).copied().map(u64::from_le_bytes);
        let place = || {
            Some(Place {
                key: RemoteKey::from_words([parameter(0)?, parameter(1)?]),
                offset: parameter(2)?,
            })
        };
        Some(match raw.kind {
            MESSAGE => Self::Message { id: AmId::checked(raw.arg)?, total: word },
            MORE => Self::More,
            PUT => Self::Put { place: place()?, total: word, reply: raw.arg != 0 },
            GET => Self::Get { place: place()?, len: word },
            ATOMIC => {
                let width = [Width::U32, Width::U64]
                    .into_iter()
                    .find(|width| width.bytes() as u32 == word >> 8)?;
                let b = if has_two_operands(word & 0xff) { parameter(4)? } else { 0 };
                let op = atomic_op(word as u8, parameter(3)?, b)?;
                Self::Atomic { place: place()?, atomic: Atomic { op, width }, reply: raw.arg != 0 }
            }
            SYNC => Self::Sync,
            REPLY if raw.arg == 0 => Self::Reply(Ok(parameter(0)?)),
            REPLY => {
                let denials = [Denial::BadKey, Denial::Rights, Denial::Bounds, Denial::Alignment];
                Self::Reply(Err(denials.into_iter().find(|&denial| denial as u8 == raw.arg)?))
            }
            FETCHED => Self::Fetched { total: word },
            REQUEST => Self::Request { service: ServiceId(parameter(0)?), total: word },
            ACCEPT => Self::Accept { total: word },
            REJECT => {
                Self::Reject { refusal: refusal(raw.arg, parameter(0)? as u32)?, total: word }
            }
            CLOSE => Self::Close,
            _ => return None,
        })
    }
}

/// Corrects the count of the run record at the front of `bytes`.
#[inline]
pub(crate) fn set_run_count(bytes: &mut [u8], count: u32) {
    if let Ok((raw, _)) = Raw::mut_from_prefix(bytes) {
        raw.word = count.into();
    }
}

#[inline]
fn place_words(place: Place) -> [u64; 3] {
    let [key, secret] = place.key.to_words();
    [key, secret, place.offset]
}

#[inline]
fn atomic_words(op: AtomicOp) -> (u32, [u64; 2]) {
    match op {
        AtomicOp::Add(a) => (0, [a, 0]),
        AtomicOp::And(a) => (1, [a, 0]),
        AtomicOp::Or(a) => (2, [a, 0]),
        AtomicOp::Xor(a) => (3, [a, 0]),
        AtomicOp::AndXor { and, xor } => (4, [and, xor]),
        AtomicOp::Min(a) => (5, [a, 0]),
        AtomicOp::Max(a) => (6, [a, 0]),
        AtomicOp::SignedMin(a) => (7, [a.cast_unsigned(), 0]),
        AtomicOp::SignedMax(a) => (8, [a.cast_unsigned(), 0]),
        AtomicOp::Swap(a) => (9, [a, 0]),
        AtomicOp::Read => (10, [0, 0]),
        AtomicOp::Write(a) => (11, [a, 0]),
        AtomicOp::CompareSwap { expected, new } => (12, [expected, new]),
        AtomicOp::MaskedSwap { mask, new } => (13, [mask, new]),
        AtomicOp::FloatAdd(a) => (14, [a.to_bits(), 0]),
    }
}

#[inline]
fn has_two_operands(code: u32) -> bool {
    matches!(code, 4 | 12 | 13)
}

#[inline]
fn atomic_op(code: u8, a: u64, b: u64) -> Option<AtomicOp> {
    Some(match code {
        0 => AtomicOp::Add(a),
        1 => AtomicOp::And(a),
        2 => AtomicOp::Or(a),
        3 => AtomicOp::Xor(a),
        4 => AtomicOp::AndXor { and: a, xor: b },
        5 => AtomicOp::Min(a),
        6 => AtomicOp::Max(a),
        7 => AtomicOp::SignedMin(a.cast_signed()),
        8 => AtomicOp::SignedMax(a.cast_signed()),
        9 => AtomicOp::Swap(a),
        10 => AtomicOp::Read,
        11 => AtomicOp::Write(a),
        12 => AtomicOp::CompareSwap { expected: a, new: b },
        13 => AtomicOp::MaskedSwap { mask: a, new: b },
        14 => AtomicOp::FloatAdd(f64::from_bits(a)),
        _ => return None,
    })
}

fn refusal_words(refusal: Refusal) -> (u8, u32) {
    match refusal {
        Refusal::Rejected(reason) => (0, reason),
        Refusal::UnknownService | Refusal::NoListener => (1, 0),
        Refusal::ListenerClosed => (2, 0),
        Refusal::Dropped => (3, 0),
        Refusal::BacklogFull => (4, 0),
    }
}

fn refusal(code: u8, reason: u32) -> Option<Refusal> {
    use Refusal::*;
    [Rejected(reason), UnknownService, ListenerClosed, Dropped, BacklogFull]
        .get(usize::from(code))
        .copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_parses_is_written_back_to_the_same_record() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut kinds = [false; CLOSE as usize + 1];
        for _ in 0..100_000 {
            let mut bytes = [0; 64];
            rng.fill(&mut bytes[8..]);
            bytes[..6].copy_from_slice(&[
                rng.u8(..16),
                rng.u8(..6),
                rng.u8(..9),
                0,
                rng.u8(..16),
                rng.u8(..3) * 4,
            ]);
            let Some((record, _)) = Record::parse(&bytes[..rng.usize(..=64)]) else { continue };
            kinds[usize::from(bytes[0])] = true;
            let mut again = [0; 64];
            record.write(bytes[2].into(), &mut again);
            let parsed = Record::parse(&again).unwrap().0;
            assert_eq!(format!("{parsed:?}"), format!("{record:?}"));
        }
        assert!(kinds.iter().all(|&seen| seen));
    }
}
