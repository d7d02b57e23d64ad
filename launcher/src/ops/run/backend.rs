//! The backend of one `run`, as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal};
use serde::Deserialize;
use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Context, Error, Result};

use crate::host::{self, Host};
use crate::sys;
use crate::vmm::Vm;

/// One line of `serve --json`.
#[derive(Deserialize)]
struct Line {
    error: Option<Error>,
}

pub struct Backend {
    child: Child,
    lines: BufReader<ChildStdout>,
}

impl Backend {
    /// Returns once it listens for the VM.
    pub fn start(host: &Host, disk: &Entry, vm: &Vm) -> Result<Self> {
        let mut command = Command::new(host::sibling("snapblk-backend")?);
        command.arg("--root").arg(host.root().path()).args(["--store", &host.store, "--json", "--quiet"]);
        command
            .args(["serve", disk.name.as_str()])
            .args(vm.serve_arguments())
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let mut child =
            sys::follow_us(&mut command, Signal::TERM).spawn().context(|| "cannot start the backend")?;
        let lines = BufReader::new(child.stdout.take().expect("it was asked for"));
        let mut backend = Self { child, lines };
        match backend.next_line() {
            Ok(true) => Ok(backend),
            Ok(false) => backend.wait().and(Err(Code::Failed.error("the backend exited at once"))),
            Err(error) => backend.child.wait().map_err(Error::from).and(Err(error)),
        }
    }

    /// Call this once the VMM is gone. Everything is durable when it succeeds.
    pub fn stop(mut self) -> Result<()> {
        rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        let said = self.next_line();
        let exited = self.wait();
        said.and(exited)
    }

    fn wait(&mut self) -> Result<()> {
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => Err(Code::Failed.error(format!("the backend died ({status})"))),
        }
    }

    /// Returns false at the end of its output.
    fn next_line(&mut self) -> Result<bool> {
        let mut line = String::new();
        if self.lines.read_line(&mut line)? == 0 {
            return Ok(false);
        }
        serde_json::from_str::<Line>(&line).map_err(std::io::Error::from)?.error.map_or(Ok(true), Err)
    }
}
