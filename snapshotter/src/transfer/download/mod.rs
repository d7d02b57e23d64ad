//! Streams ranges of VHS objects through decompressors, straight into their layers.
//!
//! Each thread reads one range at a time, and checks and writes each frame as it arrives. While it
//! does, the socket's buffer takes the next ones.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use snapblk_cache::catalog::StoredLayer;
use snapblk_cache::layer::{Fill, Layer};
use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Context, Result};

use crate::parallel;
use crate::progress::Progress;
use crate::store::{Body, FileBody, Store};
use crate::vhs::{Decoder, Index};

/// One connection to S3 carries about 90 MB/s, and one CPU decompresses what four of them bring. Two more
/// cover the wait for each first byte.
const STREAMS_PER_CPU: usize = 6;
const MAX_STREAMS: usize = 64;
/// What the streams may hold between them. Each has one frame, compressed and not.
const BUFFER_BYTES: usize = 96 << 20;
const LEAST_RANGE_BYTES: u64 = 1 << 20;
const MOST_RANGE_BYTES: u64 = 32 << 20;
/// A frame that fails its hash may have been damaged on the way, so it is fetched this often.
const TRIES: u32 = 3;
/// An index grows in steps of this size as it arrives, so a false length costs no memory.
const INDEX_STEP_BYTES: usize = 4 << 20;

/// One thread's frame, as it is stored and as it is read.
pub type Buffers = (Vec<u8>, Decoder);

/// A VHS.
#[derive(Clone, Copy)]
pub enum Object<'a> {
    Stored(&'a dyn Store, &'a str),
    Local(&'a File, &'a Path),
}

/// How many streams keep this host's CPUs busy.
pub fn streams() -> usize {
    (parallel::cpus().max(2) * STREAMS_PER_CPU).min(MAX_STREAMS)
}

/// The index that a manifest names. One that `layer` has kept spares the download, and it keeps a new one.
pub fn index_of(store: &dyn Store, stored: &StoredLayer, layer: Option<&Layer>) -> Result<Index> {
    let decode = |bytes: &[u8]| match Index::decode(bytes, stored.index_offset)? {
        (index, hash) if hash.to_hex().as_str() == stored.index_hash => Ok(index),
        _ => Err(Code::Corrupt.error("its index is not the one that the manifest names")),
    };
    if let Some(Ok(index)) = layer
        .and_then(|layer| layer.kept_index(stored.index_bytes))
        .map(|kept| decode(&kept))
    {
        return Ok(index);
    }
    let object = Object::Stored(store, &stored.key);
    object
        .retry_damaged(|| {
            let bytes = object.whole(stored.index_offset..stored.stored_bytes())?;
            decode(&bytes).inspect(|_| layer.iter().for_each(|layer| layer.keep_index(&bytes)))
        })
        .context(|| object.doing())
}

/// Starts to fill a layer with the object that has this index. Returns the layer itself if it is sealed.
pub fn begin(layer: Layer, index: &Index) -> Result<std::result::Result<Fill, Layer>> {
    let begun = Fill::begin(layer, &index.extents, &index.frames)?;
    if let Ok(fill) = &begun {
        fill.layer().digest_file()?.write(index.digest());
    }
    Ok(begun)
}

impl<'a> Object<'a> {
    pub fn doing(self) -> String {
        match self {
            Self::Stored(store, key) => format!("cannot read {}", store.url_of(key)),
            Self::Local(_, path) => format!("cannot read {}", path.display()),
        }
    }

    /// The index that lies at `place`, and its hash.
    pub fn index(self, place: Range<u64>) -> Result<(Index, blake3::Hash)> {
        self.whole(place.clone())
            .and_then(|bytes| Index::decode(&bytes, place.start))
            .context(|| self.doing())
    }

    /// Reads some frames with one request, and shows `arrived` each with its blocks, once their hash has matched.
    pub fn stream(
        self,
        index: &Index,
        mut frames: Range<usize>,
        (stored, decoder): &mut Buffers,
        mut arrived: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let doing = || self.doing();
        self.retry_damaged(|| {
            let mut body = self.read(index.place_of(frames.clone())).context(doing)?;
            for frame in frames.clone() {
                let length = self::index(index.stored_bytes(frame));
                stored.resize(stored.len().max(length), 0);
                body.fill(&mut stored[..length]).context(doing)?;
                arrived(
                    frame,
                    decoder
                        .decode(index, frame, &stored[..length])
                        .context(doing)?,
                )?;
                frames.start = frame + 1;
            }
            Ok(())
        })
    }

