//! The versions of the stored formats.
//!
//! Each format has a version of its own. Each file or object also lists the features that a reader
//! must know, so that an older release refuses it by name and never misreads it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Code, Error, Result};

/// The feature that a reader must know, if a suspended VM has volumes.
pub const VOLUMES: &str = "volumes";

/// The feature that a reader must know, if a layer has references.
pub const REFERENCES: &str = "references";

/// The feature that a host must know before it may push a leased name.
pub const LEASES: &str = "leases";

/// The catalog's tables.
pub const CATALOG: Version = Version::new(1);
/// The journal, which is the second copy of the catalog.
pub const JOURNAL: Version = Version::new(1);
/// A generation's manifest.
pub const MANIFEST: Version = Version::new(1).knowing(&[VOLUMES, REFERENCES]);
/// The object that gives a store its ID.
pub const STORE: Version = Version::new(1);
/// A hold in a store.
pub const HOLD: Version = Version::new(1);
/// The record of a name's pruned tombstones.
pub const PRUNED: Version = Version::new(1);
/// The setting of a name's lease, and each of its epochs.
pub const LEASE: Version = Version::new(1).knowing(&[LEASES]);
/// One beat of a heartbeat.
pub const HEARTBEAT: Version = Version::new(1);
/// The marker of a name's last resume.
pub const RESUME: Version = Version::new(1);

/// A sealed layer's extent list.
pub const EXTENTS: Binary = Binary {
    magic: b"SNAPEXTS",
    version: Version::new(1),
};
/// A sealed layer's hash.
pub const DIGEST: Binary = Binary {
    magic: b"SNAPHASH",
    version: Version::new(1),
};
/// An overlay's durable map.
pub const DURABLE_MAP: Binary = Binary {
    magic: b"SNAPBMAP",
    version: Version::new(1),
};
/// An overlay's live map.
pub const LIVE_MAP: Binary = Binary {
    magic: b"SNAPLIVE",
    version: Version::new(1),
};
/// The map of the frames that a fill has fetched.
pub const ARRIVALS: Binary = Binary {
    magic: b"SNAPFILL",
    version: Version::new(1),
};
/// The blocks that a boot has read.
pub const HINTS: Binary = Binary {
    magic: b"SNAPHINT",
    version: Version::new(1),
};
/// What one step of an import has read and stored.
pub const LISTING: Binary = Binary {
    magic: b"SNAPLIST",
    version: Version::new(1),
};
/// The header of a VHS.
pub const VHS: Binary = Binary {
    magic: b"SNAPBVHS",
    version: Version::new(1),
};
/// The index of a VHS.
pub const VHS_INDEX: Binary = Binary {
    magic: b"SNAPVIDX",
    version: Version::new(1),
};

/// The length of the preamble that opens each binary format.
pub const PREAMBLE_BYTES: usize = 64;

/// The bytes that open each binary format.
///
/// ```text
///  0  magic, which names the format
///  8  version
/// 12  the features that a reader must know, separated by spaces and padded with NUL
/// 64  end
/// ```
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    version: U32,
    requires: [u8; 52],
}

/// The version of one format that this release writes and reads.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    number: u32,
    /// The features that an object of this format may require.
    features: &'static [&'static str],
}

impl Version {
    const fn new(number: u32) -> Self {
        Self {
            number,
            features: &[],
        }
    }

