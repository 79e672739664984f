//! The body of the `packets` fuzz target, which needs the private parsers.
//!
//! Whatever a parser accepts must be written back to the bytes that it came from, apart from those
//! that the protocol ignores, and must then parse to the same value.

use crate::link::verbs::grh_checks;
use crate::wire::extended::{MAX_SPAN, ReturnAddress, Sack};
use crate::wire::handshake::{Crep, Creq, MIN_MTU, Offer};
use crate::wire::number::EpId;
use crate::wire::packet::Packet;
use crate::wire::record::{self, Record};
use crate::wire::{door, stock};

/// Gives `input` to the parser that its first byte chooses.
pub fn packets(input: &[u8]) {
    const CHECKS: [fn(&[u8]) -> bool; 8] = [
        datagram,
        records,
        sack,
        handshake,
        return_address,
        door_packet,
        grh_checks::identify,
        // The fuzzer does not find the magic number by itself.
        |rest| door_packet(&[b"UDDR\x01", rest].concat()),
    ];
    if let Some((&choice, bytes)) = input.split_first() {
        CHECKS[usize::from(choice) % CHECKS.len()](bytes);
    }
}

// Each check says whether the parser accepted its input.

fn datagram(bytes: &[u8]) -> bool {
    let Some((packet, body)) = Packet::parse(bytes) else { return false };
    match packet {
        Packet::Extended(header) => assert_eq!([&header.to_bytes(), body].concat(), bytes),
        Packet::Stock(header) => {
            let again = [&header.to_bytes(), body].concat();
            assert_eq!(stock::Header::parse(&again), Some((header, body)));
            // Only flags can be redundant.
            assert_eq!((&again[..3], &again[4..]), (&bytes[..3], &bytes[4..]));
        }
        Packet::Request => assert_eq!(stock::Header::parse(bytes).unwrap().0.to, EpId::NONE),
    }
    true
}

fn records(mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        let lone = Record::parse_lone_message(bytes);
        let Some((record, data)) = Record::parse(bytes) else {
            assert_eq!(lone, None);
            return false;
        };
        let (head_len, end) = (record.head_len(), record.head_len() + data.len());
        assert_eq!(data, &bytes[head_len..end]);
        let (len, whole) = match record {
            Record::Run { id, count: 1 } => (data.len(), Some((id, data))),
            Record::Run { count, .. } => {
                assert!((1..=data.len()).contains(&(count as usize)), "bytes bound the messages");
                (data.len() / count as usize, None)
            }
            _ => (data.len(), None),
        };
        assert_eq!(lone, whole.filter(|_| end == bytes.len()), "the short cut agrees");

        let written = write(record, len, data);
        let (again, same) = Record::parse(&written).unwrap();
        assert_eq!((write(again, len, same), same), (written.clone(), data));
        // Each kind ignores some of its argument, word and parameters, but never these.
        assert_eq!((written[0], &written[2..4]), (bytes[0], &bytes[2..4]));
        if record.accesses_memory() {
            let is_atomic = matches!(record, Record::Atomic { .. });
            let kept = if is_atomic { 4..32 } else { 4..end };
            assert_eq!(written[kept.clone()], bytes[kept]);
        }
        bytes = bytes.get(end.next_multiple_of(record::ALIGN)..).unwrap_or_default();
    }
    true
}

fn write(record: Record, len: usize, data: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0xee; record.head_len()];
    record.write(len, &mut bytes);
    bytes.extend(data);
    bytes
}

fn sack(bytes: &[u8]) -> bool {
    let written = Sack::write((0..8 * bytes.len()).map(|index| Sack(bytes).has(index)));
    assert_eq!(written[..], bytes[..bytes.len().min(MAX_SPAN / 8)]);
    assert!(!Sack(bytes).has(8 * bytes.len()) && !Sack(bytes).has(usize::MAX));
    true
}

