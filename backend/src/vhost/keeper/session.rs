//! One VMM's connection, relayed to whichever worker is alive.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use snapblk_cache::ipc::channel::is_hang_up;
use vhost::vhost_user::message::{BackendReq, FrontendReq};

use super::firecracker::{self, Drive};
use super::message::Message;
use super::setup::Setup;
use crate::vhost::virtio::inflight;

/// How long a VMM may take over the rest of a message, or to read an answer.
const VMM_PATIENCE: Duration = Duration::from_secs(10);

/// What the keeper must do after a message from the VMM or the worker.
#[derive(Debug)]
pub enum Next {
    GoOn,
    /// The record of requests in flight is another one now, and the worker has the old one.
    ReplaceWorker,
    /// The worker may be alive, but a message to it or from it was lost.
    RelayFailed(io::Error),
}

#[derive(Debug)]
pub struct Session {
    vmm: UnixStream,
    /// The relay to the worker, until that end breaks.
    worker: Option<UnixStream>,
    setup: Setup,
    /// A message that the worker has not answered yet. A new worker hears it again.
    unanswered: Option<Message>,
    inflight: File,
    /// Where the VMM hears of a new size, if it asked to.
    events: Option<UnixStream>,
    drive: Option<Drive>,
    /// The size that is served, and the one that the VMM was last told of.
    size_bytes: u64,
    announced_bytes: u64,
}

impl Session {
    pub fn new(
        vmm: UnixStream,
        inflight: File,
        size_bytes: u64,
        drive: Option<Drive>,
    ) -> io::Result<Self> {
        vmm.set_nonblocking(false)?;
        vmm.set_read_timeout(Some(VMM_PATIENCE))?;
        vmm.set_write_timeout(Some(VMM_PATIENCE))?;
        Ok(Self {
            vmm,
            worker: None,
            setup: Setup::default(),
            unanswered: None,
            inflight,
            events: None,
            drive,
            size_bytes,
            announced_bytes: size_bytes,
        })
    }

