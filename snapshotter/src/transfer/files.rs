//! `files`: reads the filesystems of snapshots, and fetches only the frames that this takes.

use std::cell::RefCell;
use std::io::{ErrorKind, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::layer::diff;
use snapblk_cache::{Code, Context, Result};

use super::device::FetchingDevice;
use super::fetch;
use super::work::Work;
use crate::image::ext4::FileType;
use crate::image::ext4::view::View;
use crate::image::files::compare::{self, Change, Compared, Outcome};
use crate::image::files::lookup::{self, FileInfo};

/// What one filesystem may take in memory.
const MAX_MEMORY_BYTES: usize = 2 << 30;

/// A path at which two snapshots differ.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedFile {
    /// The absolute path.
    pub path: Vec<u8>,
    /// How they differ.
    pub change: Change,
    /// What the second snapshot has there, or what the first had if it was deleted.
    pub file_type: FileType,
}

pub fn list(
    work: &mut Work<'_>,
    snapshot: &Entry,
    path: &[u8],
    send: impl FnMut(FileInfo) -> Result<()>,
) -> Result<()> {
    let files = with_view(work, snapshot, |view| lookup::list(view, path));
    files
        .context(|| cannot_read(snapshot))?
        .into_iter()
        .try_for_each(send)
}

/// Writes a file to the command's output. Returns its length, or `None` if the reader has gone before its end.
pub fn read(work: &mut Work<'_>, snapshot: &Entry, path: &[u8]) -> Result<Option<u64>> {
    let output = work.stream.take();
    let mut output =
        output.ok_or_else(|| Code::Failed.error("the order came without its output"))?;
    let mut has_reader = true;
    let write = |bytes: &[u8]| {
        let written = output.write_all(bytes);
        has_reader = !matches!(&written, Err(error) if error.kind() == ErrorKind::BrokenPipe);
        written.context(|| "cannot write standard output")
    };
    let size_bytes = with_view(work, snapshot, |view| lookup::read(view, path, write));
    if !has_reader {
        return Ok(None);
    }
    size_bytes.map(Some).context(|| cannot_read(snapshot))
}

pub fn diff(
    work: &mut Work<'_>,
    old: &Entry,
    new: &Entry,
    mut send: impl FnMut(ChangedFile) -> Result<()>,
) -> Result<()> {
    let compared = with_views(work, old, new, compare::compare)
        .context(|| format!("cannot compare the files of \"{old}\" and \"{new}\""))?;
    for Compared { file, outcome } in compared {
        if let Outcome::Changed(change) = outcome {
            send(ChangedFile {
                path: file.path,
                change,
                file_type: file.inode.file_type,
            })?;
        }
    }
    Ok(())
}

/// Opens a snapshot's filesystem for `read`.
pub fn with_view<T>(
    work: &mut Work<'_>,
    snapshot: &Entry,
    read: impl FnOnce(&mut View<'_>) -> Result<T>,
) -> Result<T> {
    let layers = &snapshot.record.layers;
    let stack = &fetch::open_stack(work, layers, Some(&[]))?;
    let work = &RefCell::new(work);
    let mut device = FetchingDevice {
        work,
        layers,
        stack,
    };
    read(&mut View::open(
        &mut device,
        snapshot.record.size_bytes,
        MAX_MEMORY_BYTES,
    )?)
}

/// Opens two snapshots' filesystems for `read`, which also gets the bytes in which their disks may differ.
pub fn with_views<T>(
    work: &mut Work<'_>,
    old: &Entry,
    new: &Entry,
    read: impl for<'a> FnOnce(&mut View<'a>, &mut View<'a>, &[Range<u64>]) -> Result<T>,
) -> Result<T> {
    let old_stack = fetch::open_stack(work, &old.record.layers, Some(&[]))?;
    let new_stack = fetch::open_stack(work, &new.record.layers, Some(&[]))?;
    let candidates = diff::candidates(&old_stack, &new_stack).into_iter();
    let differing = Vec::from_iter(candidates.map(|run| run.start.offset()..run.end.offset()));

    let work = &RefCell::new(work);
    let mut old_device = FetchingDevice {
        work,
        layers: &old.record.layers,
        stack: &old_stack,
    };
    let mut new_device = FetchingDevice {
        work,
        layers: &new.record.layers,
        stack: &new_stack,
    };
    let mut old_view = View::open(&mut old_device, old.record.size_bytes, MAX_MEMORY_BYTES)
        .context(|| format!("in \"{old}\""))?;
    let mut new_view = View::open(&mut new_device, new.record.size_bytes, MAX_MEMORY_BYTES)
        .context(|| format!("in \"{new}\""))?;
    read(&mut old_view, &mut new_view, &differing)
}

fn cannot_read(snapshot: &Entry) -> String {
    format!("cannot read the files of \"{snapshot}\"")
}
