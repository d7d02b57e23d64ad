//! Finds where a regular file's bytes lie in a tar.
//!
//! An ordinary file lies in one piece. For a sparse file the tar stores only the regions that are
//! not holes, one after another, and a map says where each belongs. GNU's old format keeps the map
//! in the headers, its versions 0.0 and 0.1 in PAX records, and 1.0 at the start of the data.

use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Error, Result};
use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader, Header};

use super::cursor::Cursor;
use super::header::{RECORD_BYTES, damaged, number};
use super::pax::{Extensions, decimal};
use crate::image::contents::{Backing, Contents, Piece};

const MAX_MAP_BYTES: u64 = 16 << 20;

/// A part of the file that the map says is stored. It has not been checked yet.
struct Region {
    offset: u64,
    bytes: u64,
}

/// Moves the cursor past the data of the entry whose header has just been read.
pub fn locate_contents(
    cursor: &mut Cursor,
    header: &Header,
    extensions: &Extensions,
) -> Result<Contents> {
    let mut stored_bytes = match extensions.size {
        Some(size) => size,
        None => number(&header.as_old().size, "size")?,
    };

    let map;
    let size_bytes;
    if header.entry_type().is_gnu_sparse() {
        let gnu = header.as_gnu().ok_or_else(bad_map)?;
        map = read_map_in_headers(cursor, gnu)?;
        size_bytes = number(&gnu.realsize, "size")?;
    } else if let Some(sparse_size) = extensions.old_sparse_size {
        map = pair_up(&extensions.old_sparse_map)?;
        size_bytes = sparse_size;
    } else if let Some(sparse_size) = extensions.sparse_size {
        let map_start = cursor.offset();
        map = read_map_in_data(cursor)?;
        size_bytes = sparse_size;
        let map_bytes = cursor.offset() - map_start;
        stored_bytes = stored_bytes.checked_sub(map_bytes).ok_or_else(bad_map)?;
    } else {
        map = vec![Region {
            offset: 0,
            bytes: stored_bytes,
        }];
        size_bytes = stored_bytes;
    }

    let data_start = cursor.offset();
    cursor.skip(stored_bytes)?;
    if size_bytes > MAX_DISK_BYTES {
        return Err(damaged("it is longer than the largest disk, 8 TiB"));
    }
    Ok(Contents {
        backing: Backing::Archive(cursor.file()),
        size_bytes,
        pieces: check_map(&map, size_bytes, data_start, stored_bytes)?,
    })
}

/// Checks that the regions are in order, inside the file and inside the entry's data, and returns
/// where each of them lies.
fn check_map(
    map: &[Region],
    size_bytes: u64,
    data_start: u64,
    stored_bytes: u64,
) -> Result<Vec<Piece>> {
    let mut pieces = Vec::with_capacity(map.len());
    let mut previous_end = 0;
    let mut used_bytes = 0;
    for region in map.iter().filter(|region| region.bytes > 0) {
        let end = region.offset.saturating_add(region.bytes);
        if region.offset < previous_end
            || end > size_bytes
            || region.bytes > stored_bytes - used_bytes
        {
            return Err(bad_map());
        }
        pieces.push(Piece {
            file_offset: region.offset,
            backing_offset: data_start + used_bytes,
            bytes: region.bytes,
        });
        previous_end = end;
        used_bytes += region.bytes;
    }
    Ok(pieces)
}

fn pair_up(numbers: &[u64]) -> Result<Vec<Region>> {
    let (pairs, []) = numbers.as_chunks() else {
        return Err(bad_map());
    };
    let regions = pairs
        .iter()
        .map(|&[offset, bytes]| Region { offset, bytes });
    Ok(regions.collect())
}

/// The entry's header has the first regions, and further records have the rest.
fn read_map_in_headers(cursor: &mut Cursor, header: &GnuHeader) -> Result<Vec<Region>> {
    let map_start = cursor.offset();
    let mut map = Vec::new();
    append_regions(&mut map, &header.sparse)?;

    let mut has_more = header.is_extended();
    while has_more {
        let mut record = GnuExtSparseHeader::new();
        read_map_record(cursor, record.as_mut_bytes(), map_start)?;
        append_regions(&mut map, record.sparse())?;
        has_more = record.is_extended();
    }
    Ok(map)
}

fn append_regions(map: &mut Vec<Region>, slots: &[GnuSparseHeader]) -> Result<()> {
    for slot in slots {
        map.push(Region {
            offset: number(&slot.offset, "map")?,
            bytes: number(&slot.numbytes, "map")?,
        });
    }
    Ok(())
}

/// This map is lines of decimal numbers: a count, and then an offset and a length for each region.
fn read_map_in_data(cursor: &mut Cursor) -> Result<Vec<Region>> {
    let mut lines = MapLines {
        map_start: cursor.offset(),
        cursor,
        record: [0; RECORD_BYTES],
        position: RECORD_BYTES,
    };
    let count = lines.next_number()?;

    let mut map = Vec::new();
    for _ in 0..count {
        let offset = lines.next_number()?;
        let bytes = lines.next_number()?;
        map.push(Region { offset, bytes });
    }
    Ok(map)
}

/// Reads the lines of a map, which run on from one record into the next.
struct MapLines<'a> {
    cursor: &'a mut Cursor,
    map_start: u64,
    record: [u8; RECORD_BYTES],
    /// How much of `record` has been used.
    position: usize,
}

impl MapLines<'_> {
    fn next_number(&mut self) -> Result<u64> {
        let mut line = Vec::new();
        loop {
            if self.position == RECORD_BYTES {
                read_map_record(self.cursor, &mut self.record, self.map_start)?;
                self.position = 0;
            }
            let byte = self.record[self.position];
            self.position += 1;

            if byte == b'\n' {
                return decimal(&line).ok_or_else(bad_map);
            }
            line.push(byte);
        }
    }
}

fn read_map_record(
    cursor: &mut Cursor,
    record: &mut [u8; RECORD_BYTES],
    map_start: u64,
) -> Result<()> {
    if cursor.offset() - map_start >= MAX_MAP_BYTES {
        return Err(bad_map());
    }
    cursor.read(record)
}

fn bad_map() -> Error {
    damaged("its sparse map is malformed, or longer than 16 MiB")
}
