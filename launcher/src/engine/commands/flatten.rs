//! `flatten`: copies a snapshot into a new one that has a single layer for each part.

use snapblk_cache::catalog::{Entry, Kind, PartContents, Record, Vm};
use snapblk_cache::layer::merge;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{Annotations, BackgroundJob, Copied};

use crate::engine::host::Host;
use crate::engine::{background, layers, transfer};

/// A new layer that has all the contents of a stack.
struct FlatLayer {
    id: LayerId,
    data_bytes: u64,
}

pub fn flatten(
    host: &Host,
    snapshot: &Reference,
    name: &Name,
    annotations: &Annotations,
) -> Result<Copied> {
    try_flatten(host, snapshot, name, annotations)
        .context(|| format!("cannot flatten \"{snapshot}\""))
}

fn try_flatten(
    host: &Host,
    snapshot: &Reference,
    name: &Name,
    annotations: &Annotations,
) -> Result<Copied> {
    host.catalog.check_free(name)?;
    let source = transfer::find_or_pull(host, snapshot)?.record;
    let _layers = layers::lock(host, &source)?;

    with_flat_layer(host, &source.layers, |disk| {
        let parent = Some(source.id);
        let mut record = Record::new(Kind::Snapshot, source.size_bytes, parent, vec![disk.id]);
        record.details.image.clone_from(&source.details.image);
        annotations.apply(&mut record);

        let entry = match &source.vm {
            Some(vm) => add_with_vm(host, name, record, vm)?,
            None => host.catalog.edit(|edit| edit.add(name, &record))?,
        };
        Ok(Copied {
            entry,
            data_bytes: disk.data_bytes,
        })
    })
}

/// Flattens a VM's memory, and adds `record` to the catalog with that VM.
fn add_with_vm(host: &Host, name: &Name, mut record: Record, vm: &Vm) -> Result<Entry> {
    // The state has a single layer already, so the new snapshot shares it.
    transfer::fetch_missing(host, &vm.vm_state.layers)?;
    // It shares the volumes too, so that the disks which hold the same blocks are known to.
    for volume in &vm.volumes {
        transfer::fetch_missing(host, &volume.contents.layers)?;
    }

    with_flat_layer(host, &vm.memory.layers, |memory| {
        record.vm = Some(Vm {
            memory: PartContents::new(vm.memory.size_bytes, vec![memory.id]),
            disk_fingerprint: record.disk_fingerprint(),
            ..vm.clone()
        });
        host.catalog.edit(|edit| edit.add(name, &record))
    })
}

/// Copies a whole stack into a new layer, which `add_record` must put in a record. If that fails,
/// the layer is deleted.
fn with_flat_layer<T>(
    host: &Host,
    source: &[LayerId],
    add_record: impl FnOnce(FlatLayer) -> Result<T>,
) -> Result<T> {
    let stack = transfer::open(host, source)?;
    let stage = host.start_stage("copying".into(), stack.data_bytes());

    layers::with_new_layer(host, |layer| {
        let is_whole_stack = true;
        let mut done_bytes = 0;
        let extents = merge::merge(&stack, layer, is_whole_stack, |copied_bytes| {
            done_bytes += copied_bytes;
            stage.set_done(done_bytes);
            Ok(())
        })?;
        drop(stage);

        let added = add_record(FlatLayer {
            id: layer.id(),
            data_bytes: extents.bytes(Content::Data),
        })?;
        background::add(host, BackgroundJob::Hash(layer.id()));
        Ok(added)
    })
}
