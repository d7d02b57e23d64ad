//! Gives a disk's overlays new IDs, so that two copies of a root never give one ID to different blocks.
//!
//! Nothing tells a copy of a root from the original, and both have the same overlays. So whoever starts to write an
//! overlay first moves it to an ID of their own. Whoever seals one does too, unless its last server ended in order:
//! the copy may have been taken while that server ran, and the original may be writing still.

use std::fs::{self, File};

use crate::catalog::{Catalog, Record};
use crate::host::lock::Lock;
use crate::host::root::{Root, RunFile};
use crate::layer::{self, Layer, State};
use crate::model::error::if_present;
use crate::model::id::RecordId;
use crate::space::sweep;
use crate::{Context, Result};

/// Returns the disk's record, ready to be written. The caller holds its edit lock and its writer lock.
pub fn before_serving(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let mark = catalog.root().run_file(disk, RunFile::ServedMark);
    File::create(&mark).context(|| format!("cannot create {}", mark.display()))?;
    renew_overlays(catalog, disk)
}

/// Notes that a disk's server has ended in order, unless another has started since.
pub fn after_serving(root: &Root, disk: RecordId) -> Result<()> {
    if let Some(_writing) = Lock::try_take(&root.run_file(disk, RunFile::WriterLock))? {
        if_present(fs::remove_file(root.run_file(disk, RunFile::ServedMark)))?;
    }
    Ok(())
}

/// Whether a disk's last server has not ended in order, in this copy of the root.
///
/// A server of the first release leaves no mark but its socket.
pub fn was_left_served(root: &Root, disk: RecordId) -> bool {
    [RunFile::ServedMark, RunFile::ControlSocket]
        .into_iter()
        .any(|file| root.run_file(disk, file).exists())
}

/// Returns the record of a disk that nobody serves, with overlays that no other root has. The caller holds its edit
/// lock and its writer lock.
pub fn renew_stopped_disk(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let record = renew_overlays(catalog, disk)?;
    for file in [RunFile::ServedMark, RunFile::ControlSocket] {
        if_present(fs::remove_file(catalog.root().run_file(disk, file)))?;
    }
    Ok(record)
}

/// Each new layer has hard links to the old one's files, so the record can turn from the one to the other at once.
fn renew_overlays(catalog: &Catalog, disk: RecordId) -> Result<Record> {
    let old = catalog.reload(disk)?;
    catalog.check_overlay(&old)?;
    let mut made = Vec::new();
    let renewed = link_and_record(catalog, old.clone(), &mut made);
    // Whichever have lost are garbage now, and while they last, removing the disk would free nothing.
    let mut candidates = old.layers;
    candidates.retain(|&id| layer::state(catalog.root(), id) == State::Open);
    candidates.extend(made.into_iter().map(|layer| layer.id()));
    // What cannot be deleted now is left for `gc`.
    let _ = sweep::sweep(catalog.root(), catalog, &candidates);
    renewed
}

/// `made` gets each new layer, whether or not the record does.
fn link_and_record(catalog: &Catalog, mut disk: Record, made: &mut Vec<Layer>) -> Result<Record> {
    let root = catalog.root();
    let mut layers = disk.layers.clone();
    for id in layers
        .iter_mut()
        .filter(|id| layer::state(root, **id) == State::Open)
    {
        let old = Layer::open(root, *id)?;
        let new = Layer::create(root)?;
        let linked = new.link_overlay(&old);
        *id = new.id();
        made.push(new);
        linked?;
    }
    disk.regroup(|stack| *stack = layers);
    catalog.edit(|edit| edit.update(&disk))?;
    Ok(disk)
}
