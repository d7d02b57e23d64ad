//! What a command asks of the snapshotter, and what it hears back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, Layered, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::id::{HoldId, LayerId, RecordId};
use snapblk_cache::model::name::{Name, Reference};

/// The one message to a snapshotter. The caller's input or output may come with it, as a descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The root.
    pub root: Root,
    /// The store: `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// The mirror that was asked for.
    pub mirror: Option<String>,
    /// What to do.
    pub job: Job,
}

/// One piece of work, and the type of its result.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the command line's arguments")]
pub enum Job {
    /// Gives [`Copied`].
    Import {
        source: OsString,
        name: Name,
        size_bytes: Option<u64>,
        format: Option<Format>,
        marks: Marks,
    },
    /// Gives [`Copied`].
    Export {
        snapshot: Entry,
        part: Layered,
        target: OsString,
        format: Format,
    },
    /// Gives [`Pushed`].
    Push(Publication),
    /// Gives [`Pulled`].
    Pull { reference: Reference },
    /// Makes a snapshot in the store ready to be served lazily. Gives [`Restored`], with locks to keep.
    Restore { reference: Reference },
    /// The same for a disk or a snapshot that this host knows. Gives only the locks.
    Resume { record: Record },
    /// Gives [`NameStatus`].
    Standing { name: Name },
    /// Fetches those of the layers that are incomplete or damaged here. Gives nothing.
    Mend { layers: Vec<LayerId> },
    /// Gives [`Verified`].
    Verify { entry: Entry },
    /// Gives [`Verified`], of a snapshot in the store.
    VerifyRemote { reference: Reference },
    /// Gives the store's generations, as an [`Inventory`].
    List { prefix: String },
    /// Gives the generations that went from the store, as a list of [`Entry`].
    Remove { selection: Selection, dry_run: bool },
    /// Gives [`Collected`].
    Collect {
        grace: Duration,
        drop_holds: Vec<HoldId>,
        dry_run: bool,
    },
    /// Evicts until at most so much is left. Gives [`snapblk_cache::space::evict::Evicted`].
    Prune { max_bytes: u64 },
    /// Evicts until the cache fits its budget. Gives nothing.
    MakeRoom,
    /// Gives [`Adopted`].
    Adopt { dry_run: bool },
    /// Gives [`Probed`].
    Probe,
    /// Work that nobody waits for.
    Chore(Chore),
}

/// Work that goes on after its command has ended. If it fails, a later command makes up for it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Chore {
    /// Hashes a new layer.
    Hash(LayerId),
    /// Copies memory that has several layers into one plain file.
    CopyMemory(Layered),
    /// Offers a store this host's hints for a snapshot.
    ShareHints(RecordId),
    /// Drops the holds that nothing here needs any more, and sees that the stores have the others.
    ReleaseHolds,
}

/// What the user gives a new record, beside its name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Marks {
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How long it is to live.
    pub ttl: Option<Duration>,
}

impl Marks {
    /// Adds them to a new record.
    pub fn apply(&self, record: &mut Record) {
        record.details.labels.extend(self.labels.clone());
        record.set_ttl(self.ttl.or(record.ttl()));
    }
}

/// What to push, and as what.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publication {
    /// The snapshot.
    pub snapshot: Entry,
    /// Its name in the store.
    pub name: Name,
    /// Which generations it may follow.
    pub succession: Succession,
    /// The disk whose contents it is, if it has no name of its own.
    pub writer: Option<RecordId>,
    /// How many generations to leave, if not all.
    pub keep: Option<u64>,
}

/// Which generations of a name a push may follow. It may always follow its own writer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Succession {
    /// None.
    First,
    /// Any.
    Next,
    /// Those up to this number. Past it, the disk has diverged.
    After(u64),
}

/// What `rm` is to remove.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Selection {
    /// These.
    References(Vec<Reference>),
    /// Every name that starts with one of these.
    Prefixes(Vec<String>),
}

/// How a file holds a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// Byte for byte.
    Raw,
    /// As one compressed layer.
    Vhs,
}

/// From the snapshotter.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A stage has begun. Its total is in bytes, and zero where it is not known.
    Stage(String, u64),
    /// How many bytes of the stage are done.
    Progress(u64),
    /// The last event.
    Done(snapblk_cache::Result<serde_json::Value>),
}

/// The result of an import or an export.
#[derive(Debug, Serialize, Deserialize)]
pub struct Copied {
    /// The snapshot.
    #[serde(flatten)]
    pub entry: Entry,
    /// The length of its blocks that are not zero.
    pub data_bytes: u64,
}

