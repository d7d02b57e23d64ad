//! Streams ranges of VHS objects through decompressors, straight into their layers.
//!
//! Each thread reads one range at a time, and checks and writes each frame as it arrives. While it does that, the
//! socket's buffer takes in the next frames.

mod object;
mod ranges;

use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::layer::stack::FrameSets;
use snapblk_cache::layer::{Fill, Layer};

pub use self::object::{Buffers, Object, index_of};
pub use self::ranges::{WantedFrames, in_ranges, streams};
use crate::progress::Progress;
use crate::vhs::Index;

/// A layer to fill from a VHS.
pub struct Download<'a> {
    pub object: Object<'a>,
    pub index: Index,
    pub fill: Fill,
}

impl Download<'_> {
    /// Those of `frames` that have not arrived.
    fn missing(&self, frames: Range<usize>) -> Result<Vec<usize>> {
        Ok(self.fill.arrivals().missing(frames)?.collect())
    }

    /// Fetches a range of frames with one request, and writes them to the layer.
    fn fetch(
        &self,
        frames: Range<usize>,
        buffers: &mut Buffers,
        progress: &Progress,
    ) -> Result<()> {
        // The daemon may be filling the layer too, so some of them may have arrived since the range was planned.
        let missing = self.missing(frames)?;
        let (Some(&first), Some(&last)) = (missing.first(), missing.last()) else {
            return Ok(());
        };
        let frames = first..last + 1;

        self.fill.reserve(frames.clone());
        self.object
            .stream(&self.index, frames, buffers, |frame, blocks| {
                self.fill.publish(frame, blocks)?;
                progress.advance(self.index.stored_bytes(frame))
            })
    }
}

/// Starts to fill a layer from the object that has this index. Returns `None` if it is sealed
/// already.
pub fn begin(layer: Layer, index: &Index) -> Result<Option<Fill>> {
    let begun = Fill::begin(layer, &index.extents, &index.frames)?;
    if let Some(fill) = &begun {
        fill.layer().digest_file()?.write(index.digest());
    }
    Ok(begun)
}

/// Fetches every frame that has not arrived yet, and returns their compressed length.
pub fn download(downloads: &[Download<'_>], progress: &Progress) -> Result<u64> {
    download_frames(downloads, &missing_frames(downloads)?, progress)
}

/// The frames that have not arrived.
pub fn missing_frames(downloads: &[Download<'_>]) -> Result<FrameSets> {
    let mut sets = FrameSets::new();
    for download in downloads {
        let missing = download.missing(0..download.index.frames.count())?;
        sets.insert(download.fill.layer().id(), missing.into_iter().collect());
    }
    Ok(sets)
}

/// Like [`download`], for only these frames.
pub fn download_frames(
    downloads: &[Download<'_>],
    frames: &FrameSets,
    progress: &Progress,
) -> Result<u64> {
    let mut wanted = Vec::new();
    for download in downloads {
        let of_layer = frames.get(&download.fill.layer().id());
        wanted.push(WantedFrames {
            index: &download.index,
            frames: of_layer.into_iter().flatten().copied().collect(),
        });
    }
    in_ranges(&wanted, "downloading", progress, |buffers, range| {
        downloads[range.object].fetch(range.frames.clone(), buffers, progress)
    })
}
