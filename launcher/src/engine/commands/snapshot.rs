//! `snapshot`: swaps a new overlay in, and gives the layers below it a name.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Edit, Entry, Kind, Record, Vm};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Event, PushState};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{Annotations, Pushed};

use super::push;
use crate::engine::host::Host;
use crate::engine::memory::{self, Captured, VmFiles};
use crate::engine::{hints, layers, restore, stack};

/// A snapshot that has been taken. This is also the message with which a `run` answers `suspend`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Taken {
    #[serde(flatten)]
    pub entry: Entry,
    /// The length of the blocks that were written or zeroed in the overlay that was swapped out.
    pub changed_bytes: u64,
    /// The length of the pages of memory that were stored.
    pub memory_bytes: Option<u64>,
    pub push: Option<Pushed>,
}

/// Takes a snapshot of a disk, and of the VM that is paused on it if there are `vm_files`.
pub fn snapshot(
    host: &Host,
    disk: &Reference,
    name: &Name,
    annotations: &Annotations,
    vm_files: Option<VmFiles>,
    should_push: bool,
) -> Result<Taken> {
    let taken = take(host, disk, name, annotations, vm_files)
        .context(|| format!("cannot snapshot \"{disk}\""))?;
    then_push(host, taken, should_push)
}

fn take(
    host: &Host,
    disk: &Reference,
    name: &Name,
    annotations: &Annotations,
    vm_files: Option<VmFiles>,
) -> Result<Taken> {
    let disk = host.get(disk, Kind::Disk)?;
    let mut pending = PendingSnapshot::begin(host, disk.record.id, name)?;
    let Some(vm_files) = vm_files else {
        return pending.take_without_vm(annotations);
    };

    let captured = memory::from_files(host, &pending.disk, &vm_files)?;
    let changed_bytes = pending.seal_disk()?;
    pending.finish(annotations, captured, changed_bytes)
}

/// Pushes a snapshot that has just been taken, if the user has asked for that.
pub fn then_push(host: &Host, mut taken: Taken, should_push: bool) -> Result<Taken> {
    if should_push {
        let name = &taken.entry.name;
        let pushed = push::push(host, &Reference::Name(name.clone()), None)
            .context(|| format!("took \"{name}\", which stays on this host"))?;
        taken.push = Some(pushed);
    }
    Ok(taken)
}

/// A snapshot that is being taken. Until this is dropped, nothing else changes the disk's record.
pub struct PendingSnapshot<'a> {
    host: &'a Host,
    name: &'a Name,
    disk: Record,
    _layers: Vec<Layer>,
    _editing: Lock,
}

impl<'a> PendingSnapshot<'a> {
    pub fn begin(host: &'a Host, id: RecordId, name: &'a Name) -> Result<Self> {
        let editing = Lock::edit(host.root(), id)?;
        host.catalog.check_free(name)?;
        let disk = host.catalog.reload(id)?;
        let layers = protect_evictable_layers(host, &disk)?;
        Ok(Self {
            host,
            name,
            disk,
            _layers: layers,
            _editing: editing,
        })
    }

    /// Seals the disk and names the snapshot, which takes one transaction fewer than with a VM.
    fn take_without_vm(mut self, annotations: &Annotations) -> Result<Taken> {
        let host = self.host;
        let name = self.name;
        let size_bytes = self.disk.size_bytes;
        stack::swap_overlay(
            host,
            &mut self.disk,
            size_bytes,
            |edit, disk, changed_bytes| {
                Ok(Taken {
                    entry: add_snapshot(host, edit, disk, name, annotations, None)?,
                    changed_bytes,
                    memory_bytes: None,
                    push: None,
                })
            },
        )
    }

    /// Seals what the disk holds now, and returns the length of the blocks that had changed.
    pub fn seal_disk(&mut self) -> Result<u64> {
        stack::seal_changes(self.host, &mut self.disk)
    }

    /// Names what [`Self::seal_disk`] has sealed, together with the VM of that instant.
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
        let disk = &mut self.disk;
        let old_layers = disk.all_layers();
        let vm = Vm {
            memory: captured.memory.clone(),
            vm_state: captured.vm_state.clone(),
            platform: captured.platform.clone(),
            disk_fingerprint: disk.disk_fingerprint(),
        };
        disk.vm = Some(vm.clone());

        let entry = host.catalog.edit(|edit| {
            let entry = add_snapshot(host, edit, disk, self.name, annotations, Some(vm))?;
            edit.update(disk)?;
            edit.apply(disk.id, Event::MayChange)?;
            Ok(entry)
        })?;
        // The layers of the disk's previous VM may be unused now.
        layers::delete_unused(host, &old_layers);

        Ok(Taken {
            entry,
            changed_bytes,
            memory_bytes: Some(captured.memory_bytes),
            push: None,
        })
    }
}

/// The layers of a clean, persistent disk may be evicted, but a snapshot that was never pushed must
/// not lose them. This locks them, and has a hold keep any that was evicted already.
fn protect_evictable_layers(host: &Host, disk: &Record) -> Result<Vec<Layer>> {
    let persistence = host.catalog.persistence(disk.id)?;
    let is_clean = persistence.is_some_and(|persistence| persistence.state == PushState::Clean);
    if !is_clean {
        return Ok(Vec::new());
    }

    let layers = layers::lock(host, disk)?;
    let lacks_data = |layer: &Layer| layer.state() == State::Incomplete;
    if layers.iter().any(lacks_data) {
        host.catalog
            .edit(|edit| edit.apply(disk.id, Event::MayChange))?;
        restore::make_servable(host, disk)?;
    }
    Ok(layers)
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
    let layers = disk.fixed_layers().to_vec();
    let mut snapshot = Record::new(Kind::Snapshot, disk.size_bytes, disk.parent, layers);
    snapshot.vm = vm;
    snapshot.details.image.clone_from(&disk.details.image);
    annotations.apply(&mut snapshot);

    hints::inherit(host, &snapshot, disk.id);
    disk.parent = Some(snapshot.id);
    edit.add(name, &snapshot)
}
