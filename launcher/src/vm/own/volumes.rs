//! Finds the disks that the user's own Firecracker has as volumes.
//!
//! The user mounts them, so no command is told which drive is which disk. It has to look.

use snapblk_cache::catalog::{Entry, Kind, Volume};
use snapblk_cache::{Code, Error, Result};

use super::config::VmConfig;
use super::drives::MountedDisk;
use super::firecracker::OwnFirecracker;
use crate::engine::commands::snapshot::With;
use crate::engine::host::Host;
use crate::engine::volumes::{self, AttachedVolume};

/// Those of the disks in `with` that are drives of the VM on `vm_disk`.
pub fn among(
    host: &Host,
    with: &[With],
    vm_disk: &Entry,
    firecracker: &OwnFirecracker,
    config: &VmConfig,
) -> Result<Vec<AttachedVolume>> {
    let mut attached = Vec::new();
    for other in with {
        let disk = host.get(&other.disk, Kind::Disk)?;
        if let Some(mounted) = MountedDisk::find_if_mounted(host, &disk)?
            && let Some(drive) = mounted.find_drive(firecracker, config)?
        {
            let mut volume = AttachedVolume::new(&disk, vm_disk);
            volume.attachment.read_only = drive.is_read_only;
            volume.attachment.drive_id = Some(drive.id);
            attached.push(volume);
        }
    }
    Ok(attached)
}

/// The disks on which one volume of a suspended VM may be resumed.
pub struct Candidates<'a> {
    volume: &'a Volume,
    disks: Vec<Candidate>,
}

struct Candidate {
    mounted: MountedDisk,
    has_grown: bool,
}

/// Finds, for each volume of the VM on `vm_disk`, the mounted disks that hold what it did.
///
/// This takes the edit lock of each such disk in turn, so the caller must hold none.
pub fn candidates<'a>(host: &Host, vm_disk: &'a Entry) -> Result<Vec<Candidates<'a>>> {
    let mut all = Vec::new();
    for volume in vm_disk.record.volumes() {
        let mut disks = Vec::new();
        for disk in host.catalog.list("")? {
            if disk.record.id != vm_disk.record.id {
                disks.extend(as_candidate(host, &disk, volume)?);
            }
        }
        if disks.is_empty() {
            return Err(missing_error(volume));
        }
        all.push(Candidates { volume, disks });
    }
    Ok(all)
}

fn as_candidate(host: &Host, disk: &Entry, volume: &Volume) -> Result<Option<Candidate>> {
    let record = &disk.record;
    if record.kind != Kind::Disk || record.fixed_layers() != volume.contents.layers {
        return Ok(None);
    }
    let Some(mounted) = MountedDisk::find_if_mounted(host, disk)? else {
        return Ok(None);
    };
    let is_taken = mounted.is_open && !volume.attachment.read_only;
    if is_taken || !volumes::is_unchanged(host, record.id, volume)? {
        return Ok(None);
    }
    Ok(Some(Candidate {
        mounted,
        has_grown: record.size_bytes > volume.contents.size_bytes,
    }))
}

/// Checks that a VM which has been loaded has a candidate for each volume, and tells its guest of
/// those that have grown.
pub fn check_loaded(
    all: &[Candidates<'_>],
    firecracker: &OwnFirecracker,
    config: &VmConfig,
) -> Result<()> {
    let mut used_drives = Vec::new();
    for candidates in all {
        let drive_id = candidates.claim_drive(firecracker, config, &used_drives)?;
        used_drives.push(drive_id);
    }
    Ok(())
}

impl Candidates<'_> {
    /// Returns the ID of the drive that is this volume.
    fn claim_drive(
        &self,
        firecracker: &OwnFirecracker,
        config: &VmConfig,
        used_drives: &[String],
    ) -> Result<String> {
        let saved_id = self.volume.attachment.drive_id.as_ref();
        for candidate in &self.disks {
            let Some(drive) = candidate.mounted.find_drive(firecracker, config)? else {
                continue;
            };
            if used_drives.contains(&drive.id) || saved_id.is_some_and(|id| *id != drive.id) {
                continue;
            }
            if candidate.has_grown {
                firecracker.api.announce_new_size(&drive.id, &drive.file)?;
            }
            return Ok(drive.id);
        }
        Err(missing_error(self.volume))
    }
}

fn missing_error(volume: &Volume) -> Error {
    Code::Usage.error(format!(
        "it needs its volume \"{}\" as that was at the suspend; create a disk from the snapshot that \
         --with took of it, and mount that where the VM had its drive",
        volume.attachment.disk
    ))
}
