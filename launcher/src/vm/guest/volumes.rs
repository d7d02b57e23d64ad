//! Mounts a guest's volumes, and leaves their filesystems clean.

use std::fs;

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_remount};
use snapblk_cache::{Code, Context, Result};

use super::protocol::VolumeMount;

/// The volumes that init has mounted.
#[derive(Default)]
pub struct MountedVolumes {
    paths: Vec<String>,
}

impl MountedVolumes {
    /// Call this once the disk is the root.
    pub fn mount_all(&mut self, volumes: &[VolumeMount]) -> Result<()> {
        // The disk is /dev/vda.
        let mut drives: Vec<(char, &VolumeMount)> = ('b'..='z').zip(volumes).collect();
        // A volume that lies inside another must be mounted after it.
        drives.sort_by_key(|(_, volume)| &volume.path);

        for (letter, volume) in drives {
            mount_one(&format!("/dev/vd{letter}"), volume)
                .context(|| format!("cannot mount the volume on {}", volume.path))?;
            self.paths.push(volume.path.clone());
        }
        Ok(())
    }

    /// Remounts each volume read-only, which empties its journal and flushes it. One that fails keeps
    /// no other from it.
    pub fn remount_read_only(&self) -> rustix::io::Result<()> {
        let mut result = Ok(());
        for path in &self.paths {
            match mount_remount(path.as_str(), MountFlags::RDONLY, "") {
                // The command has unmounted it.
                Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
                Err(errno) => result = Err(errno),
            }
        }
        result
    }
}

fn mount_one(device: &str, volume: &VolumeMount) -> Result<()> {
    fs::create_dir_all(&volume.path)?;
    let flags = if volume.read_only {
        MountFlags::RDONLY
    } else {
        MountFlags::empty()
    };

    match mount(device, volume.path.as_str(), "ext4", flags, None) {
        Ok(()) => Ok(()),
        Err(Errno::INVAL) => Err(Code::Failed.error(
            "it holds no ext4 filesystem; to get an empty one, run snapblk import on an empty \
             folder with --size, and create the disk from that",
        )),
        Err(Errno::ROFS) if volume.read_only => Err(Code::Failed.error(
            "its journal has yet to be replayed, since it was copied or stopped while in use; \
             attach it once without :ro",
        )),
        Err(errno) => Err(errno.into()),
    }
}
