//! A mount's main loop: it runs the disk's owner, and decides when the mount ends.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Limits, PartContents};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;

use super::device::Device;
use super::file::{Contents, FileOptions, OneFile};
use super::loads::LoadThread;
use super::mount_point::MountPoint;
use super::notices::{self, Notice, NoticeReceiver};
use super::stale_vm;
use super::users::{IdleCountdown, Users};
use crate::Options;
use crate::disk::driver::{Loaded, Loader};
use crate::metrics::Meters;
use crate::owner::control::Status;
use crate::owner::{DiskOwner, FrontEndState, Layers, OutgoingLoad, ServerEvent};
use crate::wait::{SignalPipe, WaitSet};

/// What the file holds.
#[derive(Debug)]
pub enum Backing {
    /// A disk.
    Disk(RecordId),
    /// Layers that nobody writes.
    Frozen(PartContents),
}

/// What to mount, and how.
#[derive(Debug)]
pub struct Plan {
    /// What to mount.
    pub backing: Backing,
    /// The file to cover, or to make.
    pub path: PathBuf,
    /// The user and group that it is for, if not us.
    pub for_user: Option<(u32, u32)>,
    /// Whether to end once nobody has it open.
    pub exit_when_unused: bool,
    /// How it is served.
    pub options: Options,
    /// The socket on which to ask for frames.
    pub daemon: UnixDatagram,
}

/// A [`Backing`] that is locked and open.
enum Source {
    Disk(Box<DiskOwner>),
    /// These never change, so they need no owner, and take no commands.
    Frozen(Layers),
}

impl Source {
    fn open(catalog: Catalog, backing: &Backing) -> Result<Self> {
        match backing {
            Backing::Disk(disk) => {
                let edit_lock = Lock::edit(catalog.root(), *disk)?;
                let owner = DiskOwner::open(catalog, *disk, &edit_lock)?;
                stale_vm::drop_if_stale(&owner, &edit_lock)?;
                Ok(Self::Disk(Box::new(owner)))
            }
            Backing::Frozen(part) => Ok(Self::Frozen(Layers::open_frozen(catalog.root(), part)?)),
        }
    }

    fn new_loader(&self) -> Loader {
        match self {
            Self::Disk(_) => Loader::default(),
            Self::Frozen(_) => Loader::frozen(),
        }
    }

    fn first_load(&mut self) -> OutgoingLoad<'_> {
        match self {
            Self::Disk(owner) => owner.start_device(),
            Self::Frozen(layers) => layers.to_load(0, Limits::default()),
        }
    }

    fn owner(&mut self) -> Option<&mut DiskOwner> {
        match self {
            Self::Disk(owner) => Some(owner),
            Self::Frozen(_) => None,
        }
    }
}

/// Something that the mount must deal with. Of several at once, the first in this list goes first.
#[derive(Clone, Copy, Debug)]
enum Event {
    /// It is time to check for users, or to try a seal again.
    Deadline,
    /// SIGTERM, SIGINT or SIGHUP.
    Stop,
    Notices,
    /// A command has connected.
    Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Serving,
    /// The file is gone from its path, and the mount ends when its last user closes it.
    Ending,
    Ended,
}

/// A file that is mounted.
pub struct Mount {
    mount_point: MountPoint,
    device: Arc<Device>,
    /// A frozen file has none, since it takes no load after its first.
    loads: Option<LoadThread>,
    notices: NoticeReceiver,
    signals: SignalPipe,
    users: Arc<Users>,
    idle: IdleCountdown,
    meters: Meters,
    is_read_only: bool,
    exit_when_unused: bool,
    phase: Phase,
    /// Why requests are being held, if any are.
    stalled: Option<String>,
    /// This is the last field, so that the disk's lock outlives the mount.
    source: Source,
}

impl Mount {
    /// Locks and recovers what is to be mounted, and mounts it.
    pub fn open(catalog: Catalog, plan: Plan) -> Result<Self> {
        snapblk_cache::host::process::prepare_to_serve();
        let signals = SignalPipe::new(&[SIGTERM, SIGINT, SIGHUP])?;
        let (notice_sender, notices) = notices::channel()?;

        let mut source = Source::open(catalog, &plan.backing)?;
        let is_frozen = matches!(source, Source::Frozen(_));
        let mut options = plan.options;
        options.read_only |= is_frozen;
        let mut mount_point = MountPoint::claim(&plan.path)?;
        let meters = Meters::map(&Meters::create()?)?;

        let mut loader = source.new_loader();
        let outgoing = source.first_load();
        let files = outgoing.duplicate_descriptors()?;
        let load = outgoing.load;
        let stack = loader.prepare(&load, files)?;
        let device = Device::start(
            stack,
            load.limits,
            &options,
            meters.clone(),
            plan.daemon,
            notice_sender.clone(),
        )?;

        let file_options = FileOptions {
            for_user: plan.for_user,
            is_read_only: options.read_only,
            is_frozen,
        };
        let file = OneFile::new(Arc::clone(&device), file_options);
        let users = file.users();
        let on_unmount = notice_sender.clone();
        mount_point.mount(file, file_options, move || {
            on_unmount.send(Notice::Unmounted);
        })?;

        let loads = if is_frozen {
            None
        } else {
            let device = Arc::clone(&device);
            Some(LoadThread::spawn(
                device,
                loader,
                load.number,
                notice_sender,
            )?)
        };

        Ok(Self {
            mount_point,
            device,
            loads,
            notices,
            signals,
            users,
            idle: IdleCountdown::new(),
            meters,
            is_read_only: options.read_only,
            exit_when_unused: plan.exit_when_unused,
            phase: Phase::Serving,
            stalled: None,
            source,
        })
    }

