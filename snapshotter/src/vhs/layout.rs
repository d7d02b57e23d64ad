//! The parts of a VHS that have a fixed layout.
//!
//! ```text
//! | Header | frame … | IndexHeader | extent entry … | FrameEntry … | Footer |
//!                    └────────────────── the index ──────────────────────────┘
//! ```

use snapblk_cache::model::format::{self, PREAMBLE_BYTES};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// One of the sixteen magic numbers that zstd sets aside for frames that it skips.
const SKIPPABLE_MAGIC: u32 = 0x184d_2a5b;

/// The length of the footer, which says where the index starts.
pub const FOOTER_BYTES: usize = size_of::<Footer>();

/// The start of a frame that a zstd decoder skips.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Skippable {
    magic: U32,
    /// The length of the rest of the frame.
    content_bytes: U32,
}

impl Skippable {
    /// The start of a frame that is `frame_bytes` long in all.
    pub fn new(frame_bytes: usize) -> Self {
        let content_bytes = u32::try_from(frame_bytes - size_of::<Self>())
            .expect("the limits keep an index below 4 GiB");
        Self {
            magic: U32::new(SKIPPABLE_MAGIC),
            content_bytes: U32::new(content_bytes),
        }
    }

    pub fn has_our_magic(&self) -> bool {
        self.magic.get() == SKIPPABLE_MAGIC
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    skippable: Skippable,
    preamble: [u8; PREAMBLE_BYTES],
}

impl Header {
    /// The header of the version that this release writes.
    pub fn current() -> Self {
        Self {
            skippable: Skippable::new(size_of::<Self>()),
            preamble: format::VHS.preamble(),
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct IndexHeader {
    pub skippable: Skippable,
    pub preamble: [u8; PREAMBLE_BYTES],
    /// The size of the disk that the layer was taken from.
    pub size_bytes: U64,
    /// How many blocks each frame holds. The last may hold fewer.
    pub frame_blocks: U32,
    pub extent_count: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FrameEntry {
    /// The frame's length as it is stored, compressed.
    pub stored_bytes: U32,
    /// The hash of its blocks, not compressed.
    pub hash: [u8; blake3::OUT_LEN],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Footer {
    pub index_offset: U64,
    /// The hash of all of the index before this field.
    pub index_hash: [u8; blake3::OUT_LEN],
}

/// Whether a file that starts with these bytes is a VHS, of any version.
pub fn is_vhs(head: &[u8]) -> bool {
    match Skippable::ref_from_prefix(head) {
        Ok((skippable, rest)) => skippable.has_our_magic() && rest.starts_with(format::VHS.magic),
        Err(_) => false,
    }
}