    fn whole(self, place: Range<u64>) -> Result<Vec<u8>> {
        let (mut body, mut bytes, length) = (
            self.read(place.clone())?,
            Vec::new(),
            index(place.end - place.start),
        );
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(filled + INDEX_STEP_BYTES), 0);
            body.fill(&mut bytes[filled..])?;
        }
        Ok(bytes)
    }

    fn read(self, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match self {
            Self::Stored(store, key) => store.read(key, range),
            Self::Local(file, _) => Ok(Box::new(FileBody {
                file: file.try_clone()?,
                offset: range.start,
            })),
        }
    }

    fn retry_damaged<T>(self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for _ in 1..TRIES {
            match (attempt(), self) {
                (Err(error), Self::Stored(store, _)) if error.code == Code::Corrupt => {
                    store.distrust_mirror(&error)
                }
                (other, _) => return other,
            }
        }
        attempt()
    }
}

/// A layer to fill from a VHS.
pub struct Download<'a> {
    pub object: Object<'a>,
    pub index: Index,
    pub fill: Fill,
}

/// Fetches every frame that has not arrived yet, and returns their stored length.
pub fn download(downloads: &[Download<'_>], progress: &Progress) -> Result<u64> {
    let lacking = |download: &Download<'_>, frames| {
        download.fill.arrivals().missing(frames).map(Vec::from_iter)
    };
    let all = downloads.iter().map(|download| {
        Ok((
            &download.index,
            lacking(download, 0..download.index.frames.count())?,
        ))
    });
    in_ranges(
        &all.collect::<Result<Vec<_>>>()?,
        "downloading",
        progress,
        |buffers, at, frames| {
            let download @ Download {
                object,
                index,
                fill,
            } = &downloads[at];
            // The daemon may be filling the layer too.
            let lacking = lacking(download, frames)?;
            let Some((&first, &last)) = lacking.first().zip(lacking.last()) else {
                return Ok(());
            };
            fill.reserve(first..last + 1);
            object.stream(index, first..last + 1, buffers, |frame, blocks| {
                fill.publish(frame, blocks)?;
                progress.advance(index.stored_bytes(frame))
            })
        },
    )
}

/// Cuts the frames of several objects into ranges, and has many threads `fetch` those, each with its object's
/// position. Returns the frames' stored length.
pub fn in_ranges(
    objects: &[(&Index, Vec<usize>)],
    stage: &str,
    progress: &Progress,
    fetch: impl Fn(&mut Buffers, usize, Range<usize>) -> Result<()> + Sync,
) -> Result<u64> {
    let total = objects
        .iter()
        .flat_map(|(index, frames)| frames.iter().map(|&frame| index.stored_bytes(frame)))
        .sum();
    let largest_frame = objects
        .iter()
        .map(|(index, _)| index.frames.frame_bytes())
        .max()
        .unwrap_or(1);
    let streams = streams().min(BUFFER_BYTES / (2 * largest_frame));
    // Ranges shrink as the work runs out: long ones spare round trips, and short ones end together.
    let (mut ranges, mut left) = (Vec::<(usize, Range<usize>)>::new(), total);
    for (at, (index, frames)) in objects.iter().enumerate() {
        let mut room = 0;
        for &frame in frames {
            match ranges.last_mut() {
                Some((_, range)) if room > 0 && range.end == frame => range.end += 1,
                _ => {
                    ranges.push((at, frame..frame + 1));
                    room = u64::clamp(left / streams as u64, LEAST_RANGE_BYTES, MOST_RANGE_BYTES);
                }
            }
            (room, left) = (
                room.saturating_sub(index.stored_bytes(frame)),
                left - index.stored_bytes(frame),
            );
        }
    }
    progress.stage(stage, total);
    parallel::map(streams, &ranges, |buffers, (at, frames)| {
        fetch(buffers, *at, frames.clone())
    })
    .map(|_| total)
}
