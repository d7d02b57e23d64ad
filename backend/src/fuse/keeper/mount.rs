//! A mount's main loop: it runs the disk's owner, watches the worker, and decides when the mount ends.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::{Instant, SystemTime};

use rustix::process::geteuid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::catalog::Catalog;
use snapblk_cache::{Code, Result};

use super::kernel::Kernel;
use super::source::{Backing, Source};
use super::write_back::WritebackCache;
use crate::fuse::inflight;
use crate::fuse::mount_point::{MountPoint, MountSite};
use crate::fuse::register::Registration;
use crate::fuse::users::{IdleCountdown, Users};
use crate::keeper::{Attachment, Supervisor, WorkerFactory, WorkerNews, WorkerProcess};
use crate::metrics::Meters;
use crate::options::FileOptions;
use crate::owner::control::{Client, Status};
use crate::owner::{DiskOwner, FrontEndState, FrontEndTask, ServerEvent};
use crate::wait::{SignalPipe, WaitSet};
use crate::{CacheMode, Options};

/// What to mount, and how.
#[derive(Debug)]
pub struct Plan {
    /// What to mount.
    pub backing: Backing,
    /// Where to mount it.
    pub site: MountSite,
    /// The user and group that it is for, if not us.
    pub for_user: Option<(u32, u32)>,
    /// Whether every user may read it.
    pub is_shared: bool,
    /// What the kernel may cache of a disk. It always caches layers that nobody writes.
    pub cache: CacheMode,
    /// Whether to end once nobody has it open.
    pub exit_when_unused: bool,
    /// The program and the arguments that run a worker.
    pub worker: Vec<OsString>,
    /// How the worker serves.
    pub options: Options,
    /// The workers' end of the socket on which they ask for frames.
    pub daemon: UnixDatagram,
    /// The memory from [`Meters::create`].
    pub meters: File,
}

impl Plan {
    fn file_options(&self) -> Result<FileOptions> {
        let is_frozen = matches!(self.backing, Backing::Frozen(_));
        let is_read_only = is_frozen || self.options.read_only;
        let cache = if is_frozen || (is_read_only && self.cache == CacheMode::Writeback) {
            CacheMode::Read
        } else {
            self.cache
        };

        let is_for_other_user = self
            .for_user
            .is_some_and(|(uid, _)| uid != geteuid().as_raw());
        if cache == CacheMode::Writeback && is_for_other_user && !geteuid().is_root() {
            return Err(Code::Usage.error(
                "with --cache writeback, a snapshot must open the file, which --owner gives to \
                 another user; use --cache read",
            ));
        }
        Ok(FileOptions {
            for_user: self.for_user,
            is_shared: self.is_shared,
            is_read_only,
            is_frozen,
            cache,
            created: SystemTime::now(),
        })
    }
}

/// Something that the mount must deal with. Of several at once, the first in this list goes first.
#[derive(Clone, Copy, Debug)]
enum Event {
    /// It is time to check for users, or to try something again.
    Deadline,
    /// SIGTERM, SIGINT or SIGHUP.
    Stop,
    WorkerNotice,
    WrittenBack,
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
    /// This is the first field, so that whoever waits for the file is let go before we wait for them.
    attachment: Attachment<Kernel>,
    /// A mount with another kind of cache has none.
    writeback: Option<WritebackCache>,
    mount_point: MountPoint,
    _registration: Registration,
    workers: WorkerFactory,
    signals: SignalPipe,
    users: Users,
    idle: IdleCountdown,
    meters: Meters,
    exit_when_unused: bool,
    phase: Phase,
    /// This is the last field, so that the disk's lock outlives the mount.
    source: Source,
}

