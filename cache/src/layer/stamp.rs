//! Tells whether the page cache of a file has survived since it was stamped.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use crate::model::format::u64_at;

const BOOT_ID_BYTES: usize = 36;
const MOUNT_AT: usize = 40;

/// The encoded length of a stamp.
pub const STAMP_BYTES: usize = MOUNT_AT + 8;

/// This boot, and this mount of one filesystem.
#[derive(Clone, Copy, Debug)]
pub struct Stamp(pub [u8; STAMP_BYTES]);

impl Stamp {
    /// The stamp that `file` would get now.
    pub fn now(file: &File) -> io::Result<Self> {
        let mut bytes = [0; STAMP_BYTES];
        io::Read::read_exact(
            &mut File::open("/proc/sys/kernel/random/boot_id")?,
            &mut bytes[..BOOT_ID_BYTES],
        )?;
        bytes[MOUNT_AT..].copy_from_slice(
            &mount_instance(file.metadata()?.dev())
                .unwrap_or(0)
                .to_le_bytes(),
        );
        Ok(Self(bytes))
    }

    /// Whether unsynced writes made under `earlier` can still be read.
    ///
    /// Where either side could not see the mount, the boot decides alone: wrongly doubting the page
    /// cache would drop completed writes.
    pub fn continues(&self, earlier: &Self) -> bool {
        let (now, then) = (u64_at(&self.0, MOUNT_AT), u64_at(&earlier.0, MOUNT_AT));
        self.0[..BOOT_ID_BYTES] == earlier.0[..BOOT_ID_BYTES]
            && (now == then || now == 0 || then == 0)
    }
}

/// The inode number of the filesystem's folder in sysfs. Unlike a mount ID, it is the same in every
/// mount namespace, and it changes with each mount.
fn mount_instance(device: u64) -> Option<u64> {
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let link = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let name = link.file_name()?;
    let folders = ["/sys/fs/ext4", "/sys/fs/xfs", "/sys/fs/f2fs"]
        .map(|kind| std::path::Path::new(kind).join(name));
    folders
        .iter()
        .find_map(|folder| fs::metadata(folder).ok())
        .map(|folder| folder.ino())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(boot: u8, mount: u8) -> Stamp {
        let mut bytes = [0; STAMP_BYTES];
        (bytes[0], bytes[MOUNT_AT]) = (boot, mount);
        Stamp(bytes)
    }

    #[test]
    fn another_boot_or_another_mount_ends_the_trust() {
        assert!(stamp(1, 5).continues(&stamp(1, 5)));
        assert!(stamp(1, 0).continues(&stamp(1, 5)));
        assert!(!stamp(1, 6).continues(&stamp(1, 5)));
        assert!(!stamp(2, 5).continues(&stamp(1, 5)));
    }
}
