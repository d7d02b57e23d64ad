//! Starts a keeper's worker, hears from it, and starts another for as long as the VMM stays.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::channel::is_hang_up;
use snapblk_cache::ipc::socket::{self, Socket};
use snapblk_cache::{Code, Error, Result};

use super::Keeper;
use super::process::Process;
use crate::vhost::worker::notices::is_lasting;
use crate::vhost::worker::protocol::{Command, Notice};

/// The death of a worker that is younger than this counts as a failure to start.
const SHORT_LIFE: Duration = Duration::from_millis(20);
/// The waits between workers that fail. Each is twice the last.
const FIRST_RESTART_DELAY: Duration = Duration::from_millis(1);
const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) fn hear_worker(&mut self) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        let Some(worker) = &mut attachment.worker else {
            return;
        };
        match worker.channel.receive() {
            Ok(Some(Notice::Hello | Notice::Revision(_) | Notice::Prepared | Notice::TookOver)) => {
            }
            Ok(Some(Notice::Unconfined(lack))) => self.warn_unconfined(lack),
            Ok(Some(Notice::Stalled(reason))) => attachment.stalled = reason,
            Ok(Some(Notice::GaveUp(error))) => self.drop_vmm(&error),
            Ok(Some(Notice::Failed(error))) => self.worker_failed(&error),
            Ok(Some(Notice::Loaded { number, result })) => {
                worker.has_loaded = true;
                attachment.has_been_served = true;
                if self.layers.is_current_load(number) {
                    self.finish_load(result);
                }
            }
            Ok(None) | Err(_) => self.worker_died(),
        }
    }

    pub(super) fn warn_unconfined(&mut self, lack: String) {
        if !self.unconfined.contains(&lack) {
            tracing::warn!("{lack}");
            self.unconfined.push(lack);
        }
    }

    fn worker_died(&mut self) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        let Some(worker) = &mut attachment.worker else {
            return;
        };
        let had_started = worker.has_loaded && worker.started.elapsed() >= SHORT_LIFE;
        let status = worker
            .end()
            .map_or_else(|| "lost".into(), |status| status.to_string());
        let death = format!("worker {} died ({status})", worker.id());
        if had_started {
            tracing::warn!("{death}; starting another");
            attachment.restart_delay = Duration::ZERO;
            self.worker_restarts += 1;
            self.start_worker();
        } else {
            self.worker_failed(&Code::Failed.error(death));
        }
    }

    /// Ends the worker, if there is one, and starts another after a wait.
    pub(super) fn worker_failed(&mut self, error: &Error) {
        let life = self.worker().map(|worker| worker.started.elapsed());
        self.worker_restarts += u64::from(life.is_some());
        self.end_worker();
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        // A running guest would hang for good without its connection. One that has yet to boot is better told.
        if is_lasting(error) && !attachment.has_been_served {
            return self.drop_vmm(error);
        }
        if life.is_some_and(|life| life > LONGEST_RESTART_DELAY) {
            attachment.restart_delay = Duration::ZERO;
        }
        let delay =
            (attachment.restart_delay * 2).clamp(FIRST_RESTART_DELAY, LONGEST_RESTART_DELAY);
        tracing::warn!("{error}; starting another worker in {delay:?}");
        attachment.restart_delay = delay;
        attachment.restart_due = Some(Instant::now() + delay);
        attachment.stalled = Some(format!("there is no worker: {error}"));
        if !self.reloading.is_empty() {
            self.load_and_seal();
        }
    }

    /// Returns once no worker can touch the disk or the guest.
    pub(super) fn end_worker(&mut self) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        attachment.worker = None;
        attachment.session.forget_worker();
        attachment.restart_due = None;
        // The next worker is the installed one anyway.
        attachment.upgrade = None;
        self.layers.witness();
    }

    /// Ends the worker, if there is one, and starts another.
    pub(super) fn start_worker(&mut self) {
        self.end_worker();
        if let Err(error) = self.try_to_start_worker() {
            self.worker_failed(&error);
        }
    }

    fn try_to_start_worker(&mut self) -> Result<()> {
        // After a revert, a new guest's writes to the old stack would be in no record.
        let is_new_guest = self
            .attachment
            .as_ref()
            .is_some_and(|attachment| !attachment.has_been_served);
        if self.is_stale && is_new_guest {
            self.turn_to_record()?;
        }
        let worker = Process::spawn(&self.worker)?;
        self.hand_disk_to(worker)
    }

    /// Gives a worker that has only said hello the disk and the connection. There is no other.
    pub(super) fn hand_disk_to(&mut self, worker: Process) -> Result<()> {
        // One of the first release ends no epoch, so a redo slot of its predecessor's could undo its flushed writes.
        if !worker.can_prepare
            && let Err(error) = self.layers.flush()
        {
            tracing::error!("{error}");
        }
        let (listener, relay) = self.connected_listener()?;
        match self.brief(&worker, listener, relay) {
            // A worker that has hung up is about to exit, and says why on its channel.
            Err(error) if !is_hang_up(&error) => return Err(error.into()),
            _ => self.adopt(worker),
        }
        Ok(())
    }

    fn brief(
        &mut self,
        worker: &Process,
        listener: UnixListener,
        relay: UnixStream,
    ) -> io::Result<()> {
        self.send_start(worker, listener)?;
        let number = self.layers.begin_load();
        self.send_load(worker, number)?;
        let Some(attachment) = &mut self.attachment else {
            return Ok(());
        };
        attachment.session.introduce(&relay)?;
        attachment.session.relay_to(relay)
    }

    pub(super) fn adopt(&mut self, worker: Process) {
        if let Some(attachment) = &mut self.attachment {
            attachment.worker = Some(worker);
            attachment.stalled = None;
        }
    }

    /// It closes our copy of `listener`, which would keep the relay open, and us waiting, after the worker had died.
    pub(super) fn send_start(&self, worker: &Process, listener: UnixListener) -> io::Result<()> {
        let Some(attachment) = &self.attachment else {
            return Ok(());
        };
        let start = Command::Start {
            disk: self.disk,
            options: self.options.clone(),
        };
        let descriptors = [
            self.writer_lock.as_fd(),
            listener.as_fd(),
            attachment.session.inflight(),
            self.meters.0.as_fd(),
            self.daemon.as_fd(),
        ];
        worker.channel.send_with(&start, &descriptors)
    }

    /// `vhost-user-backend` takes its connection only from a listener. This one has ours waiting, and no
    /// name by which anyone else could connect.
    pub(super) fn connected_listener(&self) -> Result<(UnixListener, UnixStream)> {
        let path = self
            .catalog
            .root()
            .run_file(self.disk, RunFile::WorkerSocket);
        let bound = Socket::bind(&path)?;
        let relay = socket::connect(&path)?
            .ok_or_else(|| Code::Failed.error(format!("{} vanished", path.display())))?;
        Ok((bound.listener.try_clone()?, relay))
    }

    /// Has the worker turn to the stack. If it is dead, its channel says so next, and its successor gets the stack.
    pub(super) fn send_stack(&mut self) {
        let number = self.layers.begin_load();
        let Some(worker) = self.worker() else { return };
        match self.send_load(worker, number) {
            // Half a message may have gone out, so the channel is of no more use.
            Err(error) if !is_hang_up(&error) => self.worker_failed(&error.into()),
            _ => {}
        }
    }

    pub(super) fn send_load(&self, worker: &Process, number: u64) -> io::Result<()> {
        let (layers, descriptors) = self.layers.describe();
        let load = Command::Load {
            number,
            size_bytes: self.layers.size_bytes(),
            layers,
            limits: self.limits,
        };
        worker.channel.send_with(&load, &descriptors)
    }
}
