//! Passes hints, which list the blocks that a VM reads first, on to a new snapshot.

use snapblk_cache::catalog::{Part, Record};
use snapblk_cache::layer::hints::{self, RecordPart};
use snapblk_cache::model::id::RecordId;

use super::host::Host;

/// Gives a new snapshot the hints of the disk that it was taken of, or else those of its parent.
///
/// A resume reads other blocks than a boot, so a snapshot that has a VM takes hints only from a
/// parent that has one too.
pub fn inherit(host: &Host, snapshot: &Record, disk: RecordId) {
    if snapshot.vm.is_none() {
        let donors = [disk].into_iter().chain(snapshot.parent);
        hints::inherit(host.root(), snapshot.id, donors);
        return;
    }

    let donor = snapshot.parent.filter(|&parent| has_vm(host, parent));
    for part in [Part::Disk, Part::Memory] {
        hints::inherit(host.root(), RecordPart(snapshot.id, part), donor);
    }
}

fn has_vm(host: &Host, id: RecordId) -> bool {
    let record = host.catalog.reload(id);
    record.is_ok_and(|record| record.vm.is_some())
}
