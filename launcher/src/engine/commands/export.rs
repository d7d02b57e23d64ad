//! `export`: writes one part of a snapshot to a file.

use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{self, Copied, Format};

use super::endpoint::Endpoint;
use crate::engine::host::Host;
use crate::engine::restore::Base;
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
    let base = Base::find(host, snapshot)?;
    let job = job_for(base.entry.clone())?;
    let exported = snapshotter::run_with_stream(host, job, target.stream);

    drop(base);
    snapshotter::release_holds_later(host);
    exported
}
