//! `files`: lists, reads and compares the files of snapshots, without a VM.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

use snapblk_cache::Result;
use snapblk_cache::catalog::Entry;
use snapblk_cache::model::name::Reference;
use snapblk_snapshotter::jobs::{self, ChangedFile, FileInfo};

use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::{background, snapshotter};

#[derive(Debug)]
pub struct FileRead {
    pub snapshot: Entry,
    /// It is `None` if the output's reader went before the file's end.
    pub size_bytes: Option<u64>,
}

#[derive(Debug)]
pub struct Compared {
    pub from: Entry,
    pub to: Entry,
}

/// Visits each entry of a folder, and returns the snapshot.
pub fn list(
    host: &Host,
    snapshot: &Reference,
    path: OsString,
    visit: impl FnMut(FileInfo) -> Result<()>,
) -> Result<Entry> {
    with_snapshot(host, snapshot, |snapshot| {
        let job = jobs::ListFiles {
            snapshot: snapshot.clone(),
            path,
        };
        snapshotter::run_streaming(host, job, visit)?;
        Ok(snapshot)
    })
}

pub fn read(
    host: &Host,
    snapshot: &Reference,
    path: OsString,
    output: BorrowedFd<'_>,
) -> Result<FileRead> {
    with_snapshot(host, snapshot, |snapshot| {
        let job = jobs::ReadFile {
            snapshot: snapshot.clone(),
            path,
        };
        let size_bytes = snapshotter::run_with_stream(host, job, Some(output))?;
        Ok(FileRead {
            snapshot,
            size_bytes,
        })
    })
}

/// Visits each path at which two snapshots differ.
pub fn diff(
    host: &Host,
    from: &Reference,
    to: &Reference,
    visit: impl FnMut(ChangedFile) -> Result<()>,
) -> Result<Compared> {
    with_snapshots(host, from, to, |from, to| {
        let job = jobs::DiffFiles {
            old: from.clone(),
            new: to.clone(),
        };
        snapshotter::run_streaming(host, job, visit)?;
        Ok(Compared { from, to })
    })
}

/// Finds a snapshot here or in the store without fetching its data, and keeps its layers while `read` runs.
pub(super) fn with_snapshot<T>(
    host: &Host,
    snapshot: &Reference,
    read: impl FnOnce(Entry) -> Result<T>,
) -> Result<T> {
    let base = Base::find(host, snapshot)?;
    let result = read(base.entry.clone());
    drop(base);
    background::release_holds(host);
    result
}

/// Like [`with_snapshot`], for two.
pub(super) fn with_snapshots<T>(
    host: &Host,
    from: &Reference,
    to: &Reference,
    read: impl FnOnce(Entry, Entry) -> Result<T>,
) -> Result<T> {
    // The later one usually has all the layers of the earlier one, which then needs no hold of its own.
    with_snapshot(host, to, |to| {
        let from = Base::find(host, from)?;
        read(from.entry.clone(), to)
    })
}
