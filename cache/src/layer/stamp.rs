//! Tells whether the page cache of a file has survived since the file was stamped.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::host::identity::BOOT_ID_PATH;

/// The encoded length of a stamp.
pub const STAMP_BYTES: usize = size_of::<Fields>();

/// The folders of sysfs that have an entry for each mounted filesystem of their kind.
const SYSFS_FOLDERS: [&str; 3] = ["/sys/fs/ext4", "/sys/fs/xfs", "/sys/fs/f2fs"];
/// Stands for a mount that sysfs does not show.
const UNKNOWN_MOUNT: u64 = 0;

/// Identifies one boot of the host, and one mount of a filesystem. It is stored as these bytes.
#[derive(Clone, Copy, Debug)]
pub struct Stamp(pub [u8; STAMP_BYTES]);

/// The layout of a stamp.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Fields {
    /// A UUID, as text.
    boot_id: [u8; 36],
    padding: [u8; 4],
    mount: U64,
}

impl Stamp {
    /// The stamp that `file` would get now.
    pub fn now(file: &File) -> io::Result<Self> {
        let mut fields = Fields::new_zeroed();
        File::open(BOOT_ID_PATH)?.read_exact(&mut fields.boot_id)?;
        let device = file.metadata()?.dev();
        fields
            .mount
            .set(mount_instance(device).unwrap_or(UNKNOWN_MOUNT));
        Ok(Self(zerocopy::transmute!(fields)))
    }

    /// Whether unsynced writes that were made under `earlier` can still be read.
    pub fn continues(&self, earlier: &Self) -> bool {
        let now = self.fields();
        let then = earlier.fields();
        if now.boot_id != then.boot_id {
            return false;
        }
        // If either side could not see the mount, the boot decides alone. Wrongly doubting the page
        // cache would drop completed writes.
        now.mount == then.mount || now.mount == UNKNOWN_MOUNT || then.mount == UNKNOWN_MOUNT
    }

    fn fields(self) -> Fields {
        zerocopy::transmute!(self.0)
    }
}

/// The inode number of the filesystem's folder in sysfs, which changes with each mount. Unlike a
/// mount ID, it is the same in every mount namespace.
fn mount_instance(device: u64) -> Option<u64> {
    let major = rustix::fs::major(device);
    let minor = rustix::fs::minor(device);
    let device_folder = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let device_name = device_folder.file_name()?;

    for folder in SYSFS_FOLDERS {
        if let Ok(entry) = fs::metadata(Path::new(folder).join(device_name)) {
            return Some(entry.ino());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(boot: u8, mount: u8) -> Stamp {
        let mut bytes = [0; STAMP_BYTES];
        bytes[std::mem::offset_of!(Fields, boot_id)] = boot;
        bytes[std::mem::offset_of!(Fields, mount)] = mount;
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
