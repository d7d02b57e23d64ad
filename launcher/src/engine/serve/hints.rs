//! Keeps what a VM has read as a snapshot's hints, which the next restore fetches first.

use snapblk_cache::layer::hints::{Hints, RecordPart};
use snapblk_snapshotter::jobs::BackgroundJob;

use crate::engine::background;
use crate::engine::host::Host;

/// Fewer extents than this cannot be a boot, and fetching them early would save nothing.
const MIN_EXTENTS: usize = 8;

pub fn is_worth_keeping(reads: &Hints) -> bool {
    reads.extents().len() >= MIN_EXTENTS
}

/// Makes `reads` the hints of a part of a snapshot, if they improve on those that this host has.
/// If the snapshot has been pushed, its store gets them too.
pub fn offer(host: &Host, reads: &Hints, record_part: RecordPart) {
    if !is_worth_keeping(reads) {
        return;
    }
    let known = Hints::load(host.root(), record_part).unwrap_or_default();
    if !reads.improve_on(&known) {
        return;
    }
    reads.save(host.root(), record_part);

    let RecordPart(snapshot, _) = record_part;
    let generations = host.catalog.generations(snapshot).unwrap_or_default();
    if !generations.is_empty() {
        background::add(host, BackgroundJob::ShareHints(snapshot));
    }
}
