//! The backend of one `run`, as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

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
    /// Hears of its first line, and of any error.
    lines: Receiver<Option<Error>>,
}

impl Backend {
    /// Returns once it listens for the VM.
    pub fn start(host: &Host, disk: &Entry, vm: &Vm, arguments: &[String]) -> Result<Self> {
        let mut command = Command::new(host::sibling("snapblk-backend")?);
        command.arg("--root").arg(host.root().path()).args(["--store", &host.store, "--json", "--quiet"]);
        command
            .args(["serve", disk.name.as_str(), "--plain-log"])
            .args(vm.serve_arguments())
            .args(arguments)
            .args(host.mirror.iter().map(|mirror| format!("--mirror={mirror}")))
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let mut child =
            sys::follow_us(&mut command, Signal::TERM).spawn().context(|| "cannot start the backend")?;
        let (output, (sender, lines)) = (child.stdout.take().expect("it was asked for"), mpsc::channel());
        std::thread::spawn(move || {
            let lines = BufReader::new(output)
                .lines()
                .map_while(|line| serde_json::from_str::<Line>(&line.ok()?).ok());
            lines
                .enumerate()
                .filter(|(at, line)| *at == 0 || line.error.is_some())
                .try_for_each(|(_, line)| sender.send(line.error).ok())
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
        rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        let said = self.lines.iter().flatten().last().map_or(Ok(()), Err);
        let exited = self.wait();
        said.and(exited)
    }

    fn wait(&mut self) -> Result<()> {
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => Err(Code::Failed.error(format!("the backend died ({status})"))),
        }
    }
}
