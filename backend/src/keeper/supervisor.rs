//! Keeps a worker running for as long as the connection lasts.

use std::io;
use std::time::{Duration, Instant};

use snapblk_cache::ipc::channel::is_hang_up;
use snapblk_cache::{Code, Error, Result};

use super::attachment::{Attachment, LONGEST_RESTART_DELAY};
use super::factory::WorkerFactory;
use super::process::WorkerProcess;
use super::roles::{Connection, Opening, StackOwner};
use crate::disk::driver::Loaded;
use crate::owner::ServerEvent;
use crate::worker::protocol::{Notice, is_permanent};

/// The death of a worker that is younger than this counts as a failure to start.
const SHORT_LIFE: Duration = Duration::from_millis(20);

/// The parts of a keeper that starting and replacing a worker needs.
///
/// A worker that fails is replaced, and that is no error here. A public method fails only if no
/// worker could serve this connection, and then the keeper closes it.
pub struct Supervisor<'a, C> {
    pub attachment: &'a mut Attachment<C>,
    pub factory: &'a mut WorkerFactory,
    pub owner: &'a mut dyn StackOwner,
}

impl<C: Connection> Supervisor<'_, C> {
    /// Ends the worker, if there is one, and starts another.
    pub fn start_worker(&mut self) -> Result<()> {
        self.end_worker();
        match self.spawn_worker() {
            Ok(()) => Ok(()),
            Err(error) => self.worker_failed(error),
        }
    }

    /// Starts a worker and waits until it serves. If it cannot, this fails, and tries no other.
    pub fn start_first_worker(&mut self) -> Result<()> {
        self.spawn_worker()?;
        while !self.attachment.has_been_served {
            self.receive_notice()?;
            if self.attachment.worker.is_none() {
                let why = self.attachment.stalled.take().unwrap_or_default();
                return Err(Code::Failed.error(why));
            }
        }
        Ok(())
    }

    /// Starts a worker if the delay after the last failure is over.
    pub fn restart_if_due(&mut self, now: Instant) -> Result<()> {
        if self.attachment.restart.is_due(now) {
            self.start_worker()?;
        }
        Ok(())
    }

    /// Sends the worker the load that the owner has for it, if there is one.
    pub fn send_pending_load(&mut self) -> Result<()> {
        let Some(worker) = &self.attachment.worker else {
            return Ok(());
        };
        let Some(load) = self.owner.take_load() else {
            return Ok(());
        };
        match worker.send_load(load) {
            Ok(()) => Ok(()),
            // The worker's channel reports its death next, and its successor gets the stack.
            Err(error) if is_hang_up(&error) => Ok(()),
            // Half a message may have gone out, so the channel is of no more use.
            Err(error) => self.worker_failed(error.into()),
        }
    }

    /// Acts on the worker's next notice, or on its death.
    pub fn receive_notice(&mut self) -> Result<()> {
        let Some(worker) = &mut self.attachment.worker else {
            return Ok(());
        };
        let Ok(Some(notice)) = worker.channel.receive() else {
            return self.worker_died();
        };

        match notice {
            Notice::Loaded(loaded) => {
                worker.has_loaded = true;
                self.finish_load(loaded);
            }
            Notice::Stalled(reason) => self.attachment.stalled = reason,
            Notice::Written(overlay) => self.attachment.untold.push(ServerEvent::Written(overlay)),
            Notice::RequestsFailed { requests, reason } => {
                let event = ServerEvent::RequestsFailed { requests, reason };
                self.attachment.untold.push(event);
            }
            Notice::Unconfined(warning) => self.factory.warn_unconfined(warning),
            Notice::Failed(error) => return self.worker_failed(error),
            Notice::GaveUp(error) => return Err(error),
            Notice::Unmounted => self.attachment.has_ended = true,
            // A process that serves nothing sends this.
            Notice::WrittenBack(_) => {}
            // These belong to a worker's start, which is over.
            Notice::Hello | Notice::Revision(_) | Notice::Prepared | Notice::TookOver => {}
        }
        Ok(())
    }

    /// Ends the worker, if there is one, and schedules the start of another.
    pub fn worker_failed(&mut self, error: Error) -> Result<()> {
        let age = self.attachment.worker.as_ref().map(WorkerProcess::age);
        if age.is_some() {
            self.factory.count_restart();
        }
        self.end_worker();

        // A running guest would hang for good without its connection. One that has yet to boot is
        // better off with an error.
        if is_permanent(&error) && !self.attachment.has_been_served {
            return Err(error);
        }

        if age.is_some_and(|age| age > LONGEST_RESTART_DELAY) {
            self.attachment.restart.reset();
        }
        let delay = self.attachment.restart.schedule(Instant::now());
        tracing::warn!("{error}; starting another worker in {delay:?}");
        self.attachment.stalled = Some(format!("there is no worker: {error}"));
        self.owner.device_delayed();
        Ok(())
    }

    /// Returns once no worker can touch the disk or the guest.
    pub fn end_worker(&mut self) {
        // Dropping the worker kills it, and waits for it.
        self.attachment.worker = None;
        self.attachment.connection.forget_worker();
        self.attachment.restart.cancel();
        // The next worker is the installed one anyway.
        self.attachment.upgrade = None;
        self.attachment.upgrade_failure = None;
        self.owner.device_stopped();
    }

    /// Gives the disk and the connection to a worker that has only greeted us. There must be no other.
    pub(super) fn hand_disk_to(&mut self, worker: WorkerProcess) -> Result<()> {
        // A worker of the first release ends no epoch, so a redo slot that its predecessor has left
        // could undo its flushed writes.
        if worker.is_revision_0
            && let Err(error) = self.owner.sync()
        {
            tracing::error!("{error}");
        }

        if worker.is_revision_0 {
            self.owner.expect_revision_0_device()?;
        }

        let (opening, handover) = self.open_for_worker()?;
        match self.set_up(&worker, opening, handover) {
            Ok(()) => {}
            // A worker that has hung up is about to exit, and says why on its channel.
            Err(error) if is_hang_up(&error) => {}
            Err(error) => return Err(error.into()),
        }
        self.attachment.adopt(worker);
        Ok(())
    }

    /// Starts the installed program, and checks that it could serve this connection.
    pub(super) fn spawn_installed(&self) -> Result<WorkerProcess> {
        let worker = self.factory.spawn()?;
        if worker.is_revision_0 && !C::TAKES_REVISION_0 {
            let message =
                "the installed snapblk-backend is too old to be a mount's worker; upgrade it";
            return Err(Code::Unsupported.error(message));
        }
        if worker.is_revision_0 && self.factory.options().is_leased {
            let message = "the installed snapblk-backend is too old to obey a lease; upgrade it";
            return Err(Code::Unsupported.error(message));
        }
        Ok(worker)
    }

    pub(super) fn open_for_worker(&self) -> Result<(Opening, C::Handover)> {
        let options = self.factory.options().clone();
        self.attachment.connection.open_for_worker(options)
    }

    fn spawn_worker(&mut self) -> Result<()> {
        if !self.attachment.has_been_served {
            self.owner.catch_up()?;
        }
        let worker = self.spawn_installed()?;
        self.hand_disk_to(worker)
    }

    fn set_up(
        &mut self,
        worker: &WorkerProcess,
        opening: Opening,
        handover: C::Handover,
    ) -> io::Result<()> {
        self.factory.send_opening(worker, opening, self.owner)?;
        worker.send_load(self.owner.start_device())?;
        self.attachment.connection.prepare(&handover)?;
        self.attachment.connection.switch_to(handover)
    }

    fn finish_load(&mut self, loaded: Loaded) {
        self.attachment.has_been_served = true;
        if self.owner.is_confirmed_by(&loaded) {
            let size_bytes = self.owner.layers().size_bytes();
            self.attachment.connection.set_size(size_bytes);
        }
        self.owner.finish_load(loaded);
    }

    fn worker_died(&mut self) -> Result<()> {
        let Some(worker) = &mut self.attachment.worker else {
            return Ok(());
        };
        let had_started = worker.has_loaded && worker.age() >= SHORT_LIFE;
        let status = match worker.kill() {
            Some(status) => status.to_string(),
            None => "lost".into(),
        };
        let death = format!("worker {} died ({status})", worker.id());
        if !had_started {
            return self.worker_failed(Code::Failed.error(death));
        }

        tracing::warn!("{death}; starting another");
        self.attachment.restart.reset();
        self.factory.count_restart();
        self.start_worker()
    }
}
