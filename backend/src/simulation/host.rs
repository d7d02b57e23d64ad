//! A simulated host: a keeper around the real [`DiskOwner`], its worker, and a snapshot command.
//!
//! The owner runs the reload protocol that ships, and the command reaches it through its real control
//! socket. Only the channel between keeper and worker is simulated, so that a schedule can delay it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::space::sweep;

use super::base::Base;
use super::promises::Promises;
use super::requests::Request;
use super::snapshot::{self, Progress, SnapshotCommand, Snapshots};
use super::storage::{self, Crash, Process, Step, Storage, tolerate};
use super::worker::{SentLoad, Worker};
use crate::metrics::Meters;
use crate::owner::control::Status;
use crate::owner::{DiskOwner, FrontEndState};

/// The tag of the sync that follows a disconnect. The guest's requests count from one.
const DISCONNECT_TAG: u32 = 0;
/// This is longer than any delay before a seal is tried again.
const LONG_WAIT: Duration = Duration::from_secs(3600);

struct Keeper {
    owner: DiskOwner,
    /// The loads that the worker has yet to take, oldest first.
    sent: VecDeque<SentLoad>,
}

impl Keeper {
    /// Fails as a crash does if the keeper cannot start, since its process then exits.
    fn start(root: &Root, base: &Base, disk: RecordId) -> Result<Self, Crash> {
        let opened = storage::run(Process::Keeper, || {
            base.begin_fill()?;
            let catalog = Catalog::open(root)?;
            let edit_lock = Lock::edit(root, disk)?;
            DiskOwner::open(catalog, disk, &edit_lock)
        })?;
        let owner = tolerate(opened).ok_or(Crash::Kill(Process::Keeper))?;
        Ok(Self {
            owner,
            sent: VecDeque::new(),
        })
    }

    /// Tells the owner of an event, and sends the load that follows from it, as a front end does.
    fn run<T>(&mut self, act: impl FnOnce(&mut DiskOwner) -> T) -> Result<T, Crash> {
        let value = storage::run(Process::Keeper, || act(&mut self.owner))?;

        // The owner only logs a failure that no command waits for, but it schedules a retry.
        if self.owner.has_seal_to_retry() {
            storage::assert_explained("a load or a seal has failed");
        }
        if let Some(load) = self.owner.take_load() {
            self.sent.push_back(SentLoad::new(load));
        }
        Ok(value)
    }

    /// Takes all that commands have sent, and notices one that has gone.
    fn answer_clients(&mut self) -> Step {
        while snapshot::has_input(self.owner.control_socket()) {
            self.answer_client()?;
        }
        Ok(())
    }

    fn answer_client(&mut self) -> Step {
        let status = Status {
            pid: 0,
            worker_pid: None,
            socket: None,
            file: None,
            cache: None,
            read_only: false,
            attached: false,
            open_count: None,
            size_notice: None,
            worker_restarts: 0,
            stalled: None,
            can_replace_worker: false,
        };
        let front_end = FrontEndState {
            status,
            meters: &Meters::default(),
            in_use: None,
        };
        self.run(|owner| assert!(owner.answer_client(front_end).is_none()))
    }

    fn worker_stopped(&mut self) -> Step {
        self.sent.clear();
        self.run(DiskOwner::device_stopped)
    }
}

pub struct Host {
    root: Root,
    pub base: Base,
    disk: RecordId,
    pub promises: Promises,
    pub worker: Option<Worker>,
    keeper: Option<Keeper>,
    /// It shares the keeper's connection to the catalog.
    command: Option<SnapshotCommand>,
    snapshots: Snapshots,
    last_tag: u32,
    /// How often frames have been evicted under a running worker.
    pub evictions: usize,
}

impl Host {
    pub fn new(root: Root, base: Base, disk: RecordId, promises: Promises) -> Self {
        Self {
            root,
            base,
            disk,
            promises,
            worker: None,
            keeper: None,
            command: None,
            snapshots: Snapshots::default(),
            last_tag: DISCONNECT_TAG,
            evictions: 0,
        }
    }

    /// Gives the disk's record its first overlay.
    pub fn create_disk(&self) {
        let catalog = Catalog::open(&self.root).unwrap();
        let added = storage::run(Process::Command, || {
            snapshot::add_overlay(&catalog, self.disk)
        });
        added.unwrap().unwrap();
    }

    /// Starts whatever is not running: the keeper, and a worker for a new VMM.
    pub fn serve(&mut self) -> Step {
        if self.worker.is_some() {
            return Ok(());
        }
        let keeper = match &mut self.keeper {
            Some(keeper) => keeper,
            None => self
                .keeper
                .insert(Keeper::start(&self.root, &self.base, self.disk)?),
        };

        let caught_up = keeper.run(DiskOwner::catch_up)?;
        if tolerate(caught_up).is_none() {
            return Ok(());
        }
        self.start_worker()
    }

    pub fn submit(&mut self, request: Request) -> Step {
        let Some(worker) = &mut self.worker else {
            return Ok(());
        };
        self.last_tag += 1;
        if matches!(request, Request::Flush) {
            self.promises.flush_began(self.last_tag);
        }
        worker.submit(self.last_tag, request, &mut self.promises)
    }

    /// Lets time pass, so that held requests and a failed seal are tried again, and a pause runs out.
    pub fn wait(&mut self, seconds_since_start: u32) -> Step {
        if let Some(worker) = &mut self.worker {
            worker.wait(seconds_since_start, &mut self.promises)?;
        }
        if let Some(keeper) = &mut self.keeper {
            keeper.run(|owner| owner.do_what_is_due(Instant::now() + LONG_WAIT))?;
        }
        Ok(())
    }