    /// The file.
    pub fn path(&self) -> &Path {
        self.mount_point.path()
    }

    /// The file's length.
    pub fn size_bytes(&self) -> u64 {
        self.device.size_bytes()
    }

    /// The counters that its requests update.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            worker_pid: None,
            socket: None,
            file: Some(self.path().display().to_string()),
            read_only: self.is_read_only,
            attached: self.users.any(),
            worker_restarts: 0,
            stalled: self.stalled.clone(),
        }
    }

    /// Serves until it is unmounted or told to stop, and nobody has the file open. Everything is
    /// durable when this succeeds.
    ///
    /// `tell` must not wait for anything that needs the mount.
    pub fn run(mut self, mut tell: impl FnMut(ServerEvent)) -> Result<()> {
        tell(ServerEvent::Attached);
        if let Source::Frozen(layers) = &self.source {
            let filling = layers.filling();
            if !filling.is_empty() {
                tell(ServerEvent::Filling(filling));
            }
        }

        let served = self.serve(&mut tell);
        let closed = self.close();
        tell(ServerEvent::Left);

        // A failed sync matters more than whatever ended the loop.
        closed?;
        served?;
        Ok(())
    }

    fn serve(&mut self, tell: &mut impl FnMut(ServerEvent)) -> io::Result<()> {
        loop {
            if let Some(layers) = self.source.owner().and_then(DiskOwner::take_filling_change) {
                tell(ServerEvent::Filling(layers));
            }
            // A bind mount, or a copy in another namespace, can keep the filesystem alive although
            // nobody uses it. So the kernel's word that it is unmounted may never come.
            if self.phase == Phase::Ending && !self.users.any() {
                return Ok(());
            }

            match self.next_event()? {
                Event::Deadline => self.check_for_users(),
                Event::Stop => {
                    self.signals.take_signal()?;
                    self.stop();
                }
                Event::Notices => self.receive_notices(),
                Event::Client => self.answer_client(),
            }
            if self.phase == Phase::Ended {
                return Ok(());
            }

            if let Some(owner) = self.source.owner() {
                owner.retry_seal_if_due(Instant::now());
            }
            self.send_pending_load();
            if let Some(depth) = self.source.owner().and_then(DiskOwner::take_new_depth) {
                tell(ServerEvent::LayerSealed(depth));
            }
        }
    }

    /// Stops the device, and makes everything durable.
    fn close(&mut self) -> Result<()> {
        self.device.close();
        if let Some(loads) = self.loads.take() {
            loads.join();
        }

        let Some(owner) = self.source.owner() else {
            return Ok(());
        };
        owner.guest_left()?;
        stale_vm::drop_if_stale_at_exit(owner)
    }

    fn next_event(&self) -> io::Result<Event> {
        let mut sources = WaitSet::new();
        sources.on_input(self.signals.as_fd(), Event::Stop);
        sources.on_input(self.notices.as_fd(), Event::Notices);

        let mut seal_due = None;
        if let Source::Disk(owner) = &self.source {
            sources.on_input(owner.control_socket(), Event::Client);
            seal_due = owner.deadline();
        }
        let mut check_due = None;
        if self.waits_for_users_to_leave() {
            check_due = Some(self.idle.next_check());
        }
        let deadline = [seal_due, check_due].into_iter().flatten().min();

        let event = sources.wait(deadline)?;
        Ok(event.unwrap_or(Event::Deadline))
    }

    fn waits_for_users_to_leave(&self) -> bool {
        self.exit_when_unused || self.phase == Phase::Ending
    }

    fn check_for_users(&mut self) {
        if !self.waits_for_users_to_leave() || !self.idle.has_run_out(&self.users) {
            return;
        }
        if self.mount_point.is_mounted() {
            // Whoever has just found the file gets until the next check to open it.
            self.mount_point.detach();
        } else {
            self.phase = Phase::Ending;
        }
    }

    /// The first signal waits for the file to be closed. A second one does not.
    fn stop(&mut self) {
        if self.phase == Phase::Ending {
            self.phase = Phase::Ended;
            return;
        }

        if self.users.any() {
            tracing::info!(
                "waiting for the file to be closed; signal again to fail its I/O at once"
            );
        }
        self.phase = Phase::Ending;
        self.mount_point.detach();
    }

    fn receive_notices(&mut self) {
        for notice in self.notices.take_all() {
            match notice {
                Notice::Loaded(loaded) => {
                    if let Some(owner) = self.source.owner() {
                        owner.finish_load(loaded);
                    }
                }
                Notice::Stalled(reason) => self.stalled = reason,
                Notice::Unmounted => {
                    self.mount_point.note_unmounted();
                    self.phase = Phase::Ended;
                }
            }
        }
    }

    fn answer_client(&mut self) {
        let in_use = format!(
            "it is mounted on {}; stop that first",
            self.path().display()
        );
        let front_end = FrontEndState {
            status: self.status(),
            meters: &self.meters,
            in_use: Some(in_use),
        };
        if let Some(owner) = self.source.owner() {
            owner.answer_client(front_end);
        }
    }

    /// Sends the device the load that the owner has for it, if there is one.
    fn send_pending_load(&mut self) {
        let (Some(owner), Some(loads)) = (self.source.owner(), &self.loads) else {
            return;
        };
        let Some(outgoing) = owner.take_load() else {
            return;
        };
        match outgoing.duplicate_descriptors() {
            Ok(files) => loads.send(outgoing.load, files),
            Err(error) => {
                let number = outgoing.load.number;
                let result = Err(error.into());
                owner.finish_load(Loaded { number, result });
            }
        }
    }
}
