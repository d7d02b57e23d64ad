//! Copies a raw disk image into a layer, leaving out the blocks that are zero.

use std::fs::File;
use std::os::unix::fs::FileExt;

use snapblk_cache::Result;
use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{Block, index, nonzero_runs};
use snapblk_cache::model::extents::{Content, Extents};

use crate::progress::Progress;

/// How much is read at a time.
const STEP_BLOCKS: u32 = 512;

/// Makes `layer` a sealed copy of the first `length` bytes of `image`. Holes are not read.
pub fn import(image: &File, length: u64, layer: &Layer, progress: &Progress) -> Result<()> {
    let data = layer.create_data(Block::at_or_after(length))?;
    let allocated = medium::allocated(image, length)?;
    let allocated_bytes = allocated.iter().map(|extent| extent.bytes() as u64).sum();
    progress.stage("reading", allocated_bytes);

    let mut extents = Extents::default();
    let mut buffer = Vec::new();
    for step in allocated.iter().flat_map(|run| run.pieces(STEP_BLOCKS)) {
        buffer.resize(step.bytes(), 0);
        read_padded(image, length, &mut buffer, step.start.offset())?;
        for run in nonzero_runs(step.start, &buffer) {
            let start = step.until(run.start).bytes();
            medium::write(&data, &buffer[start..][..run.bytes()], run.start.offset())?;
            extents.push(run, Content::Data);
        }
        progress.advance(step.bytes() as u64)?;
    }

    progress.stage("syncing", 0);
    layer.seal_new(&data, &extents)
}

/// Fills `buffer` from `offset` on, with zeroes for whatever lies past `length`.
fn read_padded(image: &File, length: u64, buffer: &mut [u8], offset: u64) -> Result<()> {
    let available = buffer.len().min(index(length - offset));
    let (inside, padding) = buffer.split_at_mut(available);
    image.read_exact_at(inside, offset)?;
    padding.fill(0);
    Ok(())
}
