//! A worker process, from the keeper's side.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use crate::owner::OutgoingLoad;
use crate::worker::protocol::{Command, Notice, REVISION, REVISION_VARIABLE};

/// The longest that the keeper waits for a step of a worker's start.
pub const START_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker inherits no other variable, since our environment may hold the store's keys.
const INHERITED_VARIABLES: [&str; 2] = ["LD_LIBRARY_PATH", "RUST_BACKTRACE"];

/// A worker that has greeted us. Dropping it kills it.
#[derive(Debug)]
pub struct WorkerProcess {
    child: Child,
    pub channel: Channel,
    started: Instant,
    /// Whether it is of the first release, and so cannot get ready while another worker serves.
    pub is_revision_0: bool,
    /// Whether it has answered a load, which ends its start.
    pub has_loaded: bool,
}

impl WorkerProcess {
    /// Starts the binary that is installed now, which may be newer or older than we are.
    pub fn spawn(command_line: &[OsString]) -> Result<Self> {
        let doing = || format!("cannot start {} as a worker", command_line[0].display());
        let mut worker = Self::execute(command_line).context(doing)?;
        worker.is_revision_0 = worker.receive_greeting().context(doing)? == 0;
        Ok(worker)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn send_load(&self, outgoing: OutgoingLoad<'_>) -> io::Result<()> {
        let command = Command::Load(outgoing.load);
        self.channel.send_with(&command, &outgoing.descriptors)
    }

    /// Kills it, and waits until it can touch neither the disk nor the guest.
    pub fn kill(&mut self) -> Option<ExitStatus> {
        // This fails only if it has exited already.
        let _ = self.child.kill();
        self.child.wait().ok()
    }

    fn execute(command_line: &[OsString]) -> io::Result<Self> {
        let (our_end, its_end) = UnixStream::pair()?;

        let mut command = process::Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        command.env_clear();
        for name in INHERITED_VARIABLES {
            if let Some(value) = std::env::var_os(name) {
                command.env(name, value);
            }
        }
        command.env(REVISION_VARIABLE, REVISION.to_string());
        command.stdin(OwnedFd::from(its_end));
        command.stdout(Stdio::null());

        // Returning drops `command`, and so closes our copy of the worker's end. Until then, we would
        // not notice the worker's exit.
        Ok(Self {
            child: command.spawn()?,
            channel: Channel(our_end),
            started: Instant::now(),
            is_revision_0: true,
            has_loaded: false,
        })
    }

    /// Returns the revision of the protocol that the worker speaks.
    fn receive_greeting(&self) -> Result<u32> {
        self.channel.0.set_read_timeout(Some(START_TIMEOUT))?;
        match self.channel.receive()? {
            Some(Notice::Hello) => Ok(0),
            Some(Notice::Revision(revision)) => Ok(revision),
            Some(notice) => Err(Code::Failed.error(format!("it greeted us with {notice:?}"))),
            None => Err(Code::Failed.error("it exited at once")),
        }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
