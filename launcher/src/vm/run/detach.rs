//! `run --detach`: the same command again in a session of its own, which reports back once its VM runs.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::root::{Root, RunFile};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use super::console;
use crate::sys;
use crate::vm::guest::protocol::Terminal;

/// Set for the second process, whose standard input is then a channel to the first.
const IS_DETACHED: &str = "SNAPBLK_DETACHED";

/// A VM that runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Detached {
    /// Its disk.
    #[serde(flatten)]
    pub entry: Entry,
    /// The process that watches over it.
    pub pid: u32,
    /// Whether it was resumed, and not booted.
    pub resumed: bool,
    /// The file with what that process has to say.
    pub log: String,
}

/// Starts the second process, and waits for its report.
pub fn detach() -> Result<Detached> {
    let ((near, far), mut command) = (UnixStream::pair()?, Command::new(std::env::current_exe()?));
    command
        .args(std::env::args_os().skip(1))
        .env(IS_DETACHED, "1")
        .stdin(OwnedFd::from(far))
        .stdout(Stdio::null());
    let mut child = sys::lead_session(&mut command, false)
        .spawn()
        .context(|| "cannot start in the background")?;
    drop(command);
    let channel = Channel(near);
    channel.send(&console::terminal())?;
    match channel.receive()? {
        Some(report) => report,
        None => Err(Code::Failed.error(format!(
            "the process in the background died ({})",
            child.wait()?
        ))),
    }
}

/// The first process, as the second sees it.
pub struct Starter {
    channel: Channel,
    /// The terminal that it is on.
    pub terminal: Option<Terminal>,
}

impl Starter {
    /// `None` in the first process.
    pub fn find() -> Result<Option<Self>> {
        let Some(channel) = std::env::var_os(IS_DETACHED)
            .map(|_| Channel::from_stdin())
            .transpose()?
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            terminal: channel.receive()?.flatten(),
            channel,
        }))
    }

    /// Only the first report is heard. Says whether this was it.
    pub fn report(&self, report: &Result<Detached>) -> bool {
        let sent = self.channel.send(report);
        let _ = self.channel.0.shutdown(std::net::Shutdown::Both);
        sent.is_ok()
    }
}

/// Lets go of the starter's standard error, for whose end someone may wait, and logs to the disk's file instead.
pub fn start_log(root: &Root, disk: &Entry) -> Result<String> {
    let path = root.run_file(disk.record.id, RunFile::VmLog);
    rustix::stdio::dup2_stderr(File::options().create(true).append(true).open(&path)?)?;
    Ok(path.display().to_string())
}
