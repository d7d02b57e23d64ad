//! A simulated `snapshot` command, and what each snapshot that it names must hold.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::Code;
use snapblk_cache::catalog::{Catalog, Kind, Record};
use snapblk_cache::host::root::{Root, RunFile};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::id::{LayerId, RecordId};

use super::promises::{Allowed, Promises, SPAN};
use super::storage::{self, Crash, Process, Step, tolerate};
use crate::owner::control::Request;

/// How far a command has come.
pub enum Progress {
    /// The command waits to hear that writes are paused.
    Pausing,
    /// They are, and the record has yet to name a new overlay.
    Paused,
    /// The record names the new overlay, and the owner has yet to be told.
    Recorded,
    /// The command waits for the owner's answer.
    Reloading,
    /// The owner has sealed the old overlay, and the snapshot has yet to be named.
    Sealed,
    /// The owner has answered with an error.
    Failed,
}

/// A snapshot command that is under way.
pub struct SnapshotCommand {
    /// The disk's record. Once the command has added its overlay, that is on top.
    disk: Record,
    stage: Stage,
    /// The connection to the owner, once anything has been asked of it.
    owner: Option<Channel>,
    /// The disk at the moment when the command heard that writes were paused, or else when the new
    /// overlay began to take them.
    instant: Option<Allowed>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Pausing,
    Recorded,
    Reloading,
}

impl SnapshotCommand {
    /// Records a new overlay. Returns `None` if that fails, which ends the command.
    pub fn begin(catalog: &Catalog, disk: RecordId) -> Result<Option<Self>, Crash> {
        let added = storage::run(Process::Command, || add_overlay(catalog, disk))?;
        Ok(tolerate(added).map(|disk| Self {
            disk,
            stage: Stage::Recorded,
            owner: None,
            instant: None,
        }))
    }

    /// Begins as for one disk of several. The owner must then be made to take the request.
    pub fn begin_with_pause(catalog: &Catalog, disk: RecordId) -> Self {
        let owner = connect(catalog.root(), disk);
        owner.send(&Request::Pause).unwrap();
        Self {
            disk: catalog.reload(disk).unwrap(),
            stage: Stage::Pausing,
            owner: Some(owner),
            instant: None,
        }
    }

    /// Records a new overlay during the pause. Says whether that worked.
    pub fn record(&mut self, catalog: &Catalog, promises: &Promises) -> Result<bool, Crash> {
        self.instant = Some(promises.now.clone());
        let added = storage::run(Process::Command, || add_overlay(catalog, self.disk.id))?;
        let Some(disk) = tolerate(added) else {
            return Ok(false);
        };
        self.disk = disk;
        self.stage = Stage::Recorded;
        Ok(true)
    }

    /// Sends the request, which the owner must then be made to take.
    pub fn ask_for_reload(&mut self, root: &Root) {
        let disk = self.disk.id;
        let owner = self.owner.get_or_insert_with(|| connect(root, disk));
        // An owner that has ended a pause has hung up, and left its answer to be read.
        let _ = owner.send(&Request::Reload);
        self.stage = Stage::Reloading;
    }

    /// This takes the owner's answer if there is one, so the caller must act on the result.
    pub fn progress(&self) -> Progress {
        let (waiting, answered) = match self.stage {
            Stage::Pausing => (Progress::Pausing, Progress::Paused),
            Stage::Recorded => return Progress::Recorded,
            Stage::Reloading => (Progress::Reloading, Progress::Sealed),
        };
        let owner = self.owner.as_ref().unwrap();
        if !has_input(owner) {
            return waiting;
        }

        let answer: snapblk_cache::Result<()> =
            owner.receive().unwrap().expect("a live owner answers");
        // It takes no fault for a pause to run out of time.
        let has_run_out = matches!(&answer, Err(error) if error.code == Code::Busy);
        if has_run_out || tolerate(answer).is_none() {
            return Progress::Failed;
        }
        answered
    }

    /// Notes that a worker has begun to write to this overlay.
    pub fn note_writes_go_to(&mut self, overlay: LayerId, promises: &Promises) {
        let is_new = self.stage != Stage::Pausing && self.disk.layers.last() == Some(&overlay);
        if is_new && self.instant.is_none() {
            self.instant = Some(promises.now.clone());
        }
    }

    /// Names the snapshot.
    pub fn finish(self, catalog: &Catalog, promises: &Promises, snapshots: &mut Snapshots) -> Step {
        let (_, below_top) = self.disk.layers.split_last().unwrap();
        let record = Record::new(Kind::Snapshot, self.disk.size_bytes, None, below_top.into());
        let position = snapshots.attempted.len();
        let name = format!("s{position}").parse().unwrap();

        // If no worker has had the new overlay, nothing has been written since the seal.
        let contents = self.instant.unwrap_or_else(|| promises.now.clone());
        // This goes first, since a command that crashes may have named the snapshot all the same.
        snapshots.attempted.push(Snapshot {
            id: record.id,
            contents,
            has_returned: false,
        });

        let named = storage::run(Process::Command, || {
            catalog.edit(|edit| edit.add(&name, &record))
        })?;
        snapshots.attempted[position].has_returned = tolerate(named).is_some();
        Ok(())
    }
}

struct Snapshot {
    id: RecordId,
    contents: Allowed,
    /// Whether its command has reported success.
    has_returned: bool,
}

/// Each snapshot that may have a name.
#[derive(Default)]
pub struct Snapshots {
    attempted: Vec<Snapshot>,
}

impl Snapshots {
    /// Checks every snapshot that has a name, and returns their number.
    pub fn check(&mut self, catalog: &Catalog) -> usize {
        let mut bytes = vec![0; SPAN.bytes()];
        let mut named = 0;
        for snapshot in &mut self.attempted {
            let Some(record) = catalog.record(snapshot.id).unwrap() else {
                assert!(
                    !snapshot.has_returned,
                    "a snapshot whose command returned is gone"
                );
                continue;
            };

            let stack = Stack::open(catalog.root(), &record.layers).unwrap();
            stack.read(SPAN, &mut bytes).unwrap();
            snapshot.contents.check(0, &bytes, "a snapshot");
            named += 1;
        }
        named
    }
}

/// Puts a new overlay on top of the disk's stack, and returns the new record.
pub fn add_overlay(catalog: &Catalog, disk: RecordId) -> snapblk_cache::Result<Record> {
    let mut record = catalog.reload(disk)?;
    let overlay = Layer::create(catalog.root())?;
    let folder = catalog.root().layer(overlay.id());
    storage::with(|storage| storage.device.add_folder(folder));

    overlay.start_overlay(record.end())?;
    record.layers.push(overlay.id());
    catalog.edit(|edit| edit.update(&record))?;
    Ok(record)
}

fn connect(root: &Root, disk: RecordId) -> Channel {
    let path = root.run_file(disk, RunFile::ControlSocket);
    Channel(socket::connect(&path).unwrap().expect("the owner listens"))
}

pub fn has_input(source: impl AsFd) -> bool {
    let mut sources = [PollFd::new(&source, PollFlags::IN)];
    let no_wait = Timespec::default();
    rustix::event::poll(&mut sources, Some(&no_wait)).unwrap() > 0
}
