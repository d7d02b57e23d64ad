//! Replaces a healthy worker with the installed one.
//!
//! The old worker serves while the new one reads the sealed layers, starts its threads, confines itself and maps
//! the guest's memory. Only attaching the overlays and starting the queues must wait for its death.

use std::mem::discriminant;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use snapblk_cache::{Code, Context, Result};

use super::Keeper;
use super::process::{Process, START_TIMEOUT};
use crate::vhost::worker::protocol::{Command, Notice};

/// The waits between the tries. Each is twice the last, so they add up to five seconds.
const FIRST_DELAY: Duration = Duration::from_millis(10);
const MAX_TRIES: u32 = 10;

/// An upgrade that has failed, and is to be tried again.
#[derive(Clone, Copy, Debug)]
pub struct PendingUpgrade {
    pub due: Instant,
    pub failures: u32,
}

/// A worker that is as ready as it can be while another one serves.
enum Successor {
    Prepared {
        worker: Process,
        relay: UnixStream,
    },
    /// One of the first release, which can show no more than that it runs.
    Unprepared(Process),
}

impl Keeper {
    /// Makes a try, after so many that have failed.
    pub(super) fn upgrade(&mut self, failures: u32) {
        if self.attachment.is_none() {
            return;
        }
        if self.worker().is_none() {
            return self.start_worker();
        }
        let started = Instant::now();
        let successor = match self.prepare_successor() {
            Ok(successor) => successor,
            // The keeper answers nobody while it waits, so it does not wait for a binary that hangs again.
            Err(error) if started.elapsed() >= START_TIMEOUT => {
                return self.postpone_upgrade(MAX_TRIES, &error);
            }
            Err(error) => return self.postpone_upgrade(failures + 1, &error),
        };
        self.worker_restarts += 1;
        self.end_worker();
        if let Err(error) = self.hand_over(successor) {
            self.worker_failed(&error);
        }
    }

    fn postpone_upgrade(&mut self, failures: u32, error: &snapblk_cache::Error) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        if failures < MAX_TRIES {
            let delay = FIRST_DELAY * (1 << (failures - 1));
            tracing::warn!("keeping the old worker for now: {error}");
            attachment.upgrade = Some(PendingUpgrade {
                due: Instant::now() + delay,
                failures,
            });
        } else {
            tracing::error!(
                "keeping the old worker: {error}; put that right, and send SIGHUP again"
            );
            attachment.upgrade = None;
        }
    }

    fn prepare_successor(&mut self) -> Result<Successor> {
        let worker = Process::spawn(&self.worker)?;
        if !worker.can_prepare {
            return Ok(Successor::Unprepared(worker));
        }
        let (listener, relay) = self.connected_listener()?;
        relay.set_read_timeout(Some(START_TIMEOUT))?;
        self.send_start(&worker, listener)?;
        let (layers, descriptors) = self.layers.describe();
        let prepare = Command::Prepare {
            size_bytes: self.layers.size_bytes(),
            layers,
        };
        worker.channel.send_with(&prepare, &descriptors)?;
        self.wait_for(&worker, &Notice::Prepared)?;
        if let Some(attachment) = &self.attachment {
            attachment
                .session
                .introduce(&relay)
                .context(|| "the new worker cannot take the guest's memory")?;
        }
        Ok(Successor::Prepared { worker, relay })
    }

    fn hand_over(&mut self, successor: Successor) -> Result<()> {
        let (Successor::Prepared { worker, .. } | Successor::Unprepared(worker)) = &successor;
        tracing::info!("replacing the worker with process {}", worker.id());
        let (worker, relay) = match successor {
            Successor::Prepared { worker, relay } => (worker, relay),
            Successor::Unprepared(worker) => return self.hand_disk_to(worker),
        };
        let number = self.layers.begin_load();
        self.send_load(&worker, number)?;
        self.wait_for(&worker, &Notice::TookOver)?;
        if let Some(attachment) = &mut self.attachment {
            attachment.session.relay_to(relay)?;
        }
        self.adopt(worker);
        Ok(())
    }

    fn wait_for(&mut self, worker: &Process, expected: &Notice) -> Result<()> {
        loop {
            match worker
                .channel
                .receive()
                .context(|| "the new worker does not answer")?
            {
                Some(notice) if discriminant(&notice) == discriminant(expected) => return Ok(()),
                Some(Notice::Unconfined(lack)) => self.warn_unconfined(lack),
                Some(Notice::Failed(error) | Notice::GaveUp(error)) => return Err(error),
                Some(notice) => {
                    return Err(Code::Failed.error(format!("the new worker said {notice:?}")));
                }
                None => {
                    return Err(
                        Code::Failed.error(format!("worker {} died as it started", worker.id()))
                    );
                }
            }
        }
    }
}
