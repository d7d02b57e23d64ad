//! Finding and copying the blocks of a raw image that are not zero.

use std::fs::File;
use std::os::unix::fs::FileExt;

use snapblk_cache::Result;
use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{Block, Extent, index, nonzero_runs};
use snapblk_cache::model::extents::{Content, Extents};

use crate::progress::Progress;

const STEP_BLOCKS: u32 = 512;

/// Makes `layer` a sealed copy of the first `length` bytes of `image`.
pub fn import(image: &File, length: u64, layer: &Layer, progress: &Progress) -> Result<()> {
    let data = layer.create_data(Block::at_or_after(length))?;
    let extents = scan(image, length, progress, |run, bytes| {
        Ok(medium::write(&data, bytes, run.start.offset())?)
    })?;
    progress.stage("syncing", 0);
    layer.seal_new(&data, &extents)
}

/// Shows `found` each run of blocks that are not zero, and returns them all. Holes are not read.
pub fn scan(
    image: &File,
    length: u64,
    progress: &Progress,
    mut found: impl FnMut(Extent, &[u8]) -> Result<()>,
) -> Result<Extents> {
    let allocated = medium::allocated(image, length)?;
    progress.stage(
        "reading",
        allocated.iter().map(|extent| extent.bytes() as u64).sum(),
    );
    let (mut extents, mut bytes) = (Extents::default(), Vec::new());
    for piece in allocated
        .iter()
        .flat_map(|extent| extent.pieces(STEP_BLOCKS))
    {
        bytes.resize(piece.bytes(), 0);
        let (inside, padding) =
            bytes.split_at_mut(piece.bytes().min(index(length - piece.start.offset())));
        image.read_exact_at(inside, piece.start.offset())?;
        padding.fill(0);
        for run in nonzero_runs(piece.start, &bytes) {
            found(run, &bytes[piece.until(run.start).bytes()..][..run.bytes()])?;
            extents.push(run, Content::Data);
        }
        progress.advance(piece.bytes() as u64)?;
    }
    Ok(extents)
}
