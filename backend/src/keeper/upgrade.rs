//! Replaces a healthy worker with the installed one.
//!
//! The old worker serves while the new one reads the sealed layers, starts its threads, confines
//! itself and maps the guest's memory. Only attaching the overlays and taking requests must wait
//! until the old one is dead.

use std::mem::discriminant;
use std::time::{Duration, Instant};

use snapblk_cache::{Code, Context, Error, Result};

use super::attachment::PendingUpgrade;
use super::process::{START_TIMEOUT, WorkerProcess};
use super::roles::Connection;
use super::supervisor::Supervisor;
use crate::worker::protocol::{Command, Notice};

/// The first delay between two tries. Each is twice the last, so they add up to five seconds.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_TRIES: u32 = 10;

/// A worker that is as ready as it can be while another one serves.
struct Successor<C: Connection> {
    worker: WorkerProcess,
    /// A worker of the first release has none yet, since it can show no more than that it runs.
    handover: Option<C::Handover>,
}

impl<C: Connection> Supervisor<'_, C> {
    /// Replaces the worker. If the new one cannot start, the old one goes on, and a retry is scheduled.
    pub fn upgrade(&mut self) -> Result<()> {
        self.try_upgrade(0)
    }

    /// Tries an upgrade that has failed again, if its delay is over.
    pub fn upgrade_if_due(&mut self, now: Instant) -> Result<()> {
        match self.attachment.upgrade {
            Some(pending) if pending.due <= now => self.try_upgrade(pending.failures),
            _ => Ok(()),
        }
    }

    fn try_upgrade(&mut self, earlier_failures: u32) -> Result<()> {
        if self.attachment.worker.is_none() {
            return self.start_worker();
        }

        let started = Instant::now();
        let successor = match self.prepare_successor() {
            Ok(successor) => successor,
            Err(error) => {
                // The keeper answers nobody while it waits, so a binary that hangs gets no second try.
                let has_hung = started.elapsed() >= START_TIMEOUT;
                let failures = if has_hung {
                    MAX_TRIES
                } else {
                    earlier_failures + 1
                };
                self.postpone_upgrade(failures, &error);
                return Ok(());
            }
        };

        self.factory.count_restart();
        self.end_worker();
        match self.hand_over(successor) {
            Ok(()) => Ok(()),
            Err(error) => self.worker_failed(error),
        }
    }

    fn postpone_upgrade(&mut self, failures: u32, error: &Error) {
        self.attachment.upgrade_failure = Some(error.clone());
        if failures >= MAX_TRIES {
            tracing::error!(
                "keeping the old worker: {error}; put that right, and run \"snapblk reload\""
            );
            self.attachment.upgrade = None;
            return;
        }

        tracing::warn!("keeping the old worker for now: {error}");
        let delay = FIRST_RETRY_DELAY * 2u32.pow(failures - 1);
        self.attachment.upgrade = Some(PendingUpgrade {
            due: Instant::now() + delay,
            failures,
        });
    }

    fn prepare_successor(&mut self) -> Result<Successor<C>> {
        let worker = self.spawn_installed()?;
        if worker.is_revision_0 {
            return Ok(Successor {
                worker,
                handover: None,
            });
        }

        let (opening, handover) = self.open_for_worker()?;
        self.factory.send_opening(&worker, opening, self.owner)?;

        let layers = self.owner.layers();
        let prepare = Command::Prepare {
            size_bytes: layers.size_bytes(),
            layers: layers.describe(),
        };
        worker.channel.send_with(&prepare, &layers.descriptors())?;
        self.wait_for(&worker, &Notice::Prepared)?;

        self.attachment
            .connection
            .prepare(&handover)
            .context(|| "the new worker cannot take the guest's memory")?;
        Ok(Successor {
            worker,
            handover: Some(handover),
        })
    }

    /// The old worker is dead, so the guest waits for all of this.
    fn hand_over(&mut self, successor: Successor<C>) -> Result<()> {
        let worker = successor.worker;
        tracing::info!("replacing the worker with process {}", worker.id());
        let Some(handover) = successor.handover else {
            return self.hand_disk_to(worker);
        };

        worker.send_load(self.owner.start_device())?;
        self.wait_for(&worker, &Notice::TookOver)?;
        self.attachment.connection.switch_to(handover)?;
        self.attachment.adopt(worker);
        Ok(())
    }

    fn wait_for(&mut self, worker: &WorkerProcess, expected: &Notice) -> Result<()> {
        loop {
            let notice = worker
                .channel
                .receive()
                .context(|| "the new worker does not answer")?;
            let Some(notice) = notice else {
                let message = format!("worker {} died as it started", worker.id());
                return Err(Code::Failed.error(message));
            };

            match notice {
                notice if discriminant(&notice) == discriminant(expected) => return Ok(()),
                Notice::Unconfined(warning) => self.factory.warn_unconfined(warning),
                Notice::Failed(error) | Notice::GaveUp(error) => return Err(error),
                notice => return Err(Code::Failed.error(format!("the new worker said {notice:?}"))),
            }
        }
    }
}
