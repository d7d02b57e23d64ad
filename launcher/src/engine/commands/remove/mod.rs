//! `rm`: removes names, unless any of them must stay, and then deletes the layers that only they needed.

mod names;
mod target;

use std::collections::BTreeMap;
use std::fs;

use snapblk_backend::owner::control;
use snapblk_cache::catalog::{Entry, Kind, Part};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::process;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::hints::RecordPart;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::persistence::PushState;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Selection};

use self::names::{Removal, Remover};
use self::target::Target;
use crate::engine::host::Host;
use crate::engine::{background, layers, location, snapshotter};

#[derive(Debug)]
pub struct Removed {
    pub removed: Vec<Entry>,
    pub freed_bytes: u64,
    /// The length of the blocks that only the removed names had, and that no store has.
    pub lost_bytes: u64,
    pub dry_run: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Whether to refuse if any block would be lost.
    pub if_pushed: bool,
    pub dry_run: bool,
}

/// Disks are locked in the order of their IDs, so that two commands never wait for each other.
type Disks = BTreeMap<RecordId, Entry>;

/// Removes generations from the store, and visits each. Only `gc --remote` frees their space.
pub fn remove_remote(
    host: &Host,
    selection: Selection,
    dry_run: bool,
    visit: impl FnMut(Entry) -> Result<()>,
) -> Result<jobs::Removed> {
    snapshotter::run_streaming(host, jobs::Remove { selection, dry_run }, visit)
}

/// Removes names from this host.
pub fn remove(host: &Host, selection: Selection, options: Options) -> Result<Removed> {
    remove_targets(host, &Target::all_of(host, selection)?, options)
}

fn remove_targets(host: &Host, targets: &[Target], options: Options) -> Result<Removed> {
    // This also fails if any of the names does not exist.
    let disks = find_disks(host, targets)?;
    if options.dry_run {
        return dry_run(host, targets, options.if_pushed);
    }

    let _locks = lock_disks(host, &disks)?;
    let owing_disks = check_disks(host, &disks)?;
    let removal = remove_names(host, targets, &disks, options.if_pushed)?;
    if removal.lost_bytes > 0 {
        for disk in owing_disks {
            host.warn(format_args!(
                "\"{disk}\" still owed a push, so its last writes are gone; --if-pushed prevents \
                 that"
            ));
        }
    }

    delete_run_files(host, &disks);
    let swept = sweep::sweep(host.root(), &host.catalog, &removal.freed_layers)?;
    delete_hints(host, &removal.entries)?;
    host.catalog.refill_reserve();
    background::release_holds(host);

    Ok(Removed {
        removed: removal.entries,
        freed_bytes: swept.bytes,
        lost_bytes: removal.lost_bytes,
        dry_run: false,
    })
}

fn remove_names(
    host: &Host,
    targets: &[Target],
    locked: &Disks,
    if_pushed: bool,
) -> Result<Removal> {
    let remover = Remover::new(host, if_pushed);
    let batches = Target::batches(targets);
    if if_pushed && batches.len() > 1 {
        // A refusal must come before the first batch has gone.
        remover.rehearse(targets)?;
    }

    let mut all = Removal::default();
    for batch in batches {
        if !all.entries.is_empty() {
            host.catalog.compact_journal_early();
        }
        let removed = host.catalog.edit_to_free(|edit| {
            let removal = remover.remove(edit, batch, &all)?;
            check_all_were_locked(&removal.entries, locked)?;
            Ok(removal)
        });
        match removed {
            Ok(removal) => all.add(removal),
            Err(error) if all.entries.is_empty() => return Err(error),
            Err(error) => {
                // The space may be what the next try needs.
                layers::delete_unused(host, &all.freed_layers);
                let count = all.entries.len();
                return Err(error.within(format!("stopped after removing {count} names")));
            }
        }
    }
    Ok(all)
}

fn dry_run(host: &Host, targets: &[Target], if_pushed: bool) -> Result<Removed> {
    let removal = Remover::new(host, if_pushed).rehearse(targets)?;
    Ok(Removed {
        freed_bytes: location::allocated_bytes(host, &removal.freed_layers),
        removed: removal.entries,
        lost_bytes: removal.lost_bytes,
        dry_run: true,
    })
}

fn find_disks(host: &Host, targets: &[Target]) -> Result<Disks> {
    let mut disks = Disks::new();
    for target in targets {
        let entry = target.get(host)?;
        if entry.record.kind == Kind::Disk {
            disks.insert(entry.record.id, entry);
        }
    }
    Ok(disks)
}

/// Takes each disk's edit lock and writer lock. Fails if any of the disks is being served.
fn lock_disks(host: &Host, disks: &Disks) -> Result<Vec<Lock>> {
    // There may be thousands of disks, and each lock is a descriptor.
    process::raise_open_file_limit();

    let mut locks = Vec::new();
    for (&id, disk) in disks {
        let edit_lock = Lock::edit(host.root(), id)?;
        locks.push(edit_lock);
        let writer_lock = control::lock_stopped(host.root(), id, "stop that first")
            .context(|| format!("cannot remove \"{disk}\""))?;
        locks.push(writer_lock);
    }
    Ok(locks)
}

/// Fails if a disk's record disagrees with its layers. Returns the disks that owe a push.
fn check_disks<'a>(host: &Host, disks: &'a Disks) -> Result<Vec<&'a Entry>> {
    let mut owing_disks = Vec::new();
    for (&id, disk) in disks {
        // A catalog that has lost a snapshot of the disk would let go of that snapshot's layers.
        let record = host.catalog.reload(id)?;
        host.catalog.check_overlay(&record)?;

        let persistence = host.catalog.persistence(id)?;
        if persistence.is_some_and(|persistence| persistence.state == PushState::Owed) {
            owing_disks.push(disk);
        }
    }
    Ok(owing_disks)
}

/// Another command may have given one of the names to a new disk since we took the locks.
fn check_all_were_locked(removed: &[Entry], locked: &Disks) -> Result<()> {
    for entry in removed {
        if entry.record.kind == Kind::Disk && !locked.contains_key(&entry.record.id) {
            return Err(Code::Busy.error(format!(
                "another command has just made a new \"{entry}\", so nothing was removed; try again"
            )));
        }
    }
    Ok(())
}

fn delete_run_files(host: &Host, disks: &Disks) {
    for &id in disks.keys() {
        for file in RunFile::ALL {
            // The file may not exist, and `gc` deletes any that stays.
            let _ = fs::remove_file(host.root().run_file(id, file));
        }
    }
}

/// Deletes the hints of each record that has lost its last name.
fn delete_hints(host: &Host, removed: &[Entry]) -> Result<()> {
    for entry in removed {
        let id = entry.record.id;
        if host.catalog.record(id)?.is_some() {
            continue;
        }
        for part in Part::ALL {
            // The file may not exist, and `gc` deletes any that stays.
            let _ = fs::remove_file(host.root().hints_of(RecordPart(id, part)));
        }
    }
    Ok(())
}
