//! What the caller of `serve` chooses: where the server can be reached, and how it behaves.

use std::ffi::OsString;

use snapblk_backend::fuse::MountSite;
use snapblk_backend::vhost::keeper::Drive;
use snapblk_backend::{CacheMode, Options};
use snapblk_cache::catalog::Part;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::persistence::Policy;

use super::listen::Listen;

/// The choices that both front ends share.
pub struct ServeOptions {
    pub options: Options,
    /// The program and the arguments that start a worker.
    pub worker_command: Vec<OsString>,
    /// `None` leaves the choice to the root's settings.
    pub prefetch: Option<Prefetch>,
    /// Each field that is set overrides the policy that a persistent disk was created with.
    pub policy: Policy,
    /// Whether the caller has just compared a persistent disk with its store.
    pub is_caught_up: bool,
    /// Whether to take the disk's lease without waiting to see that its holder is dead.
    pub take_over: bool,
}

/// The front end through which a VMM reaches the disk.
pub enum FrontEnd {
    /// A vhost-user socket.
    Socket {
        listen: Listen,
        /// Whether to stop when the first VMM has disconnected.
        once: bool,
        /// The Firecracker drive to update when the disk grows.
        drive: Option<Drive>,
    },
    /// A file that is mounted through FUSE.
    File(MountTarget),
}

/// A file to mount on, and what it is to show.
pub struct MountTarget {
    pub site: MountSite,
    /// The user and the group that get the file, if not ours.
    pub owner: Option<(u32, u32)>,
    /// Whether every user may read the file.
    pub is_shared: bool,
    pub part: Part,
    pub cache: CacheMode,
    /// Whether to unmount once nobody has the file open.
    pub exit_when_unused: bool,
}
