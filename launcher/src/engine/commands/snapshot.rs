//! `snapshot`: swaps a new overlay in, and gives the layers below it a name.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Edit, Entry, Kind, Record, Vm, Volume};
use snapblk_cache::host::events;
use snapblk_cache::model::event::EventCode;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::Event;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{Annotations, Pushed, Trimmed};

use super::push;
use crate::engine::freeze::{Freeze, Freezer};
use crate::engine::group::{DiskGroup, Member};
use crate::engine::host::Host;
use crate::engine::memory::{self, Captured, VmFiles};
use crate::engine::volumes::{self, AttachedVolume};
use crate::engine::{hints, layers, trim};

/// A snapshot that has been taken. This is also the message with which a `run` answers `suspend`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Taken {
    #[serde(flatten)]
    pub entry: Entry,
    /// The length of the blocks that were written or zeroed in the overlay that was swapped out.
    pub changed_bytes: u64,
    /// The length of the pages of memory that were stored.
    pub memory_bytes: Option<u64>,
    /// What the trim did, if one was asked for.
    #[serde(default)]
    pub trim: Option<Trimmed>,
    /// What came of freezing the disk's guest, if one was asked.
    #[serde(default)]
    pub freeze: Option<Freeze>,
    pub push: Option<Pushed>,
    /// The snapshots that were taken of other disks at the same instant.
    #[serde(default)]
    pub with: Vec<Taken>,
}

/// Another disk to snapshot at the same instant, as `--with` gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct With {
    pub disk: Reference,
    pub snapshot: Name,
}

/// What to do beside taking the snapshot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub trim: bool,
    pub push: bool,
    /// How to freeze a disk's guest first. The snapshot of a paused VM never does.
    pub freezer: Option<Freezer>,
}

/// Takes a snapshot of a disk, and of the VM that is paused on it if there are `vm_files`.
pub fn snapshot(
    host: &Host,
    disk: &Reference,
    name: &Name,
    with: &[With],
    annotations: &Annotations,
    vm_files: Option<VmFiles>,
    options: Options,
) -> Result<Taken> {
    let taken = take(host, disk, name, with, annotations, vm_files, options)
        .context(|| format!("cannot snapshot \"{disk}\""))?;
    then_push(host, taken, options.push)
}

fn take(
    host: &Host,
    disk: &Reference,
    name: &Name,
    with: &[With],
    annotations: &Annotations,
    vm_files: Option<VmFiles>,
    options: Options,
) -> Result<Taken> {
    let disk = host.get(disk, Kind::Disk)?;
    let id = disk.record.id;
    let Some(vm_files) = vm_files else {
        let mut pending = PendingSnapshot::begin_without_vm(host, id, name, with)?;
        pending.disks.freezer = options.freezer;
        return if options.trim {
            pending.take_trimmed(annotations)
        } else {
            pending.take_without_vm(annotations)
        };
    };

    // We cannot see the VM's drives, so every other disk counts as one of them.
    let mut volumes = Vec::new();
    for other in with {
        let volume = host.get(&other.disk, Kind::Disk)?;
        volumes.push(AttachedVolume::new(&volume, &disk));
    }
    let mut pending = PendingSnapshot::begin(host, id, name, with, &volumes)?;
    let captured = memory::from_files(host, pending.disk(), &vm_files)?;
    let changed_bytes = pending.seal_disks()?;
    if options.trim {
        pending.trim_disks()?;
    }
    pending.finish(annotations, captured, changed_bytes)
}

/// Pushes the snapshots that have just been taken, if the user has asked for that.
pub fn then_push(host: &Host, mut taken: Taken, should_push: bool) -> Result<Taken> {
    if should_push {
        push_one(host, &mut taken)?;
        for other in &mut taken.with {
            push_one(host, other)?;
        }
    }
    Ok(taken)
}

