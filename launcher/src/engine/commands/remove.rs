//! `rm`: removes names, all or none, and then the layers that only they needed.

use std::collections::{BTreeMap, BTreeSet};

use snapblk_backend::owner::control;
use snapblk_cache::catalog::{Edit, Entry, Kind, Part};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::hints::Subject;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Standing;
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Selection};

use crate::engine::host::Host;
use crate::engine::{restore, snapshotter};

#[derive(Debug)]
pub struct Removed {
    pub removed: Vec<Entry>,
    pub freed_bytes: u64,
    /// The length of the blocks that only the removed names had, and no store has.
    pub lost_bytes: u64,
    pub dry_run: bool,
}

/// How careful to be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caution {
    /// Refuse to lose any block.
    pub if_pushed: bool,
    pub dry_run: bool,
}

/// What goes with some names.
struct Loss {
    removed: Vec<Entry>,
    freed_layers: Vec<LayerId>,
    lost_bytes: u64,
}

/// A store's space is freed by `gc --remote`, not here.
pub fn from_store(host: &Host, selection: Selection, dry_run: bool) -> Result<Removed> {
    let removed = snapshotter::run(host, jobs::Remove { selection, dry_run })?;
    Ok(Removed {
        removed,
        freed_bytes: 0,
        lost_bytes: 0,
        dry_run,
    })
}

pub fn from_host(host: &Host, selection: Selection, caution: Caution) -> Result<Removed> {
    let mut references = Vec::new();
    match selection {
        Selection::References(given) => {
            for reference in &given {
                references.push(restore::settle(host, reference)?);
            }
            // The second time, it could mean another store's.
            let mut seen = BTreeSet::new();
            references.retain(|reference| seen.insert(reference.to_string()));
        }
        Selection::Prefixes(prefixes) => {
            for prefix in &prefixes {
                references.extend(host.catalog.list(prefix)?.iter().map(Entry::reference));
            }
        }
    }
    remove_here(host, &references, caution)
}

pub fn remove_here(host: &Host, references: &[Reference], caution: Caution) -> Result<Removed> {
    let Caution { if_pushed, dry_run } = caution;
    let root = host.root();
    // In the order of their IDs, so that two commands never wait for each other.
    let mut disks = BTreeMap::new();
    for reference in references {
        let entry = host.catalog.get(reference, &host.store)?;
        if entry.record.kind == Kind::Disk {
            disks.insert(entry.record.id, entry);
        }
    }
    if dry_run {
        let Loss {
            removed,
            freed_layers,
            lost_bytes,
        } = host
            .catalog
            .rehearse(|edit| remove_names(host, edit, references, if_pushed))?;
        let freed_bytes = freed_layers
            .iter()
            .map(|&id| layer::allocated_bytes(root, id))
            .sum();
        return Ok(Removed {
            removed,
            freed_bytes,
            lost_bytes,
            dry_run,
        });
    }
    // Each disk takes two locks.
    snapblk_cache::host::process::allow_all_descriptors();
    let mut locks = Vec::new();
    for (&id, disk) in &disks {
        locks.push(Lock::edit(root, id)?);
        locks.push(
            control::lock_stopped(root, id, "stop that first")
                .context(|| format!("cannot remove \"{disk}\""))?,
        );
    }
    let mut owed = Vec::new();
    for (&id, disk) in &disks {
        // A catalog that has lost a snapshot of the disk would let go of that snapshot's layers.
        host.catalog.check_overlay(&host.catalog.reload(id)?)?;
        let is_owed = host
            .catalog
            .persistence(id)?
            .is_some_and(|known| known.state == Standing::Owed);
        owed.extend(is_owed.then_some(disk));
    }
    let Loss {
        removed,
        freed_layers,
        lost_bytes,
    } = host.catalog.edit_to_free(|edit| {
        let loss = remove_names(host, edit, references, if_pushed)?;
        let is_unlocked = |entry: &&Entry| {
            entry.record.kind == Kind::Disk && !disks.contains_key(&entry.record.id)
        };
        match loss.removed.iter().find(is_unlocked) {
            Some(new) => {
                Err(Code::Busy.error(format!("\"{new}\" was replaced meanwhile; try again")))
            }
            None => Ok(loss),
        }
    })?;
    for disk in owed.iter().filter(|_| lost_bytes > 0) {
        host.warn(format_args!(
            "\"{disk}\" still owed a push, so its last writes are gone; --if-pushed refuses that"
        ));
    }
    for (&id, file) in disks
        .keys()
        .flat_map(|id| RunFile::ALL.map(|file| (id, file)))
    {
        let _ = std::fs::remove_file(root.run_file(id, file));
    }
    let swept = sweep::sweep(root, &host.catalog, &freed_layers)?;
    for id in removed.iter().map(|entry| entry.record.id) {
        if host.catalog.record(id)?.is_none() {
            Part::ALL
                .iter()
                .for_each(|&part| _ = std::fs::remove_file(root.hints_of(Subject(id, part))));
        }
    }
    host.catalog.restock();
    snapshotter::release_holds_later(host);
    Ok(Removed {
        removed,
        freed_bytes: swept.bytes,
        lost_bytes,
        dry_run,
    })
}

