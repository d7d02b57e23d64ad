//! Seals what a disk holds, so that it can be pushed.

use std::time::Duration;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Kind, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::merge::WANTED_LAYERS;
use snapblk_cache::model::persistence::Persistence;

use crate::engine::host::Host;
use crate::engine::{layers, merge, stack};

/// What a disk held at one instant. Its layers cannot be evicted until this is dropped.
///
/// The snapshot has no name and is not in the catalog, and its layers stay in the disk's stack. So
/// a push that fails or is killed leaves nothing to clean up or to remember.
pub struct CapturedDisk {
    pub snapshot: Record,
    _layers: Vec<Layer>,
}

pub fn capture(
    host: &Host,
    disk: &Entry,
    persistence: Option<&Persistence>,
) -> Result<CapturedDisk> {
    let _editing = Lock::edit(host.root(), disk.record.id)?;
    let mut record = host.catalog.reload(disk.record.id)?;
    let changed_bytes = stack::seal_changes(host, &mut record)?;

    // A sandbox gains a layer each time that it runs, and its server may never live long enough to
    // merge them.
    if changed_bytes > 0 && record.fixed_layers().len() > WANTED_LAYERS {
        let merged = merge::shorten_now(host, &mut record);
        if merged.is_err() {
            // The push can do without the merge, but that may have changed the record before it
            // failed.
            record = host.catalog.reload(record.id)?;
        }
    }

    let snapshot = snapshot_of(&record, persistence);
    let layers = layers::lock(host, &snapshot)?;
    Ok(CapturedDisk {
        snapshot,
        _layers: layers,
    })
}

/// A new record for all that lies below a disk's overlay.
fn snapshot_of(disk: &Record, persistence: Option<&Persistence>) -> Record {
    let layers = disk.fixed_layers().to_vec();
    let mut snapshot = Record::new(Kind::Snapshot, disk.size_bytes, disk.parent, layers);
    snapshot.details = disk.details.clone();
    snapshot.vm = disk.current_vm().cloned();

    let ttl = match persistence {
        Some(persistence) => persistence.policy.ttl_ms.map(Duration::from_millis),
        None => disk.ttl(),
    };
    snapshot.set_ttl(ttl);
    snapshot
}
