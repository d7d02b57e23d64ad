//! Writing a VHS: frames are read, hashed and compressed in parallel, and leave in order.

use snapblk_cache::Result;
use snapblk_cache::layer::Digest;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::extents::Extents;
use zstd::bulk::Compressor;

use super::{Index, header};
use crate::parallel;
use crate::progress::Progress;

/// Against the default of 3, this stores 6% more of a Debian image, compresses it 65% faster, and
/// decompresses it 15% faster. Push and pull both wait for the CPU, not for the network.
const LEVEL: i32 = 1;
/// What the threads may hold between them. Each has one frame in hand and two compressed.
const BUFFER_BYTES: usize = 64 << 20;

/// How a VHS ends.
#[derive(Debug)]
pub struct Written {
    pub index_offset: u64,
    pub index_bytes: u64,
    pub index_hash: blake3::Hash,
    pub digest: Digest,
}

/// The most that a VHS of these extents can take.
pub fn size_bound(extents: &Extents) -> u64 {
    Index::plan(0, extents.clone(), None).object_bound()
}

/// Hands `out` the VHS of `extents`, whose data `stack` holds.
pub fn encode(
    stack: &Stack,
    extents: Extents,
    size_bytes: u64,
    progress: &Progress,
    mut out: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Written> {
    out(&header())?;
    let compress = |compressor: &mut Compressor<'_>, blocks: &[u8]| {
        compressor.set_compression_level(LEVEL)?;
        Ok(compressor.compress(blocks)?)
    };
    let index = frames(
        stack,
        Index::plan(size_bytes, extents, None),
        parallel::cpus(),
        progress,
        compress,
        &mut out,
    )?;
    let (bytes, index_hash) = index.encode()?;
    out(&bytes)?;
    Ok(Written {
        index_offset: index.offset(),
        index_bytes: bytes.len() as u64,
        index_hash,
        digest: index.digest(),
    })
}

/// The digest that a VHS of the stack would have, with frames of the given or the usual size.
pub fn digest(
    stack: &Stack,
    frame_blocks: Option<u32>,
    threads: usize,
    progress: &Progress,
) -> Result<Digest> {
    let plan = Index::plan(0, stack.extents(true), frame_blocks);
    Ok(frames(
        stack,
        plan,
        threads,
        progress,
        |(): &mut (), _| Ok(Vec::new()),
        |_| Ok(()),
    )?
    .digest())
}

/// Reads and hashes each frame, hands `out` what `store` makes of it, and returns the finished index.
fn frames<S: Default>(
    stack: &Stack,
    mut index: Index,
    threads: usize,
    progress: &Progress,
    store: impl Fn(&mut S, &[u8]) -> Result<Vec<u8>> + Sync,
    mut out: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Index> {
    let produce = |(blocks, state): &mut (Vec<u8>, S), frame| {
        let mut filled = 0;
        blocks.resize(index.frames.frame_bytes(), 0);
        for extent in index.frames.blocks_of(frame) {
            stack.read(extent, &mut blocks[filled..][..extent.bytes()])?;
            filled += extent.bytes();
        }
        progress.advance(filled as u64)?;
        Ok((
            store(state, &blocks[..filled])?,
            blake3::hash(&blocks[..filled]),
        ))
    };
    let (threads, mut frames) = (
        threads.min(BUFFER_BYTES / (3 * index.frames.frame_bytes())),
        Vec::new(),
    );
    parallel::stream(
        threads,
        index.frames.count(),
        produce,
        |(stored, hash): (Vec<u8>, _)| {
            frames.push((stored.len(), hash));
            out(&stored)
        },
    )?;
    frames
        .into_iter()
        .for_each(|(stored_bytes, hash)| index.add_frame(stored_bytes, hash));
    Ok(index)
}
