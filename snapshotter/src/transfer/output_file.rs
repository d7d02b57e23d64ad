//! The file, device or pipe that an export writes to.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use snapblk_cache::host::medium;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Result};

use crate::file_access::{NEW_FILE_MODE, copy_owner_and_mode};
use crate::progress::Progress;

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
