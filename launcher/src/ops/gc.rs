//! `gc`: deletes what killed commands left in the root.

use std::fs::{self, File};
use std::path::Path;

use serde::Serialize;
use snapblk_cache::error::if_present;
use snapblk_cache::{Context, Result, layer, lock, sweep};

use crate::host::Host;

#[derive(Debug, Serialize)]
pub struct Collected {
    pub deleted_layers: usize,
    pub freed_bytes: u64,
    pub dry_run: bool,
}

pub fn gc(host: &Host, dry_run: bool) -> Result<Collected> {
    let (root, layers) = (host.root(), sweep::all_layers(host.root())?);
    let mut collected = Collected { deleted_layers: 0, freed_bytes: 0, dry_run };
    if dry_run {
        for id in layers {
            if sweep::lock_unneeded(root, &host.catalog, id)?.is_some() {
                collected.deleted_layers += 1;
                collected.freed_bytes += layer::allocated_bytes(root, id);
            }
        }
        return Ok(collected);
    }
    let swept = sweep::sweep(root, &host.catalog, &layers)?;
    for entry in fs::read_dir(root.run())? {
        let path = entry?.path();
        delete_if_stale(host, &path).context(|| format!("cannot delete {}", path.display()))?;
    }
    host.catalog.restock();
    Ok(Collected { deleted_layers: swept.layers, freed_bytes: swept.bytes, ..collected })
}

/// A disk's locks and sockets go with the disk. A VM's folder and a spooled part are locked while in use.
fn delete_if_stale(host: &Host, path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(Ok(disk)) = name.split('.').next().map(str::parse) {
        if host.catalog.record(disk)?.is_none() {
            if_present(fs::remove_file(path))?;
        }
    } else if (name.starts_with("vm-") || name.starts_with("part-"))
        && let Some(file) = if_present(File::open(path))?
        // Its maker may be just about to lock it.
        && file.metadata()?.modified()?.elapsed().is_ok_and(|age| age.as_secs() >= 1)
        && lock::try_exclusive(&file)?
    {
        if_present(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })?;
    }
    Ok(())
}
