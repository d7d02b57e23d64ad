//! Ties a VM to its volumes, which are the disks that it has beside its own.
//!
//! A suspended VM's memory has cached blocks of each volume. So its record keeps the layers that each
//! had at the suspend, and it is resumed only on disks that have exactly those.

use snapblk_cache::catalog::{Attachment, Entry, Kind, PartContents, Record, Volume};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_VOLUMES;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Result};

use super::host::Host;
use super::{layers, merge, stack};

/// A volume of a VM that is running, or is about to.
#[derive(Clone, Debug)]
pub struct AttachedVolume {
    pub id: RecordId,
    pub attachment: Attachment,
}

impl AttachedVolume {
    /// A volume of the VM on `vm_disk`, of which we know neither its mount nor that it is read-only.
    pub fn new(disk: &Entry, vm_disk: &Entry) -> Self {
        Self {
            id: disk.record.id,
            attachment: Attachment {
                disk: disk.name.clone(),
                attached_to: vm_disk.name.clone(),
                path: None,
                read_only: false,
                drive_id: None,
            },
        }
    }

    /// What a suspended VM keeps of it. `disk` is its record, which has just been sealed.
    pub fn saved(&self, disk: &Record) -> Volume {
        Volume {
            attachment: self.attachment.clone(),
            contents: PartContents {
                size_bytes: disk.size_bytes,
                layers: disk.fixed_layers().to_vec(),
                shared_layers: disk.shared_layers,
            },
        }
    }
}

pub fn check_count(count: usize) -> Result<()> {
    if count > MAX_VOLUMES {
        let message = format!("a VM can have at most {MAX_VOLUMES} volumes, and not {count}");
        return Err(Code::Usage.error(message));
    }
    Ok(())
}

/// Merges a volume's layers now, so that its server has no cause to do that after the suspend. The
/// volume would then have other layers than its VM, and count as changed.
///
/// The caller holds the disk's edit lock.
pub fn merge_before_suspend(host: &Host, disk: &mut Record) -> Result<()> {
    // The suspend adds a layer.
    while merge::is_due(disk, 1) {
        let depth = disk.layers.len();
        merge::shorten_now(host, disk, 1)?;
        if disk.layers.len() == depth {
            break;
        }
    }
    Ok(())
}

/// Whether a disk holds what a volume did at the suspend. It may have grown since.
///
/// Ask this once the disk is mounted for the VM, since nobody else can change it from then on.
pub fn is_unchanged(host: &Host, disk: RecordId, saved: &Volume) -> Result<bool> {
    let _editing = Lock::edit(host.root(), disk)?;
    let record = host.catalog.reload(disk)?;
    let has_same_layers = record.fixed_layers() == saved.contents.layers;
    let is_large_enough = record.size_bytes >= saved.contents.size_bytes;
    Ok(has_same_layers && is_large_enough && stack::is_unwritten_now(host, &record)?)
}

/// Makes a disk that holds what a volume of the VM on `vm_disk` did at the suspend.
///
/// It gets the labels and the expiry of `vm_disk`, so that whatever selects a fork selects this too. But
/// each push renews the expiry of a persistent disk, and a volume must not expire before its VM.
pub fn create_copy(host: &Host, name: &Name, vm_disk: &Record, saved: &Volume) -> Result<Entry> {
    let contents = saved.contents.clone();
    let mut disk = Record::new(Kind::Disk, contents.size_bytes, None, contents.layers);
    disk.shared_layers = contents.shared_layers.forked_at(disk.layers.len());
    disk.details.labels.clone_from(&vm_disk.details.labels);
    if host.catalog.persistence(vm_disk.id)?.is_none() {
        disk.details.expires.clone_from(&vm_disk.details.expires);
    }

    layers::with_new_overlay(host, &mut disk, |edit, disk| {
        // If the VM still has the volume, nobody has deleted its layers.
        if !host.catalog.reload(vm_disk.id)?.volumes().contains(saved) {
            return Err(Code::Busy.error("the disk has just lost its suspended VM; try again"));
        }
        edit.add(name, disk)
    })
}
