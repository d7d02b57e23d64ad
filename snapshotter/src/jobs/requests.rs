//! The jobs that a command can ask for, each with the type of its result.

use std::ffi::OsString;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, NameFilter, Origin, PartContents, Record};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::evict::Evicted;
use snapblk_cache::space::usage::Usage;

use crate::image::Format;
use crate::image::files::lookup::FileInfo;
use crate::repository::gc::Collected;
use crate::repository::inventory::{StoredGeneration, Unreadable};
use crate::transfer::adopt::Adopted;
use crate::transfer::arrival::{Arrive, Arrived};
use crate::transfer::collect::Collect;
use crate::transfer::copied::Copied;
use crate::transfer::export_files::ExportFiles;
use crate::transfer::files::ChangedFile;
use crate::transfer::import::{Import, Imported};
use crate::transfer::lease::{DeclareLease, LeaseStatus, LookAtLease, ReleaseLease, TakeLease};
use crate::transfer::probe::Probed;
use crate::transfer::pull::Pulled;
use crate::transfer::push::streak::{FollowUp, StartStreak, Streak};
use crate::transfer::push::{Push, Pushed, UploadAhead};
use crate::transfer::query::NameStatus;
use crate::transfer::remove::{Removed, Selection};
use crate::transfer::restore::{NewestGeneration, Restored};
use crate::transfer::trim::TrimLayer;
use crate::transfer::verify::Verified;

/// A job that a command waits for.
pub trait Request {
    /// What the job gives when it succeeds.
    type Output: Serialize + DeserializeOwned;

    /// Wraps the request for sending.
    fn into_job(self) -> Job;
}

/// A job whose result has a list of any length. The list's items come one by one, before the rest of the result.
pub trait Streaming: Request {
    /// What the list has.
    type Item: Serialize + DeserializeOwned;
}

/// Any job, as it is sent. Servers of earlier releases start today's snapshotter, so the names on the wire are fixed.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant has a type of the same name")]
pub enum Job {
    Import(Import),
    Export(Export),
    ExportFiles(ExportFiles),
    ListFiles(ListFiles),
    ReadFile(ReadFile),
    DiffFiles(DiffFiles),
    Push(Push),
    StartStreak(StartStreak),
    FollowUp(Box<FollowUp>),
    UploadAhead(UploadAhead),
    Pull(Pull),
    Restore(Restore),
    RestoreNewest(RestoreNewest),
    Resume(Resume),
    #[serde(rename = "Standing")]
    LookUp(LookUp),
    #[serde(rename = "Mend")]
    FetchMissing(FetchMissing),
    FetchShown(FetchShown),
    FindLostFrames(FindLostFrames),
    FetchDiffering(FetchDiffering),
    Measure(Measure),
    Trim(Trim),
    Verify(Verify),
    VerifyRemote(VerifyRemote),
    List(List),
    Remove(Remove),
    Collect(Collect),
    Prune(Prune),
    MakeRoom,
    Adopt(Adopt),
    Probe,
    Arrive(Arrive),
    DeclareLease(DeclareLease),
    LookAtLease(LookAtLease),
    TakeLease(TakeLease),
    ReleaseLease(ReleaseLease),
    /// The process is to take further orders, one after another, and to keep its connections between them.
    Stay,
    /// The socket on which it listens comes with it.
    Heartbeat,
    /// Only servers of the first release send this. Later ones use the queue.
    #[serde(rename = "Chore")]
    Background(BackgroundJob),
    /// The runner's lock comes with it.
    RunQueue(Lane),
}

impl Request for Import {
    type Output = Imported;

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
    pub part: PartContents,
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

impl Request for ExportFiles {
    type Output = Copied;

    fn into_job(self) -> Job {
        Job::ExportFiles(self)
    }
}

/// Lists a folder of a snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListFiles {
    /// The snapshot.
    pub snapshot: Entry,
    /// The folder, or one file.
    pub path: OsString,
}

impl Request for ListFiles {
    type Output = ();

    fn into_job(self) -> Job {
        Job::ListFiles(self)
    }
}

impl Streaming for ListFiles {
    type Item = FileInfo;
}

/// Writes a file of a snapshot to the stream that comes with the job. It gives the file's length, unless the stream's
/// reader has gone.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadFile {
    /// The snapshot.
    pub snapshot: Entry,
    /// The file.
    pub path: OsString,
}

impl Request for ReadFile {
    type Output = Option<u64>;

    fn into_job(self) -> Job {
        Job::ReadFile(self)
    }
}

/// Finds the paths at which two snapshots differ.
#[derive(Debug, Serialize, Deserialize)]
pub struct DiffFiles {
    /// One snapshot.
    pub old: Entry,
    /// The other.
    pub new: Entry,
}

impl Request for DiffFiles {
    type Output = ();

    fn into_job(self) -> Job {
        Job::DiffFiles(self)
    }
}

impl Streaming for DiffFiles {
    type Item = ChangedFile;
}

impl Request for Push {
    type Output = Pushed;

    fn into_job(self) -> Job {
        Job::Push(self)
    }
}

impl Request for StartStreak {
    type Output = (Pushed, Option<Streak>);

    fn into_job(self) -> Job {
        Job::StartStreak(self)
    }
}

