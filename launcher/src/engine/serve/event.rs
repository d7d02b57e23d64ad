//! What a running server reports to its caller.

use sd_notify::NotifyState;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_snapshotter::jobs::Pushed;

#[derive(Debug)]
pub enum Event<'a> {
    /// The socket is listening, or the file is mounted.
    Ready {
        name: &'a Name,
        id: RecordId,
        size_bytes: u64,
        socket: Option<String>,
        file: Option<String>,
        pid: u32,
    },
    /// A persistent disk has been pushed.
    Pushed(&'a Pushed),
}

/// Tells the service manager, if there is one, what state the server is in.
pub fn notify_service_manager(state: NotifyState<'_>) {
    // A service manager that cannot be reached is no reason to stop serving.
    let _ = sd_notify::notify(&[state]);
}
