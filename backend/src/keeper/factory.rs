//! Starts workers, and gives each the descriptors that it needs before its first load.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use snapblk_cache::Result;

use super::process::WorkerProcess;
use super::roles::{Opening, StackOwner};
use crate::Options;

/// What all of a keeper's workers have in common, whichever connection they serve.
pub struct WorkerFactory {
    command_line: Vec<OsString>,
    options: Options,
    /// The shared memory that workers count in.
    meters: File,
    daemon: UnixDatagram,
    /// The warnings that have been logged. Every worker repeats them.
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

    /// How many workers have died or been replaced while they served.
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
    /// This closes our copies of the opening's descriptors. Otherwise a relay would stay open after the
    /// worker had died, and we would wait on it.
    pub fn send_opening(
        &self,
        worker: &WorkerProcess,
        opening: Opening,
        owner: &dyn StackOwner,
    ) -> io::Result<()> {
        let mut descriptors = Vec::from_iter(owner.writer_lock());
        descriptors.extend([
            opening.connection.as_fd(),
            opening.inflight.as_fd(),
            self.meters.as_fd(),
            self.daemon.as_fd(),
        ]);
        worker.channel.send_with(&opening.command, &descriptors)
    }

    /// Logs, once, that workers lack some protection.
    pub fn warn_unconfined(&mut self, warning: String) {
        if !self.logged_warnings.contains(&warning) {
            tracing::warn!("{warning}");
            self.logged_warnings.push(warning);
        }
    }
}
