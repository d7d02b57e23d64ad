//! `snapshot`: swaps a new overlay in, and gives the layers below it a name.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Edit, Entry, Kind, Part, Record, Vm};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::hints::{self, Subject};
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Event, Standing};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{Annotations, Pushed};

use crate::engine::host::Host;
use crate::engine::memory::{self, Captured};
use crate::engine::{restore, stack, transfer};

#[derive(Debug, Serialize, Deserialize)]
pub struct Taken {
    #[serde(flatten)]
    pub entry: Entry,
    /// The blocks that were written or zeroed in the overlay that was swapped out.
    pub changed_bytes: u64,
    /// The pages of memory that were stored.
    pub memory_bytes: Option<u64>,
    pub push: Option<Pushed>,
}

/// `vm_files` are the memory and the state of a VM that is paused on the disk.
pub fn snapshot(
    host: &Host,
    disk: &Reference,
    name: &Name,
    annotations: &Annotations,
    vm_files: Option<(PathBuf, PathBuf)>,
    push: bool,
) -> Result<Taken> {
    let take = || {
        let mut taking = Taking::begin(host, host.get(disk, Kind::Disk)?.record.id, name)?;
        let Some((memory, state)) = vm_files else {
            return taking.disk_alone(annotations);
        };
        let captured = memory::from_files(host, &taking.disk, &memory, &state)?;
        let changed_bytes = taking.cut()?;
        taking.finish(annotations, captured, changed_bytes)
    };
    then_push(
        host,
        take().context(|| format!("cannot snapshot \"{disk}\""))?,
        push,
    )
}

pub fn then_push(host: &Host, taken: Taken, push: bool) -> Result<Taken> {
    let name = &taken.entry.name;
    let push = push.then(|| transfer::push(host, &Reference::Name(name.clone()), None));
    let push = push
        .transpose()
        .context(|| format!("took \"{name}\", which stays on this host"))?;
    Ok(Taken { push, ..taken })
}

/// A snapshot that is being taken. Until it is finished, nothing else changes the disk's record.
pub struct Taking<'a> {
    host: &'a Host,
    name: &'a Name,
    pub disk: Record,
    _layers: Option<Vec<Layer>>,
    _editing: Lock,
}

impl<'a> Taking<'a> {
    pub fn begin(host: &'a Host, id: RecordId, name: &'a Name) -> Result<Self> {
        let _editing = Lock::edit(host.root(), id)?;
        host.catalog.check_free(name)?;
        let disk = host.catalog.reload(id)?;
        // The layers of a clean disk may have been evicted, and a snapshot that was never pushed must not lose them.
        let is_clean = host
            .catalog
            .persistence(id)?
            .is_some_and(|known| known.state == Standing::Clean);
        let _layers = is_clean.then(|| restore::lock(host, &disk)).transpose()?;
        if _layers
            .iter()
            .flatten()
            .any(|layer| layer.state() == State::Incomplete)
        {
            host.catalog.edit(|edit| edit.apply(id, Event::MayChange))?;
            restore::make_servable(host, &disk)?;
        }
        Ok(Self {
            host,
            name,
            disk,
            _layers,
            _editing,
        })
    }

    fn disk_alone(mut self, annotations: &Annotations) -> Result<Taken> {
        let (host, name, size_bytes) = (self.host, self.name, self.disk.size_bytes);
        stack::swap_overlay(
            host,
            &mut self.disk,
            size_bytes,
            |edit, disk, changed_bytes| {
                let entry = add(host, edit, disk, name, annotations, None)?;
                Ok(Taken {
                    entry,
                    changed_bytes,
                    memory_bytes: None,
                    push: None,
                })
            },
        )
    }

    /// Fixes the disk's contents, and returns the length of what had changed.
    pub fn cut(&mut self) -> Result<u64> {
        stack::cut(self.host, &mut self.disk)
    }

    /// Names what was cut, with the VM of that instant. The disk gets the VM too, to resume or to build on.
    pub fn finish(
        mut self,
        annotations: &Annotations,
        captured: Captured<'_>,
        changed_bytes: u64,
    ) -> Result<Taken> {
        let Captured {
            memory,
            vm_state,
            platform,
            memory_bytes,
            ..
        } = &captured;
        let (old, disk_fingerprint) = (self.disk.all_layers(), self.disk.disk_fingerprint());
        let vm = Vm {
            memory: memory.clone(),
            vm_state: vm_state.clone(),
            platform: platform.clone(),
            disk_fingerprint,
        };
        self.disk.vm = Some(vm.clone());
        let entry = self.host.catalog.edit(|edit| {
            let entry = add(
                self.host,
                edit,
                &mut self.disk,
                self.name,
                annotations,
                Some(vm),
            )?;
            edit.update(&self.disk)
                .and_then(|()| edit.apply(self.disk.id, Event::MayChange))
                .map(|()| entry)
        })?;
        stack::tidy(self.host, &old);
        Ok(Taken {
            entry,
            changed_bytes,
            memory_bytes: Some(*memory_bytes),
            push: None,
        })
    }
}

/// Adds the snapshot of all that lies below a disk's overlay, and makes it the disk's parent.
fn add(
    host: &Host,
    edit: &Edit<'_>,
    disk: &mut Record,
    name: &Name,
    annotations: &Annotations,
    vm: Option<Vm>,
) -> Result<Entry> {
    let layers = disk.fixed_layers().to_vec();
    let mut snapshot = Record {
        vm,
        ..Record::new(Kind::Snapshot, disk.size_bytes, disk.parent, layers)
    };
    snapshot.details.image.clone_from(&disk.details.image);
    annotations.apply(&mut snapshot);
    inherit_hints(host, &snapshot, disk.id);
    disk.parent = Some(snapshot.id);
    edit.add(name, &snapshot)
}

/// A resume reads other blocks than a boot, so a snapshot with a VM takes hints only from another such.
pub fn inherit_hints(host: &Host, snapshot: &Record, disk: RecordId) {
    if snapshot.vm.is_none() {
        return hints::inherit(
            host.root(),
            snapshot.id,
            [disk].into_iter().chain(snapshot.parent),
        );
    }
    let parent = snapshot.parent.filter(|&id| {
        host.catalog
            .reload(id)
            .is_ok_and(|parent| parent.vm.is_some())
    });
    [Part::Disk, Part::Memory]
        .into_iter()
        .for_each(|part| hints::inherit(host.root(), Subject(snapshot.id, part), parent));
}
