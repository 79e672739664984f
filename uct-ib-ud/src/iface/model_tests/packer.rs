//! The packer, against a list of what was pushed.

use fastrand::Rng;
use ucs_util::{LocalKey, Pool, PoolLimits};

use super::{for_each_seed, noise};
use crate::iface::packer::Packer;
use crate::link::Segment;
use crate::wire::number::AmId;
use crate::wire::record::{self, Record};
use crate::wire::remote_key::RemoteKey;
use crate::wire::stock;

const BUFFER: usize = 256;
const TAIL: &[u8] = b"not copied";

/// One message of a run, or any other record, with its data.
type Item = (String, Vec<u8>);

fn item(record: Record, data: &[u8]) -> Item {
    (format!("{record:?}"), data.to_vec())
}

fn parse(mut bytes: &[u8]) -> Vec<Item> {
    let mut items = Vec::new();
    while !bytes.is_empty() {
        let (record, data) = Record::parse(bytes).expect("a whole record");
        match record {
            Record::Run { id, count: count @ 2.. } => {
                let messages = data.chunks(data.len() / count as usize);
                items.extend(messages.map(|data| item(Record::Run { id, count: 1 }, data)));
            }
            _ => items.push(item(record, data)),
        }
        let end = record.head_len() + data.len();
        let next = end.next_multiple_of(record::ALIGN).min(bytes.len());
        assert!(bytes[end..next].iter().all(|&byte| byte == 0), "stale padding");
        bytes = &bytes[next..];
    }
    items
}

/// Fills a datagram of up to `limit` bytes. Returns what it must hold, and its length.
fn fill(rng: &mut Rng, packer: &mut Packer, limit: usize) -> (Vec<Item>, usize) {
    let (mut items, mut used) = (Vec::new(), 0usize);
    let (mut run, mut id, mut len) = (None, AmId::new(0), 0);
    for _ in 0..rng.usize(..40) {
        if rng.u8(..3) == 0 {
            (id, len) = (AmId::new(rng.u8(..2)), rng.usize(..12));
        }
        let (data, start) = (noise(rng, len), used.next_multiple_of(record::ALIGN));
        let copy = |out: &mut [u8]| out.copy_from_slice(&data);
        assert_eq!(packer.room(), limit.saturating_sub(start));
        let place = RemoteKey::new(rng.u32(..), [rng.u64(..), rng.u64(..)]).at(rng.u64(..));
        let record = match rng.u8(..12) {
            0 => Record::Put { place, total: rng.u32(..), reply: rng.bool() },
            1 => Record::Reply(Ok(rng.u64(..))),
            2 => Record::More,
            3 => {
                packer.end_run();
                run = None;
                continue;
            }
            _ => Record::Run { id, count: 1 },
        };
        let is_message = matches!(record, Record::Run { .. });
        let has_joined = is_message && packer.extend_run(id, len, copy).is_ok();
        assert_eq!(has_joined, is_message && run == Some((id, len)) && used + len <= limit);
        if has_joined {
            used += len;
        } else if record.head_len() + len > packer.room() {
            continue;
        } else {
            if is_message {
                packer.start_run(id, len, copy);
            } else {
                assert_eq!(packer.push(&record, len, len, copy), start);
            }
            run = (is_message && len > 0).then_some((id, len));
            used = start + record.head_len() + len;
        }
        items.push(item(record, &data));
    }
    assert_eq!(packer.is_open(), !items.is_empty());
    (items, used)
}

#[test]
fn what_is_sealed_parses_into_what_was_pushed() {
    for_each_seed(|rng| {
        let mut pool = Pool::new(PoolLimits { buffer_size: BUFFER as u32, grow: 1, max: 1 }, None);
        let mut packer = Packer::default();
        for _ in 0..30 {
            let (mut skb, limit) =
                (pool.get().expect("the last has returned"), rng.usize(..=BUFFER));
            skb.fill(0xee);
            packer.start(Some(skb), limit);
            let (mut items, mut used) = fill(rng, &mut packer, limit);
            let has_tail = rng.bool() && packer.room() >= record::HEADER_LEN + TAIL.len();
            if has_tail {
                used = packer.push(&Record::More, TAIL.len(), 0, |_| ()) + record::HEADER_LEN;
                packer.finish_with(Segment::new(TAIL, LocalKey(0)));
                items.push(item(Record::More, TAIL));
                assert_eq!(packer.room(), 0);
            }
            let body = packer.seal();
            let tail = if has_tail { TAIL } else { &[] };
            assert_eq!((usize::from(body.len), body.total_len()), (used, used + tail.len()));
            assert_eq!(parse(&[&body.skb.unwrap()[..used], tail].concat()), items);
            assert!(!packer.is_open() && !packer.has_buffer() && packer.room() == 0);
            // The buffer has gone, so no run may be left to join.
            assert!((0..12).all(|len| packer.extend_run(AmId::new(0), len, |_| ()).is_err()));
        }
    });
}

#[test]
fn a_stock_datagram_holds_one_message_and_nothing_else() {
    for_each_seed(|rng| {
        let mut pool = Pool::new(PoolLimits { buffer_size: BUFFER as u32, grow: 1, max: 1 }, None);
        let (mut packer, len) = (Packer::default(), rng.usize(..=BUFFER));
        let (kind, data) = (stock::Kind::Message(AmId::new(rng.u8(..32))), noise(rng, len));
        packer.start(pool.get(), BUFFER);
        packer.push_stock(kind, len, |out| out.copy_from_slice(&data));
        assert!(packer.is_open() && packer.room() == 0);
        let body = packer.seal();
        assert_eq!((body.kind, &body.skb.unwrap()[..body.len.into()]), (kind, &data[..]));
    });
}