    /// The VMM leaves, and the keeper makes everything durable.
    pub fn disconnect(&mut self) -> Step {
        let (Some(keeper), Some(_)) = (&mut self.keeper, &self.worker) else {
            return Ok(());
        };
        self.worker = None;
        keeper.sent.clear();
        self.promises.flush_began(DISCONNECT_TAG);

        let synced = keeper.run(|owner| {
            let synced = owner.guest_left();
            // This promise holds even if the seal after the sync has crashed.
            if synced.is_ok() {
                self.promises.flush_completed(DISCONNECT_TAG);
            }
            synced
        })?;
        tolerate(synced);
        Ok(())
    }

    /// Takes a snapshot one stage further, or begins one, which first pauses writes if `pauses`.
    pub fn advance_snapshot(&mut self, pauses: bool) -> Step {
        let Some(keeper) = &mut self.keeper else {
            return Ok(());
        };
        let Some(command) = &mut self.command else {
            let catalog = keeper.owner.catalog();
            self.command = if pauses {
                Some(SnapshotCommand::begin_with_pause(catalog, self.disk))
            } else {
                SnapshotCommand::begin(catalog, self.disk)?
            };
            return keeper.answer_clients();
        };

        match command.progress() {
            Progress::Paused => {
                let is_recorded = command.record(keeper.owner.catalog(), &self.promises)?;
                if !is_recorded {
                    self.command = None;
                }
                Ok(())
            }
            Progress::Recorded => {
                command.ask_for_reload(&self.root);
                keeper.answer_clients()
            }
            Progress::Pausing | Progress::Reloading => self.deliver(),
            Progress::Failed => {
                self.command = None;
                Ok(())
            }
            Progress::Sealed => {
                let command = self.command.take().unwrap();
                command.finish(keeper.owner.catalog(), &self.promises, &mut self.snapshots)
            }
        }
    }

    /// Deletes the layers that interrupted commands have left, as `gc` does.
    pub fn collect(&self) -> Step {
        let Some(keeper) = &self.keeper else {
            return Ok(());
        };
        let swept = storage::run(Process::Command, || {
            let layers = layer::all(&self.root)?;
            sweep::sweep(&self.root, keeper.owner.catalog(), &layers)
        })?;
        tolerate(swept);
        Ok(())
    }

    pub fn evict(&mut self, frames: &[usize]) -> Step {
        if self.base.evict(frames)? && self.worker.is_some() {
            self.evictions += 1;
        }
        Ok(())
    }

    /// Whether the worker has a load to take, or an answer to give that may lead to another.
    pub fn has_loads_to_deliver(&self) -> bool {
        let (Some(keeper), Some(worker)) = (&self.keeper, &self.worker) else {
            return false;
        };
        !keeper.sent.is_empty() || worker.owes_answer()
    }

    /// Delivers one message between the keeper and its worker.
    pub fn deliver(&mut self) -> Step {
        let (Some(keeper), Some(worker)) = (&mut self.keeper, &mut self.worker) else {
            return Ok(());
        };
        keeper.answer_clients()?;
        if let Some(loaded) = worker.take_answer() {
            return keeper.run(|owner| owner.finish_load(loaded));
        }

        if worker.can_take_load()
            && let Some(load) = keeper.sent.pop_front()
        {
            let top = load.top();
            let is_in_use = worker.take_load(load)?;
            if is_in_use {
                self.note_writes_go_to(top);
            }
        }
        Ok(())
    }

    /// Ends the processes that a crash takes, and has the keeper replace its worker.
    pub fn suffer(&mut self, crash: Crash) -> Step {
        match (crash, &mut self.keeper) {
            (Crash::Kill(Process::Command), _) => {
                self.command = None;
                Ok(())
            }
            (Crash::Kill(Process::Daemon), _) => Ok(()),
            (Crash::Kill(Process::Worker), Some(keeper)) => {
                self.worker = None;
                keeper.worker_stopped()?;
                self.start_worker()
            }
            _ => {
                self.end_all_processes(crash);
                Ok(())
            }
        }
    }

    /// Checks every snapshot that has a name, and returns their number.
    pub fn check_snapshots(&mut self) -> usize {
        let keeper = self.keeper.as_ref().unwrap();
        self.snapshots.check(keeper.owner.catalog())
    }

    fn end_all_processes(&mut self, crash: Crash) {
        self.worker = None;
        self.keeper = None;
        self.command = None;

        // A failed sync that both processes died without latching is lost, and no promise covers that.
        let has_lost_failure = storage::with(|storage| storage.has_unlatched_failure);
        if crash == Crash::PowerCut || has_lost_failure {
            storage::with(Storage::cut_power);
            self.promises.power_was_cut();
        }
    }

    fn start_worker(&mut self) -> Step {
        let keeper = self.keeper.as_mut().unwrap();
        let load = SentLoad::new(keeper.owner.start_device());
        let top = load.top();

        self.worker = Worker::start(load)?;
        if self.worker.is_none() {
            keeper.worker_stopped()?;
            return keeper.run(DiskOwner::device_delayed);
        }
        self.note_writes_go_to(top);
        Ok(())
    }

    fn note_writes_go_to(&mut self, overlay: LayerId) {
        if let Some(command) = &mut self.command {
            command.note_writes_go_to(overlay, &self.promises);
        }
    }
}
