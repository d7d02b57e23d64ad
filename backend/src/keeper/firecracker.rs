//! Telling stock Firecracker that its drive has grown, which takes a call to its API.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use snapblk_cache::socket;

const PATIENCE: Duration = Duration::from_secs(30);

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
        let mut api =
            socket::connect(&self.api_socket)?.ok_or_else(|| io::Error::other("nothing listens there"))?;
        api.set_read_timeout(Some(PATIENCE))?;
        let (id, body) = (&self.id, format!("{{\"drive_id\":\"{}\"}}", self.id));
        api.write_all(
            format!("PATCH /drives/{id} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )?;
        let mut status = String::new();
        BufReader::new(api).read_line(&mut status)?;
        if status.contains(" 204") {
            Ok(())
        } else {
            Err(io::Error::other(format!("it answered {:?}; check --drive-id", status.trim())))
        }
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