fn remove_names(
    host: &Host,
    edit: &Edit<'_>,
    references: &[Reference],
    if_pushed: bool,
) -> Result<Loss> {
    // The catalog forgets where a layer is stored when it lets go of the layer, so this is asked first.
    let unstored = unstored_layers(host, references)?;
    let mut removed = Vec::new();
    for reference in references {
        // Every name was there a moment ago, so one that is gone was given twice.
        if host.catalog.find(reference, &host.store)?.is_some() {
            removed.extend(edit.remove(reference, &host.store)?);
        }
    }
    let mut loss = Loss {
        removed: Vec::new(),
        freed_layers: Vec::new(),
        lost_bytes: 0,
    };
    let mut seen = BTreeSet::new();
    for entry in &removed {
        for id in entry.record.all_layers() {
            if !seen.insert(id) || host.catalog.is_referenced(id)? {
                continue;
            }
            let bytes = if unstored.contains(&id) {
                changed_bytes(host, id)
            } else {
                0
            };
            if if_pushed && bytes > 0 {
                let message = format!(
                    "\"{entry}\" has data that no store has; push it first, or leave --if-pushed out"
                );
                return Err(Code::Unpushed.error(message));
            }
            loss.freed_layers.push(id);
            loss.lost_bytes += bytes;
        }
    }
    Ok(Loss { removed, ..loss })
}

/// The layers that no store has, of all that the references can mean.
fn unstored_layers(host: &Host, references: &[Reference]) -> Result<BTreeSet<LayerId>> {
    let mut layers = BTreeSet::new();
    for reference in references {
        let Some(first) = host.catalog.find(reference, &host.store)? else {
            continue;
        };
        layers.extend(first.record.all_layers());
        if matches!(reference, Reference::Name(_)) && first.generation.is_some() {
            let alike = host.catalog.list(first.name.as_str())?.into_iter();
            layers.extend(
                alike
                    .filter(|entry| entry.name == first.name)
                    .flat_map(|entry| entry.record.all_layers()),
            );
        }
    }
    let mut unstored = BTreeSet::new();
    for id in layers {
        if Safety::of(&host.catalog, id)?.stored == Stored::Nowhere {
            unstored.insert(id);
        }
    }
    Ok(unstored)
}

/// The length of the blocks that a layer writes or zeroes. One that cannot be read counts with the space it takes.
fn changed_bytes(host: &Host, id: LayerId) -> u64 {
    if layer::state(host.root(), id) == State::Incomplete {
        return layer::allocated_bytes(host.root(), id);
    }
    match Layer::open(host.root(), id).and_then(|layer| layer.extents()) {
        Ok(extents) => extents.changed_bytes(),
        Err(_) => layer::allocated_bytes(host.root(), id),
    }
}
