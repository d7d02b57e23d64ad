//! `flatten`: a snapshot with one layer for each part, and the contents of another.

use snapblk_cache::catalog::{Kind, Layered, Record, Vm};
use snapblk_cache::layer::{Layer, merge};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{Annotations, BackgroundJob, Copied};

use crate::engine::host::Host;
use crate::engine::{restore, snapshotter, stack, transfer};

pub fn flatten(
    host: &Host,
    snapshot: &Reference,
    name: &Name,
    annotations: &Annotations,
) -> Result<Copied> {
    let flatten = || {
        host.catalog.check_free(name)?;
        let source = transfer::find_or_pull(host, snapshot)?.record;
        let _layers = restore::lock(host, &source)?;
        with_copy(host, &source.layers, |disk, data_bytes| {
            let mut record = Record::new(
                Kind::Snapshot,
                source.size_bytes,
                Some(source.id),
                vec![disk],
            );
            record.details.image.clone_from(&source.details.image);
            annotations.apply(&mut record);
            let add = |record| {
                host.catalog
                    .edit(|edit| edit.add(name, &record))
                    .map(|entry| Copied { entry, data_bytes })
            };
            let Some(vm) = source.vm.clone() else {
                return add(record);
            };
            transfer::mend(host, &vm.vm_state.layers)?;
            with_copy(host, &vm.memory.layers.clone(), |memory, _| {
                let memory = Layered {
                    layers: vec![memory],
                    ..vm.memory
                };
                record.vm = Some(Vm {
                    memory,
                    disk_fingerprint: record.disk_fingerprint(),
                    ..vm
                });
                add(record)
            })
        })
    };
    flatten().context(|| format!("cannot flatten \"{snapshot}\""))
}

/// Copies a whole stack into one layer, and has `record` name that. It is also told the length of the data.
fn with_copy<T>(
    host: &Host,
    layers: &[LayerId],
    record: impl FnOnce(LayerId, u64) -> Result<T>,
) -> Result<T> {
    let layers = transfer::open(host, layers)?;
    let bar = snapshotter::start_bar(host, "copying".into(), layers.data_bytes());
    stack::with_new_layer(host, |layer: &Layer| {
        let extents = merge::merge(&layers, layer, true, |bytes| {
            bar.inc(bytes);
            Ok(())
        })?;
        drop(bar);
        let recorded = record(layer.id(), extents.bytes(Content::Data))?;
        snapshotter::run_in_background(host, BackgroundJob::Hash(layer.id()));
        Ok(recorded)
    })
}
