//! Deletes layers so that each is either whole or gone, whenever the process is killed.
//!
//! A layer's folder is locked exclusively and renamed into the trash. Its files are deleted only
//! once that rename has been synced.

use std::fs::{self, DirEntry, File};
use std::io;
use std::path::Path;

use crate::catalog::Catalog;
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::{Context, Result, layer};

/// A layer, and the lock that [`lock_if`] has taken on it.
pub(super) struct LockedLayer {
    pub id: LayerId,
    pub lock: File,
}

/// Locks a layer exclusively, if it has this [`Need`] and no process has it open.
pub fn lock_if(catalog: &Catalog, id: LayerId, need: Need) -> Result<Option<File>> {
    if Safety::of(catalog, id)?.need != need {
        return Ok(None);
    }
    let path = catalog.root().layer(id);
    let lock = lock_if_unused(&path).context(|| format!("cannot lock {}", path.display()))?;

    // The need may have changed before we had the lock, but it cannot grow now. Whoever makes a
    // record need a layer either holds the layer's lock until then, or copies a record that needs
    // it.
    if Safety::of(catalog, id)?.need != need {
        return Ok(None);
    }
    Ok(lock)
}

fn lock_if_unused(path: &Path) -> io::Result<Option<File>> {
    let Some(folder) = if_present(File::open(path))? else {
        return Ok(None);
    };
    if !lock::try_exclusive(&folder)? {
        return Ok(None);
    }
    if !lock::is_still_at(&folder, path)? || layer::is_watched(path)? {
        return Ok(None);
    }
    Ok(Some(folder))
}

/// Moves layers to the trash, and releases their locks.
pub(super) fn throw_away(catalog: &Catalog, layers: Vec<LockedLayer>) -> Result<()> {
    if layers.is_empty() {
        return Ok(());
    }
    // Whoever freed a layer, or held it last, may have died in the middle of a commit.
    catalog.sync()?;

    let root = catalog.root();
    for layer in layers {
        let path = root.layer(layer.id);
        // The name is random, since an earlier copy of this layer may still be in the trash.
        let trashed = root.trash().join(LayerId::random().to_string());
        fs::rename(&path, trashed).context(|| format!("cannot delete {}", path.display()))?;
        drop(layer.lock);
    }
    Ok(())
}

/// Deletes everything in the trash.
pub(super) fn empty(root: &Root) -> Result<()> {
    delete_all(root).context(|| format!("cannot empty {}", root.trash().display()))
}

fn delete_all(root: &Root) -> io::Result<()> {
    let entries: Vec<DirEntry> = fs::read_dir(root.trash())?.collect::<io::Result<_>>()?;
    if entries.is_empty() {
        return Ok(());
    }
    // The renames are synced first, or a power cut could bring back a layer that lacks some files.
    medium::sync_folder(&root.layers())?;

    for entry in entries {
        match if_present(fs::remove_dir_all(entry.path())) {
            Ok(_) => {}
            // A digest has just been written into the folder. The next sweep deletes it.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
