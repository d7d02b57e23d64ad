//! VHS: a layer, compressed for the store. `docs/formats.md` gives every byte.
//!
//! ```text
//! header   a skippable zstd frame
//! frames   independent zstd frames of packed data blocks
//! index    a skippable zstd frame: the extents, and each frame's length and hash
//! ```
//!
//! The whole is a valid zstd stream. A reader needs only the index to fetch any frame by itself.

mod decode;
mod encode;
mod index;

use snapblk_cache::model::format::{self, PREAMBLE_BYTES};

pub use self::decode::Decoder;
pub use self::encode::{digest, encode, size_bound};
pub use self::index::{FOOTER_BYTES, Index, MAX_INDEX_BYTES};

/// One of the sixteen magic numbers that zstd sets aside for frames that it skips.
const SKIPPABLE_MAGIC: u32 = 0x184d_2a5b;
const SKIPPABLE_HEAD_BYTES: usize = 8;
/// The first frame starts here.
const HEADER_BYTES: usize = SKIPPABLE_HEAD_BYTES + PREAMBLE_BYTES;

fn skippable_head(content_bytes: usize) -> Vec<u8> {
    let length = u32::try_from(content_bytes).expect("the limits keep an index below 4 GiB");
    [SKIPPABLE_MAGIC.to_le_bytes(), length.to_le_bytes()].concat()
}

fn header() -> Vec<u8> {
    [
        skippable_head(PREAMBLE_BYTES),
        format::VHS.preamble().to_vec(),
    ]
    .concat()
}

/// Whether a file that starts with these bytes is a VHS, of any version.
pub fn is_vhs(start: &[u8]) -> bool {
    start.starts_with(&SKIPPABLE_MAGIC.to_le_bytes())
        && start
            .get(SKIPPABLE_HEAD_BYTES..)
            .is_some_and(|rest| rest.starts_with(format::VHS.magic))
}
