//! Keeps the kernel's writeback cache in step with the disk: has it pass on the writes that it holds,
//! and tells it the file's size.
//!
//! Both take a system call on the mounted file, and the keeper must never make one. A process cannot die
//! while it waits for a FUSE request, and the kernel gives up on the request only once every process
//! that holds the connection has died. So a process without the connection, the *syncer*, makes them.

use std::os::fd::{AsFd, BorrowedFd};

use snapblk_cache::{Code, Context, Error, Result};

use crate::fuse::mount_point::MountPoint;
use crate::keeper::{WorkerFactory, WorkerProcess};
use crate::owner::control::Client;
use crate::worker::protocol::{CachedFile, Command, Notice};

#[derive(Default)]
pub struct WritebackCache {
    syncer: Option<WorkerProcess>,
    /// The commands that asked before the syncer started.
    covered: Vec<Client>,
    /// The commands that need the next syncer, since this one may miss their writes.
    waiting: Vec<Client>,
    /// The size that the last syncer was given.
    size_bytes: u64,
    /// Why the last syncer has failed, if it has.
    failure: Option<Error>,
}

impl WritebackCache {
    /// Answers a command once the cache is in step.
    pub fn request(&mut self, client: Client) {
        self.waiting.push(client);
    }

    /// Whether the kernel is known to have this size for the file.
    pub fn knows_size(&self, size_bytes: u64) -> bool {
        self.size_bytes == size_bytes && self.syncer.is_none() && self.failure.is_none()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Starts a syncer if none is running, and a command waits or the worker serves a new size.
    pub fn start_if_needed(
        &mut self,
        factory: &WorkerFactory,
        mount_point: &MountPoint,
        size_bytes: u64,
    ) {
        let is_needed = !self.waiting.is_empty() || size_bytes != self.size_bytes;
        if self.syncer.is_some() || !is_needed {
            return;
        }
        self.covered = std::mem::take(&mut self.waiting);
        self.size_bytes = size_bytes;
        match start_syncer(factory, mount_point, size_bytes) {
            Ok(syncer) => self.syncer = Some(syncer),
            Err(error) => self.conclude(Err(error)),
        }
    }

    /// Becomes readable when it is time for [`Self::finish`].
    pub fn syncer(&self) -> Option<BorrowedFd<'_>> {
        self.syncer.as_ref().map(|syncer| syncer.channel.as_fd())
    }

    /// Takes the syncer's result, and answers the commands that it has covered.
    pub fn finish(&mut self) {
        let Some(syncer) = self.syncer.take() else {
            return;
        };
        let result = match syncer.channel.receive() {
            Ok(Some(Notice::WrittenBack(result))) => result,
            _ => Err(Code::Failed.error("the process that synced the file has died")),
        };
        self.conclude(result);
    }

    /// Fails every command that waits. A syncer goes on.
    pub fn refuse_all(&mut self, cause: Error) {
        let refusal = explain(Err(cause));
        for client in self.covered.drain(..).chain(self.waiting.drain(..)) {
            client.answer(&refusal);
        }
    }

    fn conclude(&mut self, result: Result<()>) {
        let result = explain(result);
        for client in self.covered.drain(..) {
            client.answer(&result);
        }
        self.failure = result.err();
    }
}

fn explain(result: Result<()>) -> Result<()> {
    result.context(|| "the kernel cannot write back its cache of the mounted file")
}

fn start_syncer(
    factory: &WorkerFactory,
    mount_point: &MountPoint,
    size_bytes: u64,
) -> Result<WorkerProcess> {
    let Some(device) = mount_point.device() else {
        let message = "the file has been taken from its path; close it, and try again";
        return Err(Code::Busy.error(message));
    };
    let syncer = factory.spawn()?;
    syncer.channel.send(&Command::WriteBack(CachedFile {
        path: mount_point.path().to_owned(),
        device,
        size_bytes,
    }))?;
    Ok(syncer)
}
