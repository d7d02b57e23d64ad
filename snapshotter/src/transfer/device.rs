//! A stack as a device, which fetches the frames that it lacks as they are read.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{Extent, index};
use snapblk_cache::model::id::LayerId;

use super::fetch;
use super::work::Work;
use crate::image::device::Device;

pub struct FetchingDevice<'a, 'b, 'w> {
    /// The devices of one job share it.
    pub work: &'a RefCell<&'b mut Work<'w>>,
    pub layers: &'a [LayerId],
    pub stack: &'a Stack,
}

impl FetchingDevice<'_, '_, '_> {
    fn fetch(&self, extents: &[Extent]) -> Result<()> {
        if self.stack.missing_frames(extents)?.is_empty() {
            return Ok(());
        }
        let mut work = self.work.borrow_mut();
        let lock_count = work.locked_layers.len();
        fetch::open_stack(&mut work, self.layers, Some(extents))?;

        // Each fetch opens the layers again, and many would use up the descriptors. Our stack keeps them locked.
        work.locked_layers.truncate(lock_count);
        let mut filled = HashSet::new();
        work.unsealed_fills
            .retain(|fill| filled.insert(fill.layer().id()));
        Ok(())
    }
}

impl Device for FetchingDevice<'_, '_, '_> {
    fn read_each(&mut self, offsets: &[u64], length: usize) -> Result<Vec<Vec<u8>>> {
        let covering = |&offset: &u64| Extent::covering(offset, length as u64);
        let extents = Vec::from_iter(offsets.iter().map(covering));

        let mut results = Vec::new();
        for (&offset, &extent) in offsets.iter().zip(&extents) {
            let mut bytes = vec![0; extent.bytes()];
            // A read of a missing frame fails, which is cheaper than asking first. Any other failure comes again.
            if self.stack.read(extent, &mut bytes).is_err() {
                self.fetch(&extents)?;
                self.stack.read(extent, &mut bytes)?;
            }
            if bytes.len() > length {
                bytes = bytes[index(offset - extent.start.offset())..][..length].to_vec();
            }
            results.push(bytes);
        }
        self.work.borrow().progress.check_not_interrupted()?;
        Ok(results)
    }

    fn prefetch(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        self.fetch(&Vec::from_iter(ranges.iter().map(blocks_of)))
    }

    fn has_data(&self, bytes: Range<u64>) -> bool {
        let mut rest = blocks_of(&bytes);
        while !rest.is_empty() {
            match self.stack.source(rest) {
                (Some(_), _) => return true,
                (None, end) => rest.start = end,
            }
        }
        false
    }
}

fn blocks_of(bytes: &Range<u64>) -> Extent {
    Extent::covering(bytes.start, bytes.end - bytes.start)
}
