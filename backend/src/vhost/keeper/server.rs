//! The keeper's main loop, which serves one VMM after another.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::channel::is_hang_up;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::id::RecordId;

use super::acceptor::Acceptor;
use super::firecracker::Drive;
use super::relay::Vmm;
use super::session::{Next, Session};
use crate::Options;
use crate::keeper::{Attachment, Supervisor, WorkerFactory, WorkerNews, WorkerProcess};
use crate::metrics::Meters;
use crate::owner::control::Status;
use crate::owner::{DiskOwner, FrontEndState, FrontEndTask, ServerEvent};
use crate::vhost::virtio::inflight;
use crate::wait::{ACCEPT_RETRY_DELAY, SignalPipe, WaitSet};
use crate::worker::protocol::Command;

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
    /// The memory from [`Meters::create`].
    pub meters: File,
}

/// Something that the keeper must deal with. Of several at once, the first in this list goes first.
#[derive(Clone, Copy, Debug)]
enum Event {
    /// It is time to try something again.
    Deadline,
    /// SIGTERM or SIGINT.
    Stop,
    /// SIGHUP.
    Upgrade,
    VmmMessage,
    /// The VMM has hung up while its last message is unanswered.
    VmmGone,
    /// The worker has answered the VMM's message.
    WorkerAnswer,
    WorkerNotice,
    VacancyEnded,
    /// A command has connected.
    Client,
    /// The silent connection at this position has sent something, or has ended.
    FirstMessage(usize),
    /// Something has connected to the socket for VMMs.
    Connection,
}

/// A disk that is locked, open and listening.
pub struct Keeper {
    once: bool,
    drive: Option<Drive>,
    workers: WorkerFactory,
    meters: Meters,
    stop_signals: SignalPipe,
    upgrade_signals: SignalPipe,
    attachment: Option<Attachment<Vmm>>,
    acceptor: Acceptor,
    /// Whether to exit once no VMM is attached.
    is_ending: bool,
    /// This is the last field, so that the disk's lock outlives the worker and the socket.
    owner: DiskOwner,
}

impl Keeper {
    /// Locks and recovers the disk, and then gets the socket for VMMs from `listen`.
    pub fn open(
        catalog: Catalog,
        plan: Plan,
        listen: impl FnOnce() -> Result<Socket>,
    ) -> Result<Self> {
        let edit_lock = Lock::edit(catalog.root(), plan.disk)?;
        let owner = DiskOwner::open(catalog, plan.disk, &edit_lock)?;

        let stop_signals = SignalPipe::new(&[SIGTERM, SIGINT])?;
        let upgrade_signals = SignalPipe::new(&[SIGHUP])?;
        let meters = Meters::map(&plan.meters)?;
        let socket = listen()?;

        Ok(Self {
            once: plan.once,
            drive: plan.drive,
            workers: WorkerFactory::new(plan.worker, plan.options, plan.meters, plan.daemon),
            meters,
            stop_signals,
            upgrade_signals,
            attachment: None,
            acceptor: Acceptor::new(socket),
            is_ending: false,
            owner,
        })
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        let attachment = self.attachment.as_ref();
        Status {
            pid: std::process::id(),
            worker_pid: self.worker().map(WorkerProcess::id),
            socket: self.acceptor.path().map(|path| path.display().to_string()),
            file: None,
            cache: None,
            read_only: self.workers.options().read_only,
            attached: attachment.is_some(),
            open_count: None,
            size_notice: attachment.map(|attachment| attachment.connection.session.size_notice()),
            worker_restarts: self.workers.restarts(),
            stalled: attachment.and_then(|attachment| attachment.stalled.clone()),
            can_replace_worker: true,
        }
    }

