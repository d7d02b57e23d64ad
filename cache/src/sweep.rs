//! Deleting the layers that nothing needs any more.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::catalog::Catalog;
use crate::error::if_present;
use crate::id::LayerId;
use crate::root::Root;
use crate::{Context, Result, layer, lock, medium};

/// What a sweep deleted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swept {
    /// How many layers.
    pub layers: usize,
    /// The space that their data took.
    pub bytes: u64,
}

/// Every layer that has a folder.
pub fn all_layers(root: &Root) -> Result<Vec<LayerId>> {
    let list = || {
        let mut ids = Vec::new();
        for entry in fs::read_dir(root.layers())? {
            ids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<LayerId>().ok()));
        }
        io::Result::Ok(ids)
    };
    list().context(|| format!("cannot list {}", root.layers().display()))
}

/// Deletes those of `candidates` that no record names and no process has open.
///
/// A layer is renamed under an exclusive lock, the rename is synced, and only then are its files
/// deleted. So a layer is whole or gone, whenever this is killed.
pub fn sweep(root: &Root, catalog: &Catalog, candidates: &[LayerId]) -> Result<Swept> {
    let mut swept = Swept::default();
    for &id in candidates {
        let Some(_lock) = lock_unneeded(root, catalog, id)? else { continue };
        if swept.layers == 0 {
            // The removal that freed the layer may be another process's, and not yet durable.
            catalog.sync()?;
        }
        swept.layers += 1;
        swept.bytes += layer::allocated_bytes(root, id);
        let path = root.layer(id);
        fs::rename(&path, root.trash().join(LayerId::random().to_string()))
            .context(|| format!("cannot delete {}", path.display()))?;
    }
    empty_trash(root).context(|| format!("cannot empty {}", root.trash().display()))?;
    Ok(swept)
}

/// Locks a layer that no record names and no process has open.
pub fn lock_unneeded(root: &Root, catalog: &Catalog, id: LayerId) -> Result<Option<File>> {
    if catalog.is_referenced(id)? {
        return Ok(None);
    }
    let path = root.layer(id);
    let lock = lock_unused(&path).context(|| format!("cannot lock {}", path.display()))?;
    // Whoever names a layer in a record holds its lock until then, or copies another record.
    Ok(if catalog.is_referenced(id)? { None } else { lock })
}

fn lock_unused(path: &Path) -> io::Result<Option<File>> {
    let Some(folder) = if_present(File::open(path))? else { return Ok(None) };
    Ok((lock::try_exclusive(&folder)? && lock::is_still_at(&folder, path)?).then_some(folder))
}

fn empty_trash(root: &Root) -> io::Result<()> {
    let entries: Vec<_> = fs::read_dir(root.trash())?.collect::<io::Result<_>>()?;
    if !entries.is_empty() {
        medium::sync_folder(&root.layers())?;
    }
    entries.iter().try_for_each(|entry| match if_present(fs::remove_dir_all(entry.path())) {
        // A digest has just been written into it. The next sweep gets that.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        other => other.map(drop),
    })
}
