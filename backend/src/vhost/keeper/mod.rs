//! The keeper: owns a disk's socket, locks and paths, and keeps a worker serving its VMM.
//!
//! Stock Firecracker never reconnects, so the VMM's connection ends here, in a process that does
//! little enough not to die. Set-up messages are relayed to the worker and remembered. When the worker
//! dies or is upgraded, a new one hears them again, and the guest sees only a pause.

mod clients;
mod events;
mod firecracker;
pub(crate) mod message;
mod process;
pub(crate) mod session;
pub(crate) mod setup;
mod upgrade;
mod workers;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use snapblk_cache::catalog::{Catalog, Limits};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::ipc::channel::{Channel, is_hang_up};
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::{Error, Result};

use self::events::{Event, Signals};
pub use self::firecracker::Drive;
use self::process::Process;
use self::session::{Next, Session};
use self::upgrade::PendingUpgrade;
use crate::Options;
use crate::metrics::Meters;
use crate::owner::control::Status;
use crate::owner::layers::Layers;
use crate::owner::seizure::Seizure;
use crate::vhost::virtio::inflight;
use crate::vhost::worker::protocol::Command;

/// The pause after a connection could not be accepted. It still waits, and would be tried again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// What to serve, and how.
#[derive(Debug)]
pub struct Plan {
    /// The disk.
    pub disk: RecordId,
    /// Whether to exit when the first VMM has left.
    pub once: bool,
    /// The program and the arguments that run a worker.
    pub worker: Vec<OsString>,
    /// The drive to update when the disk grows, since Firecracker cannot be told over vhost-user.
    pub drive: Option<Drive>,
    /// How the worker serves.
    pub options: Options,
    /// The workers' end of the socket on which they ask for frames.
    pub daemon: UnixDatagram,
}

/// What the keeper tells its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Happening {
    /// These layers of the stack, and no others, were still being filled when it opened them.
    Filling(Vec<LayerId>),
    /// A VMM has connected.
    Attached,
    /// It has left, and the disk has been synced.
    Left,
    /// A snapshot has left the stack with this many layers.
    Deepened(usize),
}

struct Attachment {
    session: Session,
    /// `None` between a worker that has failed and the next try.
    worker: Option<Process>,
    /// When that try is, and how long that wait was.
    restart_due: Option<Instant>,
    restart_delay: Duration,
    upgrade: Option<PendingUpgrade>,
    /// Whether any worker has started on this connection, so that a guest may be running.
    has_been_served: bool,
    stalled: Option<String>,
}

/// A disk that is locked, open and listening.
pub struct Keeper {
    catalog: Catalog,
    disk: RecordId,
    once: bool,
    worker: Vec<OsString>,
    drive: Option<Drive>,
    options: Options,
    daemon: UnixDatagram,
    /// The memory that workers count in, and our view of it.
    meters: (File, Meters),
    signals: Signals,
    attachment: Option<Attachment>,
    socket: Socket,
    control: Socket,
    /// Commands that wait for the latest load.
    reloading: Vec<Channel>,
    /// A command that keeps VMMs away.
    vacancy: Option<Channel>,
    /// Whether the last reload failed, so that the record may name another stack than ours.
    is_stale: bool,
    limits: Limits,
    started: Instant,
    /// What has been said of the means of confinement that the kernel lacks.
    unconfined: Vec<String>,
    worker_restarts: u64,
    /// Whether to exit once no VMM is attached.
    ending: bool,
    layers: Layers,
    /// Last, so that it is released after the sockets are gone.
    writer_lock: Lock,
}

