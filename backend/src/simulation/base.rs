//! The disk's base as a layer from a store: its frames are evicted and fetched again, by the code that ships.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use snapblk_cache::catalog::{Origin, StoreAddress, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Digest, EvictionLock, Fill, Layer};
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::frames::Frames;
use snapblk_cache::model::id::LayerId;

use super::promises::{BASE_STAMP, SECTORS, SECTORS_PER_BLOCK, SPAN, stamped};
use super::storage::{self, Crash, Process, Step, tolerate};

/// The base leaves the first and the last block of the span as holes.
pub const BASE_SECTORS: Range<usize> = SECTORS_PER_BLOCK..SECTORS - SECTORS_PER_BLOCK;
/// Each of its blocks is a frame.
pub const FRAMES: usize = SPAN.end.0 as usize - SPAN.start.0 as usize - 2;

#[derive(Clone)]
pub struct Base {
    root: Root,
    pub id: LayerId,
    extents: Extents,
}

impl Base {
    pub fn new(root: &Root) -> Self {
        let mut extents = Extents::default();
        extents.push(
            Extent::new(SPAN.start + 1, SPAN.blocks() - 2),
            Content::Data,
        );
        Self {
            root: root.clone(),
            id: LayerId::random(),
            extents,
        }
    }

    /// Makes the layer whole and sealed, whatever it was before.
    pub fn reset(&self) {
        // It has no folder at first.
        let _ = fs::remove_dir_all(self.root.layer(self.id));
        let layer = Layer::open(&self.root, self.id).unwrap();
        let data = layer.create_data(SPAN.end).unwrap();
        let bytes = stamped(BASE_SECTORS, BASE_STAMP);
        data.write_all_at(&bytes, (SPAN.start + 1).offset())
            .unwrap();
        layer.seal_new(&data, &self.extents).unwrap();

        // Only the size of its frames is read from this.
        layer.digest_file().unwrap().write(Digest {
            frame_blocks: 1,
            hash: [0; _].into(),
        });
    }

    /// Tells a keeper that a store has the layer.
    pub fn origin(&self) -> Origin {
        Origin {
            store: StoreAddress::default(),
            object: StoredLayer {
                id: self.id,
                key: "base".into(),
                data_bytes: self.extents.bytes(Content::Data),
                index_offset: 0,
                index_bytes: 0,
                index_hash: String::new(),
            },
        }
    }

    /// Returns whether the frames were evicted.
    pub fn evict(&self, frames: &[usize]) -> Result<bool, Crash> {
        let evicted = run_beside_server(|| {
            let Some(lock) = EvictionLock::try_take(Layer::open(&self.root, self.id)?)? else {
                return Ok(false);
            };
            lock.evict(frames)?;
            Ok(true)
        })?;
        Ok(evicted == Some(true))
    }

    /// Does what the fill daemon does for those of these frames that are missing, and then syncs if asked to.
    pub fn fetch(&self, frames: &[usize], syncs: bool) -> Step {
        run_beside_server(|| {
            let Some(mut fill) = self.begin_fill()? else {
                return Ok(());
            };
            fill.allow_frame_eviction()?;
            for frame in fill.arrivals().missing(0..FRAMES)? {
                if frames.contains(&frame) {
                    let first = BASE_SECTORS.start + frame * SECTORS_PER_BLOCK;
                    let block = stamped(first..first + SECTORS_PER_BLOCK, BASE_STAMP);
                    fill.publish(frame, &block)?;
                }
            }
            if syncs { fill.finish() } else { Ok(()) }
        })?;
        Ok(())
    }

    /// Begins the fill again if a power cut has voided it, as `serve` does before it opens a disk.
    pub fn begin_fill(&self) -> snapblk_cache::Result<Option<Fill>> {
        let frames = Frames::new(&self.extents, Some(1));
        Fill::begin(Layer::open(&self.root, self.id)?, &self.extents, &frames)
    }
}

/// Returns `None` if a fault has made it fail.
fn run_beside_server<T>(
    act: impl FnOnce() -> snapblk_cache::Result<T>,
) -> Result<Option<T>, Crash> {
    let outcome = storage::run(Process::Daemon, act);
    // A failed sync that its process has had no time to act on is lost, and no promise covers that.
    if storage::with(|storage| storage.has_unlatched_failure) {
        return Err(Crash::PowerCut);
    }
    Ok(tolerate(outcome?))
}