/// The result of a push.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    /// The generation.
    #[serde(flatten)]
    pub entry: Entry,
    /// The store.
    pub store: String,
    /// How many layers the store lacked.
    pub uploaded_layers: usize,
    /// The length of their objects.
    pub uploaded_bytes: u64,
}

/// The result of a pull.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pulled {
    /// The generation.
    #[serde(flatten)]
    pub entry: Entry,
    /// The store.
    pub store: String,
    /// How many layers this host lacked.
    pub downloaded_layers: usize,
    /// The length of the indexes and frames that were fetched.
    pub downloaded_bytes: u64,
}

/// The result of a verification that found no damage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Verified {
    /// The disk or the snapshot.
    #[serde(flatten)]
    pub entry: Entry,
    /// Its layers, bottom first.
    pub stack: Vec<VerifiedLayer>,
}

/// One layer of a verification.
#[derive(Debug, Serialize, Deserialize)]
pub struct VerifiedLayer {
    /// The layer.
    pub id: LayerId,
    /// How far it could be checked.
    pub verdict: Verdict,
}

/// How far a layer could be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Every block matches the layer's hash.
    Matches,
    /// Every block can be read. The layer had no hash, and now has one.
    Hashed,
    /// It is still being written, so only its maps were checked.
    Overlay,
    /// It is in a store, and not on this host.
    NotCached,
}

/// A snapshot that is ready to be served.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restored {
    /// The generation.
    pub entry: Entry,
    /// The last number that its name is known to have used.
    pub last_generation: u64,
    /// Its data that this host had already.
    pub resident_bytes: u64,
    /// Its other data.
    pub missing_bytes: u64,
}

/// Where a name stands in the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct NameStatus {
    /// Its newest generation, if it has any.
    pub newest: Option<Entry>,
    /// The last number that it has used, or 0.
    pub last_generation: u64,
}

/// Generations in the store.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// Those that this release can read.
    pub stored: Vec<StoredGeneration>,
    /// The others, each as `NAME@N`.
    pub unsupported: Vec<String>,
}

/// A generation in the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredGeneration {
    /// The generation.
    pub entry: Entry,
    /// The length of each layer's data.
    pub data_bytes: Vec<u64>,
}

/// The result of collecting a store's garbage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collected {
    /// The store.
    pub store: String,
    /// The generations that were removed because their time was up.
    pub expired: Vec<Entry>,
    /// How many objects of layers were deleted.
    pub deleted_layers: usize,
    /// Their length.
    pub freed_bytes: u64,
    /// How many are unused, and wait for the grace period to pass.
    pub waiting_layers: usize,
    /// Their length.
    pub waiting_bytes: u64,
    /// How many abandoned uploads were deleted.
    pub aborted_uploads: usize,
    /// The holds that it respected.
    pub holds: Vec<HoldReport>,
    /// The names whose newest generation has expired before an older one.
    pub turned_back: Vec<TurnedBack>,
    /// The keys in snapblk's folders that it did not write, and has left alone.
    pub foreign: Vec<String>,
    /// Whether all this was only worked out.
    pub dry_run: bool,
}

/// A name for which `NAME@latest` now means an older generation than it did.
#[derive(Debug, Serialize, Deserialize)]
pub struct TurnedBack {
    /// The name.
    pub name: Name,
    /// The one that has expired.
    pub from_generation: u64,
    /// The newest that is left.
    pub to_generation: u64,
}

/// What a store that was adopted has of the generations that this host knew at its URL.
#[derive(Debug, Serialize, Deserialize)]
pub struct Adopted {
    /// The store.
    pub store: String,
    /// Whether its ID is another than this host knew.
    pub replaced: bool,
    /// Those that it has.
    pub verified: Vec<Entry>,
    /// The others, whose snapshots now count as unpushed.
    pub unpushed: Vec<Entry>,
}

/// A hold in the store.
#[derive(Debug, Serialize, Deserialize)]
pub struct HoldReport {
    /// Its ID.
    pub id: HoldId,
    /// The host that wrote it.
    pub host: String,
    /// The root there.
    pub root: String,
    /// When, in RFC 3339.
    pub created: String,
    /// The layers that it keeps.
    pub layers: Vec<LayerId>,
}

/// What a store that can be read does with writes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Probed {
    /// It takes them.
    Writable {
        /// Whether it refuses to create an object that exists.
        honours_conditions: bool,
        /// Whether the settings let us push to it even if it does not.
        may_overwrite: bool,
        /// Whether it lists keys in order.
        sorts_lists: bool,
    },
    /// It refuses them all, in these words.
    ReadOnly(String),
}
