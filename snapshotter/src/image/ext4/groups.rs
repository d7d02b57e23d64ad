//! Writes the bitmaps and the descriptor of each block group, once everything is allocated.

use std::mem::offset_of;

use snapblk_cache::Result;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Extent};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::geometry::DESCRIPTOR_BYTES;
use super::identity::Identity;
use super::inode::FIRST_FREE_INODE;
use super::inode_table::InodeTable;
use super::volume::Volume;

// With these two flags an empty group needs no bitmaps, and so costs only its descriptor.
pub const FLAG_NO_INODE_BITMAP: u16 = 0x1;
pub const FLAG_NO_BLOCK_BITMAP: u16 = 0x2;
/// Without it, each guest would spend its first minutes writing zeroes over the inode tables.
const FLAG_INODE_TABLE_ZEROED: u16 = 0x4;

/// `struct ext4_group_desc`, in its short form.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub block_bitmap: U32,
    pub inode_bitmap: U32,
    pub inode_table: U32,
    pub free_blocks_count: U16,
    free_inodes_count: U16,
    used_dirs_count: U16,
    pub flags: U16,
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
/// `used` has the blocks of all the files, in order.
pub fn write_tables(
    volume: &mut Volume,
    inodes: &InodeTable,
    used: &[Extent],
    identity: &Identity,
) -> Result<FreeCounts> {
    let geometry = volume.geometry;

    let mut table = Vec::new();
    let mut free = FreeCounts::default();
    for number in 0..geometry.groups {
        let mut descriptor = write_bitmaps(volume, number, inodes, used)?;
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
fn write_bitmaps(
    volume: &mut Volume,
    number: u32,
    inodes: &InodeTable,
    used: &[Extent],
) -> Result<Descriptor> {
    let geometry = volume.geometry;
    let group = geometry.group(number);
    let inodes = inodes.of_group(number, geometry);
    let mut used_inodes = Vec::new();
    for (index, inode) in (0..).zip(inodes) {
        let is_reserved = number == 0 && index + 1 < FIRST_FREE_INODE;
        if is_reserved || inode.is_used() {
            used_inodes.push(index);
        }
    }
    let free = block::subtract([group.data], used);
    let free_blocks = block::count(&free);

    let mut flags = FLAG_INODE_TABLE_ZEROED;
    if used_inodes.is_empty() {
        flags |= FLAG_NO_INODE_BITMAP;
    } else {
        let is_free = |index: &u32| used_inodes.binary_search(index).is_err();
        volume.write(
            group.inode_bitmap,
            &bitmap((0..geometry.inodes_per_group).filter(is_free)),
        )?;
    }

    let is_empty = used_inodes.is_empty() && free_blocks == u64::from(group.data.blocks());
    // ext4 requires the last group to have a block bitmap, even if the group is empty.
    let is_last = number + 1 == geometry.groups;
    if is_empty && !is_last {
        flags |= FLAG_NO_BLOCK_BITMAP;
    } else {
        let first = group.all.start;
        volume.write(
            group.block_bitmap,
            &bitmap(
                free.iter()
                    .flat_map(|run| run.start - first..run.end - first),
            ),
        )?;
    }

    let inodes_end = used_inodes.last().map_or(0, |last| last + 1);
    Ok(Descriptor {
        block_bitmap: U32::new(group.block_bitmap.0),
        inode_bitmap: U32::new(group.inode_bitmap.0),
        inode_table: U32::new(group.inode_table.0),
        free_blocks_count: U16::new(free_blocks as u16),
        free_inodes_count: U16::new((geometry.inodes_per_group - used_inodes.len() as u32) as u16),
        used_dirs_count: U16::new(inodes.iter().filter(|inode| inode.is_folder()).count() as u16),
        flags: U16::new(flags),
        itable_unused: U16::new((geometry.inodes_per_group - inodes_end) as u16),
        ..Descriptor::new_zeroed()
    })
}

/// A bitmap in which every bit is set but these, even the bits past those that the group has.
fn bitmap(free: impl Iterator<Item = u32>) -> [u8; BLOCK_BYTES] {
    let mut bitmap = [u8::MAX; BLOCK_BYTES];
    for bit in free {
        bitmap[bit as usize / 8] &= !(1 << (bit % 8));
    }
    bitmap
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
