//! A disk as it would be once its filesystem's journal had been replayed.

use std::collections::BTreeMap;
use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::model::block::index;

use crate::image::device::Device;
use crate::image::ext4::journal::MAGIC;

/// The newest version of a block, which lies in the journal.
#[derive(Clone, PartialEq, Eq)]
pub struct LoggedBlock {
    /// Where it lies on the disk.
    pub bytes: Range<u64>,
    /// Whether it starts with the journal's magic number, in whose place the log has zeroes.
    pub is_escaped: bool,
}

pub struct Replayed<'a> {
    pub disk: &'a mut dyn Device,
    /// By the offset on the disk at which each belongs.
    pub logged: BTreeMap<u64, LoggedBlock>,
}

/// Bytes of the disk that stand for a part of what is read.
struct Piece {
    bytes: Range<u64>,
    /// What they must start with, in place of what they do.
    prefix: &'static [u8],
}

const MAGIC_BYTES: &[u8] = &MAGIC.to_be_bytes();

impl Replayed<'_> {
    fn pieces(&self, mut rest: Range<u64>) -> Vec<Piece> {
        let at_home = |bytes| Piece { bytes, prefix: &[] };
        let earlier = self.logged.range(..rest.start).next_back();

        let mut pieces = Vec::new();
        for (&home, block) in earlier.into_iter().chain(self.logged.range(rest.clone())) {
            let start = rest.start.max(home);
            let end = rest.end.min(home + (block.bytes.end - block.bytes.start));
            if start >= end {
                continue;
            }
            if rest.start < start {
                pieces.push(at_home(rest.start..start));
            }
            let skipped = start - home;
            let magic = if block.is_escaped { MAGIC_BYTES } else { &[] };
            pieces.push(Piece {
                bytes: block.bytes.start + skipped..block.bytes.start + (end - home),
                prefix: magic.get(index(skipped)..).unwrap_or_default(),
            });
            rest.start = end;
        }
        if !rest.is_empty() {
            pieces.push(at_home(rest));
        }
        pieces
    }
}

impl Device for Replayed<'_> {
    fn read_each(&mut self, offsets: &[u64], length: usize) -> Result<Vec<Vec<u8>>> {
        if self.logged.is_empty() {
            return self.disk.read_each(offsets, length);
        }
        let ranges = Vec::from_iter(offsets.iter().map(|&start| start..start + length as u64));
        if ranges.len() > 1 {
            self.prefetch(&ranges)?;
        }

        let mut results = Vec::new();
        for range in ranges {
            let mut result = Vec::with_capacity(length);
            for Piece { bytes, prefix } in self.pieces(range) {
                let mut part = self
                    .disk
                    .read(bytes.start, index(bytes.end - bytes.start))?;
                for (byte, &original) in part.iter_mut().zip(prefix) {
                    *byte = original;
                }
                result.extend_from_slice(&part);
            }
            results.push(result);
        }
        Ok(results)
    }

    fn prefetch(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        let pieces = ranges.iter().flat_map(|range| self.pieces(range.clone()));
        let on_disk = Vec::from_iter(pieces.map(|piece| piece.bytes));
        self.disk.prefetch(&on_disk)
    }

    fn has_data(&self, bytes: Range<u64>) -> bool {
        let mut pieces = self.pieces(bytes).into_iter();
        pieces.any(|piece| !piece.prefix.is_empty() || self.disk.has_data(piece.bytes))
    }
}
