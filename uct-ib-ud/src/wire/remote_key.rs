//! The keys that admit remote access to memory.

use std::fmt;

use uct_core::Error;

use super::stored::stored_as_hex_or_bytes;

const FORMAT: u8 = 1;

/// Admits access to one exposed region: its place in the owner's table, and 96 random bits.
///
/// It converts to and from bytes, text and serde, the same on any byte order. These forms are
/// stable, and secret: `Debug` leaves the random bits out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteKey([u64; 2]);

/// A position in a peer's exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The region.
    pub key: RemoteKey,
    /// Bytes from its start.
    pub offset: u64,
}

impl RemoteKey {
    pub(crate) fn new(slot: u32, random: [u64; 2]) -> Self {
        Self([random[0] << 32 | u64::from(slot), random[1]])
    }

    #[inline]
    pub(crate) fn from_words(words: [u64; 2]) -> Self {
        Self(words)
    }

    #[inline]
    pub(crate) fn to_words(self) -> [u64; 2] {
        self.0
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        self.0[0] as u32 as usize
    }

    /// The position `offset` bytes into the region.
    #[inline]
    pub fn at(self, offset: u64) -> Place {
        Place { key: self, offset }
    }

    /// A format byte, then sixteen of key.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[FORMAT][..], &self.0[0].to_le_bytes(), &self.0[1].to_le_bytes()].concat()
    }

    /// Reads exactly what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        match bytes.split_first().map(|(&format, key)| (format, key.as_chunks())) {
            Some((FORMAT, (&[low, high], []))) => Ok(Self([low, high].map(u64::from_le_bytes))),
            _ => Err(Error::Malformed {
                what: "remote key",
                why: format!("expected 17 bytes that start with {FORMAT}, found {}", bytes.len()),
            }),
        }
    }
}

stored_as_hex_or_bytes!(RemoteKey, "remote key");

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey(region {})", self.slot())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_forms_are_fixed() {
        let key = RemoteKey::new(2, [0x0403_0201, 0x0c0b_0a09_0807_0605]);
        let json = r#""01020000000102030405060708090a0b0c""#;
        assert_eq!(serde_json::to_string(&key).unwrap(), json);
        assert_eq!(serde_json::from_str::<RemoteKey>(json).unwrap(), key);
        assert!(RemoteKey::from_bytes(&key.to_bytes()[..16]).is_err());
    }
}
