//! What a push is asked to do, and what it reports.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, Limits};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;

use crate::transfer::trim::Trimmed;

/// Publishes a snapshot as a generation of a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Push {
    /// The snapshot.
    pub snapshot: Entry,
    /// Its name in the store.
    pub name: Name,
    /// Which generations it may follow.
    pub succession: Succession,
    /// The persistent disk whose contents the snapshot is, if the snapshot has no name of its own.
    pub writer: Option<RecordId>,
    /// How many generations of the name to leave, if not all.
    pub keep: Option<u64>,
    /// The limits to publish. Without any, a generation takes those of the one before it.
    #[serde(default)]
    pub limits: Option<Limits>,
    /// Whether the limits call for a new generation, even if the newest has the same contents.
    #[serde(default)]
    pub are_limits_new: bool,
    /// Whether the disk counts as diverged if another has resumed the name since it did.
    #[serde(default)]
    pub yields_to_resume: bool,
    /// Only a server of the first release leaves this out. It obeys no lease, and so may not push a leased name.
    #[serde(default)]
    pub knows_leases: bool,
}

impl Push {
    /// The push of a snapshot that has a name of its own, and removes no generation.
    pub fn new(snapshot: Entry, name: Name, succession: Succession) -> Self {
        Self {
            snapshot,
            name,
            succession,
            writer: None,
            keep: None,
            limits: None,
            are_limits_new: false,
            yields_to_resume: false,
            knows_leases: true,
        }
    }

    /// The persistent disk, if it is being pushed under its own name.
    pub(super) fn own_disk(&self) -> Option<RecordId> {
        let is_own_name = matches!(self.succession, Succession::After(_));
        self.writer.filter(|_| is_own_name)
    }
}

/// Which generations of a name a push may follow. It may always follow one that its own disk has pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Succession {
    /// None: the name must be free.
    First,
    /// Any.
    Next,
    /// Those up to this number. If the name has a later one, the disk has diverged.
    After(u64),
    /// None, not even its own: the disk has diverged already. The push succeeds only if the name has these contents.
    Diverged,
}

/// The result of a push.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    /// The generation.
    #[serde(flatten)]
    pub entry: Entry,
    /// The store's URL.
    pub store: String,
    /// How many layers the store lacked.
    pub uploaded_layers: usize,
    /// The length of their objects.
    pub uploaded_bytes: u64,
    /// If the command has trimmed a disk for this push, what that did.
    #[serde(default)]
    pub trim: Option<Trimmed>,
}
