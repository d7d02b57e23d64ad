//! Reads the index and the frames of one VHS, and checks them against their hashes.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use snapblk_cache::catalog::StoredLayer;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block;
use snapblk_cache::{Code, Context, Result};

use crate::repository::objects;
use crate::store::{Body, FileBody, Store};
use crate::vhs::{Decoder, Index};

/// Bytes that fail their hash may have been damaged on the way, so they are fetched up to this many times.
const MAX_ATTEMPTS: u32 = 3;
/// An index's buffer grows by this much at a time as the index arrives, so a false length costs no memory.
const INDEX_STEP_BYTES: usize = 4 << 20;

/// One thread's memory for one frame.
#[derive(Default)]
pub struct Buffers {
    compressed: Vec<u8>,
    decoder: Decoder,
}

/// Where a VHS is.
#[derive(Clone, Copy)]
pub enum Object<'a> {
    /// In a store, under this key.
    Stored(&'a dyn Store, &'a str),
    /// In a file. The path is only for messages.
    Local(&'a File, &'a Path),
}

/// Gets the index that a manifest names.
///
/// With `layer`, it uses the copy that the layer has cached, if that is sound, and otherwise caches the one it downloads.
pub fn index_of(store: &dyn Store, stored: &StoredLayer, layer: Option<&Layer>) -> Result<Index> {
    if let Some(layer) = layer
        && let Some(cached) = layer.kept_index(stored.index_bytes)
        && let Ok(index) = decode_index(stored, &cached)
    {
        return Ok(index);
    }

    let object = Object::Stored(store, &stored.key);
    let download_index = || {
        let bytes = object.read_to_vec(stored.index_offset..stored.stored_bytes())?;
        let index = decode_index(stored, &bytes)?;
        if let Some(layer) = layer {
            layer.keep_index(&bytes);
        }
        Ok(index)
    };
    object
        .retry_if_damaged(download_index)
        .context(|| object.cannot_read())
}

fn decode_index(stored: &StoredLayer, bytes: &[u8]) -> Result<Index> {
    let (index, hash) = Index::decode(bytes, stored.index_offset)?;
    if !objects::is_index_hash(stored, hash.as_bytes()) {
        return Err(objects::wrong_index());
    }
    Ok(index)
}

impl<'a> Object<'a> {
    /// The start of the message for any failure to read it.
    pub fn cannot_read(self) -> String {
        match self {
            Self::Stored(store, key) => format!("cannot read {}", store.url_of(key)),
            Self::Local(_, path) => format!("cannot read {}", path.display()),
        }
    }

    /// Reads the index that lies in this range of bytes, and returns it with its hash.
    pub fn index(self, range: Range<u64>) -> Result<(Index, blake3::Hash)> {
        let doing = || self.cannot_read();
        let offset = range.start;
        let bytes = self.read_to_vec(range).context(doing)?;
        Index::decode(&bytes, offset).context(doing)
    }

    /// Reads consecutive frames with one request. Calls `on_frame` with the number and the blocks of each, once its
    /// hash has matched.
    pub fn stream(
        self,
        index: &Index,
        frames: Range<usize>,
        buffers: &mut Buffers,
        mut on_frame: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let doing = || self.cannot_read();
        // Another attempt starts at the frame that has failed.
        let mut remaining = frames;
        self.retry_if_damaged(|| {
            let mut body = self
                .open(index.place_of(remaining.clone()))
                .context(doing)?;
            for frame in remaining.clone() {
                let length = block::index(index.stored_bytes(frame));
                if buffers.compressed.len() < length {
                    buffers.compressed.resize(length, 0);
                }
                let compressed = &mut buffers.compressed[..length];
                body.fill(compressed).context(doing)?;

                let decoded = buffers.decoder.decode(index, frame, compressed);
                on_frame(frame, decoded.context(doing)?)?;
                remaining.start = frame + 1;
            }
            Ok(())
        })
    }

    fn read_to_vec(self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut body = self.open(range.clone())?;
        let length = block::index(range.end - range.start);

        let mut bytes = Vec::new();
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(filled + INDEX_STEP_BYTES), 0);
            body.fill(&mut bytes[filled..])?;
        }
        Ok(bytes)
    }

    /// Starts to read a range of bytes.
    fn open(self, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match self {
            Self::Stored(store, key) => store.read(key, range),
            Self::Local(file, _) => Ok(Box::new(FileBody {
                file: file.try_clone()?,
                offset: range.start,
            })),
        }
    }

    /// Runs `attempt` again if it finds damage in a store, and then without the mirror, which may have caused it.
    fn retry_if_damaged<T>(self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        if let Self::Stored(store, _) = self {
            for _ in 1..MAX_ATTEMPTS {
                match attempt() {
                    Err(error) if error.code == Code::Corrupt => store.distrust_mirror(&error),
                    result => return result,
                }
            }
        }
        attempt()
    }
}
