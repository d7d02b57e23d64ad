//! Briefs a keeper's worker, hears from it, and replaces it.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use snapblk_cache::root::RunFile;
use snapblk_cache::socket::{self, Socket};
use snapblk_cache::{Code, Result};

use super::Keeper;
use super::process::Process;
use crate::worker::protocol::{Command, Notice};

/// A worker that dies this soon after its start, again and again, is restarted more and more slowly.
const SHORT_LIFE: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) fn hear_worker(&mut self) {
        let Some(attachment) = &mut self.attachment else { return };
        match attachment.worker.channel.receive() {
            Ok(Some(Notice::Hello)) => {}
            Ok(Some(Notice::Unconfined(lack))) if self.unconfined.contains(&lack) => {}
            Ok(Some(Notice::Unconfined(lack))) => {
                tracing::warn!("{lack}");
                self.unconfined.push(lack);
            }
            Ok(Some(Notice::Stalled(reason))) => attachment.stalled = reason,
            Ok(Some(Notice::GaveUp(error))) => self.drop_vmm(&error),
            Ok(Some(Notice::Loaded { number, result })) => {
                if self.layers.is_current_load(number) {
                    self.finish_load(result);
                }
            }
            Ok(None) | Err(_) => {
                let status =
                    attachment.worker.end().map_or_else(|| "lost".into(), |status| status.to_string());
                tracing::warn!("worker {} died ({status}); starting another", attachment.worker.id());
                let short = attachment.worker_started.elapsed() < SHORT_LIFE;
                self.backoff = if short {
                    (self.backoff * 2 + Duration::from_millis(1)).min(LONGEST_BACKOFF)
                } else {
                    Duration::ZERO
                };
                std::thread::sleep(self.backoff);
                self.worker_restarts += 1;
                self.replace_worker(None);
            }
        }
    }

    /// The old worker goes on until the new one has shown that it runs.
    pub(super) fn upgrade(&mut self) {
        match self.attachment.is_some().then(|| Process::spawn(&self.worker)) {
            None => {}
            Some(Err(error)) => tracing::error!("keeping the old worker: {error}"),
            Some(Ok(worker)) => {
                tracing::info!("replacing the worker with process {}", worker.id());
                self.worker_restarts += 1;
                self.replace_worker(Some(worker));
            }
        }
    }

    pub(super) fn replace_worker(&mut self, ready: Option<Process>) {
        let Some(attachment) = &mut self.attachment else { return };
        attachment.worker.end();
        self.layers.witness();
        (attachment.worker_started, attachment.stalled) = (Instant::now(), None);
        let replaced =
            ready.map_or_else(|| Process::spawn(&self.worker), Ok).map(|new| attachment.worker = new);
        // The dead worker's channel stays at its end, so the next turn of the loop tries again.
        if let Err(error) = replaced.and_then(|()| self.brief_worker()) {
            tracing::error!("{error}");
            self.attachment.iter_mut().for_each(|attachment| {
                attachment.worker.end();
                attachment.worker_started = Instant::now();
            });
        }
    }

    /// Gives a new worker the disk and the connection.
    pub(super) fn brief_worker(&mut self) -> Result<()> {
        let Some(attachment) = &self.attachment else { return Ok(()) };
        let (listener, relay) = self.connected_listener()?;
        let start = Command::Start { disk: self.disk, options: self.options.clone() };
        let descriptors = [
            self.writer_lock.as_fd(),
            listener.as_fd(),
            attachment.session.inflight(),
            self.meters.0.as_fd(),
            self.daemon.as_fd(),
        ];
        let _ = attachment.worker.channel.send_with(&start, &descriptors);
        // Our copy would keep the relay open, and us waiting, after the worker had died.
        drop(listener);
        self.send_stack();
        if let Some(attachment) = &mut self.attachment {
            attachment.session.relay_to(relay);
        }
        Ok(())
    }

    /// `vhost-user-backend` takes its connection only from a listener. This one has ours waiting, and no
    /// name by which anyone else could connect.
    fn connected_listener(&self) -> Result<(UnixListener, UnixStream)> {
        let path = self.catalog.root().run_file(self.disk, RunFile::WorkerSocket);
        let bound = Socket::bind(&path)?;
        let relay = socket::connect(&path)?
            .ok_or_else(|| Code::Failed.error(format!("{} vanished", path.display())))?;
        Ok((bound.listener.try_clone()?, relay))
    }

    /// If the worker is dead, its channel says so next, and its successor gets the stack.
    pub(super) fn send_stack(&mut self) {
        let number = self.layers.begin_load();
        let (layers, descriptors) = self.layers.describe();
        let load =
            Command::Load { number, size_bytes: self.layers.size_bytes(), layers, limits: self.limits };
        self.attachment
            .iter()
            .for_each(|attachment| _ = attachment.worker.channel.send_with(&load, &descriptors));
    }
}
