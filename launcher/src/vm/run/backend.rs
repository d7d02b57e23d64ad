//! A backend of one `run`, as a child process.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde::Deserialize;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Error, Result};

use crate::engine::host::{self, Host};
use crate::sys;

const SIGNAL_PERIOD: Duration = Duration::from_secs(2);

/// One line of `serve --json` or `mount --json`.
#[derive(Deserialize)]
struct Line {
    error: Option<Error>,
}

/// A backend that ends with us. It starts while we make its disk, and does not look for that until it is told to.
pub struct Standby {
    child: Option<Child>,
    channel: Channel,
    pub arguments: Vec<String>,
}

pub struct Backend {
    child: Child,
    /// Hears of its first line, and of any error.
    lines: Receiver<Option<Error>>,
}

/// A backend on this host, which still lacks its subcommand.
pub fn command(host: &Host) -> Result<Command> {
    let mut command = Command::new(host::sibling("snapblk-backend")?);
    command.arg("--root").arg(host.root().path()).args([
        "--store",
        &host.store,
        "--json",
        "--quiet",
    ]);
    command.args(
        host.mirror
            .iter()
            .map(|mirror| format!("--mirror={mirror}")),
    );
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    Ok(command)
}

pub fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().context(|| "cannot start the backend")
}

impl Standby {
    pub fn start(host: &Host, arguments: Vec<String>) -> Result<Self> {
        let (mut command, (near, far)) = (command(host)?, UnixStream::pair()?);
        command
            .args(&arguments)
            .arg("--for-run")
            .stdin(OwnedFd::from(far));
        let child = Some(spawn(sys::die_with_parent(&mut command, Signal::TERM))?);
        Ok(Self {
            child,
            channel: Channel(near),
            arguments,
        })
    }

    /// Lets it go on, with the log that we have by now. Another thread calls `exited` when it exits.
    pub fn release(mut self, exited: impl FnOnce() + Send + 'static) -> Backend {
        // One that has exited has said why.
        let _ = self.channel.send_with(&(), &[rustix::stdio::stderr()]);
        Backend::watch(self.child.take().expect("only this takes it"), exited)
    }

    /// The backend's side. Returns false if it is not needed after all.
    pub fn await_release() -> Result<bool> {
        let log = Channel::from_stdin()?
            .receive_with::<()>()?
            .and_then(|((), mut files)| files.pop());
        Ok(log.map(rustix::stdio::dup2_stderr).transpose()?.is_some())
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        let _ = self.channel.0.shutdown(std::net::Shutdown::Write);
        self.child.iter_mut().for_each(|child| _ = child.wait());
    }
}

impl Backend {
    /// Another thread calls `exited` when it exits.
    pub fn watch(mut child: Child, exited: impl FnOnce() + Send + 'static) -> Self {
        let (output, (sender, lines)) = (
            child.stdout.take().expect("it was asked for"),
            mpsc::channel(),
        );
        std::thread::spawn(move || {
            let lines = BufReader::new(output)
                .lines()
                .map_while(|line| serde_json::from_str::<Line>(&line.ok()?).ok());
            lines
                .enumerate()
                .filter(|(at, line)| *at == 0 || line.error.is_some())
                .try_for_each(|(_, line)| sender.send(line.error).ok());
            exited();
        });
        Self { child, lines }
    }

    /// Returns once it is ready for a VM.
    pub fn ready(mut self) -> Result<Self> {
        match self.lines.recv() {
            Ok(None) => Ok(self),
            Ok(Some(error)) => self.child.wait().map_err(Error::from).and(Err(error)),
            Err(_) => self
                .wait()
                .and(Err(Code::Failed.error("the backend exited at once"))),
        }
    }

    /// Call this once the VMM is gone. When it succeeds, everything is durable, and a persistent disk is pushed.
    pub fn stop(mut self) -> Result<()> {
        let mut said = Ok(());
        loop {
            // The second signal is for a VMM that cannot die while the backend holds its request.
            rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM)?;
            match self.lines.recv_timeout(SIGNAL_PERIOD) {
                Ok(Some(error)) => said = Err(error),
                Err(RecvTimeoutError::Disconnected) => break,
                _ => {}
            }
        }
        let exited = self.wait();
        said.and(exited)
    }

    pub fn wait(&mut self) -> Result<()> {
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => Err(Code::Failed.error(format!("the backend died ({status})"))),
        }
    }
}
