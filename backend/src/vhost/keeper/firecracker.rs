//! Telling stock Firecracker that its drive has grown, which takes a call to its API.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use crate::firecracker;

/// A drive of a running Firecracker.
#[derive(Clone, Debug)]
pub struct Drive {
    /// Firecracker's API socket.
    pub api_socket: PathBuf,
    /// The drive's ID: letters, digits and underscores.
    pub id: String,
}

impl Drive {
    /// Has Firecracker read the configuration again. It asks us before it answers, so this takes a thread.
    /// Call it only once the guest's driver has started: before that, Firecracker aborts.
    pub(super) fn announce_new_size(&self) {
        let drive = self.clone();
        thread::spawn(move || {
            if let Err(error) = drive.patch() {
                tracing::warn!(
                    "cannot tell Firecracker at {} of the new size: {error}",
                    drive.api_socket.display()
                );
            }
        });
    }

    fn patch(&self) -> io::Result<()> {
        let (path, body) = (
            format!("/drives/{}", self.id),
            format!("{{\"drive_id\":\"{}\"}}", self.id),
        );
        firecracker::call(&self.api_socket, "PATCH", &path, &body)
            .map(drop)
            .map_err(|error| io::Error::other(format!("{error}; check --drive-id")))
    }
}

/// On MMIO, the interrupt for a new configuration can swallow one for a completion. A spare one does no harm.
pub(super) fn repeat_interrupt(mut call: File) {
    thread::spawn(move || {
        for delay_ms in [10, 100, 1000] {
            thread::sleep(Duration::from_millis(delay_ms));
            let _ = call.write(&1u64.to_ne_bytes());
        }
    });
}
