//! Gives a disk's overlays new IDs, so that two copies of a root never give one ID to different
//! blocks.
//!
//! Nothing tells a copy of a root from the original, and both have the same overlays. So a process
//! that starts to write an overlay first moves it to a new ID.
//!
//! A process that seals an overlay does the same, unless the disk's last server shut down cleanly.
//! The root may have been copied while that server ran, and the original may still be writing.

use std::fs::{self, File};

use crate::catalog::{Catalog, Record};
use crate::host::lock::Lock;
use crate::host::root::{Root, RunFile};
use crate::layer::{self, Layer, State};
use crate::model::error::if_present;
use crate::model::id::{LayerId, RecordId};
use crate::space::sweep;
use crate::{Context, Result};

/// The files that show that a server has not shut down cleanly. A server of the first release makes
/// no mark, and leaves only its socket.
const SIGNS_OF_A_SERVER: [RunFile; 2] = [RunFile::ServedMark, RunFile::ControlSocket];

/// Marks a disk as served, gives its overlays new IDs, and returns its new record. The caller holds
/// the disk's edit lock and its writer lock.
pub fn before_serving(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let mark = catalog.root().run_file(disk, RunFile::ServedMark);
    File::create(&mark).context(|| format!("cannot create {}", mark.display()))?;
    renew_overlays(catalog, disk)
}

/// Notes that a disk's server has shut down cleanly, unless another server has started since.
pub fn after_serving(root: &Root, disk: RecordId) -> Result<()> {
    let Some(_writer_lock) = Lock::try_take(&root.run_file(disk, RunFile::WriterLock))? else {
        return Ok(());
    };
    if_present(fs::remove_file(root.run_file(disk, RunFile::ServedMark)))?;
    Ok(())
}

/// Whether a disk's last server has not shut down cleanly, as far as this copy of the root knows.
pub fn was_left_served(root: &Root, disk: RecordId) -> bool {
    let exists = |file| root.run_file(disk, file).exists();
    SIGNS_OF_A_SERVER.into_iter().any(exists)
}

/// Gives new IDs to the overlays of a disk that nobody serves, and returns its new record. The
/// caller holds the disk's edit lock and its writer lock.
pub fn renew_stopped_disk(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let record = renew_overlays(catalog, disk)?;
    for file in SIGNS_OF_A_SERVER {
        if_present(fs::remove_file(catalog.root().run_file(disk, file)))?;
    }
    Ok(record)
}

fn renew_overlays(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let root = catalog.root();
    let old = catalog.reload(disk)?;
    catalog.check_overlay(&old)?;

    let mut new_layers = Vec::new();
    let renewed = link_and_record(catalog, old.clone(), &mut new_layers);

    // Either the old overlays or the new ones are now garbage. While their links exist, removing
    // the disk would free no space.
    let mut candidates = old.layers;
    candidates.retain(|&id| is_overlay(root, id));
    candidates.extend(new_layers.iter().map(Layer::id));
    // The sweep skips a layer that is still locked.
    drop(new_layers);
    // What cannot be deleted now is left for `gc`.
    let _ = sweep::sweep(root, catalog, &candidates);

    renewed
}

/// Makes a new layer for each overlay, with hard links to its files, and then switches the record
/// to the new layers in one transaction. Each new layer is added to `new_layers`, even if this
/// fails.
fn link_and_record(
    catalog: &Catalog,
    mut disk: Record,
    new_layers: &mut Vec<Layer>,
) -> Result<Record> {
    let root = catalog.root();
    let mut ids = disk.layers.clone();
    for id in &mut ids {
        if !is_overlay(root, *id) {
            continue;
        }
        let old = Layer::open(root, *id)?;
        let new = Layer::create(root)?;
        let linked = new.link_overlay(&old);
        *id = new.id();
        new_layers.push(new);
        linked?;
    }

    disk.replace_layers(|layers| *layers = ids);
    catalog.edit(|edit| edit.update(&disk))?;
    Ok(disk)
}

fn is_overlay(root: &Root, id: LayerId) -> bool {
    layer::state(root, id) == State::Open
}
