//! What describes the filesystem as a whole: the journal, the bitmaps, the descriptors and the superblock.

use std::time::UNIX_EPOCH;

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, Block};
use snapblk_cache::model::extents::Extents;

use super::geometry::{DESCRIPTOR_BYTES, GROUP_BLOCKS, Geometry};
use super::inode::{EXTRA_BYTES, INODE_BYTES, Inode, REGULAR};
use super::mapping::Mapping;
use super::volume::Volume;
use super::{FIRST_FREE_INODE, Fields, JOURNAL_INODE, directory};
use crate::image::node::Attributes;

const SUPERBLOCK_BYTES: usize = 1024;
/// `has_journal`, `ext_attr` and `dir_index`.
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20;
/// `filetype`, `meta_bg` and `extent`.
const INCOMPATIBLE: u32 = 0x2 | 0x10 | 0x40;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink` and `extra_isize`.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

// An empty group has no bitmaps, and so costs only its descriptor.
const NO_INODE_BITMAP: u32 = 1;
const NO_BLOCK_BITMAP: u32 = 2;
/// Without it, each guest would spend its first minutes writing zeroes over the inode tables.
const TABLE_IS_ZEROED: u32 = 4;

pub struct Identity {
    uuid: [u8; 16],
    /// Random, so that no image can choose names whose hashes collide.
    pub hash_seed: [u32; 4],
}

impl Identity {
    pub fn new() -> Self {
        Self {
            uuid: fastrand::u128(1..).to_le_bytes(),
            hash_seed: [(); 4].map(|()| fastrand::u32(1..)),
        }
    }
}

/// Makes an empty journal of 4 to 128 MiB. All but its first block stays a hole.
pub fn journal(volume: &mut Volume<'_>, identity: &Identity) -> Result<Inode> {
    let blocks = (volume.geometry.blocks / 64).clamp(1 << 10, 1 << 15);
    let mut header = [0; BLOCK_BYTES];
    // The magic, version 2's block type, no sequence, the sizes, the log's first block and first sequence.
    header.set(
        0,
        [0xc03b_3998, 4, 0, BLOCK_BYTES as u32, blocks, 1, 1]
            .map(u32::to_be_bytes)
            .as_flattened(),
    );
    header.set(0x30, &identity.uuid);
    header.set(0x40, &1u32.to_be_bytes()); // users
    let (mut mapping, mut end) = (Mapping::default(), Block(1));
    mapping.write(Block(0), &header, volume)?;
    while end.0 < blocks {
        end = end + mapping.extend(end, blocks - end.0, volume)?.blocks();
    }
    let mut inode = Inode::new(
        REGULAR,
        &Attributes {
            mode: 0o600,
            ..Attributes::default()
        },
        1,
    );
    mapping
        .attach(&mut inode, end.offset(), volume)
        .map(|()| inode)
}

/// Describes a volume that is complete. Returns its blocks that are not zero.
pub fn finish(mut volume: Volume<'_>, identity: &Identity, journal: &Inode) -> Result<Extents> {
    let (geometry, mut descriptors, mut free) = (volume.geometry, Vec::new(), (0, 0));
    for number in 0..geometry.groups {
        descriptors.extend(describe_group(&mut volume, number, identity, &mut free)?);
    }
    descriptors.resize(descriptors.len().next_multiple_of(BLOCK_BYTES), 0);
    let mut superblock = superblock(geometry, identity, journal, free);
    for number in 0..geometry.groups {
        let group = geometry.group(number);
        if let Some((at, which)) = group.descriptors {
            volume.write(at, &descriptors[which * BLOCK_BYTES..][..BLOCK_BYTES])?;
        }
        if let Some(at) = group.superblock {
            let mut block = [0; BLOCK_BYTES];
            superblock.set16(0x5a, number);
            // The first one leaves room for a boot sector.
            block.set(if number == 0 { SUPERBLOCK_BYTES } else { 0 }, &superblock);
            volume.write(at, &block)?;
        }
    }
    volume.close()
}

/// Writes the bitmaps that a group needs, and adds its free blocks and inodes to `free`.
fn describe_group(
    volume: &mut Volume<'_>,
    number: u32,
    identity: &Identity,
    free: &mut (u32, u32),
) -> Result<[u8; DESCRIPTOR_BYTES]> {
    let (geometry, group) = (volume.geometry, volume.geometry.group(number));
    let free_blocks = group
        .data
        .from(volume.next_block.min(group.data.end))
        .blocks();
    let (inodes, folders) = volume
        .inodes
        .get(number as usize)
        .copied()
        .unwrap_or_default();
    let (free_inodes, mut flags) = (geometry.group_inodes - inodes, TABLE_IS_ZEROED);
    *free = (free.0 + free_blocks, free.1 + free_inodes);
    if inodes == 0 {
        flags |= NO_INODE_BITMAP;
    } else {
        volume.write(group.inode_bitmap, &bitmap(inodes, geometry.group_inodes))?;
    }
    if inodes == 0 && free_blocks == group.data.blocks() && number + 1 < geometry.groups {
        flags |= NO_BLOCK_BITMAP;
    } else {
        volume.write(
            group.block_bitmap,
            &bitmap(group.all.blocks() - free_blocks, group.all.blocks()),
        )?;
    }
    let mut descriptor = [0; DESCRIPTOR_BYTES];
    descriptor.set32(0x00, group.block_bitmap.0);
    descriptor.set32(0x04, group.inode_bitmap.0);
    descriptor.set32(0x08, group.inode_table.0);
    descriptor.set16(0x0c, free_blocks);
    descriptor.set16(0x0e, free_inodes);
    descriptor.set16(0x10, folders);
    descriptor.set16(0x12, flags);
    descriptor.set16(0x1c, free_inodes); // those at the end of the table, which a check can skip
    let checksum = crc16(
        &[
            &identity.uuid[..],
            &number.to_le_bytes(),
            &descriptor[..0x1e],
        ]
        .concat(),
    );
    descriptor.set16(0x1e, checksum);
    Ok(descriptor)
}

/// The first `taken` bits are set, and so are those past the `total` that exist.
fn bitmap(taken: u32, total: u32) -> [u8; BLOCK_BYTES] {
    let below =
        |bit: u32, byte: usize| ((1u32 << bit.saturating_sub(byte as u32 * 8).min(8)) - 1) as u8;
    std::array::from_fn(|byte| below(taken, byte) | !below(total, byte))
}

fn crc16(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| {
        if crc & 1 == 0 {
            crc >> 1
        } else {
            crc >> 1 ^ 0xa001
        }
    };
    bytes.iter().fold(0xffff, |crc, &byte| {
        (0..8).fold(crc ^ u32::from(byte), shift)
    })
}

fn superblock(
    geometry: Geometry,
    identity: &Identity,
    journal: &Inode,
    free: (u32, u32),
) -> [u8; SUPERBLOCK_BYTES] {
    let now = UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_secs() as u32);
    let mut fields = [0; SUPERBLOCK_BYTES];
    fields.set32(0x00, geometry.groups * geometry.group_inodes);
    fields.set32(0x04, geometry.blocks);
    fields.set32(0x0c, free.0);
    fields.set32(0x10, free.1);
    fields.set32(0x18, (BLOCK_BYTES / 1024).ilog2());
    fields.set32(0x1c, (BLOCK_BYTES / 1024).ilog2()); // a cluster is a block
    fields.set32(0x20, GROUP_BLOCKS);
    fields.set32(0x24, GROUP_BLOCKS);
    fields.set32(0x28, geometry.group_inodes);
    fields.set32(0x30, now); // written
    fields.set16(0x36, 0xffff); // no number of mounts calls for a check
    fields.set16(0x38, 0xef53); // magic
    fields.set16(0x3a, 1); // clean
    fields.set16(0x3c, 1); // on errors, continue
    fields.set32(0x40, now); // checked
    fields.set32(0x4c, 1); // revision
    fields.set32(0x54, FIRST_FREE_INODE);
    fields.set16(0x58, INODE_BYTES as u32);
    fields.set32(0x5c, COMPATIBLE);
    fields.set32(0x60, INCOMPATIBLE);
    fields.set32(0x64, READ_ONLY_COMPATIBLE);
    fields.set(0x68, &identity.uuid);
    fields.set32(0xe0, JOURNAL_INODE);
    fields.set(
        0xec,
        identity.hash_seed.map(u32::to_le_bytes).as_flattened(),
    );
    fields.set(0xfc, &[directory::TEA, 1]); // the 1 says that the journal's map is copied below
    fields.set32(0x100, 0x4 | 0x8); // mount with user_xattr and acl
    fields.set32(0x108, now); // made
    fields.set(0x10c, &journal.backup());
    fields.set16(0x15c, EXTRA_BYTES); // what every inode has
    fields.set16(0x15e, EXTRA_BYTES); // and what new ones get
    fields.set32(0x160, 2); // names are hashed as unsigned bytes
    fields
}
