//! Finds out which of a Firecracker's drives is a mounted disk.

use std::fs;

use snapblk_backend::owner::control::{self, Status};
use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Result};

use super::config::{Drive, VmConfig};
use super::firecracker::OwnFirecracker;
use crate::engine::host::Host;

/// A disk that is served as a file.
pub struct MountedDisk {
    /// Whether any process has the file open.
    pub is_open: bool,
    /// How many times it is open. A mount of the first release does not say.
    pub open_count: Option<u64>,
    file: String,
    /// The mount's device number.
    device: u64,
}

impl MountedDisk {
    pub fn find(host: &Host, disk: &Entry) -> Result<Self> {
        Self::find_if_mounted(host, disk)?.ok_or_else(|| {
            Code::Usage.error(format!(
                "\"{disk}\" is not mounted, and Firecracker can only save and load a drive that is \
                 a file; give it one from \"snapblk mount\""
            ))
        })
    }

    pub fn find_if_mounted(host: &Host, disk: &Entry) -> Result<Option<Self>> {
        let Some(Status {
            pid,
            file: Some(file),
            attached,
            open_count,
            ..
        }) = control::status(host.root(), disk.record.id)?
        else {
            return Ok(None);
        };

        let mounts = fs::read(format!("/proc/{pid}/mountinfo"))?;
        let Some(device) = device_mounted_on(&file, &String::from_utf8_lossy(&mounts)) else {
            return Err(Code::Busy.error(format!(
                "the mount of \"{disk}\" is no longer at {file}, so it is stopping or was moved"
            )));
        };
        Ok(Some(Self {
            is_open: attached,
            open_count,
            file,
            device,
        }))
    }

    /// The drive through which this Firecracker uses the disk.
    pub fn drive_in(&self, firecracker: &OwnFirecracker, config: &VmConfig) -> Result<Drive> {
        if let Some(drive) = self.find_drive(firecracker, config)? {
            return Ok(drive);
        }
        Err(Code::Usage.error(format!(
            "none of this Firecracker's drives is the mount at {}; check that the disk and the \
             socket belong together, and that the disk was mounted before the jailer started",
            self.file
        )))
    }

    pub fn find_drive(
        &self,
        firecracker: &OwnFirecracker,
        config: &VmConfig,
    ) -> Result<Option<Drive>> {
        for drive in config.file_drives() {
            if firecracker.has_open(&drive.file, self.device)? {
                return Ok(Some(drive));
            }
        }
        Ok(None)
    }
}

/// The drive through which a Firecracker uses a mounted disk.
pub fn drive_of(host: &Host, disk: &Entry, firecracker: &OwnFirecracker) -> Result<Drive> {
    let mounted = MountedDisk::find(host, disk)?;
    mounted.drive_in(firecracker, &VmConfig::of(&firecracker.api)?)
}

/// Tells the guest the size that a drive's file has now.
pub fn announce_size(firecracker: &OwnFirecracker, drive: &Drive) -> Result<()> {
    firecracker.api.announce_new_size(&drive.id, &drive.file)
}

/// Looks a path up in the text of a `mountinfo`. That works even if we cannot reach the path.
fn device_mounted_on(path: &str, mountinfo: &str) -> Option<u64> {
    let mut escaped = path.to_owned();
    for special in ['\\', ' ', '\t', '\n'] {
        escaped = escaped.replace(special, &format!("\\{:03o}", u32::from(special)));
    }

    // A later mount covers an earlier one.
    for line in mountinfo.lines().rev() {
        let fields: Vec<&str> = line.split(' ').collect();
        if let [_id, _parent, device, _root, mount_point, ..] = fields[..]
            && mount_point == escaped
        {
            let (major, minor) = device.split_once(':')?;
            return Some(rustix::fs::makedev(
                major.parse().ok()?,
                minor.parse().ok()?,
            ));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_topmost_mount_is_found_at_a_path_with_spaces_and_backslashes() {
        let mountinfo = "1 0 0:50 / /a\\040b\\134c rw - fuse snapblk rw\n\
                         2 1 0:51 / /a\\040b\\134c rw - fuse snapblk rw\n";
        let topmost = rustix::fs::makedev(0, 51);
        assert_eq!(device_mounted_on("/a b\\c", mountinfo), Some(topmost));
        assert_eq!(device_mounted_on("/a", mountinfo), None);
    }
}
