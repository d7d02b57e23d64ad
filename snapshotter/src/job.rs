//! What a command asks of the snapshotter, and what it hears back.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::id::LayerId;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::root::Root;

/// The one message to a snapshotter. The caller's input or output may come with it, as a descriptor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The root.
    pub root: Root,
    /// The store: `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// What to do.
    pub job: Job,
}

/// One piece of work, and the type of its result.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the command line's arguments")]
pub enum Job {
    /// Gives [`Copied`].
    Import { source: OsString, name: Name, size_bytes: Option<u64>, format: Option<Format> },
    /// Gives [`Copied`].
    Export { snapshot: Entry, target: OsString, format: Format },
    /// Gives [`Pushed`].
    Push { snapshot: Entry, name: Option<Name> },
    /// Gives [`Pulled`].
    Pull { reference: Reference },
    /// Fetches those of the layers that are incomplete or damaged here. Gives nothing.
    Mend { layers: Vec<LayerId> },
    /// Gives [`Verified`].
    Verify { entry: Entry },
    /// Hashes a new layer when the host has nothing better to do. Nobody waits for it.
    Hash { layer: LayerId },
    /// Gives the store's generations, as a list of [`Entry`].
    List { prefix: String },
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
