//! The file, device or pipe that an export writes to.

use std::fs::{self, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use snapblk_cache::host::medium;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Result};

use crate::progress::Progress;

/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;
const ALL_PERMISSIONS: u32 = 0o777;
const GROUP_PERMISSIONS: u32 = 0o070;

/// Has `fill` write to `stream`, or else to `target`, and syncs that.
pub fn write<T>(
    target: &Path,
    stream: Option<File>,
    progress: &Progress,
    fill: impl FnOnce(&File) -> Result<T>,
) -> Result<T> {
    if let Some(stream) = stream {
        return write_stream(&stream, fill);
    }
    let Some(existing) = if_present(fs::metadata(target))? else {
        return write_file(&std::path::absolute(target)?, progress, fill);
    };

    if existing.is_dir() {
        Err(Code::Usage.error("it is a directory; name a file"))
    } else if existing.is_file() {
        // If the target is a symbolic link, the file that it leads to is replaced.
        write_file(&fs::canonicalize(target)?, progress, fill)
    } else {
        let device_or_pipe = File::options().write(true).open(target)?;
        write_stream(&device_or_pipe, fill)
    }
}

/// Writes a temporary file, which takes the target's name only when it is whole and durable.
fn write_file<T>(
    target: &Path,
    progress: &Progress,
    fill: impl FnOnce(&File) -> Result<T>,
) -> Result<T> {
    let Some(folder) = target.parent().filter(|folder| folder.is_dir()) else {
        return Err(Code::NotFound.error("its folder does not exist"));
    };
    let temporary = tempfile::Builder::new()
        .prefix(".snapblk-")
        .permissions(Permissions::from_mode(NEW_FILE_MODE))
        .tempfile_in(folder)?;
    let file = temporary.as_file();
    if let Some(old) = if_present(fs::metadata(target))? {
        copy_owner_and_mode(&old, file)?;
    }

    let result = fill(file)?;
    medium::sync(file)?;

    // An interrupted export replaces nothing.
    progress.check_not_interrupted()?;
    temporary.persist(target).map_err(|failed| failed.error)?;
    medium::sync_folder(folder)?;
    Ok(result)
}

fn write_stream<T>(output: &File, fill: impl FnOnce(&File) -> Result<T>) -> Result<T> {
    let result = fill(output)?;
    match medium::sync(output) {
        Ok(()) => Ok(result),
        // A pipe has nothing to sync.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(result),
        Err(error) => Err(error.into()),
    }
}

/// Gives a file that is still empty the owner and the mode of the one that it will replace.
fn copy_owner_and_mode(old: &Metadata, new: &File) -> std::io::Result<()> {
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