fn push_one(host: &Host, taken: &mut Taken) -> Result<()> {
    let name = &taken.entry.name;
    let pushed = push::push(
        host,
        &Reference::Name(name.clone()),
        None,
        push::Options::default(),
    )
    .context(|| format!("took \"{name}\", which stays on this host"))?;
    taken.push = Some(pushed.pushed);
    Ok(())
}

/// A snapshot that is being taken, with those of any other disks. Until this is dropped, nothing else
/// changes the disks' records.
pub struct PendingSnapshot<'a> {
    host: &'a Host,
    /// The first is the disk that the command is about.
    disks: DiskGroup<'a>,
    /// The name of each disk's snapshot. Any disks after those are volumes that get none.
    names: Vec<Name>,
    volumes: Vec<AttachedVolume>,
}

impl<'a> PendingSnapshot<'a> {
    /// Begins a snapshot of a VM, which will be paused while its disk and its `volumes` are sealed.
    pub fn begin(
        host: &'a Host,
        id: RecordId,
        name: &Name,
        with: &[With],
        volumes: &[AttachedVolume],
    ) -> Result<Self> {
        volumes::check_count(volumes.len())?;
        let mut pending = Self::lock(host, id, name, with, volumes)?;

        let is_volume = |disk: &Record| volumes.iter().any(|volume| volume.id == disk.id);
        pending
            .disks
            .plan_pause(|disk| disk.id == id || is_volume(disk))?;
        for member in &mut pending.disks.members {
            if is_volume(&member.record) {
                volumes::merge_before_suspend(host, &mut member.record)?;
            }
        }
        Ok(pending)
    }

    fn begin_without_vm(host: &'a Host, id: RecordId, name: &Name, with: &[With]) -> Result<Self> {
        let mut pending = Self::lock(host, id, name, with, &[])?;
        pending.disks.plan_pause(|_| false)?;
        Ok(pending)
    }

    fn lock(
        host: &'a Host,
        id: RecordId,
        name: &Name,
        with: &[With],
        volumes: &[AttachedVolume],
    ) -> Result<Self> {
        let mut entries = vec![host.get(&Reference::Id(id), Kind::Disk)?];
        let mut names = vec![name.clone()];
        for other in with {
            if names.contains(&other.snapshot) {
                return Err(Code::Usage.error(format!(
                    "two snapshots would be named \"{}\"; give each its own name",
                    other.snapshot
                )));
            }
            entries.push(host.get(&other.disk, Kind::Disk)?);
            names.push(other.snapshot.clone());
        }
        for volume in volumes {
            if entries.iter().all(|entry| entry.record.id != volume.id) {
                entries.push(host.get(&Reference::Id(volume.id), Kind::Disk)?);
            }
        }

        let disks = DiskGroup::lock(host, &entries)?;
        for name in &names {
            host.catalog.check_free(name)?;
        }
        Ok(Self {
            host,
            disks,
            names,
            volumes: volumes.to_vec(),
        })
    }

    /// The volumes as they have been sealed.
    fn saved_volumes(&self) -> Vec<Volume> {
        let mut saved = Vec::new();
        for volume in &self.volumes {
            let mut records = self.disks.members.iter().map(|member| &member.record);
            let record = records.find(|record| record.id == volume.id);
            saved.push(volume.saved(record.expect("every volume has been locked")));
        }
        saved
    }

    /// The record of the disk that the command is about.
    pub fn disk(&self) -> &Record {
        &self.disks.members[0].record
    }

    /// Seals the disks and names the snapshots, which takes one transaction fewer than with a VM.
    fn take_without_vm(mut self, annotations: &Annotations) -> Result<Taken> {
        let taken = self.disks.seal(|edit, disks| {
            add_snapshots(self.host, edit, disks, &self.names, annotations, None)
        })?;
        self.record_events();
        Ok(taken)
    }

