//! Serde for what users store: text in formats that people read, bytes in the others.

/// Implements serde through the type's `Display`, `FromStr`, `to_bytes` and `from_bytes`.
macro_rules! serde_as_text_or_bytes {
    ($name:ty, $expecting:literal) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serializer.serialize_bytes(&self.to_bytes())
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Visitor;

                impl serde::de::Visitor<'_> for Visitor {
                    type Value = $name;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str($expecting)
                    }

                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$name, E> {
                        text.parse().map_err(E::custom)
                    }

                    fn visit_bytes<E: serde::de::Error>(self, bytes: &[u8]) -> Result<$name, E> {
                        <$name>::from_bytes(bytes).map_err(E::custom)
                    }
                }

                if deserializer.is_human_readable() {
                    deserializer.deserialize_str(Visitor)
                } else {
                    deserializer.deserialize_bytes(Visitor)
                }
            }
        }
    };
}

/// As [`serde_as_text_or_bytes`], for a type whose text is its bytes in hexadecimal.
macro_rules! stored_as_hex_or_bytes {
    ($name:ty, $what:literal) => {
        /// The result of `to_bytes`, in hexadecimal.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&hex::encode(self.to_bytes()))
            }
        }

        impl std::str::FromStr for $name {
            type Err = uct_core::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let bytes = hex::decode(text.trim()).map_err(|why| uct_core::Error::Malformed {
                    what: $what,
                    why: why.to_string(),
                })?;
                Self::from_bytes(&bytes)
            }
        }

        $crate::wire::stored::serde_as_text_or_bytes!($name, $what);
    };
}

pub(super) use {serde_as_text_or_bytes, stored_as_hex_or_bytes};
