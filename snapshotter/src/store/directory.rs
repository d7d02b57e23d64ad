//! A store in a directory, which may be on a network filesystem.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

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

/// A walk that goes deeper than this reads the rest of its outermost folder into memory. No name is so deep.
const MAX_OPEN_FOLDERS: usize = 128;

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

    /// Visits the files whose keys start with `prefix` and are wanted.
    fn walk(
        &self,
        prefix: &str,
        is_wanted: fn(&str) -> bool,
        visit: &mut dyn FnMut(Listed) -> Result<()>,
    ) -> Result<()> {
        for entry in self.entries(prefix) {
            if let Some(file) = self.file_at(entry, prefix, is_wanted)? {
                visit(file)?;
            }
        }
        Ok(())
    }

    fn entries(&self, prefix: &str) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
        let (folder, _) = split_key(prefix);
        let has_prefix = move |entry: &DirEntry| {
            entry.depth() == 0
                || self
                    .key_of(entry)
                    .is_some_and(|key| key.starts_with(prefix))
        };
        let entries = WalkDir::new(self.top().join(folder)).max_open(MAX_OPEN_FOLDERS);
        entries.into_iter().filter_entry(has_prefix)
    }

    fn file_at(
        &self,
        entry: walkdir::Result<DirEntry>,
        prefix: &str,
        is_wanted: fn(&str) -> bool,
    ) -> Result<Option<Listed>> {
        // The folder may never have been made, and a file may be deleted during the walk.
        let file = if_present(self.describe(entry, is_wanted)).map_err(unavailable)?;
        Ok(file.flatten().filter(|file| file.key.starts_with(prefix)))
    }

    fn key_of<'e>(&self, entry: &'e DirEntry) -> Option<&'e str> {
        entry.path().strip_prefix(self.top()).ok()?.to_str()
    }

    /// Describes an entry, if it is a file whose key is wanted.
    fn describe(
        &self,
        entry: walkdir::Result<DirEntry>,
        is_wanted: fn(&str) -> bool,
    ) -> io::Result<Option<Listed>> {
        let entry = entry?;
        let Some(key) = self.key_of(&entry) else {
            return Ok(None);
        };
        if entry.file_type().is_dir() || !is_wanted(key) {
            return Ok(None);
        }
        let metadata = entry.metadata()?;
        Ok(Some(Listed {
            key: key.into(),
            bytes: metadata.len(),
            modified: metadata.modified()?,
        }))
    }

    /// Deletes a file, and the folders that this leaves empty. Returns the folder to sync.
    fn unlink(&self, key: &str) -> io::Result<PathBuf> {
        let mut path = self.top().join(key);
        if_present(fs::remove_file(&path))?;
        path.pop();
        while path != self.top() && if_present(fs::remove_dir(&path)).is_ok() {
            path.pop();
        }
        Ok(path)
    }

    /// Deletes are durable in order: a mark must not go before its object has.
    fn sync_deletes_in(&self, folder: &Path) -> io::Result<()> {
        // Another delete may have removed the folder since.
        for folder in folder
            .ancestors()
            .take_while(|path| path.starts_with(self.top()))
        {
            if if_present(medium::sync_folder(folder))?.is_some() {
                break;
            }
        }
        Ok(())
    }
}

/// Hidden files, such as unfinished uploads, are not objects.
fn is_object(key: &str) -> bool {
    !key.contains("/.")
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
        let folder = self.unlink(key)?;
        Ok(self.sync_deletes_in(&folder)?)
    }

    fn delete_batch<'k>(&self, keys: &'k [String]) -> Result<Vec<&'k str>> {
        let mut left = Vec::new();
        let mut folders = BTreeSet::new();
        for key in keys {
            if let Ok(folder) = self.unlink(key) {
                folders.insert(folder);
            } else {
                left.push(key.as_str());
            }
        }
        for folder in folders {
            self.sync_deletes_in(&folder)?;
        }
        Ok(left)
    }

    fn upload<'a>(&'a self, key: &'a str, _max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(PendingFile::start(self.top(), key)?))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        // A name can have a great many tombstones, so only the files that are returned are described.
        let mut entries = Vec::new();
        for entry in self.entries(prefix) {
            entries.extend(if_present(entry.map_err(io::Error::from)).map_err(unavailable)?);
        }
        entries.sort_unstable_by(|a, b| a.path().as_os_str().cmp(b.path().as_os_str()));

        let mut listed = Vec::new();
        for entry in entries {
            if listed.len() == limit {
                break;
            }
            listed.extend(self.file_at(Ok(entry), prefix, is_object)?);
        }
        Ok(listed)
    }

    fn sorts_lists(&self) -> Result<bool> {
        Ok(true)
    }

    fn scan(&self, prefix: &str, visit: &mut dyn FnMut(Listed) -> Result<()>) -> Result<()> {
        self.walk(prefix, is_object, visit)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let is_upload = |key: &str| {
            let (folder, name) = split_key(key);
            is_temporary_name(name) && keys::is_own_folder(folder)
        };
        let mut uploads = Vec::new();
        self.walk("", is_upload, &mut |file| {
            uploads.push(Unfinished {
                id: file.key.clone(),
                key: file.key,
                started: file.modified,
            });
            Ok(())
        })?;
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
