//! Joins the commands that have a task for the guest, such as `exec`, to a stream each.
//!
//! This runs on the clients' own threads, so a supervisor that waits for a lock holds up none of them.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::thread;

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Result};

use crate::vm::guest::protocol::{MAX_CHUNK_BYTES, Task};
use crate::vm::guest::streams::{Stream, Streams};

#[derive(Clone, Default)]
pub struct TaskRelay {
    pub streams: Streams,
    /// Whether the guest's init has streams. This is known once its command runs.
    has_streams: Arc<OnceLock<bool>>,
}

impl TaskRelay {
    pub fn guest_is_running(&self, has_streams: bool) {
        // Each later connection leads to the same init.
        let _ = self.has_streams.set(has_streams);
    }

    pub fn has_streams(&self) -> bool {
        self.has_streams.get() == Some(&true)
    }

    /// Answers the client, and then relays its bytes until either side hangs up.
    pub fn serve(&self, client: &Channel, task: Task) {
        match self.open(task) {
            Ok(stream) => {
                if client.send(&Result::Ok(())).is_ok() {
                    relay(&client.0, stream);
                }
            }
            Err(error) => {
                // A client that has gone needs no answer.
                let _ = client.send(&Result::<()>::Err(error));
            }
        }
    }

    fn open(&self, task: Task) -> Result<Stream> {
        if !self.has_streams.wait() {
            return Err(Code::Unsupported.error(
                "the first release of snapblk booted its VM, whose init cannot do this; stop the \
                 VM, and start it again with \"snapblk run --boot\"",
            ));
        }
        Ok(self.streams.open(task)?)
    }
}

/// An error in either direction means that one side has gone, which the other then sees.
fn relay(mut client: &UnixStream, stream: Stream) {
    let Stream { reader, mut writer } = stream;
    let mut from_guest = BufReader::with_capacity(MAX_CHUNK_BYTES, reader);
    let mut from_client = BufReader::with_capacity(MAX_CHUNK_BYTES, client);
    thread::scope(|scope| {
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            let _ = io::copy(&mut from_client, &mut writer);
        });
        let _ = io::copy(&mut from_guest, &mut client);
        let _ = client.shutdown(Shutdown::Both);
    });
}
