//! `export`: writes one part of a snapshot to a file.

use std::ffi::OsString;
use std::os::fd::AsFd;

use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Copied, Format};

use super::endpoint::Endpoint;
use crate::engine::host::Host;
use crate::engine::privileged::NewFile;
use crate::engine::restore::Base;
use crate::engine::{background, snapshotter, transfer};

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
    let base = Base::find(host, snapshot)?;
    let job = job_for(base.entry.clone())?;
    let exported = snapshotter::run_with_stream(host, job, target.stream);

    drop(base);
    background::release_holds(host);
    exported
}

/// Like [`export`], to a file that a helper has begun. `name` is its path, for messages.
pub fn export_to(
    host: &Host,
    snapshot: &Reference,
    part: Part,
    file: NewFile,
    name: OsString,
    format: Format,
) -> Result<Copied> {
    let target = Endpoint {
        name: name.clone(),
        stream: Some(file.as_fd()),
    };
    let copied = export(host, snapshot, part, target, format)?;
    file.finish()
        .context(|| format!("cannot write {}", name.display()))?;
    Ok(copied)
}