    /// The counters that its workers update.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Serves one VMM after another, until told to stop. Everything is durable when this succeeds.
    ///
    /// `tell` must not wait for anything that needs the keeper.
    pub fn run(mut self, mut tell: impl FnMut(ServerEvent)) -> Result<()> {
        let mut last_sync = Ok(());
        let mut news = WorkerNews::default();
        while !self.is_ending || self.attachment.is_some() {
            if let Some(layers) = self.owner.take_filling_change() {
                tell(ServerEvent::Filling(layers));
            }

            let was_attached = self.attachment.is_some();
            let event = self.next_event()?;
            self.handle(event)?;
            self.supervise(|supervisor| supervisor.send_pending_load());
            let is_attached = self.attachment.is_some();

            if let Some(depth) = self.owner.take_new_depth() {
                tell(ServerEvent::LayerSealed(depth));
            }
            if is_attached && !was_attached {
                tell(ServerEvent::Attached);
            }
            news.tell(self.attachment.as_mut(), &self.workers, &mut tell);
            if was_attached && !is_attached {
                tracing::info!("the VMM has left");
                self.is_ending |= self.once;
                self.acceptor.stop_refusing();
                // Dropping the attachment has killed its worker, and waited for it.
                last_sync = self.owner.guest_left();
                tell(ServerEvent::Left);
            }
        }
        last_sync
    }

    fn next_event(&self) -> io::Result<Event> {
        let mut sources = WaitSet::new();
        sources.on_input(self.stop_signals.as_fd(), Event::Stop);
        sources.on_input(self.upgrade_signals.as_fd(), Event::Upgrade);

        if let Some(attachment) = &self.attachment {
            let session = &attachment.connection.session;
            if session.is_waiting() {
                sources.on_hang_up(session.vmm(), Event::VmmGone);
            } else {
                sources.on_input(session.vmm(), Event::VmmMessage);
            }
            if let Some(relay) = session.awaited_relay() {
                sources.on_input(relay, Event::WorkerAnswer);
            }
        }
        if let Some(worker) = self.worker() {
            sources.on_input(worker.channel.as_fd(), Event::WorkerNotice);
        }

        if let Some(vacancy) = self.owner.vacancy() {
            sources.on_input(vacancy, Event::VacancyEnded);
        }
        sources.on_input(self.owner.control_socket(), Event::Client);
        if self.owner.vacancy().is_none() {
            for (position, connection) in self.acceptor.silent_connections().enumerate() {
                sources.on_input(connection, Event::FirstMessage(position));
            }
            if let Some(listener) = self.acceptor.listener() {
                sources.on_input(listener, Event::Connection);
            }
        }

        let event = sources.wait(self.deadline())?;
        Ok(event.unwrap_or(Event::Deadline))
    }

    /// When something that has failed is next tried again, or a connection is refused.
    fn deadline(&self) -> Option<Instant> {
        let worker_due = self.attachment.as_ref().and_then(Attachment::deadline);
        let seal_due = self.owner.deadline();
        let deadlines = [worker_due, seal_due, self.acceptor.deadline()];
        deadlines.into_iter().flatten().min()
    }