impl Mount {
    /// Locks and recovers what is to be mounted, mounts it, and waits until a worker serves it.
    pub fn open(catalog: Catalog, mut plan: Plan) -> Result<Self> {
        snapblk_cache::host::process::prepare_to_serve();
        let signals = SignalPipe::new(&[SIGTERM, SIGINT, SIGHUP])?;
        let file = plan.file_options()?;
        plan.options.read_only = file.is_read_only;

        let registration = Registration::new(catalog.root())?;
        let source = Source::open(catalog, &plan.backing, &registration)?;
        let meters = Meters::map(&plan.meters)?;
        let inflight = inflight::create()?;
        let users = Users::map(&inflight)?;

        let mut mount_point = MountPoint::claim(plan.site)?;
        registration.set_file(mount_point.path());
        let connection = mount_point.mount(file)?;
        let mut mount = Self {
            attachment: Attachment::new(Kernel {
                connection,
                inflight,
                file,
                size_bytes: source.layers().size_bytes(),
            }),
            writeback: (file.cache == CacheMode::Writeback).then(WritebackCache::default),
            mount_point,
            _registration: registration,
            workers: WorkerFactory::new(plan.worker, plan.options, plan.meters, plan.daemon),
            signals,
            users,
            idle: IdleCountdown::new(),
            meters,
            exit_when_unused: plan.exit_when_unused,
            phase: Phase::Serving,
            source,
        };
        mount.supervisor().start_first_worker()?;
        mount.set_first_size()?;
        Ok(mount)
    }

    /// The file.
    pub fn path(&self) -> &Path {
        self.mount_point.path()
    }

    /// The file's length.
    pub fn size_bytes(&self) -> u64 {
        self.source.layers().size_bytes()
    }

    /// The counters that its workers update.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        let file = &self.attachment.connection.file;
        Status {
            pid: std::process::id(),
            worker_pid: self.attachment.worker.as_ref().map(WorkerProcess::id),
            socket: None,
            file: Some(self.path().display().to_string()),
            cache: Some(file.cache),
            read_only: file.is_read_only,
            attached: self.users.any(),
            open_count: Some(self.users.open_count()),
            size_notice: None,
            worker_restarts: self.workers.restarts(),
            stalled: self.attachment.stalled.clone(),
            can_replace_worker: true,
        }
    }

    /// Serves until it is unmounted or told to stop, and nobody has the file open. Everything is
    /// durable when this succeeds.
    ///
    /// `tell` must not wait for anything that needs the mount.
    pub fn run(mut self, mut tell: impl FnMut(ServerEvent)) -> Result<()> {
        tell(ServerEvent::Attached);
        if let Source::Frozen(owner) = &self.source {
            let filling = owner.layers.filling();
            if !filling.is_empty() {
                tell(ServerEvent::Filling(filling));
            }
        }

        let served = self.serve(&mut tell);
        self.supervisor().end_worker();
        let closed = self.source.close();
        tell(ServerEvent::Left);

        // A failed sync matters more than whatever ended the loop.
        closed?;
        served
    }

    fn serve(&mut self, tell: &mut impl FnMut(ServerEvent)) -> Result<()> {
        let mut news = WorkerNews::default();
        loop {
            self.supervisor().send_pending_load()?;
            news.tell(Some(&mut self.attachment), &self.workers, tell);
            if let Some(owner) = self.source.disk_owner() {
                tell_news(owner, tell);
            }
            // A bind mount, or a copy in another namespace, can keep the filesystem alive although
            // nobody uses it. So the kernel's word that it is unmounted may never come.
            if self.phase == Phase::Ended || (self.phase == Phase::Ending && !self.users.any()) {
                return Ok(());
            }

            match self.next_event()? {
                Event::Deadline => self.do_what_is_due()?,
                Event::Stop => {
                    self.signals.take_signal()?;
                    self.stop();
                }
                Event::WorkerNotice => self.receive_notice()?,
                Event::WrittenBack => self.finish_write_back(),
                Event::Client => self.answer_client()?,
            }
            self.advance_write_back();
        }
    }

    fn next_event(&self) -> io::Result<Event> {
        let mut sources = WaitSet::new();
        sources.on_input(self.signals.as_fd(), Event::Stop);
        if let Some(worker) = &self.attachment.worker {
            sources.on_input(worker.channel.as_fd(), Event::WorkerNotice);
        }
        if let Some(syncer) = self.writeback.as_ref().and_then(WritebackCache::syncer) {
            sources.on_input(syncer, Event::WrittenBack);
        }
        if let Some(control) = self.source.control_socket() {
            sources.on_input(control, Event::Client);
        }

        let mut deadlines = vec![self.attachment.deadline()];
        if let Source::Disk(owner) = &self.source {
            deadlines.push(owner.deadline());
        }
        if self.waits_for_users_to_leave() {
            deadlines.push(Some(self.idle.next_check()));
        }

        let event = sources.wait(deadlines.into_iter().flatten().min())?;
        Ok(event.unwrap_or(Event::Deadline))
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let now = Instant::now();
        self.supervisor().restart_if_due(now)?;
        self.supervisor().upgrade_if_due(now)?;
        if let Some(owner) = self.source.disk_owner() {
            owner.do_what_is_due(Instant::now());
        }
        self.check_for_users();
        Ok(())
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

    fn receive_notice(&mut self) -> Result<()> {
        self.supervisor().receive_notice()?;
        if self.attachment.has_ended {
            self.mount_point.note_unmounted();
            self.phase = Phase::Ended;
        }
        Ok(())
    }

    fn answer_client(&mut self) -> Result<()> {
        let in_use = format!(
            "it is mounted on {}; stop that first",
            self.path().display()
        );
        let front_end = FrontEndState {
            status: self.status(),
            meters: &self.meters,
            in_use: Some(in_use),
        };
        match self.source.answer_client(front_end) {
            Some(FrontEndTask::WriteBack(client)) => self.request_write_back(client),
            Some(FrontEndTask::ReplaceWorker(client)) => {
                self.supervisor().upgrade()?;
                client.answer(&self.attachment.check_upgraded());
            }
            None => {}
        }
        Ok(())
    }

    fn supervisor(&mut self) -> Supervisor<'_, Kernel> {
        Supervisor {
            attachment: &mut self.attachment,
            factory: &mut self.workers,
            owner: self.source.stack_owner(),
        }
    }
}

