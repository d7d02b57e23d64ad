//! The messages between the keeper and its worker.
//!
//! A keeper runs whichever worker is installed, so either may be of the first release, which speaks
//! revision 0. A later keeper sets [`REVISION_VARIABLE`], and a later worker then opens with
//! [`Notice::Revision`]. The messages that are marked as of revision 1 are sent only after that.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::{Code, Error, Result};

use crate::Options;
use crate::disk::driver::{LayerKind, Load, Loaded};
use crate::options::FileOptions;

/// The revision of this protocol that this release speaks.
pub const REVISION: u32 = 1;
/// Tells a worker the revision that its keeper speaks.
pub const REVISION_VARIABLE: &str = "SNAPBLK_KEEPER_REVISION";

/// From the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// The first command. Its descriptors are the disk's writer lock, a listener on which the keeper's
    /// vhost-user connection waits, the record of requests in flight, the meters, and the socket to the
    /// fill daemon.
    Start { disk: RecordId, options: Options },
    /// Revision 1. Takes the place of `Start` for a mounted file. Its second descriptor is the
    /// connection to the kernel. A file that nobody writes has no writer lock.
    StartMount { file: FileOptions, options: Options },
    /// Revision 1. The only command for a process that serves nothing: have the kernel write back its
    /// cache of this file, and tell it the file's size.
    WriteBack(CachedFile),
    /// Revision 1. Get ready for this stack, but touch no overlay. It may come before the first `Load`,
    /// while another worker serves, and carries the same descriptors as a `Load`.
    Prepare {
        size_bytes: u64,
        layers: Vec<(LayerId, LayerKind)>,
    },
    /// Serve this stack.
    Load(Load),
    /// Sync everything.
    Flush,
}

/// A file that is mounted with a writeback cache.
#[derive(Debug, Serialize, Deserialize)]
pub struct CachedFile {
    #[serde(with = "snapblk_cache::ipc::channel::path")]
    pub path: PathBuf,
    /// The mount's device number, which tells it from anything else at that path.
    pub device: u64,
    pub size_bytes: u64,
}

/// From the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first notice: the binary runs, and speaks this protocol.
    Hello,
    /// Revision 1. Takes the place of `Hello`, with the revision that the worker speaks.
    Revision(u32),
    /// Revision 1. `Prepare` is done, and the worker answers vhost-user messages that start no queue.
    Prepared,
    /// Revision 1. The `Load` that followed `Prepare` is in use, so the queues may be started.
    TookOver,
    /// Revision 1. The worker is about to exit, through no fault of the VMM's.
    Failed(Error),
    /// Revision 1. The file has been unmounted, and nobody has it open.
    Unmounted,
    /// Revision 1. The answer to `WriteBack`.
    WrittenBack(Result<()>),
    /// The answer to a `Load`.
    Loaded(Loaded),
    /// The worker lacks a means of confinement, or some other protection.
    Unconfined(String),
    /// Requests are being held for this reason, or no longer.
    Stalled(Option<String>),
    /// Revision 1. This overlay has had its first write from this worker.
    Written(LayerId),
    /// Revision 1. This many requests have failed since the last such notice, and the last one for this reason.
    RequestsFailed { requests: u64, reason: String },
    /// The worker is about to exit, and another would fare no better with this connection.
    GaveUp(Error),
}

/// Whether every worker will meet this error, until somebody repairs the disk or upgrades snapblk.
pub fn is_permanent(error: &Error) -> bool {
    matches!(error.code, Code::Corrupt | Code::Unsupported)
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn a_keeper_of_the_first_release_can_still_run_this_worker() {
        assert_released::<Command>(&[
            r#"{"Start":{"disk":"0123456789abcdef0123456789abcdef","options":{"read_only":false,"confined":true,
                "io_deadline":{"secs":600,"nanos":0},"poll":{"secs":0,"nanos":50000},
                "without":["Mapped","Ring","FixedBuffers","Readahead"]}}}"#,
            r#"{"Load":{"number":1,"size_bytes":512,
                "limits":{"requests_per_second":1,"bytes_per_second":2,"max_overlay_bytes":3},
                "layers":[["0123456789abcdef0123456789abcdef","Sealed"],["0123456789abcdef0123456789abcdef","Filling"],
                          ["0123456789abcdef0123456789abcdef",{"Overlay":{"failed":false}}]]}}"#,
            r#""Flush""#,
        ]);
        assert_released::<Notice>(&[
            r#""Hello""#,
            r#"{"Loaded":{"number":1,"result":{"Ok":null}}}"#,
            r#"{"Unconfined":"why"}"#,
            r#"{"Stalled":null}"#,
            r#"{"GaveUp":{"code":"no_space","message":"why"}}"#,
        ]);
    }
}
