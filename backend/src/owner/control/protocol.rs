//! The messages on the control socket. Either side may be of an earlier release.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::CacheMode;

/// The longest that a command may keep a disk's writes waiting before it asks for the swap.
pub const MAX_PAUSE: Duration = Duration::from_secs(10);

/// One request to a disk's owner, on a connection of its own. Each is answered with a `Result`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with a [`Status`].
    Status,
    /// Answered with a [`Status`] and the disk's `Readings`.
    Readings,
    /// Answered with whether the overlay is empty.
    IsUnwritten,
    /// Serve the disk's current record. Answered once every layer below the top one is sealed.
    Reload,
    /// Let no VMM attach until this connection ends, and then reload. Fails if the disk is in use.
    KeepVacant,
    /// Answered with whether a `Pause` could work now. The first release does not know this request.
    CanPause,
    /// Make writes wait. Answered once they do, and the connection then stays open for a `Reload`,
    /// which lets them go on in the new stack. That fails if any has got in before the swap.
    ///
    /// Writes also go on if the connection ends, or after [`MAX_PAUSE`].
    Pause,
    /// Answered once the kernel has passed on every write that it had cached of a mounted file, and
    /// knows the file's size. The first release does not know this request.
    WriteBack,
    /// Replace the worker with the installed program. The first release does not know this request.
    ReplaceWorker,
}

/// What a keeper, or a mount, is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The process of the keeper or the mount.
    pub pid: u32,
    /// The worker's process, while a VMM is attached or the file is mounted.
    pub worker_pid: Option<u32>,
    /// Where it listens, unless it inherited its socket.
    pub socket: Option<String>,
    /// The file that it is mounted on, if it is served that way.
    pub file: Option<String>,
    /// What the kernel caches of that file. The first release does not say.
    #[serde(default)]
    pub cache: Option<CacheMode>,
    /// Whether it refuses writes.
    pub read_only: bool,
    /// Whether a VMM is connected, or the file is open.
    pub attached: bool,
    /// How many workers have died or been replaced while they served.
    pub worker_restarts: u64,
    /// Why requests are being held, if any are.
    pub stalled: Option<String>,
    /// How many times a mount's file is open. The first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_count: Option<u64>,
    /// Whether it knows [`Request::ReplaceWorker`].
    #[serde(default)]
    pub can_replace_worker: bool,
    /// How the VMM that is connected hears of a new size. The first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_notice: Option<SizeNotice>,
}

/// How a VMM hears that its vhost-user drive has grown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SizeNotice {
    /// The keeper has no way to tell it.
    Never,
    /// It takes requests from its backend.
    OverVhostUser,
    /// It is a Firecracker, and needs a call to its API.
    ThroughApi {
        /// Its API socket, as the keeper was given that.
        #[serde(with = "snapblk_cache::ipc::channel::path")]
        socket: PathBuf,
        /// The drive's ID.
        drive_id: String,
        /// Whether the guest's driver has started. Before that, the call would abort Firecracker.
        has_driver_started: bool,
    },
}

#[cfg(test)]
mod tests {
    use snapblk_cache::Result;
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn a_keeper_of_the_first_release_can_still_be_asked() {
        let requests = [
            r#""Status""#,
            r#""Readings""#,
            r#""IsUnwritten""#,
            r#""Reload""#,
            r#""KeepVacant""#,
        ];
        assert_released::<Request>(&requests);
        assert_released::<Result<Status>>(&[
            r#"{"Ok":{"pid":1,"worker_pid":2,"socket":"s","file":null,
            "read_only":false,"attached":true,"worker_restarts":0,"stalled":null}}"#,
        ]);
    }
}
