//! What the keeper holds for as long as one connection lasts.

use std::time::{Duration, Instant};

use super::process::WorkerProcess;
use crate::backoff::Backoff;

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
    /// Whether any worker has started on this connection, so that a guest may be running.
    pub has_been_served: bool,
    /// Whether the worker has seen the other side end the connection.
    pub has_ended: bool,
    /// Why requests are being held, if any are.
    pub stalled: Option<String>,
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
            has_been_served: false,
            has_ended: false,
            stalled: None,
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

    /// Makes this the worker that serves the connection.
    pub fn adopt(&mut self, worker: WorkerProcess) {
        self.worker = Some(worker);
        self.stalled = None;
    }
}