    pub fn vmm(&self) -> BorrowedFd<'_> {
        self.vmm.as_fd()
    }

    pub fn inflight(&self) -> BorrowedFd<'_> {
        self.inflight.as_fd()
    }

    /// Whether the VMM's next message must wait for the answer to its last.
    pub fn is_waiting(&self) -> bool {
        self.unanswered.is_some()
    }

    /// The socket on which an answer is due.
    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.worker
            .as_ref()
            .filter(|_| self.is_waiting())
            .map(AsFd::as_fd)
    }

    /// Tells a new worker all that it can hear while another one serves.
    pub fn introduce(&self, worker: &UnixStream) -> io::Result<()> {
        self.setup.replay_connection(worker)
    }

    /// Turns to a worker that has been introduced, and has it start the queues.
    pub fn relay_to(&mut self, worker: UnixStream) -> io::Result<()> {
        self.setup.replay_queues(&worker)?;
        if let Some(message) = &self.unanswered {
            message.send(&worker)?;
        }
        self.worker = Some(worker);
        Ok(())
    }

    /// Keeps the VMM's messages for the next worker from now on.
    pub fn forget_worker(&mut self) {
        self.worker = None;
    }

    fn lose_relay(&mut self, error: io::Error) -> Next {
        self.forget_worker();
        // A worker that has hung up is about to exit, and says why on its channel.
        if is_hang_up(&error) {
            Next::GoOn
        } else {
            Next::RelayFailed(error)
        }
    }

    /// Takes one message from the VMM. An error ends the session.
    pub fn hear_vmm(&mut self) -> io::Result<Next> {
        let mut message = Message::receive(&self.vmm)?;
        let answered = self.setup.is_answered(&message);
        let mut next = Next::GoOn;
        match message.request() {
            // QEMU and Cloud Hypervisor keep the record, and hand it back after both our processes have died.
            Some(FrontendReq::GET_INFLIGHT_FD) => return self.offer_inflight(&message),
            Some(FrontendReq::SET_INFLIGHT_FD) => next = self.adopt_inflight(&mut message)?,
            Some(FrontendReq::SET_BACKEND_REQ_FD) => {
                self.events = message.descriptors.pop().map(UnixStream::from)
            }
            _ => {
                if let Some(worker) = &self.worker
                    && let Err(error) = message.send(worker)
                {
                    next = self.lose_relay(error);
                }
                if answered {
                    self.unanswered = Some(message);
                } else {
                    self.record(message);
                }
                return Ok(next);
            }
        }
        if answered {
            message.reply(0u64.to_le_bytes().to_vec()).send(&self.vmm)?;
        }
        Ok(next)
    }

    /// Passes the worker's answer on. An error ends the session.
    pub fn hear_worker(&mut self) -> io::Result<Next> {
        let (Some(worker), Some(message)) = (&self.worker, &self.unanswered) else {
            return Ok(Next::GoOn);
        };
        let answer = match Message::receive(worker) {
            Ok(answer) => answer,
            Err(error) => return Ok(self.lose_relay(error)),
        };
        if Setup::is_refusal(message, &answer) {
            // The worker exits next. Either its successor takes the message, or the session ends.
            self.forget_worker();
            return Ok(Next::GoOn);
        }
        if let Some(message) = self.unanswered.take() {
            self.record(message);
        }
        answer.send(&self.vmm)?;
        Ok(Next::GoOn)
    }

    /// Notes the size that the worker now serves.
    pub fn set_size(&mut self, size_bytes: u64) {
        self.size_bytes = size_bytes;
        self.announce_size();
    }

    /// Tells the VMM to read the configuration again, as soon as its guest's driver has started.
    fn announce_size(&mut self) {
        if self.announced_bytes == self.size_bytes || !self.setup.has_started() {
            return;
        }
        self.announced_bytes = self.size_bytes;
        self.drive.iter().for_each(Drive::announce_new_size);
        if let Some(events) = &self.events {
            let _ = events.set_nonblocking(true);
            let _ = Message::new(BackendReq::CONFIG_CHANGE_MSG, Vec::new()).send(events);
        }
    }

    fn record(&mut self, message: Message) {
        if message.request() == Some(FrontendReq::GET_CONFIG) && self.events.is_none() {
            self.setup
                .first_call()
                .into_iter()
                .for_each(firecracker::repeat_interrupt);
        }
        self.setup.record(message);
        self.announce_size();
    }

    fn offer_inflight(&mut self, message: &Message) -> io::Result<Next> {
        // The length and offset of the record, then the number and size of the queues as they were asked for.
        let mut body = [(inflight::RECORD_BYTES as u64).to_le_bytes(), [0; 8]].concat();
        body.extend(message.body.get(16..).unwrap_or_default());
        // A VMM asks when it has no record, as after a reset, so whatever ours held is void.
        let fresh = inflight::create()?;
        Message {
            descriptors: vec![fresh.into()],
            ..message.reply(body)
        }
        .send(&self.vmm)
        .map(|()| Next::GoOn)
    }

    fn adopt_inflight(&mut self, message: &mut Message) -> io::Result<Next> {
        let file = File::from(
            message
                .descriptors
                .pop()
                .ok_or_else(|| io::Error::other("SET_INFLIGHT_FD has no descriptor"))?,
        );
        let (theirs, ours) = (file.metadata()?, self.inflight.metadata()?);
        if (theirs.dev(), theirs.ino()) == (ours.dev(), ours.ino()) {
            return Ok(Next::GoOn);
        }
        let sealed = rustix::fs::fcntl_get_seals(&file)
            .is_ok_and(|seals| seals.contains(rustix::fs::SealFlags::SHRINK));
        if theirs.len() != ours.len() || !sealed {
            return Err(io::Error::other(
                "its record of requests in flight was made by another kind of backend",
            ));
        }
        self.inflight = file;
        Ok(Next::ReplaceWorker)
    }
}
