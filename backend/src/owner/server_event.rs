//! What a keeper or a mount tells the code that runs it.

use snapblk_cache::model::id::LayerId;

/// An event in the life of a served disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerEvent {
    /// These layers of the stack, and no others, were still being filled when they were opened.
    Filling(Vec<LayerId>),
    /// A VMM has connected, or the file has been mounted.
    Attached,
    /// The VMM has left or the mount has ended, and the disk has been synced.
    Left,
    /// A snapshot has left the stack with this many layers.
    LayerSealed(usize),
    /// This overlay has been written. That may be told more than once.
    Written(LayerId),
    /// Requests are being held, for this reason.
    Stalled(String),
    /// They no longer are.
    Recovered,
    /// Requests have failed.
    RequestsFailed {
        /// How many, since the last such event.
        requests: u64,
        /// Why the last one did.
        reason: String,
    },
    /// A new worker has taken the place of one that died or was upgraded.
    WorkerReplaced,
}