/// The writeback cache.
impl Mount {
    /// With a writeback cache, the file is empty until the kernel has been told its size.
    fn set_first_size(&mut self) -> Result<()> {
        self.advance_write_back();
        while let Some(syncer) = self.writeback.as_ref().and_then(WritebackCache::syncer) {
            let Some(worker) = &self.attachment.worker else {
                return Err(Code::Failed.error("the worker has died as it started"));
            };
            let mut sources = WaitSet::new();
            sources.on_input(syncer, Event::WrittenBack);
            sources.on_input(worker.channel.as_fd(), Event::WorkerNotice);
            match sources.wait(None)? {
                Some(Event::WrittenBack) => self.finish_write_back(),
                _ => self.receive_notice()?,
            }
        }

        // The syncer is not the user that the mount waits for.
        self.users.forget_opens();
        match self.writeback.as_ref().and_then(WritebackCache::failure) {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn request_write_back(&mut self, client: Client) {
        let size_bytes = self.attachment.connection.size_bytes;
        match &mut self.writeback {
            // The kernel writes back all of its cache when the file is closed.
            Some(cache) if self.users.any() || !cache.knows_size(size_bytes) => {
                cache.request(client)
            }
            _ => client.answer(&Ok(())),
        }
    }

    fn advance_write_back(&mut self) {
        let Some(cache) = &mut self.writeback else {
            return;
        };
        // A command that waited would hold the disk's edit lock, and so block one that ends the stall.
        if self.attachment.worker.is_some()
            && let Some(reason) = &self.attachment.stalled
        {
            cache.refuse_all(Code::Busy.error(reason));
        }
        let size_bytes = self.attachment.connection.size_bytes;
        cache.start_if_needed(&self.workers, &self.mount_point, size_bytes);
    }

    fn finish_write_back(&mut self) {
        if let Some(cache) = &mut self.writeback {
            cache.finish();
        }
    }
}

fn tell_news(owner: &mut DiskOwner, tell: &mut impl FnMut(ServerEvent)) {
    if let Some(depth) = owner.take_new_depth() {
        tell(ServerEvent::LayerSealed(depth));
    }
    if let Some(layers) = owner.take_filling_change() {
        tell(ServerEvent::Filling(layers));
    }
}
