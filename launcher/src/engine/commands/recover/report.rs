//! What `recover` has done, or in a dry run would do.

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::Adopted;

#[derive(Debug, Default)]
pub struct Recovered {
    /// Whether the catalog had to be made anew.
    pub rebuilt: bool,
    /// The folder to which the old catalog has then been moved.
    pub old_catalog: Option<String>,
    /// How many disks the catalog has in the end.
    pub disks: usize,
    /// How many snapshots the catalog has in the end.
    pub snapshots: usize,
    /// The records that the catalog lacked, and that the journal or the store had.
    pub restored: Vec<Entry>,
    /// New records, each for one layer that nothing else explains.
    pub salvaged: Vec<Entry>,
    /// The paths to which layers that cannot be used have been moved.
    pub set_aside: Vec<String>,
    pub uncertain: Vec<Uncertain>,
    /// What else could not be saved.
    pub warnings: Vec<String>,
    pub adopted: Option<Adopted>,
    pub dry_run: bool,
}

/// A record that may no longer hold what it held.
#[derive(Debug)]
pub struct Uncertain {
    pub name: Name,
    pub id: RecordId,
    pub reason: String,
}

impl Recovered {
    pub(super) fn add_uncertain(&mut self, entry: &Entry, reason: impl Into<String>) {
        self.uncertain.push(Uncertain {
            name: entry.name.clone(),
            id: entry.record.id,
            reason: reason.into(),
        });
    }

    pub(super) fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }
}
