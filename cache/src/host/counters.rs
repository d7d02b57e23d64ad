//! Totals that every process of a root adds to.
//!
//! The file has a little-endian `u64` for each [`Counter`], in order. It is never synced, so a
//! power cut may set the totals back.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::Serialize;

use crate::host::medium;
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
    /// Disks for which some of the snapshot had to be fetched.
    pub misses: u64,
    /// The data of those disks' snapshots that was on this host.
    pub hit_bytes: u64,
    /// The data of those disks' snapshots that was not on this host.
    pub miss_bytes: u64,
    /// The space that eviction has freed.
    pub evicted_bytes: u64,
    /// The frames and indexes that came from a store or a mirror.
    pub downloaded_bytes: u64,
    /// The part of `downloaded_bytes` that came from a mirror.
    pub mirror_bytes: u64,
    /// The layers that went to a store.
    pub uploaded_bytes: u64,
}

impl Counter {
    /// Adds `amount` to this total.
    pub fn add(self, root: &Root, amount: u64) {
        if amount > 0 {
            // No command should fail over a statistic, as on a full disk.
            let _ = self.try_add(root, amount);
        }
    }

    fn try_add(self, root: &Root, amount: u64) -> io::Result<()> {
        let file = medium::open_or_create(&root.counters())?;
        file.lock()?;
        let total = self.read(&file).wrapping_add(amount);
        file.write_all_at(&total.to_le_bytes(), self.offset())
    }

    /// A total that lies past the end of the file has never been added to, and is 0.
    fn read(self, file: &File) -> u64 {
        let mut bytes = [0; size_of::<u64>()];
        match file.read_exact_at(&mut bytes, self.offset()) {
            Ok(()) => u64::from_le_bytes(bytes),
            Err(_) => 0,
        }
    }

    fn offset(self) -> u64 {
        self as u64 * size_of::<u64>() as u64
    }
}

impl Totals {
    /// The share of hits, if there were any hits or misses.
    pub fn hit_rate(&self) -> Option<f64> {
        let lookups = self.hits + self.misses;
        if lookups == 0 {
            return None;
        }
        Some(self.hits as f64 / lookups as f64)
    }

    /// Reads the totals of a root. One that cannot be read is 0.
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
