//! Deleting the layers that are known to be garbage.

use crate::catalog::{Catalog, Record};
use crate::host::medium;
use crate::host::root::Root;
use crate::model::id::LayerId;
use crate::space::safety::Need;
pub use crate::space::trash::lock_if;
use crate::space::trash::{empty_trash, throw_away};
use crate::{Result, layer};

/// Each lock takes a descriptor, and each batch a sync.
const LOCKS_AT_ONCE: usize = 128;

/// What a sweep deleted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swept {
    /// How many layers.
    pub layers: usize,
    /// The space that their data took.
    pub bytes: u64,
}

/// Deletes those of `candidates` that are garbage, and that no process has open.
///
/// A layer is renamed under an exclusive lock, the rename is synced, and only then are its files
/// deleted. So a layer is whole or gone, whenever this is killed.
pub fn sweep(root: &Root, catalog: &Catalog, candidates: &[LayerId]) -> Result<Swept> {
    let mut swept = Swept::default();
    for batch in with_copies(catalog, candidates)?.chunks(LOCKS_AT_ONCE) {
        let mut locked = Vec::new();
        for &id in batch {
            locked.extend(lock_if(catalog, id, Need::Garbage)?.map(|lock| (id, lock)));
        }
        swept.layers += locked.len();
        swept.bytes += locked
            .iter()
            .map(|&(id, _)| layer::allocated_bytes(root, id))
            .sum::<u64>();
        throw_away(catalog, locked)?;
    }
    empty_trash(root).map(|()| swept)
}

/// Takes a disk's VM from its record, and deletes the layers that only that had. The caller holds the edit lock.
pub fn drop_vm(catalog: &Catalog, disk: Record) -> Result<()> {
    let (layers, without) = (disk.all_layers(), Record { vm: None, ..disk });
    catalog.edit_to_free(|edit| edit.update(&without))?;
    // What cannot be deleted now is left for `gc`.
    let _ = sweep(catalog.root(), catalog, &layers);
    Ok(())
}

/// Adds the plain copies of the memory that no record has any more.
fn with_copies(catalog: &Catalog, layers: &[LayerId]) -> Result<Vec<LayerId>> {
    let mut all = layers.to_vec();
    for &id in layers
        .iter()
        .filter(|id| catalog.root().layer(id.memory_image_id()).exists())
    {
        all.extend(
            (!catalog.is_referenced(id)? && !layers.contains(&id.memory_image_id()))
                .then(|| id.memory_image_id()),
        );
    }
    Ok(all)
}

/// The layers that nothing explains. One that a process has open may be about to get its record.
pub fn unknown_layers(catalog: &Catalog) -> Result<Vec<LayerId>> {
    let mut unknown = Vec::new();
    for id in layer::all(catalog.root())? {
        unknown.extend(lock_if(catalog, id, Need::Unknown)?.map(|_lock| id));
    }
    unknown.sort_unstable();
    Ok(unknown)
}

/// Forgets the removals of the layers that are gone.
pub fn forget_deleted(catalog: &Catalog) -> Result<()> {
    let is_gone = |id: LayerId| !catalog.root().layer(id).exists();
    let mut deleted = catalog.removed_layers()?;
    deleted.retain(|&id| is_gone(id) && is_gone(id.memory_image_id()));
    if deleted.is_empty() {
        return Ok(());
    }
    // A power cut must not bring back a folder whose evidence has gone.
    medium::sync_folder(&catalog.root().layers())?;
    catalog.edit_if_room(|edit| deleted.iter().try_for_each(|&id| edit.forget_removed(id)))
}
