//! Seals what a disk holds, so that it can be pushed.

use std::time::Duration;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::persistence::Policy;
use snapblk_snapshotter::jobs::Trimmed;

use crate::engine::freeze::{Freeze, Freezer, FrozenGuests};
use crate::engine::host::Host;
use crate::engine::{layers, merge, stack, trim};

/// What a disk held at one instant. Its layers cannot be evicted until this is dropped.
///
/// The snapshot has no name and is not in the catalog, and its layers stay in the disk's stack. So
/// a push that fails or is killed leaves nothing to clean up or to remember.
pub struct CapturedDisk {
    pub snapshot: Record,
    /// What the trim did, if one was asked for.
    pub trimmed: Option<Trimmed>,
    /// What came of freezing its guest, if one was asked.
    pub freeze: Option<Freeze>,
    _layers: Vec<Layer>,
}

pub fn capture(
    host: &Host,
    disk: &Entry,
    policy: Policy,
    freezer: Option<Freezer>,
) -> Result<CapturedDisk> {
    let _editing = Lock::edit(host.root(), disk.record.id)?;
    let mut record = host.catalog.reload(disk.record.id)?;
    if freezer.is_some() {
        // This may merge layers, which a frozen guest should not have to wait for.
        stack::prepare_to_swap(host, &mut record)?;
    }
    let guest = FrozenGuests::freeze(host, freezer, &[record.id]);
    let changed_bytes = stack::seal_changes(host, &mut record)?;
    let freeze = guest.thaw().remove(0);

    let mut trimmed = None;
    if policy.trim {
        trimmed = Some(trim::trim(host, &mut record)?);
    }

    if changed_bytes > 0 && merge::gains_by_compaction(host, record.id, policy)? {
        merge::attempt(host, &mut record, |disk| merge::compact(host, disk))?;
    }
    // A sandbox gains a layer each time that it runs, and its server may never live long enough to
    // merge them.
    if changed_bytes > 0 && merge::is_due(&record, 0) {
        merge::attempt(host, &mut record, |disk| merge::shorten_now(host, disk, 0))?;
    }

    let snapshot = snapshot_of(&record, policy);
    let layers = layers::lock(host, &snapshot)?;
    Ok(CapturedDisk {
        snapshot,
        trimmed,
        freeze,
        _layers: layers,
    })
}

/// Like [`capture`], for a disk that is pushed so often that no push may wait for a trim or a merge.
pub fn capture_quickly(host: &Host, disk: &Entry, policy: Policy) -> Result<CapturedDisk> {
    let _editing = Lock::edit(host.root(), disk.record.id)?;
    let mut record = host.catalog.reload(disk.record.id)?;
    stack::seal_for_upload(host, &mut record)?;

    let snapshot = snapshot_of(&record, policy);
    let layers = layers::lock(host, &snapshot)?;
    Ok(CapturedDisk {
        snapshot,
        trimmed: None,
        freeze: None,
        _layers: layers,
    })
}

/// A new record for all that lies below a disk's overlay.
fn snapshot_of(disk: &Record, policy: Policy) -> Record {
    let mut snapshot = disk.snapshot_of_fixed_layers();
    snapshot.details = disk.details.clone();
    snapshot.vm = disk.current_vm().cloned();

    snapshot.set_ttl(policy.ttl_ms.map(Duration::from_millis));
    snapshot
}
