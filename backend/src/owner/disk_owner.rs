//! The one writer of a disk: it holds the locks, answers commands, and runs the reload protocol.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use snapblk_cache::catalog::{Catalog, Limits};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::{Code, Result};

use super::control::{self, Client, ControlSocket, Incoming, Request, Status};
use super::layers::{Layers, OutgoingLoad};
use super::reload::{Action, Event, ReloadProtocol};
use crate::disk::driver::{Loaded, Writes};
use crate::metrics::Meters;

const SECOND_WRITER_REMEDY: &str = "stop that one, or fork it with \"snapblk snapshot\"";

/// What the owner needs from its front end in order to answer a command.
pub struct FrontEndState<'a> {
    pub status: Status,
    pub meters: &'a Meters,
    /// Why the disk cannot be kept vacant now, and what to do about that.
    pub in_use: Option<String>,
}

/// A request that only the front end can carry out, with the command that waits for its answer.
pub enum FrontEndTask {
    WriteBack(Client),
    ReplaceWorker(Client),
}

/// A disk that is locked, recovered and open.
///
/// The owner never calls its device. A front end tells it what has happened, and after each call
/// sends the device whatever [`Self::take_load`] returns.
pub struct DiskOwner {
    catalog: Catalog,
    disk: RecordId,
    control: ControlSocket,
    /// The commands that wait for a reload.
    waiting: Vec<Client>,
    /// A command that keeps guests away for as long as it stays connected.
    vacancy: Option<Client>,
    protocol: ReloadProtocol,
    /// The load that the front end has yet to send.
    unsent_load: Option<(u64, Writes)>,
    limits: Limits,
    started: Instant,
    reported_filling: Vec<LayerId>,
    layers: Layers,
    /// This is the last field, so that the lock is released only after the socket is gone.
    writer_lock: Lock,
}

impl DiskOwner {
    /// Takes the disk's writer lock, finishes what a crash has left undone, and listens for commands.
    ///
    /// The caller holds the disk's edit lock, so that no command changes the record meanwhile.
    pub fn open(catalog: Catalog, disk: RecordId, _edit_lock: &Lock) -> Result<Self> {
        let root = catalog.root();
        let writer_lock = control::lock_stopped(root, disk, SECOND_WRITER_REMEDY)?;
        let mut layers = Layers::open(&catalog, disk)?;

        let mut protocol = ReloadProtocol::new();
        if let Err(error) = layers.sync_and_seal() {
            tracing::warn!("{error}; it stays an overlay, and the seal will be tried again");
            protocol.postpone_seal(Instant::now());
        }
        // Every flush would cover such an overlay too, and so would fail for the new writes as well.
        layers.check_no_sync_failed_below_top()?;

        let limits = catalog.limits(disk)?;
        let control = ControlSocket::bind(&root.run_file(disk, RunFile::ControlSocket))?;
        Ok(Self {
            catalog,
            disk,
            control,
            waiting: Vec::new(),
            vacancy: None,
            protocol,
            unsent_load: None,
            limits,
            started: Instant::now(),
            reported_filling: Vec::new(),
            layers,
            writer_lock,
        })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn disk(&self) -> RecordId {
        self.disk
    }

    pub fn layers(&self) -> &Layers {
        &self.layers
    }

    /// A device in another process must hold this too, so that no new owner starts while it lives.
    pub fn writer_lock(&self) -> BorrowedFd<'_> {
        self.writer_lock.as_fd()
    }

    /// The layers that are being filled, if they are not the ones that the last call found, or if
    /// more of them may show now.
    pub fn take_filling_change(&mut self) -> Option<Vec<LayerId>> {
        let filling = self.layers.filling();
        let may_show_more = self.layers.take_dropped_any() && !filling.is_empty();
        if filling == self.reported_filling && !may_show_more {
            return None;
        }
        self.reported_filling.clone_from(&filling);
        Some(filling)
    }

    /// The number of layers, if any has been sealed since the last call.
    pub fn take_new_depth(&mut self) -> Option<usize> {
        if self.layers.take_sealed_any() {
            Some(self.layers.count())
        } else {
            None
        }
    }
}

