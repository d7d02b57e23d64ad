//! Writing a VHS: frames are read, hashed and compressed in parallel, and leave in order.

use snapblk_cache::Result;
use snapblk_cache::extents::Extents;
use snapblk_cache::stack::Stack;
use zstd::bulk::Compressor;

use super::{Index, header};
use crate::parallel;
use crate::process::Progress;

const LEVEL: i32 = 3;
/// What the threads may hold between them. Each has one frame in hand and two compressed.
const BUFFER_BYTES: usize = 64 << 20;

/// How a VHS ends.
#[derive(Debug)]
pub struct Written {
    pub index_offset: u64,
    pub index_bytes: u64,
    pub index_hash: blake3::Hash,
}

/// The most that a VHS of these extents can take.
pub fn size_bound(extents: &Extents) -> u64 {
    Index::plan(0, extents.clone()).object_bound()
}

/// Hands `out` the VHS of `extents`, whose data `stack` holds.
pub fn encode(
    stack: &Stack,
    extents: Extents,
    size_bytes: u64,
    progress: &Progress,
    mut out: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Written> {
    let mut index = Index::plan(size_bytes, extents);
    let threads = parallel::cpus().min(BUFFER_BYTES / (3 * index.frame_bytes()));
    let compress = |(blocks, compressor): &mut (Vec<u8>, Compressor<'_>), frame| {
        let mut filled = 0;
        blocks.resize(index.frame_bytes(), 0);
        for extent in index.blocks_of(frame) {
            stack.read(extent, &mut blocks[filled..][..extent.bytes()])?;
            filled += extent.bytes();
        }
        compressor.set_compression_level(LEVEL)?;
        progress.advance(filled as u64)?;
        Ok((compressor.compress(&blocks[..filled])?, blake3::hash(&blocks[..filled])))
    };
    out(&header())?;
    let mut frames = Vec::new();
    parallel::stream(threads, index.frame_count(), compress, |(compressed, hash): (Vec<u8>, _)| {
        frames.push((compressed.len(), hash));
        out(&compressed)
    })?;
    frames.into_iter().for_each(|(stored_bytes, hash)| index.add_frame(stored_bytes, hash));
    let (bytes, index_hash) = index.encode()?;
    out(&bytes)?;
    Ok(Written { index_offset: index.offset(), index_bytes: bytes.len() as u64, index_hash })
}
