//! A store in a directory, which may be on a network filesystem.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::error::if_present;
use snapblk_cache::{Code, Context, Result, medium};
use tempfile::NamedTempFile;

use super::{Body, Store, Upload};

pub struct Directory {
    address: StoreAddress,
    /// The root's own store is empty until the first push makes it. Any other that is not there is
    /// more likely mistyped or unmounted, and must not pass for one that lacks the snapshot.
    is_default: bool,
}

impl Directory {
    pub fn new(address: StoreAddress, is_default: bool) -> Self {
        Self { address, is_default }
    }

    fn top(&self) -> &Path {
        Path::new(&self.address.url)
    }

    fn open(&self, key: &str) -> Result<Option<File>> {
        // Opening a FIFO that someone left here would otherwise wait for ever.
        let nonblocking = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
        let opened =
            if_present(File::options().read(true).custom_flags(nonblocking).open(self.top().join(key)));
        match opened.map_err(|error| Code::Unavailable.error(error.to_string()))? {
            Some(file) if !file.metadata()?.is_file() => {
                Err(Code::Corrupt.error("the object is not a regular file"))
            }
            file => Ok(file),
        }
    }

    fn start(&self, key: &str) -> io::Result<Pending<'_>> {
        let path = self.top().join(key);
        let folder = path.parent().unwrap_or(self.top());
        fs::create_dir_all(folder)?;
        // No key has a part that starts with a dot, so the temporary name is no object.
        let file = tempfile::Builder::new()
            .prefix(".upload-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        Ok(Pending { top: self.top(), path, file })
    }
}

impl Store for Directory {
    fn address(&self) -> &StoreAddress {
        &self.address
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open(key)? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(max_bytes + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > max_bytes { Err(super::too_long(max_bytes)) } else { Ok(Some(bytes)) }
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.open(key)?.map(|file| file.metadata()).transpose()?.map(|file| file.len()))
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match self.open(key)? {
            Some(file) => Ok(Box::new(FileBody { file, offset: range.start })),
            None => Err(self.check_exists().err().unwrap_or_else(super::missing)),
        }
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        let mut pending = self.start(key)?;
        pending.file.write_all(bytes)?;
        Ok(pending.publish()?)
    }

    fn upload<'a>(&'a self, key: &'a str, _max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(self.start(key)?))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        let folder = self.top().join(prefix.rsplit_once('/').map_or("", |(folder, _)| folder));
        let mut keys = Vec::new();
        for entry in walkdir::WalkDir::new(&folder) {
            let entry = match entry.map_err(io::Error::from) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entry => entry.map_err(|error| Code::Unavailable.error(error.to_string()))?,
            };
            let key = entry.path().strip_prefix(self.top()).ok().and_then(Path::to_str);
            keys.extend(
                key.filter(|key| {
                    !entry.file_type().is_dir() && key.starts_with(prefix) && !key.contains("/.")
                })
                .map(String::from),
            );
        }
        keys.sort_unstable();
        keys.truncate(limit);
        Ok(keys)
    }

    fn check_exists(&self) -> Result<()> {
        if self.is_default || self.top().is_dir() {
            return Ok(());
        }
        Err(Code::Unavailable
            .error(format!("the store {} is not a directory; check --store", self.address.url)))
    }
}

/// Part of a local file.
pub struct FileBody {
    pub file: File,
    pub offset: u64,
}

impl Body for FileBody {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        let fits = self.offset.checked_add(bytes.len() as u64).is_some_and(|end| i64::try_from(end).is_ok());
        match fits.then(|| self.file.read_exact_at(bytes, self.offset)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error.into()),
            Some(Ok(())) => self.offset += bytes.len() as u64,
            _ => return Err(super::truncated()),
        }
        Ok(())
    }
}

struct Pending<'a> {
    top: &'a Path,
    path: PathBuf,
    file: NamedTempFile,
}

impl Pending<'_> {
    /// Returns false if the key is taken.
    fn publish(self) -> io::Result<bool> {
        medium::sync(self.file.as_file())?;
        let created = match self.file.persist_noclobber(&self.path) {
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => false,
            other => other.map(|_| true)?,
        };
        // Any folder on the way may be new, or another process's that it has not synced yet.
        self.path
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(self.top))
            .try_for_each(medium::sync_folder)?;
        self.top.parent().inspect(|above| _ = medium::sync_folder(above));
        Ok(created)
    }
}

impl Upload for Pending<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.as_file().write_all(bytes)?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.publish().map(drop).context(|| "cannot finish the object")
    }
}
