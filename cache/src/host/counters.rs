//! Totals that every process of a root adds to. They are never synced, so a power cut may set them back.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::Serialize;

use crate::host::root::Root;

/// One total. Its number is its place in the file, so new ones go last.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is a field of `Totals`")]
pub enum Counter {
    Hits,
    Misses,
    HitBytes,
    MissBytes,
    EvictedBytes,
    DownloadedBytes,
    MirrorBytes,
    UploadedBytes,
}

/// What has happened in a root.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Totals {
    /// Disks that were created or reverted with all of their snapshot on this host.
    pub hits: u64,
    /// Those for which some of it had to be fetched.
    pub misses: u64,
    /// The data of those snapshots that was here.
    pub hit_bytes: u64,
    /// Their data that was not.
    pub miss_bytes: u64,
    /// The space that eviction has freed.
    pub evicted_bytes: u64,
    /// The frames and indexes that came from a store or a mirror.
    pub downloaded_bytes: u64,
    /// Those that came from a mirror.
    pub mirror_bytes: u64,
    /// The layers that went to a store.
    pub uploaded_bytes: u64,
}

impl Counter {
    /// Adds to it, if there is room.
    pub fn add(self, root: &Root, amount: u64) {
        let add = || {
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(root.counters())?;
            file.lock()?;
            file.write_all_at(
                &self.read(&file).wrapping_add(amount).to_le_bytes(),
                self as u64 * 8,
            )
        };
        let _: Option<io::Result<()>> = (amount > 0).then(add);
    }

    fn read(self, file: &File) -> u64 {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, self as u64 * 8)
            .map_or(0, |()| u64::from_le_bytes(bytes))
    }
}

impl Totals {
    /// The share of hits, if there were any hits or misses.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.hits + self.misses > 0).then(|| self.hits as f64 / (self.hits + self.misses) as f64)
    }

    /// As they are now.
    pub fn read(root: &Root) -> Self {
        let file = File::open(root.counters()).ok();
        let total = |counter: Counter| file.as_ref().map_or(0, |file| counter.read(file));
        Self {
            hits: total(Counter::Hits),
            misses: total(Counter::Misses),
            hit_bytes: total(Counter::HitBytes),
            miss_bytes: total(Counter::MissBytes),
            evicted_bytes: total(Counter::EvictedBytes),
            downloaded_bytes: total(Counter::DownloadedBytes),
            mirror_bytes: total(Counter::MirrorBytes),
            uploaded_bytes: total(Counter::UploadedBytes),
        }
    }
}
