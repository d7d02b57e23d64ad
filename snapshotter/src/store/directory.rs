//! A store in a directory, which may be on a network filesystem.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::medium;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::index;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Error, Result};
use walkdir::{DirEntry, WalkDir};

use super::errors::{missing, too_long};
use super::file_body::FileBody;
use super::interface::{Body, Created, Listed, Peeked, Store, Unfinished, Upload};
use super::keys;
use super::pending_file::{PendingFile, is_temporary_name};

pub struct Directory {
    address: StoreAddress,
    root: Root,
}

impl Directory {
    pub fn new(address: StoreAddress, root: Root) -> Self {
        Self { address, root }
    }

    fn top(&self) -> &Path {
        Path::new(&self.address.url)
    }

    fn open(&self, key: &str) -> Result<Option<File>> {
        // Opening a FIFO that someone left here would otherwise wait for ever.
        let opened = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
            .open(self.top().join(key));
        let Some(file) = if_present(opened).map_err(unavailable)? else {
            return Ok(None);
        };
        if !file.metadata()?.is_file() {
            return Err(Code::Corrupt.error("the object is not a regular file"));
        }
        Ok(Some(file))
    }

    fn read_range(&self, key: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let file = self.open(key)?.ok_or_else(missing)?;
        let mut body = FileBody {
            file,
            offset: range.start,
        };
        let mut bytes = vec![0; index(range.end - range.start)];
        body.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// The files whose keys start with `prefix`, unfinished ones included.
    fn walk(&self, prefix: &str) -> Result<Vec<Listed>> {
        let (folder, _) = split_key(prefix);
        let mut files = Vec::new();
        for entry in WalkDir::new(self.top().join(folder)) {
            match self.describe(entry, prefix) {
                Ok(file) => files.extend(file),
                // The folder was never made, or a file was deleted during the walk.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(unavailable(error)),
            }
        }
        Ok(files)
    }

    /// Describes an entry, if it is a file whose key starts with `prefix`.
    fn describe(
        &self,
        entry: walkdir::Result<DirEntry>,
        prefix: &str,
    ) -> io::Result<Option<Listed>> {
        let entry = entry?;
        let relative = entry.path().strip_prefix(self.top());
        let Some(key) = relative.ok().and_then(Path::to_str) else {
            return Ok(None);
        };
        if entry.file_type().is_dir() || !key.starts_with(prefix) {
            return Ok(None);
        }
        let metadata = entry.metadata()?;
        Ok(Some(Listed {
            key: key.into(),
            bytes: metadata.len(),
            modified: metadata.modified()?,
        }))
    }
}

impl Store for Directory {
    fn address(&self) -> &StoreAddress {
        &self.address
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open(key)? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.take(max_bytes + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > max_bytes {
            return Err(too_long(max_bytes));
        }
        Ok(Some(bytes))
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        let Some(file) = self.open(key)? else {
            return Ok(None);
        };
        Ok(Some(file.metadata()?.len()))
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        let Some(file) = self.open(key)? else {
            self.check_exists()?;
            return Err(missing());
        };
        Counter::DownloadedBytes.add(&self.root, range.end - range.start);
        Ok(Box::new(FileBody {
            file,
            offset: range.start,
        }))
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        match self.read_range(key, range) {
            Ok(bytes) => Ok(Peeked::Bytes(bytes)),
            Err(fault) if fault.code == Code::Corrupt => {
                self.check_exists()?;
                Ok(Peeked::Unreadable(fault))
            }
            Err(error) => Err(error),
        }
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};

        match PendingFile::with_bytes(self.top(), key, bytes).and_then(PendingFile::create) {
            Ok(true) => Ok(Created::Yes),
            Ok(false) => Ok(Created::Taken),
            Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {
                Ok(Created::Denied(error.into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        PendingFile::with_bytes(self.top(), key, bytes)?.replace()?;
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.top().join(key);
        if_present(fs::remove_file(&path))?;

        let ancestors = path.ancestors().skip(1);
        let folders: Vec<_> = ancestors.take_while(|&path| path != self.top()).collect();
        // Deletes are durable in order: a mark must not go before its object has.
        if let Some(parent) = folders.first() {
            if_present(medium::sync_folder(parent))?;
        }
        for folder in folders {
            // This fails at the first folder that still holds something.
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn upload<'a>(&'a self, key: &'a str, _max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(PendingFile::start(self.top(), key)?))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        let mut listed = self.walk(prefix)?;
        // Hidden files, such as unfinished uploads, are not objects.
        listed.retain(|listed| !listed.key.contains("/."));
        listed.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        listed.truncate(limit);
        Ok(listed)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let mut uploads = Vec::new();
        for file in self.walk("")? {
            let (folder, name) = split_key(&file.key);
            if keys::is_own_folder(folder) && is_temporary_name(name) {
                uploads.push(Unfinished {
                    id: file.key.clone(),
                    key: file.key,
                    started: file.modified,
                });
            }
        }
        Ok(uploads)
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        self.delete(&upload.id)
    }

    /// The root's own store does not exist until the first push creates it. Any other missing directory is probably
    /// mistyped or unmounted, and must not be taken for a store that lacks the snapshot.
    fn check_exists(&self) -> Result<()> {
        if self.root.default_store() == self.top() || self.top().is_dir() {
            return Ok(());
        }
        Err(Code::Unavailable.error(format!(
            "the store {} is not a directory; check that it exists and is mounted, and check --store",
            self.address.url
        )))
    }
}

/// A key's folder, and the name within it.
fn split_key(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

fn unavailable(error: io::Error) -> Error {
    Code::Unavailable.error(error.to_string())
}
