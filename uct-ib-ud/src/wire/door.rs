//! The exchange by which a client that knows only a host and a port learns an iface's address.
//!
//! Each packet is one UDP datagram, and starts with the same 16 bytes:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 4 | `UDDR` in ASCII |
//! | 4 | 1 | version, 1 |
//! | 5 | 1 | kind |
//! | 6 | 2 | sent as zero, and ignored |
//! | 8 | 8 | nonce: chosen at random by the client for one lookup, and echoed by the server |
//!
//! | Kind | From | After the header |
//! |---|---|---|
//! | 1, request | client | the latest cookie (8 bytes; zeros at first), then padding up to at least 64 bytes in all |
//! | 2, challenge | server | a cookie (8 bytes), opaque to the client |
//! | 3, answer | server | the iface's device address, then its queue pair's number in 3 bytes, low byte first |
//!
//! The server keeps no state. It replies to a request whose cookie is valid with an answer, and
//! to any other with a challenge, from the address and port that the request was sent to. A
//! cookie is valid only for the addresses, client port and nonce that it was made for, and for
//! 30 to 60 seconds. The padding makes every reply shorter than its request.
//!
//! The client sends a request with the new cookie as soon as it is challenged, and repeats its
//! request with growing pauses until it is answered. Both sides ignore a packet that is too
//! short, or has another magic number, version or kind; the client also ignores other nonces.

use arrayvec::ArrayVec;

use super::address::IfaceAddress;

/// The length of a request, which no other packet exceeds.
pub const REQUEST_LEN: usize = 64;

const MAGIC_AND_VERSION: [u8; 5] = *b"UDDR\x01";
const HEADER_LEN: usize = 16;
const REQUEST: u8 = 1;
const CHALLENGE: u8 = 2;
const ANSWER: u8 = 3;

/// Ties replies to one lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Nonce(pub [u8; 8]);

/// Shows that the client receives what is sent to its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cookie(pub [u8; 8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Request(Cookie),
    Challenge(Cookie),
    Answer(IfaceAddress),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub nonce: Nonce,
    pub body: Body,
}

impl Packet {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = bytes.split_at_checked(HEADER_LEN)?;
        let [kind, _, _, nonce @ ..] = header.strip_prefix(&MAGIC_AND_VERSION)? else {
            return None;
        };
        let cookie = rest.first_chunk().copied().map(Cookie);
        let body = match *kind {
            REQUEST if bytes.len() >= REQUEST_LEN => Body::Request(cookie?),
            CHALLENGE => Body::Challenge(cookie?),
            ANSWER => Body::Answer(IfaceAddress::from_bytes(rest).ok()?),
            _ => return None,
        };
        Some(Self { nonce: Nonce(nonce.try_into().ok()?), body })
    }

    pub fn emit(&self) -> ArrayVec<u8, REQUEST_LEN> {
        let kind = match self.body {
            Body::Request(_) => REQUEST,
            Body::Challenge(_) => CHALLENGE,
            Body::Answer(_) => ANSWER,
        };
        let mut bytes = ArrayVec::new();
        bytes.extend(MAGIC_AND_VERSION.into_iter().chain([kind, 0, 0]).chain(self.nonce.0));
        match self.body {
            Body::Request(cookie) => {
                bytes.extend(cookie.0);
                bytes.extend(std::iter::repeat_n(0, bytes.remaining_capacity()));
            }
            Body::Challenge(cookie) => bytes.extend(cookie.0),
            Body::Answer(address) => {
                let (device, qpn) = address.to_ucx();
                bytes.extend(device.iter().copied().chain(qpn));
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_has_the_documented_bytes_and_no_shorter_form() {
        let cookie = Cookie(*b"a cookie");
        let address = "000500:563412".parse().unwrap();
        let cases = [
            (Body::Request(cookie), 1, [&cookie.0[..], &[0; 40]].concat()),
            (Body::Challenge(cookie), 2, cookie.0.to_vec()),
            (Body::Answer(address), 3, vec![0, 5, 0, 0x56, 0x34, 0x12]),
        ];
        for (body, kind, rest) in cases {
            let packet = Packet { nonce: Nonce(*b"my nonce"), body };
            let mut bytes = [b"UDDR", &[1, kind, 0, 0][..], b"my nonce", &rest].concat();
            assert_eq!((&packet.emit()[..], Packet::parse(&bytes)), (&bytes[..], Some(packet)));
            assert!((0..bytes.len()).all(|len| Packet::parse(&bytes[..len]).is_none()));
            bytes[4] = 2;
            assert_eq!(Packet::parse(&bytes), None);
        }
    }
}
