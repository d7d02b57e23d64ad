//! The owner and the mode of the files that an export writes.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

/// The mode of a new file, before the umask.
pub const NEW_FILE_MODE: u32 = 0o666;
const ALL_PERMISSIONS: u32 = 0o777;
const GROUP_PERMISSIONS: u32 = 0o070;

/// Gives a file that is still empty the owner and the mode of the one that it will replace.
pub fn copy_owner_and_mode(old: &Metadata, new: &File) -> std::io::Result<()> {
    // Only root may give a file away. For anyone else, the file stays their own.
    let _ = fchown(new, Some(old.uid()), None);

    let mut mode = old.mode() & ALL_PERMISSIONS;
    let has_same_group = fchown(new, None, Some(old.gid())).is_ok();
    if !has_same_group {
        // The old group's rights must not go to another group.
        mode &= !GROUP_PERMISSIONS;
    }
    new.set_permissions(Permissions::from_mode(mode))
}
