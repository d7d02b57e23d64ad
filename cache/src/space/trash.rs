//! Deletes layers so that each is either whole or gone, whenever the process is killed.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::catalog::Catalog;
use crate::host::root::Root;
use crate::host::{lock, medium};
use crate::model::error::if_present;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};
use crate::{Context, Result};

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

fn lock_unused(path: &Path) -> io::Result<Option<File>> {
    let Some(folder) = if_present(File::open(path))? else {
        return Ok(None);
    };
    Ok((lock::try_exclusive(&folder)? && lock::is_still_at(&folder, path)?).then_some(folder))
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