    const fn knowing(self, features: &'static [&'static str]) -> Self {
        Self { features, ..self }
    }

    /// The version as it is stored.
    pub fn number(self) -> u32 {
        self.number
    }

    /// Refuses, by name, a version or a required feature that this release does not know.
    pub fn check<S: AsRef<str>>(
        self,
        version: u32,
        requires: impl IntoIterator<Item = S>,
    ) -> Result<()> {
        if version != self.number() {
            return Err(unsupported(&format!("has format version {version}")));
        }
        for feature in requires {
            let feature = feature.as_ref();
            if !self.features.contains(&feature) {
                return Err(unsupported(&format!("requires the feature {feature:?}")));
            }
        }
        Ok(())
    }

    /// The fields that open a JSON object of this format.
    pub fn json_header(self) -> JsonHeader {
        JsonHeader {
            version: self.number(),
            requires: Vec::new(),
        }
    }

    /// Like [`Self::check`], for the fields of a JSON object.
    pub fn check_header(self, header: &JsonHeader) -> Result<()> {
        self.check(header.version, &header.requires)
    }

    /// Reads a JSON object of this format. `what` names the object in errors.
    ///
    /// The header is checked first, so that a newer format is not reported as damage.
    pub fn parse_json<T: DeserializeOwned>(self, bytes: &[u8], what: &str) -> Result<T> {
        let damaged = |error| Code::Corrupt.error(format!("{what} is damaged: {error}"));
        let header: JsonHeader = serde_json::from_slice(bytes).map_err(damaged)?;
        self.check_header(&header)?;
        serde_json::from_slice(bytes).map_err(damaged)
    }
}

/// Writes a JSON object of one of these formats.
pub fn to_json(object: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(object).expect("the formats hold only text, numbers and lists")
}

fn unsupported(why: &str) -> Error {
    let message = format!("it {why}, which this release does not know; upgrade snapblk");
    Code::Unsupported.error(message)
}

/// The fields that every version of a JSON format has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JsonHeader {
    version: u32,
    requires: Vec<String>,
}

impl JsonHeader {
    /// Keeps every reader out that does not know this feature.
    pub fn require(&mut self, feature: &str) {
        self.requires.push(feature.into());
    }

    /// Whether a reader must know this feature.
    pub fn requires(&self, feature: &str) -> bool {
        self.requires.iter().any(|required| required == feature)
    }
}

/// A binary format, which opens with a preamble.
#[derive(Clone, Copy, Debug)]
pub struct Binary {
    /// The first bytes of every file in this format.
    pub magic: &'static [u8; 8],
    version: Version,
}

impl Binary {
    /// The preamble of a file that requires no feature.
    pub fn preamble(self) -> [u8; PREAMBLE_BYTES] {
        self.preamble_requiring("")
    }

    /// The preamble of a file that only a reader with this feature may use.
    pub fn preamble_requiring(self, feature: &str) -> [u8; PREAMBLE_BYTES] {
        let mut preamble = Preamble {
            magic: *self.magic,
            version: U32::new(self.version.number()),
            requires: [0; _],
        };
        preamble.requires[..feature.len()].copy_from_slice(feature.as_bytes());
        zerocopy::transmute!(preamble)
    }

    /// Checks the preamble that opens `bytes`, and returns what follows it.
    pub fn after_preamble(self, bytes: &[u8]) -> Result<&[u8]> {
        let damaged = || Code::Corrupt.error("its header is damaged");
        let (preamble, rest) = Preamble::ref_from_prefix(bytes).map_err(|_| damaged())?;
        if preamble.magic != *self.magic {
            return Err(damaged());
        }

        let requires = String::from_utf8_lossy(&preamble.requires);
        let features = requires.trim_end_matches('\0').split_whitespace();
        self.version.check(preamble.version.get(), features)?;
        Ok(rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_version_or_an_unknown_feature_is_refused_by_name() {
        let good = EXTENTS.preamble();
        assert!(EXTENTS.after_preamble(&good).unwrap().is_empty());
        assert_eq!(
            DIGEST.after_preamble(&good).unwrap_err().code,
            Code::Corrupt
        );

        let mut newer = good;
        newer[8] = 2;
        assert!(
            EXTENTS
                .after_preamble(&newer)
                .unwrap_err()
                .message
                .contains("version 2")
        );

        let mut encrypted = good;
        encrypted[12..22].copy_from_slice(b"encryption");
        let error = EXTENTS.after_preamble(&encrypted).unwrap_err();
        assert_eq!(error.code, Code::Unsupported);
        assert!(error.message.contains("\"encryption\""), "{error}");
    }
}
