//! Where a regular file's bytes lie in a tar: in one piece, or as either of GNU's sparse maps says.

use std::sync::Arc;

use snapblk_cache::Result;
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{Extensions, decimal};
use super::{RECORD_BYTES, Reader, damaged, field};
use crate::image::node::{Contents, Piece};

const MAX_MAP_BYTES: u64 = 16 << 20;

/// The offset in the file, and the length, of each piece.
type Map = Vec<(u64, u64)>;

impl Reader {
    /// Passes the data of the entry whose header has just been read.
    pub(super) fn contents(
        &mut self,
        header: &Header,
        extensions: &Extensions,
    ) -> Result<Contents> {
        let mut stored = extensions
            .size
            .map_or_else(|| field(&header.as_old().size, "size"), Ok)?;
        let (size_bytes, map) = if header.entry_type().is_gnu_sparse() {
            self.map_in_headers(header)?
        } else if let Some(size_bytes) = extensions.sparse_size {
            let start = self.offset;
            let map = self.map_in_data()?;
            stored = stored
                .checked_sub(self.offset - start)
                .ok_or_else(bad_map)?;
            (size_bytes, map)
        } else {
            (stored, vec![(0, stored)])
        };
        let mut archive_offset = self.skip(stored)?;
        if size_bytes > MAX_DISK_BYTES {
            return Err(damaged("it is longer than the largest disk, 8 TiB"));
        }
        let (mut pieces, mut file_end) = (Vec::with_capacity(map.len()), 0);
        for (file_offset, bytes) in map.into_iter().filter(|&(_, bytes)| bytes > 0) {
            if file_offset < file_end
                || file_offset.saturating_add(bytes) > size_bytes
                || bytes > stored
            {
                return Err(bad_map());
            }
            pieces.push(Piece {
                file_offset,
                archive_offset,
                bytes,
            });
            (file_end, archive_offset, stored) =
                (file_offset + bytes, archive_offset + bytes, stored - bytes);
        }
        Ok(Contents {
            archive: Arc::clone(&self.file),
            size_bytes,
            pieces,
        })
    }

    fn map_in_headers(&mut self, header: &Header) -> Result<(u64, Map)> {
        let pairs = |slots: &[GnuSparseHeader]| -> Result<Map> {
            let pair = |slot: &GnuSparseHeader| {
                Ok((field(&slot.offset, "map")?, field(&slot.numbytes, "map")?))
            };
            slots.iter().map(pair).collect()
        };
        let (gnu, start) = (header.as_gnu().ok_or_else(bad_map)?, self.offset);
        let (mut map, mut goes_on) = (pairs(&gnu.sparse)?, gnu.is_extended());
        while goes_on {
            let mut more = GnuExtSparseHeader::new();
            self.read_map_record(more.as_mut_bytes(), start)?;
            map.extend(pairs(more.sparse())?);
            goes_on = more.is_extended();
        }
        Ok((field(&gnu.realsize, "size")?, map))
    }

    /// The map is lines of decimal numbers: a count, and that many pairs.
    fn map_in_data(&mut self) -> Result<Map> {
        let (start, mut numbers, mut line) = (self.offset, Vec::<u64>::new(), Vec::new());
        loop {
            let mut record = [0; RECORD_BYTES];
            self.read_map_record(&mut record, start)?;
            for byte in record {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                numbers.push(decimal(&std::mem::take(&mut line)).ok_or_else(bad_map)?);
                if (numbers.len() - 1) as u64 == numbers[0].saturating_mul(2) {
                    return Ok(numbers[1..]
                        .chunks(2)
                        .map(|pair| (pair[0], pair[1]))
                        .collect());
                }
            }
        }
    }

    fn read_map_record(&mut self, record: &mut [u8; RECORD_BYTES], map_start: u64) -> Result<()> {
        if self.offset - map_start >= MAX_MAP_BYTES {
            Err(bad_map())
        } else {
            self.read(record)
        }
    }
}

fn bad_map() -> snapblk_cache::Error {
    damaged("its sparse map is malformed, or longer than 16 MiB")
}
