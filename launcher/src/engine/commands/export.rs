//! `export`: writes one part of a snapshot, or its files, to a file.

use std::ffi::OsString;
use std::os::fd::AsFd;

use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Copied, FilesFormat, Format};

use super::endpoint::Endpoint;
use super::files::{with_snapshot, with_snapshots};
use crate::engine::host::Host;
use crate::engine::privileged::NewFile;
use crate::engine::{snapshotter, transfer};

pub fn export(
    host: &Host,
    snapshot: &Reference,
    part: Part,
    target: Endpoint<'_>,
    format: Format,
) -> Result<Copied> {
    let job_for = |snapshot: Entry| -> Result<jobs::Export> {
        Ok(jobs::Export {
            part: transfer::part_of(&snapshot, part)?,
            snapshot,
            target: target.name,
            format,
        })
    };

    if part == Part::Disk {
        let job = job_for(transfer::find_or_pull(host, snapshot)?)?;
        return snapshotter::run_with_stream(host, job, target.stream);
    }

    if format == Format::Vhs {
        return Err(Code::Usage
            .error("a .vhs only holds a disk; leave --format out to export this part raw"));
    }
    // A pull would fetch the other parts too, so the snapshot is restored lazily instead.
    with_snapshot(host, snapshot, |snapshot| {
        snapshotter::run_with_stream(host, job_for(snapshot)?, target.stream)
    })
}

/// Writes a snapshot's files. With `since`, it writes what has changed since that snapshot.
pub fn export_files(
    host: &Host,
    snapshot: &Reference,
    since: Option<&Reference>,
    target: Endpoint<'_>,
    format: FilesFormat,
) -> Result<Copied> {
    let write = |since: Option<Entry>, snapshot: Entry| {
        let job = jobs::ExportFiles {
            snapshot,
            since,
            target: target.name,
            format,
        };
        snapshotter::run_with_stream(host, job, target.stream)
    };
    match since {
        Some(since) => with_snapshots(host, since, snapshot, |since, snapshot| {
            write(Some(since), snapshot)
        }),
        None => with_snapshot(host, snapshot, |snapshot| write(None, snapshot)),
    }
}

/// Has `export` write to a file that a helper has begun. `name` is its path, for messages.
pub fn to_new_file(
    file: NewFile,
    name: OsString,
    export: impl FnOnce(Endpoint<'_>) -> Result<Copied>,
) -> Result<Copied> {
    let target = Endpoint {
        name: name.clone(),
        stream: Some(file.as_fd()),
    };
    let copied = export(target)?;
    file.finish()
        .context(|| format!("cannot write {}", name.display()))?;
    Ok(copied)
}
