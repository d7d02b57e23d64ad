//! The snapshotter's entry point: what a command may ask of it, and the process that does it.
//!
//! To add a job, give it a [`Request`] and a [`Job`] variant in `requests.rs`, and a handler in `handlers.rs`. The work
//! itself goes in [`crate::transfer`], beside the type of its result.

pub(crate) mod execute;
mod handlers;
pub(crate) mod process;
mod protocol;
mod queue;
mod requests;

pub use self::protocol::{Event, Order};
pub use self::queue::Queue;
pub use self::requests::{
    Adopt, BackgroundJob, DiffFiles, Export, FetchDiffering, FetchMissing, FetchShown,
    FindLostFrames, Job, Lane, List, ListFiles, LookUp, MakeRoom, Measure, Probe, Prune, Pull,
    ReadFile, Remove, Request, Restore, RestoreNewest, Resume, Streaming, Trim, Verify,
    VerifyRemote,
};
pub use crate::image::Format;
pub use crate::image::container::{RegistryCredentials, Source as ImageSource};
pub use crate::image::ext4::FileType;
pub use crate::image::files::compare::Change;
pub use crate::image::files::lookup::FileInfo;
pub use crate::repository::gc::{Collected, TurnedBack};
pub use crate::repository::holds::HoldReport;
pub use crate::repository::inventory::{StoredGeneration, Unreadable};
pub use crate::transfer::adopt::Adopted;
pub use crate::transfer::annotations::Annotations;
pub use crate::transfer::arrival::{Arrive, Arrived};
pub use crate::transfer::collect::Collect;
pub use crate::transfer::copied::Copied;
pub use crate::transfer::export_files::{ExportFiles, FilesFormat};
pub use crate::transfer::files::ChangedFile;
pub use crate::transfer::import::{Import, Imported};
pub use crate::transfer::lease::{DeclareLease, LeaseStatus, LookAtLease, ReleaseLease, TakeLease};
pub use crate::transfer::probe::Probed;
pub use crate::transfer::pull::Pulled;
pub use crate::transfer::push::streak::{FollowUp, StartStreak, Streak};
pub use crate::transfer::push::{Push, Pushed, Succession, UploadAhead};
pub use crate::transfer::query::NameStatus;
pub use crate::transfer::remove::{Removed, Selection};
pub use crate::transfer::restore::{NewestGeneration, Restored};
pub use crate::transfer::trim::{TrimLayer, Trimmed};
pub use crate::transfer::verify::{Verdict, Verified, VerifiedLayer};