    fn handle(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Deadline => self.retry_what_is_due(),
            Event::Stop => {
                self.stop_signals.take_signal()?;
                self.stop();
            }
            Event::Upgrade => {
                self.upgrade_signals.take_signal()?;
                self.supervise(|supervisor| supervisor.upgrade());
            }
            Event::VmmMessage => self.relay(Session::relay_request),
            Event::VmmGone => self.attachment = None,
            Event::WorkerAnswer => self.relay(Session::relay_answer),
            Event::WorkerNotice => self.supervise(|supervisor| supervisor.receive_notice()),
            Event::VacancyEnded => self.owner.end_vacancy(),
            Event::Client => self.answer_client(),
            Event::FirstMessage(position) => self.attach(position),
            Event::Connection => self.take_connection(),
        }
        Ok(())
    }

    fn retry_what_is_due(&mut self) {
        let now = Instant::now();
        self.acceptor.note_time(now);
        self.supervise(|supervisor| supervisor.restart_if_due(now));
        self.supervise(|supervisor| supervisor.upgrade_if_due(now));
        self.owner.do_what_is_due(Instant::now());
    }

    /// The first signal waits for the VMM to leave. A second one does not.
    fn stop(&mut self) {
        if self.is_ending {
            self.attachment = None;
        }
        self.is_ending = true;

        if self.attachment.is_some() {
            tracing::info!(
                "waiting for the VMM to leave; signal again to stop at once, which hangs its guest"
            );
        }
        if let Some(worker) = self.worker() {
            // This only brings the sync forward: there is another when the VMM leaves.
            let _ = worker.channel.send(&Command::Flush);
        }
    }

    fn answer_client(&mut self) {
        let status = self.status();
        let in_use = status
            .attached
            .then(|| "a VMM is attached to it; stop the VM first".to_string());
        let task = self.owner.answer_client(FrontEndState {
            status,
            meters: &self.meters,
            in_use,
        });
        match task {
            // Nothing between a guest and its worker caches writes.
            Some(FrontEndTask::WriteBack(client)) => client.answer(&Ok(())),
            Some(FrontEndTask::ReplaceWorker(client)) => {
                self.supervise(|supervisor| supervisor.upgrade());
                // Without a VMM there is no worker, and the next one is the installed one anyway.
                let upgraded = self
                    .attachment
                    .as_ref()
                    .map_or(Ok(()), Attachment::check_upgraded);
                client.answer(&upgraded);
            }
            None => {}
        }
    }

    fn take_connection(&mut self) {
        let taken = match self.attachment {
            Some(_) => self.acceptor.refuse(Instant::now()),
            None => self.acceptor.accept(),
        };
        if let Err(error) = taken {
            wait_to_accept_again(&error);
        }
    }

    fn attach(&mut self, position: usize) {
        let session = match self.begin_session(position) {
            Ok(Some(session)) => session,
            Ok(None) => return,
            Err(error) => return wait_to_accept_again(&error),
        };
        tracing::info!("a VMM has connected");

        self.meters.restart_trail();
        let disk = self.owner.disk();
        let root = self.owner.catalog().root();
        self.attachment = Some(Attachment::new(Vmm {
            session,
            disk,
            relay_path: root.run_file(disk, RunFile::WorkerSocket),
        }));
        self.supervise(|supervisor| supervisor.start_worker());
    }

    fn begin_session(&mut self, position: usize) -> io::Result<Option<Session>> {
        // This goes first, so that its failure leaves the connection waiting.
        let inflight = inflight::create()?;
        let Some(vmm) = self.acceptor.take_if_vmm(position) else {
            return Ok(None);
        };
        let size_bytes = self.owner.layers().size_bytes();
        Session::new(vmm, inflight, size_bytes, self.drive.clone()).map(Some)
    }

    /// Passes one vhost-user message on, in the direction that `pass_on` chooses.
    fn relay(&mut self, pass_on: impl FnOnce(&mut Session) -> io::Result<Next>) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        match pass_on(&mut attachment.connection.session) {
            Ok(Next::Continue) => {}
            Ok(Next::ReplaceWorker) => self.supervise(|supervisor| supervisor.start_worker()),
            Ok(Next::RelayFailed(error)) => {
                self.supervise(|supervisor| supervisor.worker_failed(error.into()));
            }
            Err(error) if is_hang_up(&error) => self.attachment = None,
            Err(error) => self.close_connection(&error.into()),
        }
    }

    /// Acts on the worker of the VMM that is attached, if one is. An error closes its connection.
    fn supervise(&mut self, act: impl FnOnce(&mut Supervisor<'_, Vmm>) -> Result<()>) {
        let Some(attachment) = &mut self.attachment else {
            return;
        };
        let mut supervisor = Supervisor {
            attachment,
            factory: &mut self.workers,
            owner: &mut self.owner,
        };
        if let Err(error) = act(&mut supervisor) {
            self.close_connection(&error);
        }
    }

    fn close_connection(&mut self, reason: &snapblk_cache::Error) {
        tracing::error!("closing the VMM's connection: {reason}");
        self.attachment = None;
    }

    fn worker(&self) -> Option<&WorkerProcess> {
        self.attachment.as_ref()?.worker.as_ref()
    }
}

fn wait_to_accept_again(error: &io::Error) {
    tracing::error!("cannot accept a VMM's connection: {error}");
    std::thread::sleep(ACCEPT_RETRY_DELAY);
}
