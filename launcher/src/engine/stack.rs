//! Seals and replaces a disk's overlay, whether or not the disk is being served.
//!
//! The caller holds the disk's edit lock, unless a function says otherwise.

use snapblk_backend::CacheMode;
use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::catalog::{Edit, Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::merge::CROWDED_LAYERS;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::limits::MAX_LAYERS;
use snapblk_cache::space::renewal;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::apply::apply_record;
use super::host::Host;
use super::{background, layers, merge};

/// Seals what a disk holds now, and returns the length of the blocks that had changed.
pub fn seal_changes(host: &Host, disk: &mut Record) -> Result<u64> {
    swap_overlay(host, disk, disk.size_bytes, |_, _, changed_bytes| {
        Ok(changed_bytes)
    })
}

/// Like [`seal_changes`], for a caller that is about to upload the layer, and so to hash it.
pub fn seal_for_upload(host: &Host, disk: &mut Record) -> Result<()> {
    let swapped_out = swap_out(host, disk, disk.size_bytes)?;
    host.catalog.edit(|edit| edit.update(disk))?;
    swapped_out.delete_if_empty(host, disk);
    Ok(())
}

/// Swaps in an empty overlay of `size_bytes`, and seals the old one.
///
/// `finish` then runs in the transaction that stores the disk's final record. It is given that
/// record, and the length of the blocks that the old overlay had changed.
pub fn swap_overlay<T>(
    host: &Host,
    disk: &mut Record,
    size_bytes: u64,
    finish: impl FnOnce(&Edit<'_>, &mut Record, u64) -> Result<T>,
) -> Result<T> {
    let swapped_out = swap_out(host, disk, size_bytes)?;
    let finished = host.catalog.edit(|edit| {
        let finished = finish(edit, disk, swapped_out.changed_bytes)?;
        edit.update(disk)?;
        Ok(finished)
    })?;
    swapped_out.clean_up(host, disk);
    Ok(finished)
}

/// The caller must store `disk` afterwards.
fn swap_out(host: &Host, disk: &mut Record, size_bytes: u64) -> Result<SwappedOut> {
    prepare_to_swap(host, disk)?;

    disk.size_bytes = size_bytes;
    layers::with_new_overlay(host, disk, |edit, disk| {
        // The caller's transaction syncs the journal for both.
        edit.leave_journal_unsynced();
        edit.update(disk)
    })?;
    apply_record(host, disk)?;
    SwappedOut::examine(host, disk)
}

/// Makes sure that a disk's overlay may be sealed and has every completed write, and that its stack
/// has room for another.
pub fn prepare_to_swap(host: &Host, disk: &mut Record) -> Result<()> {
    prepare_to_seal(host, disk)?;
    if disk.layers.len() >= MAX_LAYERS {
        merge::shorten_now(host, disk, 0)?;
    } else if disk.layers.len() >= CROWDED_LAYERS && merge::is_due(disk, 0) {
        // A disk that is not served has nobody else to make room for the forks of its snapshots.
        merge::attempt(host, disk, |disk| merge::shorten_now(host, disk, 0))?;
    }
    control::write_back(host.root(), disk.id)
}

/// Whether the kernel gathers a disk's writes, so that they reach its overlay in any order.
pub fn is_mounted_with_writeback(host: &Host, disk: &Record) -> Result<bool> {
    let status = control::status(host.root(), disk.id)?;
    Ok(status.and_then(|status| status.cache) == Some(CacheMode::Writeback))
}

/// An overlay that has just been swapped out and sealed.
pub struct SwappedOut {
    id: LayerId,
    /// The length of the blocks that it had changed.
    pub changed_bytes: u64,
    empty_layers: Vec<LayerId>,
}

impl SwappedOut {
    /// Looks at the layer below a disk's new overlay. If it is empty, it is taken out of `disk`, which
    /// the caller must then store.
    pub fn examine(host: &Host, disk: &mut Record) -> Result<Self> {
        let id = disk.layers[disk.layers.len() - 2];
        let changed_bytes = changed_bytes_of(host, id)?;
        let empty_layers = if changed_bytes == 0 {
            take_out_empty_layers(host, disk)?
        } else {
            Vec::new()
        };
        Ok(Self {
            id,
            changed_bytes,
            empty_layers,
        })
    }

    /// Has the layer hashed, or deletes it if it is empty. Call this once `disk` has been stored.
    pub fn clean_up(self, host: &Host, disk: &Record) {
        if self.changed_bytes > 0 {
            background::add(host, BackgroundJob::Hash(self.id));
        }
        self.delete_if_empty(host, disk);
    }

    fn delete_if_empty(self, host: &Host, disk: &Record) {
        if self.changed_bytes == 0 && apply_record(host, disk).is_ok() {
            // The server has let go of the empty layers. If it has not, they are left for `gc`.
            layers::delete_unused(host, &self.empty_layers);
        }
    }
}

fn changed_bytes_of(host: &Host, sealed: LayerId) -> Result<u64> {
    let layer = Layer::open(host.root(), sealed)?;
    let contents = layer.contents()?;
    Ok(contents.extents.changed_bytes())
}

/// Removes the empty layers just below the overlay from a disk's record, and returns them.
///
/// They are the one that was just swapped out, and any that killed commands have left. They would
/// deepen the stack, and make a disk that nobody has written look changed.
fn take_out_empty_layers(host: &Host, disk: &mut Record) -> Result<Vec<LayerId>> {
    let mut empty_layers = Vec::new();
    while let Some(&below) = disk.own_layers().last() {
        let Some(layer) = Layer::open_sealed(host.root(), below)? else {
            break;
        };
        let is_empty = layer
            .extents()
            .is_ok_and(|extents| extents.changed_bytes() == 0);
        if !is_empty || !host.catalog.snapshots_with(below)?.is_empty() {
            break;
        }
        disk.layers.remove(disk.layers.len() - 2);
        empty_layers.push(below);
    }
    Ok(empty_layers)
}

/// Makes sure that no copy of this root can seal other blocks under the ID of the disk's overlay.
///
/// A root that was copied while the disk was served has the same overlay ID as the original, whose
/// server goes on writing. So if the last server did not exit in order, the overlay gets a new ID.
pub fn prepare_to_seal(host: &Host, disk: &mut Record) -> Result<()> {
    host.catalog.check_overlay(disk)?;
    if !renewal::was_left_served(host.root(), disk.id) {
        return Ok(());
    }

    let writer_lock = Lock::try_take(&host.root().run_file(disk.id, RunFile::WriterLock))?;
    if writer_lock.is_some() {
        *disk = renewal::renew_stopped_disk(&host.catalog, disk.id)?;
    }
    Ok(())
}

/// Gives a disk's overlays new IDs before it is served, and returns its record.
pub fn prepare_to_write(host: &Host, id: RecordId) -> Result<Record> {
    let Access::Stopped(_writer_lock) = control::reach(host.root(), id)? else {
        // The server that is about to start will report that the disk has a server already.
        return host.catalog.reload(id);
    };
    match renewal::before_serving(&host.catalog, id) {
        // The disk is served all the same, since its guest may be the one to free some space.
        Err(error) if error.code == Code::NoSpace => {
            tracing::warn!(
                "the overlay of disk {id} keeps its ID, so do not push that disk from a copy of \
                 this root: {error}"
            );
            host.catalog.reload(id)
        }
        renewed => renewed,
    }
}

/// Reads a disk's record again, and leaves its VM out unless that can still be resumed. This takes
/// the edit lock itself.
pub fn without_stale_vm(host: &Host, disk: Entry) -> Result<Entry> {
    if disk.record.vm.is_none() {
        return Ok(disk);
    }

    let editing = Lock::edit(host.root(), disk.record.id)?;
    let record = with_resumable_vm_only(host, disk.record.id, &editing)?;
    Ok(Entry { record, ..disk })
}

/// Reads a disk's record, and leaves its VM out unless that can still be resumed.
pub fn with_resumable_vm_only(host: &Host, id: RecordId, _edit_lock: &Lock) -> Result<Record> {
    let mut record = host.catalog.reload(id)?;
    let can_resume = is_unwritten_now(host, &record)? && record.current_vm().is_some();
    if !can_resume {
        record.vm = None;
    }
    Ok(record)
}

/// Like [`is_unwritten`], for a disk that may be served.
pub fn is_unwritten_now(host: &Host, disk: &Record) -> Result<bool> {
    control::write_back(host.root(), disk.id)?;
    loop {
        match control::reach(host.root(), disk.id)? {
            Access::Stopped(_writer_lock) => return is_unwritten(host, disk),
            Access::Served(server) => {
                // There is no answer if the server has just exited, so we then look again.
                if let Some(answer) = server.is_unwritten()? {
                    return Ok(answer);
                }
            }
        }
    }
}

/// Whether a disk's overlay is empty. The caller holds the disk's writer lock.
pub fn is_unwritten(host: &Host, disk: &Record) -> Result<bool> {
    let layer = Layer::open(host.root(), disk.overlay())?;
    layer.open_overlay()?.is_unwritten()
}
