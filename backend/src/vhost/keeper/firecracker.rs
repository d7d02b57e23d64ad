//! Tells stock Firecracker that its drive has grown, which takes a call to its API.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use crate::firecracker;

/// The pauses before each spare interrupt.
const SPARE_INTERRUPT_DELAYS: [Duration; 3] = [
    Duration::from_millis(10),
    Duration::from_millis(100),
    Duration::from_secs(1),
];

/// A drive of a running Firecracker.
#[derive(Clone, Debug)]
pub struct Drive {
    /// Firecracker's API socket.
    pub api_socket: PathBuf,
    /// The drive's ID: letters, digits and underscores.
    pub id: String,
}

impl Drive {
    /// Has Firecracker read the drive's configuration again. Call it only once the guest's driver has
    /// started: before that, Firecracker aborts.
    pub(super) fn announce_new_size(&self) {
        // Firecracker asks the keeper for the configuration before it answers, so this needs a thread.
        let drive = self.clone();
        thread::spawn(move || drive.patch());
    }

    fn patch(&self) {
        let updated = firecracker::connect(&self.api_socket)
            .and_then(|api| firecracker::update_drive(&api, &self.id));
        match updated {
            Ok(()) => {}
            // It is in a jail. A `resize` that root has started makes the call, or fails.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Err(error) => tracing::warn!(
                "cannot tell Firecracker at {} of the new size: {error}; check --drive-id",
                self.api_socket.display()
            ),
        }
    }
}

/// Interrupts the guest a few more times through a queue's `call` descriptor.
///
/// On MMIO, the interrupt for a new configuration can swallow one for a completion. A spare one does
/// no harm.
pub(super) fn send_spare_interrupts(mut call: File) {
    thread::spawn(move || {
        for delay in SPARE_INTERRUPT_DELAYS {
            thread::sleep(delay);
            // A VMM that has broken its own descriptor harms nobody else.
            let _ = call.write(&1u64.to_ne_bytes());
        }
    });
}
