//! Deleting the layers that are known to be garbage.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::catalog::{Catalog, Record};
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::{Context, Result, layer};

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

/// Locks a layer whose [`Need`] is this, and that no process has open.
pub fn lock_if(catalog: &Catalog, id: LayerId, need: Need) -> Result<Option<File>> {
    let has_need = || Result::Ok(Safety::of(catalog, id)?.need == need);
    if !has_need()? {
        return Ok(None);
    }
    let path = catalog.root().layer(id);
    let lock = lock_unused(&path).context(|| format!("cannot lock {}", path.display()))?;
    // Whoever makes a record need a layer holds its lock until then, or copies a record that needs it.
    Ok(if has_need()? { lock } else { None })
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

/// Moves locked layers to the trash.
pub(crate) fn throw_away(catalog: &Catalog, locked: Vec<(LayerId, File)>) -> Result<()> {
    if !locked.is_empty() {
        // Whoever freed a layer, or held it last, may have died in the middle of a commit.
        catalog.sync()?;
    }
    locked.into_iter().try_for_each(|(id, _lock)| {
        let path = catalog.root().layer(id);
        fs::rename(
            &path,
            catalog.root().trash().join(LayerId::random().to_string()),
        )
        .context(|| format!("cannot delete {}", path.display()))
    })
}

fn lock_unused(path: &Path) -> io::Result<Option<File>> {
    let Some(folder) = if_present(File::open(path))? else {
        return Ok(None);
    };
    Ok((lock::try_exclusive(&folder)? && lock::is_still_at(&folder, path)?).then_some(folder))
}

pub(crate) fn empty_trash(root: &Root) -> Result<()> {
    delete_trash(root).context(|| format!("cannot empty {}", root.trash().display()))
}

fn delete_trash(root: &Root) -> io::Result<()> {
    let entries: Vec<_> = fs::read_dir(root.trash())?.collect::<io::Result<_>>()?;
    if !entries.is_empty() {
        medium::sync_folder(&root.layers())?;
    }
    entries
        .iter()
        .try_for_each(|entry| match if_present(fs::remove_dir_all(entry.path())) {
            // A digest has just been written into it. The next sweep gets that.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            other => other.map(drop),
        })
}
