//! Starts workers, and gives each the descriptors that it needs before its first load.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::socket::{self, Socket};
use snapblk_cache::{Code, Result};

use super::process::WorkerProcess;
use super::session::Session;
use crate::Options;
use crate::owner::DiskOwner;
use crate::vhost::worker::protocol::Command;

/// What all of a keeper's workers have in common, whichever VMM they serve.
pub struct WorkerFactory {
    command_line: Vec<OsString>,
    options: Options,
    /// The shared memory that workers count in.
    meters: File,
    daemon: UnixDatagram,
    /// The warnings about confinement that have been logged. Every worker repeats them.
    logged_warnings: Vec<String>,
    restarts: u64,
}

impl WorkerFactory {
    pub fn new(
        command_line: Vec<OsString>,
        options: Options,
        meters: File,
        daemon: UnixDatagram,
    ) -> Self {
        Self {
            command_line,
            options,
            meters,
            daemon,
            logged_warnings: Vec::new(),
            restarts: 0,
        }
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// How many workers have died or been replaced under a VMM.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn count_restart(&mut self) {
        self.restarts += 1;
    }

    pub fn spawn(&self) -> Result<WorkerProcess> {
        WorkerProcess::spawn(&self.command_line)
    }

    /// Sends a new worker its first command.
    ///
    /// This closes our copy of `listener`. Otherwise the relay would stay open after the worker had
    /// died, and we would wait on it.
    pub fn send_start(
        &self,
        worker: &WorkerProcess,
        listener: UnixListener,
        session: &Session,
        owner: &DiskOwner,
    ) -> io::Result<()> {
        let start = Command::Start {
            disk: owner.disk(),
            options: self.options.clone(),
        };
        let descriptors = [
            owner.writer_lock(),
            listener.as_fd(),
            session.inflight(),
            self.meters.as_fd(),
            self.daemon.as_fd(),
        ];
        worker.channel.send_with(&start, &descriptors)
    }

    /// Logs, once, that the kernel lacks a means of confinement.
    pub fn warn_unconfined(&mut self, warning: String) {
        if !self.logged_warnings.contains(&warning) {
            tracing::warn!("{warning}");
            self.logged_warnings.push(warning);
        }
    }
}

/// The two ends of the connection over which the keeper relays vhost-user messages to a worker.
pub struct Relay {
    /// The worker's end. `vhost-user-backend` takes its connection only from a listener, so this one
    /// has ours waiting on it, and no name by which anyone else could connect.
    pub listener: UnixListener,
    /// The keeper's end.
    pub stream: UnixStream,
}

impl Relay {
    pub fn new(owner: &DiskOwner) -> Result<Self> {
        let root = owner.catalog().root();
        let path = root.run_file(owner.disk(), RunFile::WorkerSocket);

        // Dropping this removes the socket's name.
        let bound = Socket::bind(&path)?;
        let Some(stream) = socket::connect(&path)? else {
            return Err(Code::Failed.error(format!("{} vanished", path.display())));
        };
        Ok(Self {
            listener: bound.listener.try_clone()?,
            stream,
        })
    }
}
