//! Getting a stack ready to be served, without waiting for the data that only a store has.

use std::fs::File;

use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{self, Restored};

use super::{persist, snapshotter};
use crate::engine::host::Host;

/// A snapshot that a disk can be put on. Until this is dropped, nothing evicts its layers or drops its holds.
pub struct Base {
    pub entry: Entry,
    /// The last number that its name is known to have used in the store.
    pub last_generation: u64,
    /// Before the restore began.
    residency: Residency,
    _layers: Vec<Layer>,
    _locks: Vec<File>,
}

impl Base {
    /// A snapshot on this host, or else in the store.
    pub fn find(host: &Host, reference: &Reference) -> Result<Self> {
        while let Some(entry) = host.find(reference)? {
            let entry = entry.expect(Kind::Snapshot)?;
            let layers = lock(host, &entry.record)?;
            let residency = Residency::of_stack(&host.catalog, &entry.record.all_layers())?;
            let is_whole = layers.iter().all(|layer| layer.state() == State::Sealed);
            match if is_whole {
                Ok(Vec::new())
            } else {
                resume(host, &entry.record)
            } {
                // It has left the store, and with that this host, so the reference may now mean another.
                Err(error)
                    if error.code == Code::NotFound
                        && host.catalog.record(entry.record.id)?.is_none() => {}
                locks => {
                    let (_locks, last_generation) =
                        (locks.context(|| format!("cannot get \"{entry}\""))?, 0);
                    return Ok(Self {
                        entry,
                        last_generation,
                        residency,
                        _layers: layers,
                        _locks,
                    });
                }
            }
        }
        let (restored, _locks) = snapshotter::run_locking(
            host,
            jobs::Restore {
                reference: reference.clone(),
            },
        )
        .context(|| format!("cannot get \"{reference}\" from the store"))?;
        let Restored {
            entry,
            last_generation,
            resident_bytes,
            missing_bytes,
        } = restored;
        let (residency, _layers) = (
            Residency {
                resident_bytes,
                missing_bytes,
            },
            lock(host, &entry.record)?,
        );
        Ok(Self {
            entry,
            last_generation,
            residency,
            _layers,
            _locks,
        })
    }

    /// Counts a disk that was put on it as a hit or a miss.
    pub fn count(&self, host: &Host) {
        let Residency {
            resident_bytes,
            missing_bytes,
        } = self.residency;
        if missing_bytes == 0 {
            Counter::Hits
        } else {
            Counter::Misses
        }
        .add(host.root(), 1);
        Counter::HitBytes.add(host.root(), resident_bytes);
        Counter::MissBytes.add(host.root(), missing_bytes);
    }
}

/// A disk or a snapshot that must be on this host. Only `NAME@latest` asks the store, and fetches nothing.
pub fn get_here(host: &Host, reference: &Reference) -> Result<Entry> {
    host.catalog.get(&settle(host, reference)?, &host.store)
}

/// The generation that `NAME@latest` is now, for a command that works on this host alone. Any other reference stays.
pub fn settle(host: &Host, reference: &Reference) -> Result<Reference> {
    let Reference::Latest(name) = reference else {
        return Ok(reference.clone());
    };
    let newest = persist::standing(host, name)?.newest;
    let newest = newest
        .ok_or_else(|| Code::NotFound.error(format!("no snapshot \"{name}\" in {}", host.store)))?;
    let settled = newest.reference();
    match host
        .find(&settled)?
        .filter(|here| here.record.id == newest.record.id)
    {
        Some(_) => Ok(settled),
        None => Err(Code::NotFound.error(format!(
            "the newest is \"{settled}\", which is not on this host; \"snapblk pull\" gets it"
        ))),
    }
}

/// Sees to it that a keeper can open each layer, and that a hold keeps those which are still in the store.
///
/// The caller has made the catalog require the layers, or has a [`Base`] of them.
pub fn make_servable(host: &Host, record: &Record) -> Result<()> {
    let is_ready = |layer: &Layer| match (layer.state(), layer.begun()) {
        (State::Open, _) | (State::Sealed, Ok(_)) => Ok(true),
        (_, Ok(Some(_))) => Ok(host
            .catalog
            .holds()?
            .iter()
            .any(|hold| hold.protects(layer.id()))),
        _ => Result::Ok(false),
    };
    let ready = lock(host, record)?
        .iter()
        .map(is_ready)
        .collect::<Result<Vec<_>>>()?;
    if ready.contains(&false) {
        resume(host, record).map(drop)
    } else {
        Ok(())
    }
}

/// Keeps a record's layers from eviction, and puts them last in line for it.
pub fn lock(host: &Host, record: &Record) -> Result<Vec<Layer>> {
    record
        .all_layers()
        .iter()
        .map(|&id| Layer::open(host.root(), id).inspect(Layer::touch))
        .collect()
}

/// Like [`lock`], for the record as it is now. A disk's overlay changes whenever a server starts.
pub fn lock_current(host: &Host, entry: Entry) -> Result<(Entry, Vec<Layer>)> {
    let id = entry.record.id;
    let _editing = (entry.record.kind == Kind::Disk)
        .then(|| Lock::edit(host.root(), id))
        .transpose()?;
    let record = host.catalog.reload(id)?;
    let layers = lock(host, &record)?;
    Ok((Entry { record, ..entry }, layers))
}

fn resume(host: &Host, record: &Record) -> Result<Vec<File>> {
    snapshotter::run_locking(
        host,
        jobs::Resume {
            record: record.clone(),
        },
    )
    .map(|((), locks)| locks)
}
