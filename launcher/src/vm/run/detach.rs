//! `run --detach`: starts the same command again in the background, and waits until its VM runs.
//!
//! The first process, the starter, tells the second which terminal it is on. The second answers
//! once, with a [`Detached`] or an error, and then goes on alone.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Attachment, Entry};
use snapblk_cache::host::root::{Root, RunFile};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use super::terminal;
use crate::sys;
use crate::vm::guest::protocol::Terminal;

/// This variable is set in the second process, whose standard input is a channel to the first.
const IS_DETACHED: &str = "SNAPBLK_DETACHED";

/// A VM that runs in the background.
#[derive(Debug, Serialize, Deserialize)]
pub struct Detached {
    /// Its disk.
    #[serde(flatten)]
    pub entry: Entry,
    /// The process that supervises it.
    pub pid: u32,
    /// Whether it was resumed, and not booted.
    pub resumed: bool,
    /// The path of that process's log.
    pub log: String,
    pub volumes: Vec<Attachment>,
}

/// Starts the second process, and waits for its report.
pub fn detach() -> Result<Detached> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = spawn_in_background(theirs)?;

    let channel = Channel(ours);
    channel.send(&terminal::current())?;
    if let Some(report) = channel.receive()? {
        return report;
    }
    let status = child.wait()?;
    Err(Code::Failed.error(format!("the process in the background died ({status})")))
}

/// Our copy of `stdin` is closed when this returns, so that the child's death ends the channel.
fn spawn_in_background(stdin: UnixStream) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(std::env::args_os().skip(1))
        .env(IS_DETACHED, "1")
        .stdin(OwnedFd::from(stdin))
        .stdout(Stdio::null());
    sys::lead_session(&mut command, false);
    command.spawn().context(|| "cannot start in the background")
}

/// The first process, as the second sees it.
pub struct Starter {
    channel: Channel,
    /// The terminal that it is on.
    pub terminal: Option<Terminal>,
}

impl Starter {
    /// Returns `None` in the first process.
    pub fn find() -> Result<Option<Self>> {
        if std::env::var_os(IS_DETACHED).is_none() {
            return Ok(None);
        }
        let channel = Channel::from_stdin()?;
        // A starter that has gone counts as one without a terminal.
        let terminal = channel.receive::<Option<Terminal>>()?.flatten();
        Ok(Some(Self { channel, terminal }))
    }

    /// Returns whether the report was sent. Only the first one is.
    pub fn report(&self, report: &Result<Detached>) -> bool {
        let sent = self.channel.send(report);
        // The channel may be closed already, by an earlier report or by the starter's death.
        let _ = self.channel.0.shutdown(Shutdown::Both);
        sent.is_ok()
    }
}

/// Sends our standard error to the disk's log file, and returns its path.
///
/// This lets go of the starter's standard error, which someone may be reading until it ends.
pub(super) fn start_log(root: &Root, disk: &Entry) -> Result<String> {
    let path = root.run_file(disk.record.id, RunFile::VmLog);
    let log = File::options().create(true).append(true).open(&path)?;
    rustix::stdio::dup2_stderr(log)?;
    Ok(path.display().to_string())
}