impl Keeper {
    /// Locks and recovers the disk, and then gets the socket for VMMs from `listen`.
    pub fn open(
        catalog: Catalog,
        plan: Plan,
        listen: impl FnOnce() -> Result<Socket>,
    ) -> Result<Self> {
        let Plan {
            disk,
            once,
            worker,
            drive,
            options,
            daemon,
        } = plan;
        let Seizure {
            edit_lock: _editing,
            writer_lock,
            layers,
            control,
        } = Seizure::of(&catalog, disk)?;
        let (signals, meters) = (Signals::new()?, Meters::create()?);
        Ok(Self {
            limits: catalog.limits(disk)?,
            started: Instant::now(),
            unconfined: Vec::new(),
            catalog,
            disk,
            once,
            worker,
            drive,
            options,
            daemon,
            meters: Meters::map(&meters).map(|view| (meters, view))?,
            signals,
            attachment: None,
            socket: listen()?,
            control,
            reloading: Vec::new(),
            vacancy: None,
            is_stale: false,
            worker_restarts: 0,
            ending: false,
            layers,
            writer_lock,
        })
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            worker_pid: self.worker().map(Process::id),
            socket: self.socket.path().map(|path| path.display().to_string()),
            file: None,
            read_only: self.options.read_only,
            attached: self.attachment.is_some(),
            worker_restarts: self.worker_restarts,
            stalled: self
                .attachment
                .as_ref()
                .and_then(|attachment| attachment.stalled.clone()),
        }
    }

    /// What its workers count in.
    pub fn meters(&self) -> &Meters {
        &self.meters.1
    }

    /// Serves one VMM after another, until told to stop. Everything is durable when this succeeds.
    ///
    /// `tell` must not wait for anything that needs the keeper.
    pub fn run(mut self, mut tell: impl FnMut(Happening)) -> Result<()> {
        let (mut last_flush, mut told) = (Ok(()), Vec::new());
        while !self.ending || self.attachment.is_some() {
            let filling = self.layers.filling();
            if filling != told {
                told.clone_from(&filling);
                tell(Happening::Filling(filling));
            }
            let was_attached = self.attachment.is_some();
            match self.next_event()? {
                Event::Stop => self.stop(),
                Event::Upgrade => self.upgrade(0),
                Event::Connection => self.attach(),
                Event::Client => self.answer_client(),
                Event::VacancyEnded => {
                    self.vacancy = None;
                    self.reload();
                }
                Event::VmmMessage => self.relay(Session::hear_vmm),
                Event::WorkerAnswer => self.relay(Session::hear_worker),
                Event::VmmGone => self.attachment = None,
                Event::WorkerNotice => self.hear_worker(),
                Event::Deadline => self.retry_what_is_due(),
            }
            if self.layers.take_sealed_any() {
                tell(Happening::Deepened(self.layers.count()));
            }
            if !was_attached && self.attachment.is_some() {
                tell(Happening::Attached);
            }
            if was_attached && self.attachment.is_none() {
                tracing::info!("the VMM has left");
                self.ending |= self.once;
                // A guest that could not flush has had no other way to make its last writes durable.
                last_flush = self.layers.flush();
                let sealed = last_flush
                    .clone()
                    .and_then(|()| self.layers.seal_without_writer());
                self.answer_reloads(&sealed);
                tell(Happening::Left);
            }
        }
        last_flush
    }

    fn worker(&self) -> Option<&Process> {
        self.attachment.as_ref()?.worker.as_ref()
    }

    fn restart_due(&self) -> Option<Instant> {
        self.attachment.as_ref()?.restart_due
    }

    fn pending_upgrade(&self) -> Option<PendingUpgrade> {
        self.attachment.as_ref()?.upgrade
    }

    /// When something that has failed is next tried again.
    fn deadline(&self) -> Option<Instant> {
        let upgrade_due = self.pending_upgrade().map(|upgrade| upgrade.due);
        [self.restart_due(), upgrade_due, self.layers.seal_due()]
            .into_iter()
            .flatten()
            .min()
    }

    fn retry_what_is_due(&mut self) {
        let now = Instant::now();
        if self.restart_due().is_some_and(|due| due <= now) {
            self.start_worker();
        }
        if let Some(upgrade) = self.pending_upgrade().filter(|upgrade| upgrade.due <= now) {
            self.upgrade(upgrade.failures);
        }
        if self.layers.take_due_seal() {
            self.load_and_seal();
        }
    }

    fn stop(&mut self) {
        if self.attachment.is_some() && !self.ending {
            tracing::info!(
                "waiting for the VMM to leave; signal again to stop at once, which hangs its guest"
            );
            if let Some(worker) = self.worker() {
                // This only brings the sync forward: there is another when the VMM leaves.
                let _ = worker.channel.send(&Command::Flush);
            }
        } else {
            self.attachment = None;
        }
        self.ending = true;
    }

    fn attach(&mut self) {
        let session = match self.accept() {
            Ok(session) => session,
            Err(error) => {
                tracing::error!("cannot accept a VMM's connection: {error}");
                return std::thread::sleep(ACCEPT_RETRY_DELAY);
            }
        };
        tracing::info!("a VMM has connected");
        self.meters().restart_trail();
        self.attachment = Some(Attachment {
            session,
            worker: None,
            restart_due: None,
            restart_delay: Duration::ZERO,
            upgrade: None,
            has_been_served: false,
            stalled: None,
        });
        self.start_worker();
    }

    fn accept(&self) -> std::io::Result<Session> {
        // This goes first, so that its failure leaves the connection waiting.
        let inflight = inflight::create()?;
        let (vmm, _) = self.socket.listener.accept()?;
        Session::new(vmm, inflight, self.layers.size_bytes(), self.drive.clone())
    }

    fn drop_vmm(&mut self, why: &Error) {
        tracing::error!("closing the VMM's connection: {why}");
        self.attachment = None;
    }

    fn relay(&mut self, hear: impl FnOnce(&mut Session) -> std::io::Result<Next>) {
        match self
            .attachment
            .as_mut()
            .map(|attachment| hear(&mut attachment.session))
        {
            None | Some(Ok(Next::GoOn)) => {}
            Some(Ok(Next::ReplaceWorker)) => self.start_worker(),
            Some(Ok(Next::RelayFailed(error))) => self.worker_failed(&error.into()),
            Some(Err(error)) if is_hang_up(&error) => self.attachment = None,
            Some(Err(error)) => self.drop_vmm(&error.into()),
        }
    }
}
