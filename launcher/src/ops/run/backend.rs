//! A backend of one `run`, as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde::Deserialize;
use snapblk_cache::{Code, Context, Error, Result};

use crate::host::{self, Host};
use crate::sys;

const SIGNAL_PERIOD: Duration = Duration::from_secs(2);

/// One line of `serve --json` or `mount --json`.
#[derive(Deserialize)]
struct Line {
    error: Option<Error>,
}

pub struct Backend {
    child: Child,
    /// Hears of its first line, and of any error.
    lines: Receiver<Option<Error>>,
}

/// A backend on this host, which still lacks its subcommand.
pub fn command(host: &Host) -> Result<Command> {
    let mut command = Command::new(host::sibling("snapblk-backend")?);
    command.arg("--root").arg(host.root().path()).args(["--store", &host.store, "--json", "--quiet"]);
    command.args(host.mirror.iter().map(|mirror| format!("--mirror={mirror}")));
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    Ok(command)
}

impl Backend {
    /// Starts one that ends with us, and returns once it is ready for the VM.
    pub fn start(host: &Host, arguments: &[String], exited: impl FnOnce() + Send + 'static) -> Result<Self> {
        Self::spawn(sys::follow_us(command(host)?.args(arguments).arg("--for-run"), Signal::TERM), exited)
    }

    /// Returns once it is ready. Another thread calls `exited` when it exits.
    pub fn spawn(command: &mut Command, exited: impl FnOnce() + Send + 'static) -> Result<Self> {
        let mut child = command.spawn().context(|| "cannot start the backend")?;
        let (output, (sender, lines)) = (child.stdout.take().expect("it was asked for"), mpsc::channel());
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
        let mut backend = Self { child, lines };
        match backend.lines.recv() {
            Ok(None) => Ok(backend),
            Ok(Some(error)) => backend.child.wait().map_err(Error::from).and(Err(error)),
            Err(_) => backend.wait().and(Err(Code::Failed.error("the backend exited at once"))),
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
