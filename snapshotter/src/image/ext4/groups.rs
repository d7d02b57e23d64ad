//! Writes the bitmaps and the descriptor of each block group, once everything is allocated.

use std::mem::offset_of;

use snapblk_cache::Result;
use snapblk_cache::model::block::BLOCK_BYTES;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::geometry::DESCRIPTOR_BYTES;
use super::identity::Identity;
use super::volume::Volume;

// With these two flags an empty group needs no bitmaps, and so costs only its descriptor.
const FLAG_NO_INODE_BITMAP: u16 = 0x1;
const FLAG_NO_BLOCK_BITMAP: u16 = 0x2;
/// Without it, each guest would spend its first minutes writing zeroes over the inode tables.
const FLAG_INODE_TABLE_ZEROED: u16 = 0x4;

/// `struct ext4_group_desc`, in its short form.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    block_bitmap: U32,
    inode_bitmap: U32,
    inode_table: U32,
    free_blocks_count: U16,
    free_inodes_count: U16,
    used_dirs_count: U16,
    flags: U16,
    exclude_bitmap: U32,
    block_bitmap_csum: U16,
    inode_bitmap_csum: U16,
    /// The free inodes at the end of the table, which a check can skip.
    itable_unused: U16,
    checksum: U16,
}

const _: () = assert!(size_of::<Descriptor>() == DESCRIPTOR_BYTES);

/// What is free in all the groups together.
#[derive(Clone, Copy, Default)]
pub struct FreeCounts {
    pub blocks: u32,
    pub inodes: u32,
}

/// Writes every group's bitmaps, and every copy of the descriptors.
pub fn write_tables(volume: &mut Volume<'_>, identity: &Identity) -> Result<FreeCounts> {
    let geometry = volume.geometry();

    let mut table = Vec::new();
    let mut free = FreeCounts::default();
    for number in 0..geometry.groups {
        let mut descriptor = write_bitmaps(volume, number)?;
        descriptor.checksum = U16::new(checksum(&descriptor, number, identity));
        table.extend_from_slice(descriptor.as_bytes());
        free.blocks += u32::from(descriptor.free_blocks_count.get());
        free.inodes += u32::from(descriptor.free_inodes_count.get());
    }
    table.resize(table.len().next_multiple_of(BLOCK_BYTES), 0);

    for number in 0..geometry.groups {
        if let Some(copy) = geometry.group(number).descriptors {
            let bytes = &table[copy.table_block * BLOCK_BYTES..][..BLOCK_BYTES];
            volume.write(copy.block, bytes)?;
        }
    }
    Ok(free)
}

/// Writes the bitmaps that a group needs, and returns its descriptor, which has no checksum yet.
fn write_bitmaps(volume: &mut Volume<'_>, number: u32) -> Result<Descriptor> {
    let geometry = volume.geometry();
    let group = geometry.group(number);
    let usage = volume.inode_usage(number);
    let free_inodes = geometry.inodes_per_group - usage.inodes;
    let free_blocks = volume.free_blocks(&group);
    let mut flags = FLAG_INODE_TABLE_ZEROED;

    if usage.inodes == 0 {
        flags |= FLAG_NO_INODE_BITMAP;
    } else {
        let bitmap = bitmap(usage.inodes, geometry.inodes_per_group);
        volume.write(group.inode_bitmap, &bitmap)?;
    }

    let is_empty = usage.inodes == 0 && free_blocks == group.data.blocks();
    // ext4 requires the last group to have a block bitmap, even if the group is empty.
    let is_last = number + 1 == geometry.groups;
    if is_empty && !is_last {
        flags |= FLAG_NO_BLOCK_BITMAP;
    } else {
        let bitmap = bitmap(group.all.blocks() - free_blocks, group.all.blocks());
        volume.write(group.block_bitmap, &bitmap)?;
    }

    Ok(Descriptor {
        block_bitmap: U32::new(group.block_bitmap.0),
        inode_bitmap: U32::new(group.inode_bitmap.0),
        inode_table: U32::new(group.inode_table.0),
        free_blocks_count: U16::new(free_blocks as u16),
        free_inodes_count: U16::new(free_inodes as u16),
        used_dirs_count: U16::new(usage.folders as u16),
        flags: U16::new(flags),
        itable_unused: U16::new(free_inodes as u16),
        ..Descriptor::new_zeroed()
    })
}

/// A bitmap in which the first `used` bits are set, and so are those past the `total` that exist.
fn bitmap(used: u32, total: u32) -> [u8; BLOCK_BYTES] {
    std::array::from_fn(|byte| bits_below(used, byte) | !bits_below(total, byte))
}

/// The bits in one byte of a bitmap whose numbers are less than `limit`.
fn bits_below(limit: u32, byte: usize) -> u8 {
    let count = limit.saturating_sub(byte as u32 * 8).min(8);
    ((1u32 << count) - 1) as u8
}

/// A CRC-16 of the filesystem's UUID, the group's number, and the descriptor's other fields.
fn checksum(descriptor: &Descriptor, number: u32, identity: &Identity) -> u16 {
    const POLYNOMIAL: u16 = 0xa001;
    let other_fields = &descriptor.as_bytes()[..offset_of!(Descriptor, checksum)];

    let mut crc = u16::MAX;
    for byte in [&identity.uuid[..], &number.to_le_bytes(), other_fields].concat() {
        crc ^= u16::from(byte);
        for _ in 0..8 {
            let carries = crc & 1 == 1;
            crc >>= 1;
            if carries {
                crc ^= POLYNOMIAL;
            }
        }
    }
    crc
}
