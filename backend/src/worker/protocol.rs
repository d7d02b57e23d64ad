//! What the keeper and its worker say to each other.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Limits;
use snapblk_cache::id::{LayerId, RecordId};

use crate::Options;

/// From the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// The first command. Carries the disk's writer lock, a listener with the keeper's vhost-user
    /// connection waiting on it, the record of requests in flight, the meters, and the socket to the fill daemon.
    Start { disk: RecordId, options: Options },
    /// The second command, and any later one: serve this stack. Carries each layer's descriptors.
    Load { number: u64, size_bytes: u64, layers: Vec<(LayerId, Files)>, limits: Limits },
    /// Sync everything.
    Flush,
}

/// Which descriptors a layer comes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Files {
    /// Its data and its extent list.
    Sealed,
    /// Those, and the map of the frames that have arrived.
    Filling,
    /// Its data, its live map and its durable map. With `failed`, the keeper has seen a sync of it fail.
    Overlay { failed: bool },
}

/// From the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first notice: the binary runs, and speaks this protocol.
    Hello,
    /// The stack of this `Load` is in use, and every overlay below its top one is durable.
    Loaded { number: u64, result: snapblk_cache::Result<()> },
    /// The kernel lacks a means of confinement.
    Unconfined(String),
    /// Requests are being held for this reason, or no longer.
    Stalled(Option<String>),
    /// The worker is about to exit, and another would fare no better with this connection.
    GaveUp(snapblk_cache::Error),
}
