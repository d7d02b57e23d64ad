//! Writes a VHS. Its frames are read, hashed and compressed in parallel, and written in order.

use snapblk_cache::Result;
use snapblk_cache::layer::Digest;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::extents::Extents;
use zerocopy::IntoBytes;
use zstd::bulk::Compressor;

use super::index::Index;
use super::layout::Header;
use crate::parallel;
use crate::progress::Progress;

/// Against the default of 3, this stores 6% more of a Debian image, compresses it 65% faster, and
/// decompresses it 15% faster. Push and pull both wait for the CPU, not for the network.
const COMPRESSION_LEVEL: i32 = 1;
/// The memory that all the threads together may use for frames.
const BUFFER_BYTES: usize = 64 << 20;
/// A thread holds the frame that it is working on, and up to two that it has compressed.
const FRAMES_PER_THREAD: usize = 3;

/// What a manifest needs to know about a VHS that has been written.
#[derive(Debug)]
pub struct Written {
    pub index_offset: u64,
    pub index_bytes: u64,
    pub index_hash: blake3::Hash,
    pub digest: Digest,
}

/// The greatest length that a VHS of these extents can have.
pub fn size_bound(extents: &Extents) -> u64 {
    Index::plan(0, extents.clone(), None).max_object_bytes()
}

/// Passes `write` the VHS of `extents`, piece by piece. Their data is read from `stack`.
pub fn encode(
    stack: &Stack,
    extents: Extents,
    size_bytes: u64,
    progress: &Progress,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Written> {
    write(Header::current().as_bytes())?;

    let mut index = Index::plan(size_bytes, extents, None);
    let threads = parallel::cpus();
    add_frames::<Compressor<'static>>(&mut index, stack, threads, progress, &mut write)?;

    let (index_bytes, index_hash) = index.encode()?;
    write(&index_bytes)?;
    Ok(Written {
        index_offset: index.offset(),
        index_bytes: index_bytes.len() as u64,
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
    let mut index = Index::plan(0, stack.extents(true), frame_blocks);
    add_frames::<HashOnly>(&mut index, stack, threads, progress, |_| Ok(()))?;
    Ok(index.digest())
}

/// Turns a frame's blocks into the bytes that are stored. Each thread has one of its own.
trait FrameEncoder: Default {
    fn encode(&mut self, blocks: &[u8]) -> Result<Vec<u8>>;
}

impl FrameEncoder for Compressor<'static> {
    fn encode(&mut self, blocks: &[u8]) -> Result<Vec<u8>> {
        self.set_compression_level(COMPRESSION_LEVEL)?;
        Ok(self.compress(blocks)?)
    }
}

/// Stores nothing, for when only the hashes are wanted.
#[derive(Default)]
struct HashOnly;

impl FrameEncoder for HashOnly {
    fn encode(&mut self, _blocks: &[u8]) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// What one thread keeps from frame to frame.
#[derive(Default)]
struct ThreadState<E> {
    buffer: Vec<u8>,
    encoder: E,
}

struct EncodedFrame {
    stored: Vec<u8>,
    hash: blake3::Hash,
}

/// Reads, hashes and encodes each frame that `index` plans, passes it to `write`, and adds it to
/// `index`.
fn add_frames<E: FrameEncoder>(
    index: &mut Index,
    stack: &Stack,
    threads: usize,
    progress: &Progress,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let frames = &index.frames;
    let produce = |state: &mut ThreadState<E>, frame: usize| {
        state.buffer.resize(frames.frame_bytes(), 0);
        let mut filled = 0;
        for extent in frames.blocks_of(frame) {
            stack.read(extent, &mut state.buffer[filled..][..extent.bytes()])?;
            filled += extent.bytes();
        }
        progress.advance(filled as u64)?;

        let blocks = &state.buffer[..filled];
        Ok(EncodedFrame {
            stored: state.encoder.encode(blocks)?,
            hash: blake3::hash(blocks),
        })
    };

    // The threads are reading the index, so it takes the results only once they have finished.
    let mut written = Vec::new();
    let consume = |frame: EncodedFrame| {
        written.push((frame.stored.len(), frame.hash));
        write(&frame.stored)
    };
    let max_threads = BUFFER_BYTES / (FRAMES_PER_THREAD * frames.frame_bytes());
    parallel::stream(threads.min(max_threads), frames.count(), produce, consume)?;

    for (stored_bytes, hash) in written {
        index.add_frame(stored_bytes, hash);
    }
    Ok(())
}
