//! A simulated host: a keeper with the real layers and catalog, its worker, and a snapshot command.
//!
//! Messages take no sockets here. The order of the steps is that of `keeper::Keeper` and of `snapshot`.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Kind, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::space::sweep;

use super::promises::{Allowed, Promises, SPAN};
use super::storage::{self, Crash, Process};
use super::worker::{Load, Request, Worker};
use super::{Step, tolerate};
use crate::disk::Ticket;
use crate::owner::layers::Layers;

struct Keeper {
    catalog: Catalog,
    layers: Layers,
    is_stale: bool,
    /// The last load, until the worker takes it.
    sent: Option<Load>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Recorded,
    Reloading,
    Sealed,
}

/// A snapshot command that is under way. It shares the keeper's connection to the catalog.
struct Command {
    stage: Stage,
    disk: Record,
    /// The disk at the moment when the new overlay began to take its writes.
    instant: Option<Allowed>,
}

pub struct Host {
    root: Root,
    disk: RecordId,
    pub promises: Promises,
    pub worker: Option<Worker>,
    keeper: Option<Keeper>,
    command: Option<Command>,
    /// Each snapshot that may have a name, what it must hold, and whether its command returned.
    snapshots: Vec<(RecordId, Allowed, bool)>,
    tags: u32,
}

impl Host {
    pub fn new(root: Root, disk: RecordId, promises: Promises) -> Self {
        Self {
            root,
            disk,
            promises,
            worker: None,
            keeper: None,
            command: None,
            snapshots: Vec::new(),
            tags: 0,
        }
    }

    /// Gives the disk's record its first overlay.
    pub fn create_disk(&self) {
        let catalog = Catalog::open(&self.root).unwrap();
        storage::run(Process::Command, || add_overlay(&catalog, self.disk))
            .unwrap()
            .unwrap();
    }

    /// Starts whatever is not running: the keeper, and a worker for a new VMM.
    pub fn serve(&mut self) -> Step {
        if self.keeper.is_none() {
            let open = || {
                let catalog = Catalog::open(&self.root)?;
                let mut layers = Layers::open(&catalog, self.disk)?;
                layers.seal_if_possible();
                Result::Ok(Keeper {
                    catalog,
                    layers,
                    is_stale: false,
                    sent: None,
                })
            };
            self.keeper = Some(
                tolerate(storage::run(Process::Keeper, open)?)
                    .ok_or(Crash::Kill(Process::Keeper))?,
            );
        }
        if self.worker.is_some()
            || self.keeper.as_ref().is_some_and(|keeper| keeper.is_stale) && !self.reload()?
        {
            return Ok(());
        }
        self.start_worker()
    }

    pub fn submit(&mut self, request: Request) -> Step {
        let Some(worker) = &mut self.worker else {
            return Ok(());
        };
        self.tags += 1;
        if matches!(request, Request::Flush) {
            self.promises.flush_began(self.tags);
        }
        worker.submit(Ticket::new(self.tags), request, &mut self.promises)
    }

    /// The VMM leaves, and the keeper makes everything durable.
    pub fn disconnect(&mut self) -> Step {
        let (Some(keeper), Some(_)) = (&mut self.keeper, self.worker.take()) else {
            return Ok(());
        };
        keeper.sent = None;
        self.promises.flush_began(0);
        let flushed = tolerate(storage::run(Process::Keeper, || keeper.layers.flush())?).is_some();
        if flushed {
            self.promises.flush_completed(0);
        }
        let sealed = flushed
            && tolerate(storage::run(Process::Keeper, || {
                keeper.layers.seal_without_writer()
            })?)
            .is_some();
        self.answer_reload(sealed);
        Ok(())
    }

    /// Takes a snapshot one stage further, or begins one.
    pub fn advance_snapshot(&mut self) -> Step {
        let Some(keeper) = &mut self.keeper else {
            return Ok(());
        };
        match self.command.as_ref().map(|command| command.stage) {
            None => {
                let disk = tolerate(storage::run(Process::Command, || {
                    add_overlay(&keeper.catalog, self.disk)
                })?);
                self.command = disk.map(|disk| Command {
                    stage: Stage::Recorded,
                    disk,
                    instant: None,
                });
            }
            Some(Stage::Recorded) => {
                self.command
                    .iter_mut()
                    .for_each(|command| command.stage = Stage::Reloading);
                match (self.reload()?, &mut self.keeper) {
                    (true, Some(keeper)) if self.worker.is_some() => keeper.send_stack(),
                    (true, Some(keeper)) => {
                        let sealed =
                            storage::run(Process::Keeper, || keeper.layers.seal_without_writer())?;
                        self.answer_reload(tolerate(sealed).is_some());
                    }
                    _ => self.answer_reload(false),
                }
            }
            Some(Stage::Reloading) => self.deliver()?,
            Some(Stage::Sealed) => {
                let Command { disk, instant, .. } = self.command.take().unwrap();
                let below = disk.layers[..disk.layers.len() - 1].into();
                let snapshot = Record::new(Kind::Snapshot, disk.size_bytes, None, below);
                let (name, at) = (
                    format!("s{}", self.snapshots.len()).parse().unwrap(),
                    self.snapshots.len(),
                );
                self.snapshots.push((
                    snapshot.id,
                    instant.unwrap_or_else(|| self.promises.now.clone()),
                    false,
                ));
                let named = storage::run(Process::Command, || {
                    keeper.catalog.edit(|edit| edit.add(&name, &snapshot))
                })?;
                self.snapshots[at].2 = tolerate(named).is_some();
            }
        }
        Ok(())
    }

