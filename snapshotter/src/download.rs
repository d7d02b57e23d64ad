//! Streams ranges of VHS objects through decompressors, straight into their layers.
//!
//! Each thread reads one range at a time, and checks and writes each frame as it arrives. While it
//! does, the socket's buffer takes the next ones.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use snapblk_cache::block::index;
use snapblk_cache::layer::Fill;
use snapblk_cache::{Code, Context, Result};

use crate::parallel;
use crate::process::Progress;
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

/// A VHS.
#[derive(Clone, Copy)]
pub enum Object<'a> {
    Stored(&'a dyn Store, &'a str),
    Local(&'a File, &'a Path),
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
        let read = || {
            let (mut body, mut bytes, length) =
                (self.read(place.clone())?, Vec::new(), index(place.end - place.start));
            while bytes.len() < length {
                let filled = bytes.len();
                bytes.resize(length.min(filled + INDEX_STEP_BYTES), 0);
                body.fill(&mut bytes[filled..])?;
            }
            Index::decode(&bytes, place.start)
        };
        retry_damaged(read).context(|| self.doing())
    }

    fn read(self, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match self {
            Self::Stored(store, key) => store.read(key, range),
            Self::Local(file, _) => Ok(Box::new(FileBody { file: file.try_clone()?, offset: range.start })),
        }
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
    let lacking = |download: &Download<'_>| -> Vec<usize> {
        (0..download.index.frame_count())
            .filter(|&frame| !download.fill.has(&download.index.blocks_of(frame)))
            .collect()
    };
    let lacking: Vec<_> = downloads.iter().map(|download| (download, lacking(download))).collect();
    let total: u64 = lacking
        .iter()
        .flat_map(|(download, frames)| frames.iter().map(|&frame| download.stored_bytes(frame)))
        .sum();
    let largest_frame = downloads.iter().map(|download| download.index.frame_bytes()).max().unwrap_or(1);
    let streams =
        (parallel::cpus().max(2) * STREAMS_PER_CPU).min(MAX_STREAMS).min(BUFFER_BYTES / (2 * largest_frame));

    // Ranges shrink as the work runs out: long ones spare round trips, and short ones end together.
    let (mut ranges, mut left) = (Vec::<(&Download<'_>, Range<usize>)>::new(), total);
    for (download, frames) in &lacking {
        let mut room = 0;
        for &frame in frames {
            match ranges.last_mut() {
                Some((_, range)) if room > 0 && range.end == frame => range.end += 1,
                _ => {
                    ranges.push((download, frame..frame + 1));
                    room = (left / streams as u64).clamp(LEAST_RANGE_BYTES, MOST_RANGE_BYTES);
                }
            }
            (room, left) =
                (room.saturating_sub(download.stored_bytes(frame)), left - download.stored_bytes(frame));
        }
    }
    progress.stage("downloading", total);
    parallel::map(streams, &ranges, |buffers, (download, frames)| {
        let mut frames = frames.clone();
        retry_damaged(|| download.stream(&mut frames, buffers, progress))
    })?;
    for Download { fill, index, .. } in downloads {
        fill.layer().digest_file()?.write(index.digest());
    }
    Ok(total)
}

impl Download<'_> {
    fn stored_bytes(&self, frame: usize) -> u64 {
        let place = self.index.place_of(frame..frame + 1);
        place.end - place.start
    }

    /// Moves the start of `frames` on as each is published.
    fn stream(
        &self,
        frames: &mut Range<usize>,
        (stored, decoder): &mut (Vec<u8>, Decoder),
        progress: &Progress,
    ) -> Result<()> {
        let doing = || self.object.doing();
        self.fill.reserve(frames.clone().flat_map(|frame| self.index.blocks_of(frame)));
        let mut body = self.object.read(self.index.place_of(frames.clone())).context(doing)?;
        for frame in frames.clone() {
            let length = index(self.stored_bytes(frame));
            stored.resize(stored.len().max(length), 0);
            body.fill(&mut stored[..length]).context(doing)?;
            let blocks = decoder.decode(&self.index, frame, &stored[..length]).context(doing)?;
            self.fill.publish(&self.index.blocks_of(frame), blocks)?;
            frames.start = frame + 1;
            progress.advance(length as u64)?;
        }
        Ok(())
    }
}

fn retry_damaged<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if error.code == Code::Corrupt => {}
            other => return other,
        }
    }
    attempt()
}