/// Commands.
impl DiskOwner {
    /// Becomes readable when it is time for [`Self::answer_client`].
    pub fn control_socket(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }

    /// Takes a command's request. A reload or a pause may be answered later.
    #[must_use]
    pub fn answer_client(&mut self, front_end: FrontEndState<'_>) -> Option<FrontEndTask> {
        match self.control.receive()? {
            Incoming::New(client, request) => return self.answer_new(client, &request, front_end),
            // Only a command that has paused writes is watched.
            Incoming::Watched(client, Some(Request::Reload)) => {
                self.waiting.push(client);
                self.handle(Event::SwapRequested);
            }
            Incoming::Watched(..) => self.handle(Event::PauseAbandoned),
        }
        None
    }

    fn answer_new(
        &mut self,
        client: Client,
        request: &Request,
        front_end: FrontEndState<'_>,
    ) -> Option<FrontEndTask> {
        match request {
            Request::Status => client.answer(&Ok(front_end.status)),
            Request::Readings => {
                let readings = front_end.meters.read(self.started.elapsed());
                client.answer(&Ok((front_end.status, readings)));
            }
            Request::IsUnwritten => client.answer(&self.layers.is_unwritten()),
            Request::Reload => {
                self.waiting.push(client);
                self.handle(Event::ReloadRequested);
            }
            Request::KeepVacant => match front_end.in_use {
                Some(reason) => client.answer::<()>(&Err(Code::Busy.error(reason))),
                None => self.begin_vacancy(client),
            },
            Request::CanPause => client.answer(&Ok(self.protocol.can_pause())),
            Request::Pause => match self.control.watch(client) {
                Ok(()) => self.handle(Event::PauseRequested),
                Err(error) => tracing::error!("cannot pause writes for a command: {error}"),
            },
            Request::WriteBack => return Some(FrontEndTask::WriteBack(client)),
            Request::ReplaceWorker => return Some(FrontEndTask::ReplaceWorker(client)),
        }
        None
    }

    /// While there is a vacancy, no guest may attach. Its socket becomes readable when it is time for
    /// [`Self::end_vacancy`].
    pub fn vacancy(&self) -> Option<BorrowedFd<'_>> {
        self.vacancy.as_ref().map(AsFd::as_fd)
    }

    /// Lets guests attach again, and reloads, since the command may have changed the record.
    pub fn end_vacancy(&mut self) {
        self.vacancy = None;
        self.handle(Event::ReloadRequested);
    }

    fn begin_vacancy(&mut self, client: Client) {
        self.vacancy = match client.try_answer(&Ok(())) {
            Ok(()) => Some(client),
            Err(_) => None,
        };
    }

    fn answer_waiting_clients(&mut self, result: &Result<()>) {
        if self.waiting.is_empty()
            && let Err(error) = result
        {
            tracing::error!("{error}");
        }
        for client in self.waiting.drain(..) {
            client.answer(result);
        }
    }
}

/// The device.
impl DiskOwner {
    /// Reads the record again if the last reload failed. Call it before a new guest is served: after a
    /// revert, its writes to the old stack would be in no record.
    pub fn catch_up(&mut self) -> Result<()> {
        if self.protocol.is_stale() {
            self.read_record()?;
            self.handle(Event::CaughtUp);
        }
        Ok(())
    }

    /// Prepares for a device of the first release, which notices neither a pause of its writes nor evicted frames.
    pub fn expect_revision_0_device(&mut self) -> Result<()> {
        self.handle(Event::DeviceCannotPause);
        self.layers.forbid_frame_eviction()
    }

