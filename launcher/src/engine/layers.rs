//! Makes, locks and deletes layers on behalf of the records that have them.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Edit, Record};
use snapblk_cache::layer::{self, Layer};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::{safety, sweep};

use super::host::Host;

/// Makes a new layer, which `fill` must write and put in a record. If that fails, the layer is
/// deleted.
pub fn with_new_layer<T>(host: &Host, fill: impl FnOnce(&Layer) -> Result<T>) -> Result<T> {
    with_new_layers(host, 1, |layers| fill(&layers[0]))
}

/// Like [`with_new_layer`], for several layers.
pub fn with_new_layers<T>(
    host: &Host,
    count: usize,
    fill: impl FnOnce(&[Layer]) -> Result<T>,
) -> Result<T> {
    let mut layers = Vec::new();
    for _ in 0..count {
        layers.push(Layer::create(host.root())?);
    }
    let ids: Vec<LayerId> = layers.iter().map(Layer::id).collect();
    let result = fill(&layers);

    // An open layer is locked, and could not be deleted.
    drop(layers);
    if result.is_err() {
        delete_unused(host, &ids);
    }
    result
}

/// Puts a new, durable overlay on top of `disk`, and then calls `save` in one transaction, which
/// must store the disk's record.
pub fn with_new_overlay<T>(
    host: &Host,
    disk: &mut Record,
    save: impl FnOnce(&Edit<'_>, &Record) -> Result<T>,
) -> Result<T> {
    with_new_layer(host, |overlay| {
        overlay.start_overlay(disk.end())?;
        disk.layers.push(overlay.id());
        host.catalog.edit(|edit| save(edit, disk))
    })
}

/// Keeps a record's layers from eviction until the result is dropped, and marks them as just used.
pub fn lock(host: &Host, record: &Record) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for id in record.all_layers() {
        let layer = Layer::open(host.root(), id)?;
        layer.touch();
        layers.push(layer);
    }
    Ok(layers)
}

/// Gives a layer that takes the place of others the time of their oldest write that no store has.
pub fn inherit_first_write(host: &Host, heir: LayerId, replaced: &[LayerId]) -> Result<()> {
    if let Some(time) = safety::oldest_unpushed_write(&host.catalog, replaced)? {
        layer::note_first_write(host.root(), heir, time);
    }
    Ok(())
}

/// Deletes those of the candidates that nothing needs.
pub fn delete_unused(host: &Host, candidates: &[LayerId]) {
    // What cannot be deleted now is left for `gc`.
    let _ = sweep::sweep(host.root(), &host.catalog, candidates);
}

/// Why it would do harm to give a disk other fixed layers, even ones that its guest cannot tell from these.
pub fn why_ids_must_stay(host: &Host, disk: &Record) -> Result<Option<String>> {
    // New layers would count as a change, and a disk that has changed no longer follows its name.
    let persistence = host.catalog.persistence(disk.id)?;
    if persistence.is_some_and(|persistence| persistence.is_base(&disk.fingerprint())) {
        return Ok(Some(
            "the persistent disk has not been written since it was created or pushed".into(),
        ));
    }

    for other in host.catalog.disks()? {
        let mut volumes = other
            .record
            .current_vm()
            .into_iter()
            .flat_map(|vm| &vm.volumes);
        if volumes.any(|volume| volume.contents.layers == disk.fixed_layers()) {
            return Ok(Some(format!(
                "the VM that is suspended on \"{other}\" has it as a volume, and would find it changed"
            )));
        }
    }
    Ok(None)
}

/// The byte from which on none of the layers of a record's disk holds anything.
pub fn data_end(host: &Host, record: &Record) -> Result<u64> {
    let mut end = 0;
    for &id in &record.layers {
        let layer = Layer::open(host.root(), id)?;
        let extents = match layer.contents_if_begun()? {
            Some(contents) => contents.extents,
            None => layer.extents()?,
        };
        end = end.max(extents.end().offset());
    }
    Ok(end)
}
