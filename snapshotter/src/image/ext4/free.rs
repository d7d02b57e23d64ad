//! Finds the blocks of a disk that its ext4 filesystems do not use.

use std::ops::Range;

use snapblk_cache::model::block::{self, Block, Extent, index};
use snapblk_cache::{Code, Result};

use super::damage::damaged;
use super::reader::{GroupInfo, Reader};
use crate::image::device::Device;
use crate::image::partitions;

/// How many bitmaps are in memory at a time.
const GROUP_BATCH: usize = 256;

/// What is free on a disk.
#[derive(Default)]
pub struct FreeBlocks {
    /// The blocks that are free and may hold data, in order.
    pub extents: Vec<Extent>,
    /// Why some or all of the disk was left alone.
    pub skipped: Vec<String>,
}

/// Looks at the filesystem that fills the disk, or at the one in each of its partitions.
pub fn find(device: &mut dyn Device, size_bytes: u64) -> Result<FreeBlocks> {
    let partitions = partitions::read(device, size_bytes)?;
    let whole = 0..size_bytes;
    let is_partitioned = !partitions.is_empty();
    // Either of two claims on the same bytes may be a leftover, and the other then has data that it calls free.
    let has_overlap = partitions
        .array_windows()
        .any(|[earlier, later]| later.bytes.start < earlier.bytes.end);
    if has_overlap || (is_partitioned && Reader::is_present(device, &whole)?) {
        return Err(
            Code::Unsupported.error("the disk's partitions overlap each other, or a filesystem")
        );
    }
    let mut free = FreeBlocks::default();
    let mut places = Vec::new();
    for partition in partitions {
        if partition.is_extended {
            free.skipped
                .push("logical partitions are not trimmed".into());
        } else {
            places.push(partition.bytes);
        }
    }
    if !is_partitioned {
        places.push(whole);
    }
    let mut has_filesystem = false;
    for place in places {
        match in_filesystem(device, &place) {
            Ok(None) => continue,
            Ok(Some(extents)) => free.extents.extend(extents),
            Err(error) if is_partitioned => free
                .skipped
                .push(format!("in the partition at byte {}, {error}", place.start)),
            Err(error) => free.skipped.push(error.message),
        }
        has_filesystem = true;
    }
    if !has_filesystem && free.skipped.is_empty() {
        free.skipped.push("the disk has no ext4 filesystem".into());
    }
    Ok(free)
}

fn in_filesystem(device: &mut dyn Device, place: &Range<u64>) -> Result<Option<Vec<Extent>>> {
    let Some(reader) = Reader::open_clean(device, place)? else {
        return Ok(None);
    };
    let has_data = |&group: &u64| device.has_data(reader.bytes_of(&reader.blocks_of_group(group)));
    let numbers: Vec<u64> = (0..reader.groups()).filter(has_data).collect();

    let mut free = Vec::new();
    let mut tables = Vec::new();
    for batch in numbers.chunks(GROUP_BATCH) {
        let mut groups = reader.read_groups(device, batch)?;
        tables.extend(groups.iter().flat_map(|group| group.tables()));
        groups.retain(|group| group.has_bitmap);
        let offsets: Vec<u64> = groups
            .iter()
            .map(|group| reader.bytes_of(&group.block_bitmap).start)
            .collect();

        for (group, bitmap) in groups
            .iter()
            .zip(device.read_each(&offsets, index(reader.block_bytes))?)
        {
            for run in free_runs(group, &bitmap)? {
                let bytes = reader.bytes_of(&run);
                let extent = Extent {
                    start: Block::at_or_after(bytes.start),
                    end: Block::containing(bytes.end),
                };
                if !extent.is_empty() && device.has_data(bytes) {
                    block::append(&mut free, extent);
                }
            }
        }
    }
    check_tables_are_kept(&reader, &tables, &free)?;
    Ok(Some(free))
}

/// The free blocks of a group. Fails unless its descriptor counts as many.
fn free_runs(group: &GroupInfo, bitmap: &[u8]) -> Result<Vec<Range<u64>>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    let mut count = 0;
    for (bit, block) in group.blocks.clone().enumerate() {
        if bitmap[bit / 8] & (1 << (bit % 8)) != 0 {
            continue;
        }
        count += 1;
        match runs.last_mut() {
            Some(last) if last.end == block => last.end += 1,
            _ => runs.push(block..block + 1),
        }
    }
    if count != group.free_blocks {
        return Err(damaged("a bitmap and its descriptor disagree"));
    }
    Ok(runs)
}

fn check_tables_are_kept(reader: &Reader, tables: &[Range<u64>], free: &[Extent]) -> Result<()> {
    for table in tables {
        let bytes = reader.bytes_of(table);
        let extent = Extent::covering(bytes.start, bytes.end - bytes.start);
        let next_free = free.get(free.partition_point(|run| run.end <= extent.start));
        if next_free.is_some_and(|run| run.start < extent.end) {
            return Err(damaged("a bitmap calls its tables free"));
        }
    }
    Ok(())
}
