//! What a command asks of the snapshotter, and what it hears back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, Layered, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::id::{HoldId, LayerId, RecordId};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::evict::Evicted;

use crate::image::Format;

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

/// A job that a command waits for.
pub trait Request {
    /// What the job gives when it succeeds.
    type Output: Serialize + DeserializeOwned;

    /// Wraps it for sending.
    fn into_job(self) -> Job;
}

/// Any job, as it is sent. Servers of earlier releases start today's snapshotter, so the names on the wire are fixed.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant has a type of the same name")]
pub enum Job {
    Import(Import),
    Export(Export),
    Push(Push),
    Pull(Pull),
    Restore(Restore),
    Resume(Resume),
    #[serde(rename = "Standing")]
    LookUp(LookUp),
    #[serde(rename = "Mend")]
    FetchMissing(FetchMissing),
    Verify(Verify),
    VerifyRemote(VerifyRemote),
    List(List),
    Remove(Remove),
    Collect(Collect),
    Prune(Prune),
    MakeRoom,
    Adopt(Adopt),
    Probe,
    #[serde(rename = "Chore")]
    Background(BackgroundJob),
}

/// Makes a snapshot from a disk image, a folder, a tar or a container image.
#[derive(Debug, Serialize, Deserialize)]
pub struct Import {
    /// A path, or the name of an image.
    pub source: OsString,
    /// The new snapshot.
    pub name: Name,
    /// The size of the disk, if the user chose one.
    pub size_bytes: Option<u64>,
    /// The source's format, if the user named it.
    pub format: Option<Format>,
    /// The snapshot's labels and lifetime.
    #[serde(rename = "marks")]
    pub annotations: Annotations,
}

impl Request for Import {
    type Output = Copied;

    fn into_job(self) -> Job {
        Job::Import(self)
    }
}

/// Writes one part of a snapshot to a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Export {
    /// The snapshot.
    pub snapshot: Entry,
    /// Its disk, its memory or its VM state.
    pub part: Layered,
    /// The file.
    pub target: OsString,
    /// The file's format.
    pub format: Format,
}

impl Request for Export {
    type Output = Copied;

    fn into_job(self) -> Job {
        Job::Export(self)
    }
}

impl Request for Push {
    type Output = Pushed;

    fn into_job(self) -> Job {
        Job::Push(self)
    }
}

/// Downloads all of a generation.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pull {
    /// The generation.
    pub reference: Reference,
}

impl Request for Pull {
    type Output = Pulled;

    fn into_job(self) -> Job {
        Job::Pull(self)
    }
}

/// Makes a generation ready to be served lazily. Its result comes with locks to keep.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restore {
    /// The generation.
    pub reference: Reference,
}

impl Request for Restore {
    type Output = Restored;

    fn into_job(self) -> Job {
        Job::Restore(self)
    }
}

/// Makes a disk or a snapshot of this host ready to be served lazily. It gives only the locks to keep.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    /// The disk or the snapshot.
    pub record: Record,
}

impl Request for Resume {
    type Output = ();

    fn into_job(self) -> Job {
        Job::Resume(self)
    }
}

/// Finds the newest generation of a name.
#[derive(Debug, Serialize, Deserialize)]
pub struct LookUp {
    /// The name.
    pub name: Name,
}

impl Request for LookUp {
    type Output = NameStatus;

    fn into_job(self) -> Job {
        Job::LookUp(self)
    }
}

/// Downloads the layers that are incomplete or damaged on this host.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchMissing {
    /// The layers to check.
    pub layers: Vec<LayerId>,
}

impl Request for FetchMissing {
    type Output = ();

    fn into_job(self) -> Job {
        Job::FetchMissing(self)
    }
}

/// Checks this host's layers against their hashes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Verify {
    /// The disk or the snapshot.
    pub entry: Entry,
}

impl Request for Verify {
    type Output = Verified;

    fn into_job(self) -> Job {
        Job::Verify(self)
    }
}

/// Checks a generation's objects against their hashes.
#[derive(Debug, Serialize, Deserialize)]
pub struct VerifyRemote {
    /// The generation.
    pub reference: Reference,
}

impl Request for VerifyRemote {
    type Output = Verified;

    fn into_job(self) -> Job {
        Job::VerifyRemote(self)
    }
}

/// Lists the store's generations.
#[derive(Debug, Serialize, Deserialize)]
pub struct List {
    /// What their names start with.
    pub prefix: String,
}

impl Request for List {
    type Output = Inventory;

    fn into_job(self) -> Job {
        Job::List(self)
    }
}

/// Removes generations from the store, and gives those that went.
#[derive(Debug, Serialize, Deserialize)]
pub struct Remove {
    /// What to remove.
    pub selection: Selection,
    /// Whether to only report.
    pub dry_run: bool,
}

impl Request for Remove {
    type Output = Vec<Entry>;

    fn into_job(self) -> Job {
        Job::Remove(self)
    }
}

/// Collects the store's garbage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collect {
    /// How long an object must have been unused.
    pub grace: Duration,
    /// Holds of dead hosts, to delete first.
    pub drop_holds: Vec<HoldId>,
    /// Whether to only report.
    pub dry_run: bool,
}

impl Request for Collect {
    type Output = Collected;

    fn into_job(self) -> Job {
        Job::Collect(self)
    }
}

/// Evicts layers until the cache is no larger than a given size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Prune {
    /// That size.
    pub max_bytes: u64,
}

impl Request for Prune {
    type Output = Evicted;

    fn into_job(self) -> Job {
        Job::Prune(self)
    }
}

/// Evicts layers until the cache fits its budget.
#[derive(Debug)]
pub struct MakeRoom;

impl Request for MakeRoom {
    type Output = ();

    fn into_job(self) -> Job {
        Job::MakeRoom
    }
}

/// Accepts the store that is now at the store's URL.
#[derive(Debug, Serialize, Deserialize)]
pub struct Adopt {
    /// Whether to only report.
    pub dry_run: bool,
}

impl Request for Adopt {
    type Output = Adopted;

    fn into_job(self) -> Job {
        Job::Adopt(self)
    }
}

/// Tests what the store allows.
#[derive(Debug)]
pub struct Probe;

impl Request for Probe {
    type Output = Probed;

    fn into_job(self) -> Job {
        Job::Probe
    }
}

/// Work that goes on after its command has ended. If it fails, a later command makes up for it.
#[derive(Debug, Serialize, Deserialize)]
pub enum BackgroundJob {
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
pub struct Annotations {
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How long it is to live.
    pub ttl: Option<Duration>,
}

impl Annotations {
    /// Adds them to a new record.
    pub fn apply(&self, record: &mut Record) {
        record.details.labels.extend(self.labels.clone());
        record.set_ttl(self.ttl.or(record.ttl()));
    }
}

/// What to push, and as what.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Push {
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

/// From the snapshotter.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event<T> {
    /// A stage has begun. Its total is in bytes, and zero where it is not known.
    Stage(String, u64),
    /// How many bytes of the stage are done.
    Progress(u64),
    /// The last event.
    Done(snapblk_cache::Result<T>),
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