    /// Returns a new device's first load. Any earlier device must have been stopped.
    pub fn start_device(&mut self) -> OutgoingLoad<'_> {
        self.handle(Event::DeviceStarted);
        self.take_load().expect("a new device is sent a load")
    }

    /// The load that must be sent to the device now, if there is one.
    pub fn take_load(&mut self) -> Option<OutgoingLoad<'_>> {
        let (number, writes) = self.unsent_load.take()?;
        let mut outgoing = self.layers.to_load(number, self.limits);
        outgoing.load.writes = writes;
        Some(outgoing)
    }

    /// Whether this answer says that the device serves the stack that the owner has now.
    pub fn is_confirmed_by(&self, loaded: &Loaded) -> bool {
        loaded.result.is_ok() && self.protocol.awaits(loaded.number)
    }

    /// Takes the device's answer to a load.
    pub fn finish_load(&mut self, loaded: Loaded) {
        if self.is_confirmed_by(&loaded) {
            self.layers.close_retired();
        }
        self.handle(Event::Loaded(loaded));
    }

    /// Notes that the device can no longer touch the disk, and that another will take its place.
    pub fn device_stopped(&mut self) {
        self.forget_device();
        self.layers.latch_failed_syncs();
    }

    /// Serves the commands that wait for a reload without a device, since the next one is delayed.
    pub fn device_delayed(&mut self) {
        if !self.waiting.is_empty() {
            self.handle(Event::SealRequested);
        }
    }

    /// Notes that the guest has left and that the device can no longer touch the disk, and then syncs
    /// and seals. A guest that cannot flush has no other way to make its last writes durable.
    ///
    /// Only a failed sync is an error. An overlay whose seal fails can be served as it is.
    pub fn guest_left(&mut self) -> Result<()> {
        self.forget_device();
        let synced = self.layers.sync();
        if synced.is_ok() {
            self.handle(Event::SealRequested);
        } else {
            self.answer_waiting_clients(&synced);
        }
        synced
    }

    /// Makes everything durable. There must be no device.
    pub fn sync(&mut self) -> Result<()> {
        self.layers.sync()
    }

    /// When it is time for [`Self::do_what_is_due`].
    pub fn deadline(&self) -> Option<Instant> {
        self.protocol.deadline()
    }

    /// Tries a seal that has failed again, and ends a pause of writes, if either is due by `now`.
    pub fn do_what_is_due(&mut self, now: Instant) {
        self.handle_at(Event::Tick, now);
    }

    /// Whether a load or a seal has failed, and will be tried again.
    #[cfg(test)]
    pub fn has_seal_to_retry(&self) -> bool {
        self.protocol.has_seal_to_retry()
    }

    fn forget_device(&mut self) {
        self.unsent_load = None;
        self.layers.close_retired();
        self.handle(Event::DeviceStopped);
    }
}

/// The I/O of the reload protocol.
impl DiskOwner {
    fn handle(&mut self, event: Event) {
        self.handle_at(event, Instant::now());
    }

    /// Gives the protocol an event, and performs its actions until it has no more.
    fn handle_at(&mut self, event: Event, now: Instant) {
        let mut actions = VecDeque::from(self.protocol.step(event, now));
        while let Some(action) = actions.pop_front() {
            if let Some(result) = self.perform(action) {
                actions.extend(self.protocol.step(result, Instant::now()));
            }
        }
    }

    /// Returns the event that reports the action's result, if it has one.
    fn perform(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::ReadRecord => Some(Event::RecordRead(self.read_record())),
            Action::Seal => Some(Event::Sealed(self.layers.seal_confirmed())),
            Action::SyncAndSeal => Some(Event::Sealed(self.layers.sync_and_seal())),
            Action::SendLoad(number, writes) => {
                self.unsent_load = Some((number, writes));
                None
            }
            Action::ConfirmPause => {
                let told = self.control.watched()?.try_answer(&Ok(()));
                if told.is_ok() {
                    return None;
                }
                self.control.take_watched();
                Some(Event::PauseAbandoned)
            }
            Action::FailPause(error) => {
                tracing::warn!("a snapshot of several disks has failed: {error}");
                self.control.take_watched()?.answer::<()>(&Err(error));
                None
            }
            Action::Answer(result) => {
                self.answer_waiting_clients(&result);
                None
            }
        }
    }

    /// After an error, both the stack and the limits are unchanged.
    fn read_record(&mut self) -> Result<()> {
        let limits = self.catalog.limits(self.disk)?;
        self.layers.reload(&self.catalog, self.disk)?;
        if !self.protocol.has_device() {
            self.layers.close_retired();
        }
        self.limits = limits;
        Ok(())
    }
}
