//! Starts, watches and stops a backend, which is our child process.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde::Deserialize;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Error, Result};

use super::command::BackendCommand;
use crate::engine::host;
use crate::sys;

/// How often a backend that is to stop gets SIGTERM.
const STOP_SIGNAL_INTERVAL: Duration = Duration::from_secs(2);

/// A backend that has been started early, and does not look for its disk until it is released.
///
/// It dies with this process. If it is dropped before its release, it exits having done nothing.
pub struct Standby {
    /// `None` once it has been released.
    child: Option<Child>,
    /// Leads to its standard input.
    channel: Channel,
    command: BackendCommand,
}

impl Standby {
    pub fn start(command: BackendCommand) -> Result<Self> {
        let mut process = process_for(&command)?;
        let (ours, theirs) = UnixStream::pair()?;
        process.stdin(OwnedFd::from(theirs));
        sys::die_with_parent(&mut process, Signal::TERM);
        Ok(Self {
            child: Some(spawn(&mut process)?),
            channel: Channel(ours),
            command,
        })
    }

    pub fn command(&self) -> &BackendCommand {
        &self.command
    }

    /// Lets the backend open its disk. Another thread calls `on_exit` when it exits.
    pub fn release(mut self, on_exit: impl FnOnce() + Send + 'static) -> Backend {
        // Our standard error may have become a log file since the backend started, so it gets the
        // current one. If the send fails, the backend has exited, and its output says why.
        let _ = self.channel.send_with(&(), &[rustix::stdio::stderr()]);
        let child = self.child.take().expect("a standby is released only once");
        Backend::watch(child, on_exit)
    }

    /// The backend's side of [`Self::release`]. Returns false if it is not needed after all.
    pub fn await_release() -> Result<bool> {
        let Some(((), files)) = Channel::from_stdin()?.receive_with()? else {
            return Ok(false);
        };
        let Some(log) = files.last() else {
            return Ok(false);
        };
        rustix::stdio::dup2_stderr(log)?;
        Ok(true)
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        // The end of its input makes a backend exit if it is still waiting. Neither call can fail
        // unless it has exited already.
        let _ = self.channel.0.shutdown(Shutdown::Write);
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}

/// A backend that is at work.
pub struct Backend {
    child: Child,
    /// Disconnects when the backend closes its output.
    reports: Receiver<Report>,
}

enum Report {
    Ready,
    Failed(Error),
}

/// What we need of a line that `serve --json` or `mount --json` prints.
#[derive(Deserialize)]
struct OutputLine {
    error: Option<Error>,
}

impl Backend {
    /// Starts a backend that dies with this process, and returns once it is ready.
    pub fn start(command: &BackendCommand) -> Result<Self> {
        let mut process = process_for(command)?;
        process.stdin(Stdio::null());
        sys::die_with_parent(&mut process, Signal::TERM);
        Self::watch(spawn(&mut process)?, || {}).wait_until_ready()
    }

    /// Starts a backend that may outlive this process, and returns once it is ready.
    ///
    /// `helper` is the channel to a helper that mounts for it, if its command says so.
    pub fn start_independent(command: &BackendCommand, helper: Option<File>) -> Result<()> {
        let mut process = process_for(command)?;
        // It must not keep our working folder busy, or hold our output open while someone waits
        // for that to end.
        process
            .current_dir("/")
            .stdin(helper.map_or_else(Stdio::null, Stdio::from))
            .stderr(Stdio::null());
        sys::lead_session(&mut process, false);

        let child = spawn(&mut process)?;
        let mut backend = Self::watch(child, || {}).wait_until_ready()?;
        // If it exits before we do, this keeps it from staying a zombie.
        thread::spawn(move || backend.wait());
        Ok(())
    }

    fn watch(mut child: Child, on_exit: impl FnOnce() + Send + 'static) -> Self {
        let output = child.stdout.take().expect("its output is a pipe");
        let (sender, reports) = mpsc::channel();
        thread::spawn(move || {
            read_reports(output, &sender);
            on_exit();
        });
        Self { child, reports }
    }

    /// Waits until its socket is listening, or its file is mounted.
    pub fn wait_until_ready(mut self) -> Result<Self> {
        match self.reports.recv() {
            Ok(Report::Ready) => Ok(self),
            Ok(Report::Failed(error)) => {
                self.child.wait()?;
                Err(error)
            }
            Err(_) => {
                self.wait()?;
                Err(Code::Failed.error("the backend exited before it was ready"))
            }
        }
    }

    /// Waits until all are ready. If any fails, the others are stopped.
    pub fn wait_until_all_ready(backends: Vec<Self>) -> Result<Vec<Self>> {
        let mut ready = Vec::new();
        let mut first_error = None;
        for backend in backends {
            match backend.wait_until_ready() {
                Ok(backend) => ready.push(backend),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }

        let Some(error) = first_error else {
            return Ok(ready);
        };
        if let Err(error) = Self::stop_all(ready) {
            tracing::error!("{error}");
        }
        Err(error)
    }

    /// Call this once the VMM has gone. When it succeeds, every write is durable, and each persistent
    /// disk has been pushed. One that fails keeps no other from being stopped.
    pub fn stop_all(backends: Vec<Self>) -> Result<()> {
        let mut result = Ok(());
        for backend in backends {
            match backend.stop() {
                Ok(()) => {}
                Err(error) if result.is_ok() => result = Err(error),
                Err(error) => tracing::error!("{error}"),
            }
        }
        result
    }

    fn stop(mut self) -> Result<()> {
        let mut reported_error = None;
        loop {
            // The first signal has the backend wait for its VMM. The second is for a VMM that
            // cannot die while the backend holds one of its requests.
            rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM)?;
            match self.reports.recv_timeout(STOP_SIGNAL_INTERVAL) {
                Ok(Report::Failed(error)) => reported_error = Some(error),
                Ok(Report::Ready) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }

        let exited = self.wait();
        match reported_error {
            Some(error) => Err(error),
            None => exited,
        }
    }

    fn wait(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        if !status.success() {
            return Err(Code::Failed.error(format!("the backend died ({status})")));
        }
        Ok(())
    }
}

fn process_for(command: &BackendCommand) -> Result<Command> {
    let mut process = Command::new(host::sibling_binary("snapblk-backend")?);
    process.args(command.to_arguments()).stdout(Stdio::piped());
    Ok(process)
}

fn spawn(process: &mut Command) -> Result<Child> {
    process.spawn().context(|| "cannot start the backend")
}

/// Reads a backend's output to its end. The first line that is no error says that it is ready.
fn read_reports(output: ChildStdout, reports: &Sender<Report>) {
    for (index, line) in BufReader::new(output).lines().enumerate() {
        let Ok(line) = line else { return };
        let Ok(line) = serde_json::from_str::<OutputLine>(&line) else {
            return;
        };
        let report = match line.error {
            Some(error) => Report::Failed(error),
            None if index == 0 => Report::Ready,
            // The other lines tell of pushes.
            None => continue,
        };
        if reports.send(report).is_err() {
            return;
        }
    }
}
