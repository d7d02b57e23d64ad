//! Writes a directory store's object under a temporary name, and gives it its key once it is durable.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use snapblk_cache::host::medium;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Context, Result};
use tempfile::NamedTempFile;

use super::interface::Upload;

/// The start of a temporary name. No key has a part that starts with a dot.
const TEMPORARY_PREFIX: &str = ".upload-";
/// The length of the rest of that name.
const RANDOM_BYTES: usize = 6;
/// How often the file's folder is made again after a concurrent delete has removed it.
const FOLDER_RETRIES: u32 = 4;

/// Whether a file of this name is an upload that has not finished.
pub fn is_temporary_name(name: &str) -> bool {
    name.strip_prefix(TEMPORARY_PREFIX)
        .is_some_and(|rest| rest.len() == RANDOM_BYTES)
}

/// An object that is being written. Dropping it deletes the temporary file.
pub struct PendingFile<'a> {
    /// The store's directory.
    top: &'a Path,
    /// Where the finished object belongs.
    path: PathBuf,
    file: NamedTempFile,
}

impl<'a> PendingFile<'a> {
    pub fn start(top: &'a Path, key: &str) -> io::Result<Self> {
        let path = top.join(key);
        let file = temporary_file_in(path.parent().unwrap_or(top))?;
        Ok(Self { top, path, file })
    }

    /// Starts an object, and writes all of its bytes.
    pub fn with_bytes(top: &'a Path, key: &str, bytes: &[u8]) -> io::Result<Self> {
        let mut pending = Self::start(top, key)?;
        pending.file.write_all(bytes)?;
        Ok(pending)
    }

    /// Durably gives the object its key, in the place of any other object.
    pub fn replace(self) -> io::Result<()> {
        medium::sync(self.file.as_file())?;
        self.file.persist(&self.path)?;
        sync_folders(self.top, &self.path)
    }

    /// Durably gives the object its key. Returns false if another object has that key.
    pub fn create(self) -> io::Result<bool> {
        medium::sync(self.file.as_file())?;
        let is_created = match self.file.persist_noclobber(&self.path) {
            Ok(_) => true,
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => false,
            Err(failure) => return Err(failure.error),
        };
        // The caller will rely on the other object, whose writer may not have synced it yet.
        sync_folders(self.top, &self.path)?;
        Ok(is_created)
    }
}

impl Upload for PendingFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.as_file().write_all(bytes)?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.replace().context(|| "cannot finish the object")
    }
}

fn temporary_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    let attempt = || {
        fs::create_dir_all(folder)?;
        tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .rand_bytes(RANDOM_BYTES)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)
    };
    // A delete may take the folder away while it is still empty.
    for _ in 0..FOLDER_RETRIES {
        if let Some(file) = if_present(attempt())? {
            return Ok(file);
        }
    }
    attempt()
}

/// Syncs each folder from the object's up to the store's. Any of them may be new, or may have been made by another
/// process that has not synced it yet.
fn sync_folders(top: &Path, object: &Path) -> io::Result<()> {
    let folders = object.ancestors().skip(1);
    for folder in folders.take_while(|folder| folder.starts_with(top)) {
        if_present(medium::sync_folder(folder))?;
    }
    if let Some(above) = top.parent() {
        // This folder is not the store's, so we may not be allowed to open it.
        let _ = medium::sync_folder(above);
    }
    Ok(())
}