    /// Deletes the layers that interrupted commands have left, as `gc` does.
    pub fn collect(&self) -> Step {
        let Some(Keeper { catalog, .. }) = &self.keeper else {
            return Ok(());
        };
        let collect = || sweep::sweep(&self.root, catalog, &layer::all(&self.root)?);
        storage::run(Process::Command, collect).map(|swept| _ = tolerate(swept))
    }

    /// Delivers one message between the keeper and its worker.
    pub fn deliver(&mut self) -> Step {
        let (Some(keeper), Some(worker)) = (&mut self.keeper, &mut self.worker) else {
            return Ok(());
        };
        if let Some((_, worked)) = worker
            .loaded
            .take()
            .filter(|loaded| keeper.layers.is_current_load(loaded.0))
        {
            let seal = || worked.then(|| keeper.layers.seal_confirmed());
            let sealed = storage::run(Process::Keeper, seal)?.and_then(tolerate);
            if sealed == Some(true) {
                keeper.send_stack();
            }
            self.answer_reload(sealed.is_some());
        } else if let Some(load) = keeper.sent.take_if(|_| worker.can_swap()) {
            let (number, top) = (load.number, load.top());
            if worker.swap(load)? {
                return self.confirm(number, top);
            }
        }
        Ok(())
    }

    /// Ends the processes that a crash takes, and has the keeper replace its worker.
    pub fn suffer(&mut self, crash: Crash) -> Step {
        match (crash, &mut self.keeper) {
            (Crash::Kill(Process::Command), _) => self.command = None,
            (Crash::Kill(Process::Worker), Some(keeper)) => {
                self.worker = None;
                storage::run(Process::Keeper, || keeper.layers.witness())?;
                return self.start_worker();
            }
            _ => {
                (self.worker, self.keeper, self.command) = (None, None, None);
                // A failure that both processes take to their graves is lost, and no promise covers that.
                if crash == Crash::PowerCut || storage::with(|storage| storage.has_unlatched) {
                    storage::with(storage::Storage::cut_power);
                    self.promises.power_was_cut();
                }
            }
        }
        Ok(())
    }

    /// Checks every snapshot that has a name, and returns their number.
    pub fn check_snapshots(&mut self) -> usize {
        let (catalog, mut bytes, mut named) = (
            &self.keeper.as_ref().unwrap().catalog,
            vec![0; SPAN.bytes()],
            0,
        );
        for (id, instant, returned) in &mut self.snapshots {
            let record = catalog.record(*id).unwrap();
            assert!(
                record.is_some() || !*returned,
                "a snapshot whose command returned is gone"
            );
            if let Some(record) = record {
                Stack::open(&self.root, &record.layers)
                    .unwrap()
                    .read(SPAN, &mut bytes)
                    .unwrap();
                instant.check(0, &bytes, "a snapshot");
                named += 1;
            }
        }
        named
    }

    fn reload(&mut self) -> std::result::Result<bool, Crash> {
        let keeper = self.keeper.as_mut().unwrap();
        let reloaded = storage::run(Process::Keeper, || {
            keeper.layers.reload(&keeper.catalog, self.disk)
        })?;
        keeper.is_stale = tolerate(reloaded).is_none();
        Ok(!keeper.is_stale)
    }

    fn start_worker(&mut self) -> Step {
        let keeper = self.keeper.as_mut().unwrap();
        keeper.send_stack();
        let load = keeper.sent.take().unwrap();
        let (number, top) = (load.number, load.top());
        self.worker = Worker::start(load)?;
        self.confirm(number, top)
    }

    fn confirm(&mut self, number: u64, top: LayerId) -> Step {
        if let Some(command) = self
            .command
            .as_mut()
            .filter(|command| command.disk.layers.last() == Some(&top))
        {
            command
                .instant
                .get_or_insert_with(|| self.promises.now.clone());
        }
        self.submit(Request::Confirm(number))
    }

    fn answer_reload(&mut self, worked: bool) {
        if let Some(command) = self
            .command
            .take_if(|command| command.stage == Stage::Reloading)
        {
            self.command = worked.then_some(Command {
                stage: Stage::Sealed,
                ..command
            });
        }
    }
}

impl Keeper {
    fn send_stack(&mut self) {
        let number = self.layers.begin_load();
        self.sent = Some(Load::new(number, &self.layers));
    }
}

fn add_overlay(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let (mut disk, overlay) = (catalog.reload(disk)?, Layer::create(catalog.root())?);
    storage::with(|storage| {
        storage
            .device
            .add_folder(catalog.root().layer(overlay.id()))
    });
    overlay.start_overlay(disk.end())?;
    disk.layers.push(overlay.id());
    catalog.edit(|edit| edit.update(&disk)).map(|()| disk)
}