    fn take_trimmed(mut self, annotations: &Annotations) -> Result<Taken> {
        self.seal_disks()?;
        self.trim_disks()?;
        let taken = self.host.catalog.edit(|edit| {
            let taken = add_snapshots(
                self.host,
                edit,
                &mut self.disks.members,
                &self.names,
                annotations,
                None,
            )?;
            self.disks.store_records(edit)?;
            Ok(taken)
        })?;
        self.record_events();
        Ok(taken)
    }

    fn record_events(&self) {
        for (disk, name) in self.disks.members.iter().zip(&self.names) {
            let event = EventCode::SnapshotTaken.about(&disk.name, format!("took {name}"));
            events::record(self.host.root(), event.with_snapshot(name, None));
        }
    }

    fn trim_disks(&mut self) -> Result<()> {
        for member in &mut self.disks.members {
            member.trimmed = Some(trim::trim(self.host, &mut member.record)?);
        }
        Ok(())
    }

    /// Seals what the disks hold now, and returns the length of the first one's blocks that had changed.
    pub fn seal_disks(&mut self) -> Result<u64> {
        self.disks.seal(|_, disks| Ok(disks[0].changed_bytes))
    }

    /// Names what [`Self::seal_disks`] has sealed, together with the VM of that instant.
    ///
    /// The disk gets the VM too, so that it can be resumed, and so that the next suspend stores
    /// only the pages that have changed.
    pub fn finish(
        mut self,
        annotations: &Annotations,
        captured: Captured<'_>,
        changed_bytes: u64,
    ) -> Result<Taken> {
        let host = self.host;
        let volumes = self.saved_volumes();
        let disk = &mut self.disks.members[0].record;
        let id = disk.id;
        let old_layers = disk.all_layers();
        let vm = Vm {
            memory: captured.memory.clone(),
            vm_state: captured.vm_state.clone(),
            platform: captured.platform.clone(),
            disk_fingerprint: disk.disk_fingerprint(),
            volumes,
        };
        disk.vm = Some(vm.clone());

        let taken = host.catalog.edit(|edit| {
            let disks = &mut self.disks.members;
            let taken = add_snapshots(host, edit, disks, &self.names, annotations, Some(vm))?;
            self.disks.store_records(edit)?;
            edit.apply(id, Event::MayChange)?;
            Ok(taken)
        })?;
        self.record_events();
        // The layers of the disk's previous VM may be unused now.
        layers::delete_unused(host, &old_layers);

        Ok(Taken {
            changed_bytes,
            memory_bytes: Some(captured.memory_bytes),
            ..taken
        })
    }
}

/// Adds a snapshot of each disk that has a name for one. The first gets the VM.
fn add_snapshots(
    host: &Host,
    edit: &Edit<'_>,
    disks: &mut [Member],
    names: &[Name],
    annotations: &Annotations,
    mut vm: Option<Vm>,
) -> Result<Taken> {
    let mut all = Vec::new();
    for (disk, name) in disks.iter_mut().zip(names) {
        all.push(Taken {
            entry: add_snapshot(host, edit, &mut disk.record, name, annotations, vm.take())?,
            changed_bytes: disk.changed_bytes,
            memory_bytes: None,
            trim: disk.trimmed.take(),
            freeze: disk.freeze.take(),
            push: None,
            with: Vec::new(),
        });
    }
    let first = all.remove(0);
    Ok(Taken { with: all, ..first })
}

/// Adds a snapshot of all that lies below a disk's overlay, and makes it the disk's parent.
fn add_snapshot(
    host: &Host,
    edit: &Edit<'_>,
    disk: &mut Record,
    name: &Name,
    annotations: &Annotations,
    vm: Option<Vm>,
) -> Result<Entry> {
    let mut snapshot = disk.snapshot_of_fixed_layers();
    snapshot.vm = vm;
    snapshot.details.image.clone_from(&disk.details.image);
    annotations.apply(&mut snapshot);

    hints::inherit(host, &snapshot, disk.id);
    disk.parent = Some(snapshot.id);
    edit.add(name, &snapshot)
}
