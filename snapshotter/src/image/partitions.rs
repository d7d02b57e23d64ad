//! Reads a disk's partition table, of either kind, for nothing but the place of each partition.

use std::ops::Range;

use snapblk_cache::model::block::{SECTOR_BYTES, index};
use snapblk_cache::{Code, Result};
use zerocopy::FromBytes;
use zerocopy::little_endian::{U32, U64};

use super::device::Device;

const MBR_SIGNATURE: [u8; 2] = [0x55, 0xaa];
/// The type of the one entry with which an MBR says that the disk has a GPT.
const TYPE_GPT: u8 = 0xee;
/// The types of a partition that holds logical ones.
const TYPES_EXTENDED: [u8; 3] = [0x05, 0x0f, 0x85];
/// Linux uses no more than these.
const MAX_PARTITIONS: usize = 256;
const GPT_SIGNATURE: [u8; 8] = *b"EFI PART";
const MAX_GPT_BYTES: u64 = 1 << 20;

#[derive(FromBytes)]
#[repr(C)]
struct Mbr {
    _boot_code: [u8; 446],
    entries: [MbrEntry; 4],
    signature: [u8; 2],
}

#[derive(FromBytes)]
#[repr(C)]
struct MbrEntry {
    _start_chs: [u8; 4],
    kind: u8,
    _end_chs: [u8; 3],
    first_sector: U32,
    sectors: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct GptHeader {
    signature: [u8; 8],
    _other_fields: [u8; 64],
    entries_sector: U64,
    entry_count: U32,
    entry_bytes: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct GptEntry {
    kind: [u8; 16],
    _id: [u8; 16],
    first_sector: U64,
    last_sector: U64,
}

pub struct Partition {
    pub bytes: Range<u64>,
    /// Whether it holds logical partitions. What looks like a filesystem at its start is then a leftover.
    pub is_extended: bool,
}

impl Partition {
    /// As in Linux, one that runs past the end of the disk is cut short.
    fn new(sectors: Range<u64>, is_extended: bool, size_bytes: u64) -> Self {
        let offset_of = |sector: u64| sector.saturating_mul(SECTOR_BYTES).min(size_bytes);
        Self {
            bytes: offset_of(sectors.start)..offset_of(sectors.end),
            is_extended,
        }
    }
}

/// The partitions that have any of the disk's bytes, in order. Logical partitions are not listed.
pub fn read(device: &mut dyn Device, size_bytes: u64) -> Result<Vec<Partition>> {
    let first_sector = device.read(0, index(SECTOR_BYTES))?;
    let mbr = match Mbr::read_from_bytes(&first_sector) {
        Ok(mbr) if mbr.signature == MBR_SIGNATURE => mbr,
        _ => return Ok(Vec::new()),
    };

    let mut partitions = Vec::new();
    if mbr.entries.iter().any(|entry| entry.kind == TYPE_GPT) {
        for sectors in read_gpt(device, size_bytes)? {
            partitions.push(Partition::new(sectors, false, size_bytes));
        }
    } else {
        for entry in mbr.entries.iter().filter(|entry| entry.kind != 0) {
            let first = u64::from(entry.first_sector);
            let sectors = first..first + u64::from(entry.sectors);
            partitions.push(Partition::new(
                sectors,
                TYPES_EXTENDED.contains(&entry.kind),
                size_bytes,
            ));
        }
    }
    partitions.retain(|partition| !partition.bytes.is_empty());
    if partitions.len() > MAX_PARTITIONS {
        return Err(Code::Unsupported.error(format!(
            "the disk has more than {MAX_PARTITIONS} partitions"
        )));
    }
    partitions.sort_by_key(|partition| partition.bytes.start);
    Ok(partitions)
}

/// Returns the sectors of each partition.
fn read_gpt(device: &mut dyn Device, size_bytes: u64) -> Result<Vec<Range<u64>>> {
    let bytes = device.read(SECTOR_BYTES, size_of::<GptHeader>())?;
    let header = match GptHeader::read_from_bytes(&bytes) {
        Ok(header) if header.signature == GPT_SIGNATURE => header,
        _ => return Ok(Vec::new()),
    };
    let entry_bytes = u64::from(header.entry_bytes);
    let table_bytes = entry_bytes * u64::from(header.entry_count);
    let table_offset = header.entries_sector.get().saturating_mul(SECTOR_BYTES);
    if !(1..=MAX_GPT_BYTES).contains(&table_bytes)
        || table_offset.saturating_add(table_bytes) > size_bytes
    {
        return Ok(Vec::new());
    }

    let mut sectors = Vec::new();
    for bytes in device
        .read(table_offset, index(table_bytes))?
        .chunks(index(entry_bytes))
    {
        if let Ok((entry, _)) = GptEntry::read_from_prefix(bytes)
            && entry.kind != [0; 16]
        {
            sectors.push(entry.first_sector.get()..entry.last_sector.get().saturating_add(1));
        }
    }
    Ok(sectors)
}
