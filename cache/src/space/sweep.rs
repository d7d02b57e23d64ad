//! Deletes the layers that are known to be garbage.

use crate::catalog::{Catalog, Record};
use crate::host::medium;
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::space::safety::Need;
pub use crate::space::trash::lock_if;
use crate::space::trash::{self, LockedLayer};
use crate::{Result, layer};

/// How many layers are deleted in one batch. Each layer needs a descriptor, and each batch a sync.
const LOCKS_AT_ONCE: usize = 128;
/// How many removals one transaction forgets, while other commands wait.
const FORGOTTEN_AT_ONCE: usize = 256;

/// What a sweep deleted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swept {
    /// How many layers were deleted.
    pub layers: usize,
    /// The space that their data took.
    pub bytes: u64,
}

/// Deletes those of `candidates` that are garbage, and that no process has open.
pub fn sweep(root: &Root, catalog: &Catalog, candidates: &[LayerId]) -> Result<Swept> {
    let candidates = with_memory_images(catalog, candidates)?;

    let mut swept = Swept::default();
    for batch in candidates.chunks(LOCKS_AT_ONCE) {
        let garbage = lock_garbage(catalog, batch)?;
        for locked in &garbage {
            swept.layers += 1;
            swept.bytes += layer::allocated_bytes(root, locked.id);
        }
        trash::throw_away(catalog, garbage)?;
    }

    trash::empty(root)?;
    Ok(swept)
}

fn lock_garbage(catalog: &Catalog, candidates: &[LayerId]) -> Result<Vec<LockedLayer>> {
    let mut garbage = Vec::new();
    for &id in candidates {
        if let Some(lock) = lock_if(catalog, id, Need::Garbage)? {
            garbage.push(LockedLayer { id, lock });
        }
    }
    Ok(garbage)
}

/// Returns `layers`, and the memory image of each of them that no record has any more.
fn with_memory_images(catalog: &Catalog, layers: &[LayerId]) -> Result<Vec<LayerId>> {
    let mut all = layers.to_vec();
    for &id in layers {
        let image = id.memory_image_id();
        if has_folder(catalog.root(), image)
            && !catalog.is_referenced(id)?
            && !layers.contains(&image)
        {
            all.push(image);
        }
    }
    Ok(all)
}

/// Removes the VM from a disk's record, and deletes the layers that only the VM had. The caller
/// holds the disk's edit lock.
pub fn drop_vm(catalog: &Catalog, mut disk: Record) -> Result<()> {
    let old_layers = disk.all_layers();
    disk.vm = None;
    catalog.edit_to_free(|edit| edit.update(&disk))?;

    // What cannot be deleted now is left for `gc`.
    let _ = sweep(catalog.root(), catalog, &old_layers);
    Ok(())
}

/// The layers that no record has, for no known reason. A layer that a process has open is left out,
/// since it may be about to get its record.
pub fn unknown_layers(catalog: &Catalog) -> Result<Vec<LayerId>> {
    let mut unknown = Vec::new();
    for id in layer::all(catalog.root())? {
        if lock_if(catalog, id, Need::Unknown)?.is_some() {
            unknown.push(id);
        }
    }
    unknown.sort_unstable();
    Ok(unknown)
}

/// Forgets the removal of each layer that has been deleted.
pub fn forget_deleted(catalog: &Catalog) -> Result<()> {
    let root = catalog.root();
    let mut deleted = catalog.removed_layers()?;
    // A layer's removal is also the evidence on which its memory image is deleted.
    deleted.retain(|&id| !has_folder(root, id) && !has_folder(root, id.memory_image_id()));
    if deleted.is_empty() {
        return Ok(());
    }

    // A power cut must not bring back a folder once the evidence of its removal has gone.
    medium::sync_folder(&root.layers())?;
    for batch in deleted.chunks(FORGOTTEN_AT_ONCE) {
        catalog.compact_journal_early();
        catalog.edit_if_room(|edit| batch.iter().try_for_each(|&id| edit.forget_removed(id)))?;
    }
    Ok(())
}

fn has_folder(root: &Root, id: LayerId) -> bool {
    root.layer(id).exists()
}
