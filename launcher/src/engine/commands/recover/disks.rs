//! Finds and repairs the disks whose records disagree with their overlays.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::persistence::{Event, PushState};

use super::recovery::Recovery;
use crate::engine::host::Host;
use crate::engine::layers;

pub fn check_all(recovery: &mut Recovery) -> Result<()> {
    for disk in recovery.host.catalog.disks()? {
        let id = disk.record.id;
        let _editing = Lock::edit(recovery.host.root(), id)?;
        let Some(record) = recovery.host.catalog.record(id)? else {
            // It was removed while we waited for the lock.
            continue;
        };

        let disk = Entry { record, ..disk };
        match control::reach(recovery.host.root(), id)? {
            Access::Served(_) => check_served(recovery, &disk),
            Access::Stopped(_writer_lock) => check_stopped(recovery, &disk)?,
        }
    }
    Ok(())
}

/// A disk that is being served cannot be repaired, so this only reports.
fn check_served(recovery: &mut Recovery, disk: &Entry) {
    let host = &recovery.host;
    let served_mark = host.root().run_file(disk.record.id, RunFile::ServedMark);
    if host.catalog.check_overlay(&disk.record).is_err() {
        recovery.report.add_uncertain(
            disk,
            "its server writes an overlay that its record does not have; stop the server, and run \
             \"snapblk recover\" again",
        );
    } else if !served_mark.exists() {
        recovery.report.add_uncertain(
            disk,
            "its server is of the first release, which keeps no journal; restart the server",
        );
    }
}

fn check_stopped(recovery: &mut Recovery, disk: &Entry) -> Result<()> {
    let mut record = disk.record.clone();
    let Some(&top) = record.layers.last() else {
        return Ok(());
    };

    match layer::state(recovery.host.root(), top) {
        State::Open => {
            if !recovery.report.dry_run {
                owe_push_if_written(&recovery.host, &record)?;
            }
            return Ok(());
        }
        State::Sealed => recovery.report.add_uncertain(
            disk,
            "it has gone back to a snapshot whose record was lost; look under \"recovered/\" for \
             later writes",
        ),
        State::Incomplete => {
            if recovery.host.root().layer(top).exists() {
                recovery.set_aside(top)?;
            }
            record.layers.pop();
            recovery.report.add_uncertain(
                disk,
                "its overlay is missing, so it has gone back to its last known snapshot; look \
                 under \"recovered/\" for later writes",
            );
        }
    }

    if recovery.report.dry_run {
        return Ok(());
    }
    layers::with_new_overlay(&recovery.host, &mut record, |edit, record| {
        edit.update(record)?;
        edit.apply(record.id, Event::MayChange)
    })
}

/// A persistent disk that owes no push is never pushed, and may expire. So if the catalog has
/// forgotten that the disk was written, the disk must owe one again.
fn owe_push_if_written(host: &Host, disk: &Record) -> Result<()> {
    let Some(persistence) = host.catalog.persistence(disk.id)? else {
        return Ok(());
    };
    if persistence.state == PushState::Owed {
        return Ok(());
    }

    let overlay = Layer::open(host.root(), disk.overlay())?;
    let is_empty = overlay
        .extents()
        .is_ok_and(|extents| extents.all().is_empty());
    if is_empty {
        return Ok(());
    }
    host.catalog
        .edit(|edit| edit.apply(disk.id, Event::MayChange))
}