fn handshake(bytes: &[u8]) -> bool {
    let (request, reply) = (Creq::parse(bytes), Crep::parse(bytes));
    assert!(request.is_none() || reply.is_none());
    if let Some(request) = request {
        assert!(request.ep.is_valid());
        assert_eq!(Creq::parse(&request.to_bytes()), Some(request));
    }
    if let Some(reply) = reply {
        assert!(reply.ep.is_valid());
        assert_eq!(Crep::parse(&reply.to_bytes()), Some(reply));
    }
    let carried = request.and_then(|request| request.offer).or(reply.and_then(|reply| reply.offer));
    for offer in carried.into_iter().chain(Offer::parse(bytes)) {
        assert!(offer.mtu >= MIN_MTU);
        assert_eq!(Offer::parse(&offer.to_bytes()), Some(offer));
    }
    request.is_some() || reply.is_some()
}

fn return_address(bytes: &[u8]) -> bool {
    let Some(address) = ReturnAddress::parse(bytes) else { return false };
    let written = address.to_bytes();
    assert_eq!(ReturnAddress::parse(&written), Some(address));
    assert_eq!((&written[..7], &written[8..]), (&bytes[..7], &bytes[8..written.len()]));
    true
}

fn door_packet(bytes: &[u8]) -> bool {
    let Some(packet) = door::Packet::parse(bytes) else { return false };
    let written = packet.emit();
    assert_eq!(door::Packet::parse(&written), Some(packet));
    assert!(written.len() <= bytes.len(), "no shorter form is accepted");
    assert_eq!((&written[..6], &written[8..16]), (&bytes[..6], &bytes[8..16]));
    true
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Runs `check` on damaged copies of `sample`, of which many must still be accepted.
    fn damage(check: fn(&[u8]) -> bool, sample: &[u8]) {
        assert!(check(sample));
        let mut rng = Rng::with_seed(1);
        let accepted = (0..5000).filter(|_| {
            let mut bytes = sample.to_vec();
            for _ in 0..rng.usize(1..4) {
                let value = if rng.bool() { rng.u8(..16) } else { rng.u8(..) };
                bytes[rng.usize(..sample.len())] = value;
            }
            if rng.u8(..4) == 0 {
                bytes.resize(rng.usize(..2 * sample.len()), 0);
            }
            packets(&bytes);
            check(&bytes)
        });
        assert!(accepted.count() > 500);
    }

    #[test]
    fn damaged_packets_are_refused_or_round_trip() {
        let offer = [&b"uct-ud+\0\x01\0\0\x10"[..], &[1; 20]].concat();
        damage(datagram, &[&[0xfe, 0xff, 0xff][..], &[0; 30]].concat());
        damage(datagram, &[1, 0, 0, 0x2b, 1, 0, 0, 0, 9]);
        damage(datagram, &[0xff, 0xff, 0xff, 0x22, 1, 0, 0, 0, 1]);
        damage(records, &[0, 1, 2, 0, 1, 0, 0, 0, 7, 7]);
        damage(
            records,
            &[&[5, 1, 0, 0, 4, 8, 0, 0][..], &[3; 40], &[6, 0, 0, 0], &[0; 4]].concat(),
        );
        damage(sack, &[0x55; 100]);
        damage(handshake, &[&[1][..], &[0; 39], &[0, 5, 0], &offer].concat());
        damage(handshake, &[&[2][..], &[0; 39], &offer].concat());
        damage(return_address, &[1, 0, 0, 0, 2, 0, 0, 0, 0, 5, 0]);
        damage(door_packet, &[&b"UDDR\x01\x01"[..], &[0; 58]].concat());
        damage(door_packet, &[&b"UDDR\x01\x03"[..], &[0; 10], &[0, 5, 0, 1, 0, 0]].concat());
        for own in 0..4 {
            let header = [&[0x60; 20][..], &[0x45], &[0; 19]].concat();
            damage(grh_checks::identify, &[&[own, 0, 0][..], &header].concat());
        }
    }
}
