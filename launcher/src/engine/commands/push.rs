//! `push`: uploads a snapshot or a disk, and publishes it as a generation in the store.

use snapblk_backend::owner::control::OwnerConnection;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::process;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Pushed};

use crate::engine::host::Host;
use crate::engine::persist::report;
pub use crate::engine::persist::{PushOptions as Options, PushResult};
use crate::engine::{lease, lookup, persist};

#[derive(Debug)]
pub struct AllPushed {
    pub pushes: Vec<Pushed>,
}

/// Pushes a record under the `requested` name, or else under its own.
pub fn push(
    host: &Host,
    reference: &Reference,
    requested: Option<Name>,
    options: Options,
) -> Result<PushResult> {
    try_push(host, reference, requested, options).context(|| format!("cannot push \"{reference}\""))
}

fn try_push(
    host: &Host,
    reference: &Reference,
    requested: Option<Name>,
    options: Options,
) -> Result<PushResult> {
    let entry = lookup::get_local(host, reference)?;
    if entry.record.kind == Kind::Disk {
        if requested.as_ref().is_none_or(|name| *name == entry.name) {
            lease::reclaim(host, std::slice::from_ref(&entry));
        }
        let result = persist::push(host, &entry, requested, options);
        persist::release_lease(host, &entry);
        return result;
    }
    if options.trim {
        return Err(Code::Usage.error("a snapshot never changes, so --trim is only for a disk; create a disk from it, and push that"));
    }

    let (name, succession) = persist::name_and_succession(&entry.name, requested);
    let job = jobs::Push::new(entry, name, succession);
    let pushed = report::note_failure(host.root(), None, persist::run_push(host, job))?;
    report::note_pushed(host.root(), None, &pushed.entry);
    Ok(PushResult {
        pushed,
        freeze: None,
    })
}

/// Pushes each persistent disk that owes a push and that nobody serves.
///
/// A failure does not stop the other pushes. The first failure is returned, and the rest are noted.
pub fn push_owed(host: &Host) -> Result<AllPushed> {
    let mut owing = Vec::new();
    for disk in host.catalog.disks()? {
        if persist::owes_push(host, &disk.record)? && !is_served(host, &disk)? {
            owing.push(disk);
        }
    }
    // Each lease that is watched takes a few descriptors.
    process::raise_open_file_limit();
    lease::reclaim(host, &owing);

    let mut pushes = Vec::new();
    let mut errors = Vec::new();
    for disk in owing {
        // The earlier pushes may have taken a long time.
        if !persist::owes_push(host, &disk.record)? || is_served(host, &disk)? {
            continue;
        }
        let result = persist::push_owed(host, &disk);
        persist::release_lease(host, &disk);
        match result.context(|| format!("cannot push \"{disk}\"")) {
            Ok(Some(pushed)) => pushes.push(pushed),
            Ok(None) => {}
            Err(error) => errors.push(error),
        }
    }

    let Some((first_error, other_errors)) = errors.split_first() else {
        return Ok(AllPushed { pushes });
    };
    for error in other_errors {
        host.note(error);
    }
    Err(first_error.clone())
}

fn is_served(host: &Host, disk: &Entry) -> Result<bool> {
    Ok(OwnerConnection::connect(host.root(), disk.record.id)?.is_some())
}
