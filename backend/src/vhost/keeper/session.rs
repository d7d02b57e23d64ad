//! One VMM's connection, relayed to whichever worker is alive.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::SealFlags;
use snapblk_cache::ipc::channel::is_hang_up;
use vhost::vhost_user::message::{BackendReq, FrontendReq};
use zerocopy::little_endian::U64;
use zerocopy::{Immutable, IntoBytes};

use super::firecracker::{self, Drive};
use super::message::Message;
use super::setup::{self, Setup};
use crate::owner::control::SizeNotice;
use crate::vhost::virtio::inflight;

/// How long a VMM may take over the rest of a message, or to read an answer.
const VMM_TIMEOUT: Duration = Duration::from_secs(10);

/// The start of the body of GET_INFLIGHT_FD. The number and the size of the queues follow it.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct InflightArea {
    bytes: U64,
    offset: U64,
}

/// What the keeper must do after a message from the VMM or the worker.
#[derive(Debug)]
pub enum Next {
    Continue,
    /// The VMM has handed us another record of requests in flight, and the worker has the old one.
    ReplaceWorker,
    /// The worker may be alive, but a message to it or from it was lost.
    RelayFailed(io::Error),
}

#[derive(Debug)]
pub struct Session {
    vmm: UnixStream,
    /// The connection to the worker, until that breaks.
    relay: Option<UnixStream>,
    setup: Setup,
    /// A message that the worker has not answered yet. A new worker is sent it again.
    unanswered: Option<Message>,
    /// The shared record of the requests in flight.
    inflight: File,
    /// The socket on which the VMM is told of a new size, if it has given us one.
    backend_requests: Option<UnixStream>,
    drive: Option<Drive>,
    /// The size that the worker serves.
    size_bytes: u64,
    /// The size that the VMM was last told of.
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
        vmm.set_read_timeout(Some(VMM_TIMEOUT))?;
        vmm.set_write_timeout(Some(VMM_TIMEOUT))?;
        Ok(Self {
            vmm,
            relay: None,
            setup: Setup::default(),
            unanswered: None,
            inflight,
            backend_requests: None,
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

    /// The relay, while the worker owes an answer on it.
    pub fn awaited_relay(&self) -> Option<BorrowedFd<'_>> {
        if !self.is_waiting() {
            return None;
        }
        self.relay.as_ref().map(AsFd::as_fd)
    }

    /// Sends a new worker all the set-up that is safe while another one serves.
    pub fn replay_connection(&self, relay: &UnixStream) -> io::Result<()> {
        self.setup.replay_connection(relay)
    }

    /// Has a worker start the queues, after [`Self::replay_connection`], and relays to it from now on.
    pub fn switch_to(&mut self, relay: UnixStream) -> io::Result<()> {
        self.setup.replay_queues(&relay)?;
        if let Some(message) = &self.unanswered {
            self.setup.send(message, &relay)?;
        }
        self.relay = Some(relay);
        Ok(())
    }

    /// Keeps the VMM's messages for the next worker from now on.
    pub fn forget_worker(&mut self) {
        self.relay = None;
    }

    /// Takes one message from the VMM. An error ends the session.
    pub fn relay_request(&mut self) -> io::Result<Next> {
        let mut message = Message::receive(&self.vmm)?;
        let expects_answer = self.setup.expects_answer(&message);

        // The keeper handles three messages itself, since what they set must outlive each worker.
        let next = match message.request() {
            Some(FrontendReq::GET_INFLIGHT_FD) => {
                self.offer_inflight(&message)?;
                return Ok(Next::Continue);
            }
            Some(FrontendReq::SET_INFLIGHT_FD) => self.adopt_inflight(&mut message)?,
            Some(FrontendReq::SET_BACKEND_REQ_FD) => {
                self.backend_requests = message.descriptors.pop().map(UnixStream::from);
                Next::Continue
            }
            _ => return Ok(self.forward(message, expects_answer)),
        };

        if expects_answer {
            message.acknowledgement().send(&self.vmm)?;
        }
        Ok(next)
    }

    /// Passes the worker's answer on to the VMM. An error ends the session.
    pub fn relay_answer(&mut self) -> io::Result<Next> {
        let (Some(relay), Some(message)) = (&self.relay, &self.unanswered) else {
            return Ok(Next::Continue);
        };
        let answer = match Message::receive(relay) {
            Ok(answer) => answer,
            Err(error) => return Ok(self.lose_relay(error)),
        };

        if setup::is_refusal(message, &answer) {
            // The worker exits next. Either its successor takes the message, or the session ends.
            self.forget_worker();
            return Ok(Next::Continue);
        }

        if let Some(message) = self.unanswered.take() {
            self.record(message);
        }
        answer.send(&self.vmm)?;
        Ok(Next::Continue)
    }

    pub fn size_notice(&self) -> SizeNotice {
        match (&self.backend_requests, &self.drive) {
            (Some(_), _) => SizeNotice::OverVhostUser,
            (None, Some(drive)) => SizeNotice::ThroughApi {
                socket: drive.api_socket.clone(),
                drive_id: drive.id.clone(),
                has_driver_started: self.setup.has_started(),
            },
            (None, None) => SizeNotice::Never,
        }
    }

    /// Notes the size that the worker now serves.
    pub fn set_size(&mut self, size_bytes: u64) {
        self.size_bytes = size_bytes;
        self.announce_size();
    }

    /// Sends a message to the worker if there is one, and keeps it for the next worker in any case.
    fn forward(&mut self, message: Message, expects_answer: bool) -> Next {
        let mut next = Next::Continue;
        if let Some(relay) = &self.relay
            && let Err(error) = self.setup.send(&message, relay)
        {
            next = self.lose_relay(error);
        }

        if expects_answer {
            self.unanswered = Some(message);
        } else {
            self.record(message);
        }
        next
    }

    fn lose_relay(&mut self, error: io::Error) -> Next {
        self.forget_worker();
        if is_hang_up(&error) {
            // A worker that has hung up is about to exit, and says why on its channel.
            Next::Continue
        } else {
            Next::RelayFailed(error)
        }
    }

    fn record(&mut self, message: Message) {
        // Firecracker takes no backend requests, and interrupts its guest after it has read a new size.
        if message.request() == Some(FrontendReq::GET_CONFIG)
            && self.backend_requests.is_none()
            && let Some(call) = self.setup.first_call_descriptor()
        {
            firecracker::send_spare_interrupts(call);
        }

        self.setup.record(message);
        self.announce_size();
    }

    /// Tells the VMM of a new size, as soon as its guest's driver has started.
    fn announce_size(&mut self) {
        if self.announced_bytes == self.size_bytes || !self.setup.has_started() {
            return;
        }
        self.announced_bytes = self.size_bytes;

        if let Some(drive) = &self.drive {
            drive.announce_new_size();
        }
        if let Some(socket) = &self.backend_requests {
            // A VMM that does not read this socket misses the news, and must not block the keeper.
            let _ = socket.set_nonblocking(true);
            let _ = Message::new(BackendReq::CONFIG_CHANGE_MSG, Vec::new()).send(socket);
        }
    }

    /// Gives the VMM a record of requests in flight. QEMU and Cloud Hypervisor keep it, and hand it
    /// back even after both our processes have died.
    fn offer_inflight(&self, request: &Message) -> io::Result<()> {
        let area = InflightArea {
            bytes: U64::new(inflight::RECORD_BYTES as u64),
            offset: U64::ZERO,
        };
        let queues = request.body.get(size_of::<InflightArea>()..);
        let body = [area.as_bytes(), queues.unwrap_or_default()].concat();

        // A VMM asks when it has no record, as after a reset, so whatever ours holds is void.
        let mut answer = request.reply(body);
        answer.descriptors.push(inflight::create()?.into());
        answer.send(&self.vmm)
    }

    fn adopt_inflight(&mut self, message: &mut Message) -> io::Result<Next> {
        let Some(descriptor) = message.descriptors.pop() else {
            return Err(io::Error::other("SET_INFLIGHT_FD has no descriptor"));
        };
        let file = File::from(descriptor);

        let theirs = file.metadata()?;
        let ours = self.inflight.metadata()?;
        if theirs.dev() == ours.dev() && theirs.ino() == ours.ino() {
            return Ok(Next::Continue);
        }

        let seals = rustix::fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        if theirs.len() != ours.len() || !seals.contains(SealFlags::SHRINK) {
            return Err(io::Error::other(
                "its record of requests in flight was made by another kind of backend",
            ));
        }
        self.inflight = file;
        Ok(Next::ReplaceWorker)
    }
}