impl Request for FollowUp {
    type Output = Option<(Pushed, Streak)>;

    fn into_job(self) -> Job {
        Job::FollowUp(Box::new(self))
    }
}

impl Request for UploadAhead {
    type Output = Origin;

    fn into_job(self) -> Job {
        Job::UploadAhead(self)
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

/// Makes a generation ready to be served lazily. Its result comes with locks for the command to keep.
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

/// Like [`Restore`], for the newest generation of a name that may have none.
#[derive(Debug, Serialize, Deserialize)]
pub struct RestoreNewest {
    /// The name.
    pub name: Name,
}

impl Request for RestoreNewest {
    type Output = NewestGeneration;

    fn into_job(self) -> Job {
        Job::RestoreNewest(self)
    }
}

/// Makes a disk or a snapshot of this host ready to be served lazily. It gives only locks for the command to keep.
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

/// Downloads the blocks that show in a stack, and that this host lacks.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchShown {
    /// The stack, bottom first.
    pub layers: Vec<LayerId>,
}

impl Request for FetchShown {
    type Output = ();

    fn into_job(self) -> Job {
        Job::FetchShown(self)
    }
}

/// Finds the position from which a disk's layers must be merged, if any has hidden frames that no store has.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindLostFrames {
    /// The disk.
    pub disk: Record,
}

impl Request for FindLostFrames {
    type Output = Option<usize>;

    fn into_job(self) -> Job {
        Job::FindLostFrames(self)
    }
}

/// Downloads the blocks in which two stacks may differ.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchDiffering {
    /// One stack, bottom first.
    pub old: Vec<LayerId>,
    /// The other.
    pub new: Vec<LayerId>,
}

impl Request for FetchDiffering {
    type Output = ();

    fn into_job(self) -> Job {
        Job::FetchDiffering(self)
    }
}

/// Finds the space that some of the store's generations use.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measure {
    /// Which of them.
    pub filter: NameFilter,
}

impl Request for Measure {
    type Output = Usage;

    fn into_job(self) -> Job {
        Job::Measure(self)
    }
}

/// Makes a layer that leaves out what a disk's filesystems have freed. Its result comes with that layer's lock.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trim {
    /// The disk, whose overlay is left out.
    pub disk: Record,
}

impl Request for Trim {
    type Output = TrimLayer;

    fn into_job(self) -> Job {
        Job::Trim(self)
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
    type Output = Unreadable;

    fn into_job(self) -> Job {
        Job::List(self)
    }
}

impl Streaming for List {
    type Item = StoredGeneration;
}

/// Removes generations from the store. Its items are those that it has removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Remove {
    /// What to remove.
    pub selection: Selection,
    /// Whether to report what would happen, and change nothing.
    pub dry_run: bool,
}

impl Request for Remove {
    type Output = Removed;

    fn into_job(self) -> Job {
        Job::Remove(self)
    }
}

impl Streaming for Remove {
    type Item = Entry;
}

impl Request for Collect {
    type Output = Collected;

    fn into_job(self) -> Job {
        Job::Collect(self)
    }
}

impl Streaming for Collect {
    type Item = Entry;
}

/// Evicts layers until the cache is no larger than a given size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Prune {
    /// The size to shrink the cache to.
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

/// Accepts the store that is now at the command's URL, even if this host has used another there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Adopt {
    /// Whether to report what would happen, and change nothing.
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

impl Request for Arrive {
    type Output = Arrived;

    fn into_job(self) -> Job {
        Job::Arrive(self)
    }
}

impl Request for DeclareLease {
    type Output = ();

    fn into_job(self) -> Job {
        Job::DeclareLease(self)
    }
}

impl Request for LookAtLease {
    type Output = LeaseStatus;

    fn into_job(self) -> Job {
        Job::LookAtLease(self)
    }
}

impl Request for TakeLease {
    type Output = bool;

    fn into_job(self) -> Job {
        Job::TakeLease(self)
    }
}

impl Request for ReleaseLease {
    type Output = ();

    fn into_job(self) -> Job {
        Job::ReleaseLease(self)
    }
}

/// Work that goes on after its command has ended. If it fails, a later command makes up for it.
#[derive(Debug, Serialize, Deserialize)]
pub enum BackgroundJob {
    /// Hashes a new layer.
    Hash(LayerId),
    /// Copies memory that has several layers into one plain file.
    CopyMemory(PartContents),
    /// Offers a store this host's hints for a snapshot.
    ShareHints(RecordId),
    /// Releases the holds that this host no longer needs, and writes again any other that its store has lost.
    ReleaseHolds,
    /// Evicts until the cache is within its budget.
    MakeRoom,
}

/// A kind of job. No short job waits for a long one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// A few requests to a store.
    Short,
    /// Hashing and copying, which run only when the host is otherwise idle.
    Long,
}

impl Lane {
    /// Every lane.
    pub const ALL: [Self; 2] = [Self::Short, Self::Long];

    /// The lane in which a job waits.
    pub fn of(job: &BackgroundJob) -> Self {
        match job {
            BackgroundJob::ShareHints(_)
            | BackgroundJob::ReleaseHolds
            | BackgroundJob::MakeRoom => Self::Short,
            BackgroundJob::Hash(_) | BackgroundJob::CopyMemory(_) => Self::Long,
        }
    }
}
