//! What the keeper holds for as long as one connection lasts.

use std::time::{Duration, Instant};

use snapblk_cache::{Code, Context, Error, Result};

use super::process::WorkerProcess;
use crate::backoff::Backoff;
use crate::owner::ServerEvent;

const FIRST_RESTART_DELAY: Duration = Duration::from_millis(1);
pub const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(1);

/// A connection and its worker. Dropping it closes the one and kills the other.
pub struct Attachment<C> {
    pub connection: C,
    /// `None` between a worker that has failed and the next try.
    pub worker: Option<WorkerProcess>,
    /// Schedules that try.
    pub restart: Backoff,
    pub upgrade: Option<PendingUpgrade>,
    /// Why the last upgrade has left the old worker in place, if it has.
    pub upgrade_failure: Option<Error>,
    /// Whether any worker has started on this connection, so that a guest may be running.
    pub has_been_served: bool,
    /// Whether the worker has seen the other side end the connection.
    pub has_ended: bool,
    /// Why requests are being held, if any are.
    pub stalled: Option<String>,
    /// What the worker has reported, and the keeper has yet to pass on.
    pub untold: Vec<ServerEvent>,
}

/// An upgrade that has failed, and is to be tried again.
#[derive(Clone, Copy, Debug)]
pub struct PendingUpgrade {
    pub due: Instant,
    pub failures: u32,
}

impl<C> Attachment<C> {
    pub fn new(connection: C) -> Self {
        Self {
            connection,
            worker: None,
            restart: Backoff::new(FIRST_RESTART_DELAY, LONGEST_RESTART_DELAY),
            upgrade: None,
            upgrade_failure: None,
            has_been_served: false,
            has_ended: false,
            stalled: None,
            untold: Vec::new(),
        }
    }

    /// When a restart or an upgrade is next tried.
    pub fn deadline(&self) -> Option<Instant> {
        let upgrade_due = self.upgrade.map(|upgrade| upgrade.due);
        [self.restart.due(), upgrade_due]
            .into_iter()
            .flatten()
            .min()
    }

    /// Fails unless the last upgrade has put a new worker in place.
    pub fn check_upgraded(&self) -> Result<()> {
        if let Some(error) = &self.upgrade_failure {
            return Err(error.clone()).context(|| "the old worker goes on");
        }
        if self.worker.is_none() {
            return Err(Code::Failed.error(self.stalled.clone().unwrap_or_default()));
        }
        Ok(())
    }

    /// Makes this the worker that serves the connection.
    pub fn adopt(&mut self, worker: WorkerProcess) {
        self.worker = Some(worker);
        self.stalled = None;
    }
}
