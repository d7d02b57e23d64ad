//! Gets a stack ready to be served, without waiting for the data that only a store has.

use std::fs::File;

use snapblk_cache::catalog::{Entry, Kind, Limits, Record};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Restored};

use super::host::Host;
use super::{layers, snapshotter};

/// A snapshot that a disk can be put on. Until this is dropped, nothing evicts the snapshot's
/// layers or drops the holds that keep them in the store.
pub struct Base {
    pub entry: Entry,
    /// The last number that its name has used in the store, or zero if the store was not asked.
    pub last_generation: u64,
    /// The limits that it has in the store, if the store was asked and a persistent disk has pushed it.
    pub limits: Option<Limits>,
    /// How much of it was on this host before the restore began.
    residency: Residency,
    layers: Vec<Layer>,
    /// The locks that the snapshotter has taken, on the holds and on the folders of the layers.
    locks: Vec<File>,
}

/// What a store has under the name of a persistent disk.
#[derive(Default)]
pub struct StoredName {
    /// Its newest generation, if it has any.
    pub base: Option<Base>,
    /// The last number that it has used.
    pub last_generation: u64,
    /// The length of its lease, if it has one.
    pub lease: Option<Length>,
}

impl Base {
    /// Finds a snapshot on this host, or else in the store.
    pub fn find(host: &Host, reference: &Reference) -> Result<Self> {
        // If the snapshot turns out to be gone, the reference may now mean another one.
        while let Some(entry) = host.find(reference)? {
            if let Some(base) = Self::from_host(host, entry)? {
                return Ok(base);
            }
        }
        Self::from_store(host, reference)
    }

    /// Returns `None` if the snapshot has been removed, here or from the store.
    fn from_host(host: &Host, entry: Entry) -> Result<Option<Self>> {
        let entry = entry.require_kind(Kind::Snapshot)?;
        let layers = layers::lock(host, &entry.record)?;
        // It may have been removed before we had those locks.
        if host.catalog.record(entry.record.id)?.is_none() {
            return Ok(None);
        }
        let residency = Residency::of_record(&host.catalog, &entry.record)?;

        let is_all_sealed = layers.iter().all(|layer| layer.state() == State::Sealed);
        let locks = if is_all_sealed {
            Vec::new()
        } else {
            match resume_restore(host, &entry.record) {
                Ok(locks) => locks,
                Err(error) => {
                    let is_gone = error.code == Code::NotFound
                        && host.catalog.record(entry.record.id)?.is_none();
                    if is_gone {
                        return Ok(None);
                    }
                    return Err(error).context(|| format!("cannot get \"{entry}\""));
                }
            }
        };

        Ok(Some(Self {
            entry,
            last_generation: 0,
            limits: None,
            residency,
            layers,
            locks,
        }))
    }

    fn from_store(host: &Host, reference: &Reference) -> Result<Self> {
        let job = jobs::Restore {
            reference: reference.clone(),
        };
        let (restored, locks) = snapshotter::run_locking(host, job)
            .context(|| format!("cannot get \"{reference}\" from the store"))?;
        Self::of_restored(host, restored, locks)
    }

    /// Finds the newest generation of a new persistent disk's name.
    pub fn find_newest(host: &Host, name: &Name) -> Result<StoredName> {
        let job = jobs::RestoreNewest { name: name.clone() };
        let (newest, locks) = snapshotter::run_locking(host, job)
            .context(|| format!("cannot get \"{name}@latest\" from the store"))?;
        let base = match newest.restored {
            Some(restored) => Some(Self::of_restored(host, restored, locks)?),
            None => None,
        };
        Ok(StoredName {
            base,
            last_generation: newest.last_generation,
            lease: newest.lease,
        })
    }

    fn of_restored(host: &Host, restored: Restored, locks: Vec<File>) -> Result<Self> {
        let layers = layers::lock(host, &restored.entry.record)?;
        Ok(Self {
            entry: restored.entry,
            last_generation: restored.last_generation,
            limits: restored.limits,
            residency: Residency {
                resident_bytes: restored.resident_bytes,
                missing_bytes: restored.missing_bytes,
            },
            layers,
            locks,
        })
    }

    /// Lets go of its layers, once a server has opened those that it needs. It keeps its holds.
    pub fn unlock_layers(&mut self) {
        self.layers.clear();
        let is_of_layer = |lock: &File| lock.metadata().is_ok_and(|file| file.is_dir());
        self.locks.retain(|lock| !is_of_layer(lock));
    }

    /// Lets go of its layers and its holds.
    pub fn into_entry(self) -> Entry {
        self.entry
    }

    /// Adds a disk that was put on this snapshot to the cache's counters.
    pub fn count_hit_or_miss(&self, host: &Host) {
        if self.residency.missing_bytes == 0 {
            Counter::Hits.add(host.root(), 1);
        } else {
            Counter::Misses.add(host.root(), 1);
        }
        Counter::HitBytes.add(host.root(), self.residency.resident_bytes);
        Counter::MissBytes.add(host.root(), self.residency.missing_bytes);
    }
}

/// Makes sure that a server can open each of a record's layers, and that a hold keeps those which
/// still have data only in the store.
///
/// The caller has made the catalog require the layers, or has a [`Base`] of them.
pub fn make_servable(host: &Host, record: &Record) -> Result<()> {
    if !are_all_servable(host, record)? {
        resume_restore(host, record)?;
    }
    Ok(())
}

fn are_all_servable(host: &Host, record: &Record) -> Result<bool> {
    let layers = layers::lock(host, record)?;
    for layer in &layers {
        if !is_servable(host, layer)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_servable(host: &Host, layer: &Layer) -> Result<bool> {
    match layer.state() {
        State::Open => Ok(true),
        State::Sealed => Ok(layer.contents_if_begun().is_ok()),
        State::Incomplete => {
            let is_being_filled = matches!(layer.contents_if_begun(), Ok(Some(_)));
            if !is_being_filled {
                return Ok(false);
            }
            let holds = host.catalog.holds()?;
            Ok(holds.iter().any(|hold| hold.protects(layer.id())))
        }
    }
}

/// Reads a record again, and keeps the layers that it has now from eviction.
pub fn lock_current(host: &Host, entry: Entry) -> Result<(Entry, Vec<Layer>)> {
    let id = entry.record.id;
    // A disk's overlay gets a new ID whenever a server starts.
    let _editing = match entry.record.kind {
        Kind::Disk => Some(Lock::edit(host.root(), id)?),
        Kind::Snapshot => None,
    };
    let record = host.catalog.reload(id)?;
    let layers = layers::lock(host, &record)?;
    Ok((Entry { record, ..entry }, layers))
}

/// Writes the holds and fetches the indexes that a record's layers lack. Returns the holds' locks.
fn resume_restore(host: &Host, record: &Record) -> Result<Vec<File>> {
    let job = jobs::Resume {
        record: record.clone(),
    };
    let ((), locks) = snapshotter::run_locking(host, job)?;
    Ok(locks)
}
