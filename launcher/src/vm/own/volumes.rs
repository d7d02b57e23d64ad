//! Finds the disks that the user's own Firecracker has as volumes.
//!
//! The user mounts them, so no command is told which drive is which disk. It has to look.

use snapblk_cache::catalog::{Entry, Kind, Volume};
use snapblk_cache::{Code, Error, Result};

use super::config::{Drive, VmConfig};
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

/// The disks on which one volume of a suspended VM might be resumed.
pub struct Candidates<'a> {
    volume: &'a Volume,
    disks: Vec<Candidate>,
}

struct Candidate {
    disk: Entry,
    mounted: MountedDisk,
}

/// Finds, for each volume of the VM on `vm_disk`, the mounted disks that have its layers.
///
/// These include the volumes of other forks, so this takes no lock and minds no disk's trouble.
pub fn candidates<'a>(host: &Host, vm_disk: &'a Entry) -> Result<Vec<Candidates<'a>>> {
    let mut all = Vec::new();
    for volume in vm_disk.record.volumes() {
        let mut disks = Vec::new();
        for disk in host.catalog.disks()? {
            let has_its_layers = disk.record.fixed_layers() == volume.contents.layers;
            if has_its_layers
                && disk.record.id != vm_disk.record.id
                && let Ok(Some(mounted)) = MountedDisk::find_if_mounted(host, &disk)
                && !is_taken_unseen(&mounted, volume)
            {
                disks.push(Candidate { disk, mounted });
            }
        }
        if disks.is_empty() {
            return Err(missing_error(volume));
        }
        all.push(Candidates { volume, disks });
    }
    Ok(all)
}

/// A mount that does not count its users could not tell us after the load that it has a second one.
fn is_taken_unseen(mounted: &MountedDisk, volume: &Volume) -> bool {
    mounted.is_open && mounted.open_count.is_none() && !volume.attachment.read_only
}

/// Checks that each volume of a VM that has been loaded holds what it did at the suspend, and returns
/// their drives.
///
/// This takes each volume's edit lock in turn, so the caller must hold none.
pub fn check_loaded(
    host: &Host,
    all: &[Candidates<'_>],
    firecracker: &OwnFirecracker,
    config: &VmConfig,
) -> Result<Vec<Drive>> {
    let mut drives = Vec::new();
    for candidates in all {
        let (disk, drive) = candidates.find_in(firecracker, config, &drives)?;
        check_volume(host, disk, candidates.volume)?;
        drives.push(drive);
    }
    Ok(drives)
}

/// Our Firecracker has the disk open by now. So of two resumes that race for it, the later one sees both.
fn check_volume(host: &Host, disk: &Entry, volume: &Volume) -> Result<()> {
    let open_count = MountedDisk::find(host, disk)?.open_count;
    let is_shared = open_count.is_some_and(|count| count > 1);
    if is_shared && !volume.attachment.read_only {
        return Err(Code::Busy.error(format!(
            "another process has its volume \"{disk}\" open; give each VM a disk of its own"
        )));
    }
    if !volumes::is_unchanged(host, disk.record.id, volume)? {
        return Err(missing_error(volume));
    }
    Ok(())
}

impl Candidates<'_> {
    /// Returns the disk that Firecracker has as this volume, and its drive.
    fn find_in(
        &self,
        firecracker: &OwnFirecracker,
        config: &VmConfig,
        taken: &[Drive],
    ) -> Result<(&Entry, Drive)> {
        let saved_id = self.volume.attachment.drive_id.as_ref();
        for candidate in &self.disks {
            let Some(drive) = candidate.mounted.find_drive(firecracker, config)? else {
                continue;
            };
            let is_taken = taken.iter().any(|other| other.id == drive.id);
            if !is_taken && saved_id.is_none_or(|id| *id == drive.id) {
                return Ok((&candidate.disk, drive));
            }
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
