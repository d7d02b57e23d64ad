//! The JSON that `--json` prints, which is snapblk's API.
//!
//! Each type here is one JSON object: the names and the order of its fields are what programs see.
//! It is converted from the engine's result, so the catalog's records and the messages between
//! processes can change without changing the API. `docs/cli.md` says what each field means, and
//! `tests/golden/interface.txt` lists them.

mod cache;
mod disk;
mod error;
mod event;
mod files;
mod health;
mod query;
mod record;
mod removal;
mod server;
mod stats;
mod transfer;
mod usage;

pub use self::cache::{CacheSummary, Pinned, Pruned};
pub use self::disk::{CopiedFiles, Created, Detached, Limited, Resized, Stopped, Taken};
pub use self::error::Failure;
pub use self::event::HostEvent;
pub use self::files::{File, FileChange, FileRead, FilesCompared, FilesListed};
pub use self::health::{Diagnosis, Recovered};
pub use self::query::{Difference, Inspection, Listed, Listing, ListingRemote};
pub use self::record::Record;
pub use self::removal::{Collected, CollectedRemote, Removed, RemovedRemote};
pub use self::server::{Event, Reloaded};
pub use self::stats::Stats;
pub use self::transfer::{AllPushed, Copied, Imported, Pulled, PushResult, Verified};
pub use self::usage::Usage;
