//! The bytes of an inode.

use snapblk_cache::model::block::{BLOCK_BYTES, Block, SECTOR_BYTES};

use super::Fields;
use crate::image::node::{Attributes, Device, Kind, Time};

pub const INODE_BYTES: usize = 256;
/// The fields beyond the first 128 bytes. The rest is for extended attributes.
pub const EXTRA_BYTES: u32 = 32;
/// The room for the root of an extent tree, a short symlink, or a device number.
pub const MAP_BYTES: usize = 60;
pub const REGULAR: u32 = 0o100_000;
const FOLDER: u32 = 0o040_000;

const MODE: usize = 0x00;
const LINKS: usize = 0x1a;
const FLAGS: usize = 0x20;
const MAP: usize = 0x28;
const XATTR_BLOCK: usize = 0x68;
const EXTRA_SIZE: usize = 0x80;
// These lie in two parts each, low and high.
const UID: (usize, usize) = (0x02, 0x78);
const GID: (usize, usize) = (0x18, 0x7a);
const SIZE: (usize, usize) = (0x04, 0x6c);
const SECTORS: (usize, usize) = (0x1c, 0x74);
/// Of the last access, change and modification, and of creation.
const TIMES: [(usize, usize); 4] = [(0x08, 0x8c), (0x0c, 0x84), (0x10, 0x88), (0x90, 0x94)];

const INDEXED: u32 = 0x1000;
const HAS_EXTENTS: u32 = 0x8_0000;

/// The type of a file, as its mode gives it and as its folder does.
pub fn types(kind: &Kind) -> (u32, u8) {
    match kind {
        Kind::File(_) => (REGULAR, 1),
        Kind::Folder(_) => (FOLDER, 2),
        Kind::CharacterDevice(_) => (0o020_000, 3),
        Kind::BlockDevice(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

#[derive(Clone)]
pub struct Inode {
    fields: [u8; INODE_BYTES],
    file_type: u32,
    flags: u32,
    blocks: u64,
}

impl Inode {
    pub const UNUSED: Self = Self {
        fields: [0; INODE_BYTES],
        file_type: 0,
        flags: 0,
        blocks: 0,
    };

    pub fn new(file_type: u32, attributes: &Attributes, links: u32) -> Self {
        let mut fields = [0; INODE_BYTES];
        fields.set16(MODE, file_type | u32::from(attributes.mode));
        fields.set16(LINKS, links);
        fields.set16(EXTRA_SIZE, EXTRA_BYTES);
        for ((low, high), id) in [(UID, attributes.uid), (GID, attributes.gid)] {
            fields.set16(low, id);
            fields.set16(high, id >> 16);
        }
        let (seconds, extra) = encode_time(attributes.modified);
        for (low, high) in TIMES {
            fields.set32(low, seconds);
            fields.set32(high, extra);
        }
        Self {
            fields,
            file_type,
            ..Self::UNUSED
        }
    }

    pub fn is_folder(&self) -> bool {
        self.file_type == FOLDER
    }

    pub fn mark_indexed(&mut self) {
        self.flags |= INDEXED;
    }

    /// `blocks` counts those of the tree too.
    pub fn set_extents(&mut self, root: &[u8; MAP_BYTES], blocks: u64, size_bytes: u64) {
        self.flags |= HAS_EXTENTS;
        self.blocks += blocks;
        self.set_map(root, size_bytes);
    }

    pub fn set_short_symlink(&mut self, target: &[u8]) {
        self.set_map(target, target.len() as u64);
    }

    pub fn set_device(&mut self, Device { major, minor }: Device) {
        let number = (minor & 0xff) | major << 8 | (minor & !0xff) << 12;
        // A number of 16 bits goes in the first word, and any other in the second.
        self.fields
            .set32(if number >> 16 == 0 { MAP } else { MAP + 4 }, number);
    }

    pub fn set_xattr_block(&mut self, block: Block) {
        self.blocks += 1;
        self.fields.set32(XATTR_BLOCK, block.0);
    }

    pub fn xattr_space(&mut self) -> &mut [u8] {
        &mut self.fields[EXTRA_SIZE + EXTRA_BYTES as usize..]
    }

    /// The map and the size, as the superblock keeps a copy of the journal's.
    pub fn backup(&self) -> Vec<u8> {
        [
            &self.fields[MAP..][..MAP_BYTES],
            &self.fields[SIZE.1..][..4],
            &self.fields[SIZE.0..][..4],
        ]
        .concat()
    }

    pub fn bytes(&self) -> [u8; INODE_BYTES] {
        let (mut fields, sectors) = (
            self.fields,
            self.blocks * (BLOCK_BYTES as u64 / SECTOR_BYTES),
        );
        fields.set32(FLAGS, self.flags);
        fields.set32(SECTORS.0, sectors as u32);
        fields.set16(SECTORS.1, (sectors >> 32) as u32);
        fields
    }

    fn set_map(&mut self, map: &[u8], size_bytes: u64) {
        self.fields.set(MAP, map);
        self.fields.set32(SIZE.0, size_bytes as u32);
        self.fields.set32(SIZE.1, (size_bytes >> 32) as u32);
    }
}

/// Signed seconds, and then the nanoseconds above two bits that count spans of 2³² seconds: 1901 to 2446.
fn encode_time(time: Time) -> (u32, u32) {
    let seconds = time
        .seconds
        .clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
    let spans = (seconds - i64::from(seconds as i32)) >> 32;
    (
        (seconds as i32).cast_unsigned(),
        time.nanoseconds << 2 | spans.cast_unsigned() as u32,
    )
}
