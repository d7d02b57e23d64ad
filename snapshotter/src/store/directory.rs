//! A store in a directory, which may be on a network filesystem.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::medium;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::index;
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Result};
use tempfile::NamedTempFile;

use super::{Body, Created, Listed, Peeked, Store, Unfinished, Upload, keys};

/// What an upload's file is called until it is whole. No key has a part that starts with a dot.
const UNFINISHED: &str = ".upload-";
/// The length of the rest of that name.
const RANDOM_BYTES: usize = 6;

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
        let nonblocking = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
        let opened = if_present(
            File::options()
                .read(true)
                .custom_flags(nonblocking)
                .open(self.top().join(key)),
        );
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
        let start = || {
            fs::create_dir_all(folder)?;
            tempfile::Builder::new()
                .prefix(UNFINISHED)
                .rand_bytes(RANDOM_BYTES)
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder)
        };
        // A delete may take the folder away while it is still empty.
        let file = (0..4)
            .find_map(|_| if_present(start()).transpose())
            .unwrap_or_else(start)?;
        Ok(Pending {
            top: self.top(),
            path,
            file,
        })
    }

    fn write(&self, key: &str, bytes: &[u8], replace: bool) -> io::Result<bool> {
        let mut pending = self.start(key)?;
        pending.file.write_all(bytes)?;
        pending.publish(replace)
    }

    /// The files whose keys start with `prefix`, unfinished ones included.
    fn walk(&self, prefix: &str) -> Result<Vec<Listed>> {
        let folder = self
            .top()
            .join(prefix.rsplit_once('/').map_or("", |(folder, _)| folder));
        let describe = |entry: walkdir::Result<walkdir::DirEntry>| {
            let entry = entry?;
            let key = entry
                .path()
                .strip_prefix(self.top())
                .ok()
                .and_then(Path::to_str);
            let Some(key) =
                key.filter(|key| !entry.file_type().is_dir() && key.starts_with(prefix))
            else {
                return Ok(None);
            };
            let file = entry.metadata()?;
            Ok(Some(Listed {
                key: key.into(),
                bytes: file.len(),
                modified: file.modified()?,
            }))
        };
        let listed = walkdir::WalkDir::new(folder)
            .into_iter()
            .filter_map(|entry| if_present(describe(entry)).map(Option::flatten).transpose());
        listed
            .collect::<io::Result<_>>()
            .map_err(|error| Code::Unavailable.error(error.to_string()))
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
            Err(super::too_long(max_bytes))
        } else {
            Ok(Some(bytes))
        }
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        Ok(self
            .open(key)?
            .map(|file| file.metadata())
            .transpose()?
            .map(|file| file.len()))
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match self.open(key)? {
            Some(file) => {
                Counter::DownloadedBytes.add(&self.root, range.end - range.start);
                Ok(Box::new(FileBody {
                    file,
                    offset: range.start,
                }))
            }
            None => Err(self.check_exists().err().unwrap_or_else(super::missing)),
        }
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        let mut bytes = vec![0; index(range.end - range.start)];
        let read = self.open(key).and_then(|file| {
            FileBody {
                file: file.ok_or_else(super::missing)?,
                offset: range.start,
            }
            .fill(&mut bytes)
        });
        match read {
            Ok(()) => Ok(Peeked::Bytes(bytes)),
            Err(fault) if fault.code == Code::Corrupt => {
                self.check_exists().map(|()| Peeked::Unreadable(fault))
            }
            Err(error) => Err(error),
        }
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        match self.write(key, bytes, false) {
            Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {
                Ok(Created::Denied(error.into()))
            }
            created => Ok(if created? {
                Created::Yes
            } else {
                Created::Taken
            }),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.write(key, bytes, true).map(drop)?)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.top().join(key);
        if_present(fs::remove_file(&path))?;
        let folders = || {
            path.ancestors()
                .skip(1)
                .take_while(|&folder| folder != self.top())
        };
        // Deletes are durable in order: a mark must not go before its object has.
        folders()
            .take(1)
            .try_for_each(|folder| if_present(medium::sync_folder(folder)).map(drop))?;
        let _ = folders().try_for_each(fs::remove_dir);
        Ok(())
    }

    fn upload<'a>(&'a self, key: &'a str, _max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(self.start(key)?))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        let mut listed = self.walk(prefix)?;
        listed.retain(|listed| !listed.key.contains("/."));
        listed.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        listed.truncate(limit);
        Ok(listed)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let is_unfinished = |file: &Listed| {
            let (folder, name) = file.key.rsplit_once('/').unwrap_or(("", &file.key));
            keys::is_own_folder(folder)
                && name
                    .strip_prefix(UNFINISHED)
                    .is_some_and(|rest| rest.len() == RANDOM_BYTES)
        };
        let files = self.walk("")?.into_iter().filter(is_unfinished);
        Ok(files
            .map(|file| Unfinished {
                id: file.key.clone(),
                key: file.key,
                started: file.modified,
            })
            .collect())
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        self.delete(&upload.id)
    }

    /// The root's own store is empty until the first push makes it. Any other that is not there is more likely
    /// mistyped or unmounted, and must not pass for one that lacks the snapshot.
    fn check_exists(&self) -> Result<()> {
        if self.root.default_store() == self.top() || self.top().is_dir() {
            return Ok(());
        }
        Err(Code::Unavailable.error(format!(
            "the store {} is not a directory; check --store",
            self.address.url
        )))
    }
}

/// Part of a local file.
pub struct FileBody {
    pub file: File,
    pub offset: u64,
}

impl Body for FileBody {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        let fits = self
            .offset
            .checked_add(bytes.len() as u64)
            .is_some_and(|end| i64::try_from(end).is_ok());
        match fits.then(|| self.file.read_exact_at(bytes, self.offset)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
                return Err(error.into());
            }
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
    fn publish(self, replace: bool) -> io::Result<bool> {
        medium::sync(self.file.as_file())?;
        let named = if replace {
            self.file.persist(&self.path)
        } else {
            self.file.persist_noclobber(&self.path)
        };
        let created = match named {
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => false,
            other => other.map(|_| true)?,
        };
        // Any folder on the way may be new, or another process's that it has not synced yet.
        self.path
            .ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(self.top))
            .try_for_each(|folder| if_present(medium::sync_folder(folder)).map(drop))?;
        self.top
            .parent()
            .inspect(|above| _ = medium::sync_folder(above));
        Ok(created)
    }
}

impl Upload for Pending<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.as_file().write_all(bytes)?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.publish(true)
            .map(drop)
            .context(|| "cannot finish the object")
    }
}
