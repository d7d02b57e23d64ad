//! The 128-bit identifiers of layers, records, holds, stores and the like.

use std::fmt;
use std::str::FromStr;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

use crate::{Code, Error};

/// The length of an ID as text.
const ID_DIGITS: usize = 32;

/// 128 bits from the kernel's random source.
pub fn random_bits() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("Linux has had getrandom since 3.17");
    u128::from_be_bytes(bytes)
}

/// Whether `text` has the form of an ID: 32 lower-case hexadecimal digits.
pub fn looks_like_id(text: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.len() == ID_DIGITS && text.bytes().all(is_digit)
}

fn parse_bits(text: &str) -> Result<u128, Error> {
    // `from_str_radix` alone would also accept a sign, upper case, and fewer digits.
    match u128::from_str_radix(text, 16) {
        Ok(bits) if looks_like_id(text) => Ok(bits),
        _ => Err(Code::Usage.error("an ID is 32 hexadecimal digits")),
    }
}

/// Defines an ID type, which is hexadecimal text in JSON and 16 big-endian bytes in the catalog.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub struct $name(u128);

        impl $name {
            /// Makes a new ID.
            pub fn random() -> Self {
                Self(random_bits())
            }

            /// The ID that a hash stands for.
            pub fn from_hash(hash: blake3::Hash) -> Self {
                let (first_half, _) = hash.as_bytes().split_first_chunk().expect("it has 32 bytes");
                Self::from_bytes(*first_half)
            }

            /// The ID with these bytes, in the order in which its text has them.
            pub fn from_bytes(bytes: [u8; 16]) -> Self {
                Self(u128::from_be_bytes(bytes))
            }

            /// The inverse of [`Self::from_bytes`].
            pub fn to_bytes(self) -> [u8; 16] {
                self.0.to_be_bytes()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", self.0)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                parse_bits(text).map(Self)
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl ToSql for $name {
            fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
                self.0.to_be_bytes().to_sql(parameter)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                let bytes = <[u8; 16]>::column_result(value)?;
                Ok(Self(u128::from_be_bytes(bytes)))
            }
        }
    };
}

id! {
    /// Names a layer, on every host and in every store.
    LayerId
}

id! {
    /// Names a disk or a snapshot.
    RecordId
}

id! {
    /// Names a hold in a store.
    HoldId
}

id! {
    /// Names a store, whatever its URL.
    StoreId
}

id! {
    /// Names the process that holds a lease.
    HolderId
}

id! {
    /// Names the process that renews the leases of one root.
    HeartbeatId
}

id! {
    /// Names one step of an import, by all that the step depends on.
    ImportKey
}

impl LayerId {
    /// Given the top layer of a VM's memory, the ID of the layer that has all of that memory in
    /// one file. See [`crate::space::memory_image`].
    pub fn memory_image_id(self) -> Self {
        Self(!self.0)
    }
}
