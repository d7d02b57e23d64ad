//! A worker process, from the keeper's side.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use crate::vhost::worker::protocol::{Notice, REVISION, REVISION_VARIABLE};

/// The longest that the keeper waits for a step of a worker's start.
pub const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A worker that has said hello. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    pub channel: Channel,
    pub started: Instant,
    /// Whether it can get ready while another worker serves. One of the first release cannot.
    pub can_prepare: bool,
    /// Whether it has answered a load, which ends its start.
    pub has_loaded: bool,
}

impl Process {
    /// Starts the binary that is installed now, which may be newer than we are.
    pub fn spawn(command: &[OsString]) -> Result<Self> {
        let program = &command[0];
        let spawn = || {
            let (near, far) = UnixStream::pair()?;
            let child = Command::new(program)
                .args(&command[1..])
                // Our environment may hold the store's keys.
                .env_clear()
                .envs(
                    ["LD_LIBRARY_PATH", "RUST_BACKTRACE"]
                        .iter()
                        .filter_map(|name| Some((name, std::env::var_os(name)?))),
                )
                .env(REVISION_VARIABLE, REVISION.to_string())
                .stdin(OwnedFd::from(far))
                .stdout(Stdio::null())
                .spawn()?;
            let channel = Channel(near);
            let mut process = Self {
                child,
                channel,
                started: Instant::now(),
                can_prepare: false,
                has_loaded: false,
            };
            process.channel.0.set_read_timeout(Some(START_TIMEOUT))?;
            match process.channel.receive()? {
                Some(Notice::Hello) => {}
                Some(Notice::Revision(revision)) => process.can_prepare = revision >= 1,
                Some(notice) => {
                    return Err(Code::Failed.error(format!("it greeted us with {notice:?}")));
                }
                None => return Err(Code::Failed.error("it exited at once")),
            }
            Ok(process)
        };
        spawn().context(|| format!("cannot start {} as a worker", program.display()))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Kills it, and waits until it can touch neither the disk nor the guest.
    pub fn end(&mut self) -> Option<ExitStatus> {
        let _ = self.child.kill();
        self.child.wait().ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
