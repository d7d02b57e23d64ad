//! A FUSE filesystem whose root is one file, which its users cannot grow or shrink.

use std::io;
use std::time::UNIX_EPOCH;

use rustix::io::Errno;
use rustix::process::{getgid, getuid};
use zerocopy::IntoBytes;

use super::connection::Answers;
use super::protocol::{AttrOut, Message, OpenOut, Operation, ROOT_NODE, StatfsOut, open_flags};
use super::request::{Kind, Request};
use crate::CacheMode;
use crate::options::FileOptions;

/// The unit in which `stat` counts a file's blocks.
const STAT_BLOCK_BYTES: u32 = 512;
const PREFERRED_IO_BYTES: u32 = 4096;
const MAX_NAME_BYTES: u32 = 255;
/// How long the kernel may cache the attributes. It is told at once when the file grows.
const ATTRIBUTES_LIFETIME_SECONDS: u64 = 1;

/// The handles of open files say only what each was opened for.
const READER_HANDLE: u64 = 0;
const WRITER_HANDLE: u64 = 1;

pub struct OneFile {
    options: FileOptions,
    uid: u32,
    gid: u32,
    pub size_bytes: u64,
}

/// What becomes of a message.
enum Reaction {
    Answer(Result<Vec<u8>, Errno>),
    Submit { kind: Kind, offset: u64, bytes: u64 },
    Ignore,
}

impl OneFile {
    pub fn new(options: FileOptions, size_bytes: u64) -> Self {
        let (uid, gid) = match options.for_user {
            Some(ids) => ids,
            None => (getuid().as_raw(), getgid().as_raw()),
        };
        Self {
            options,
            uid,
            gid,
            size_bytes,
        }
    }

    /// Answers a message, unless it is a request for the file's contents. That is returned.
    #[inline]
    pub fn handle(&self, message: Message, answers: &mut Answers) -> io::Result<Option<Request>> {
        let unique = message.unique;
        match self.react(message.operation) {
            Reaction::Submit {
                kind,
                offset,
                bytes,
            } => {
                return Ok(Some(Request {
                    unique,
                    kind,
                    offset,
                    bytes,
                }));
            }
            Reaction::Answer(Ok(body)) => answers.send(unique, Ok(&body))?,
            Reaction::Answer(Err(errno)) => answers.send(unique, Err(errno))?,
            Reaction::Ignore => {}
        }
        Ok(None)
    }

    #[inline]
    fn react(&self, operation: Operation) -> Reaction {
        match operation {
            Operation::Read { offset, bytes } => self.read(offset, bytes),
            Operation::Write {
                offset,
                bytes,
                is_from_cache,
            } => self.write(offset, bytes, is_from_cache),
            Operation::Sync { handle } => self.sync(handle),
            Operation::Allocate {
                offset,
                bytes,
                mode,
            } => self.allocate(offset, bytes, mode),
            Operation::GetAttributes => succeed(self.attributes().as_bytes()),
            Operation::SetAttributes {
                changes_access,
                size,
            } => self.set_attributes(changes_access, size),
            Operation::StatFilesystem => succeed(filesystem_status().as_bytes()),
            Operation::Open { is_for_writing } => succeed(self.open(is_for_writing).as_bytes()),
            Operation::Release => succeed(&[]),
            Operation::Remark => Reaction::Ignore,
            Operation::Init(_) | Operation::Unsupported => fail(Errno::NOSYS),
        }
    }

    fn read(&self, offset: u64, bytes: u64) -> Reaction {
        let bytes = self.bytes_within(offset, bytes);
        if bytes == 0 {
            return succeed(&[]);
        }
        let kind = Kind::Read;
        Reaction::Submit {
            kind,
            offset,
            bytes,
        }
    }

    fn write(&self, offset: u64, wanted_bytes: u64, is_from_cache: bool) -> Reaction {
        let bytes = self.bytes_within(offset, wanted_bytes);
        if bytes == 0 {
            return fail(Errno::NOSPC);
        }
        let kind = if is_from_cache && bytes < wanted_bytes {
            Kind::CutWrite
        } else {
            Kind::Write
        };
        Reaction::Submit {
            kind,
            offset,
            bytes,
        }
    }

    fn sync(&self, handle: u64) -> Reaction {
        if self.options.is_frozen {
            return succeed(&[]);
        }
        let kind = if handle == WRITER_HANDLE {
            Kind::Sync
        } else {
            Kind::SyncByReader
        };
        Reaction::Submit {
            kind,
            offset: 0,
            bytes: 0,
        }
    }

    /// This is how a loop device passes on discard and write-zeroes.
    fn allocate(&self, offset: u64, bytes: u64, mode: i32) -> Reaction {
        if self.bytes_within(offset, bytes) != bytes {
            return fail(Errno::NOSPC);
        }
        match mode & !libc::FALLOC_FL_KEEP_SIZE {
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
                let kind = Kind::Zero;
                Reaction::Submit {
                    kind,
                    offset,
                    bytes,
                }
            }
            _ => fail(Errno::OPNOTSUPP),
        }
    }

    fn set_attributes(&self, changes_access: bool, size: Option<u64>) -> Reaction {
        // A program that believed that it had truncated the file would skip its holes when it wrote,
        // and leave old bytes there.
        let changes_size = size.is_some_and(|size| size != self.size_bytes);
        if changes_access || changes_size {
            return fail(Errno::PERM);
        }
        succeed(self.attributes().as_bytes())
    }

    fn open(&self, is_for_writing: bool) -> OpenOut {
        let caching = match self.options.cache {
            CacheMode::None => open_flags::DIRECT_IO | open_flags::PARALLEL_DIRECT_WRITES,
            // The contents change only through the kernel, so its cache is never stale.
            CacheMode::Read | CacheMode::Writeback => open_flags::KEEP_CACHE,
        };
        OpenOut {
            fh: if is_for_writing {
                WRITER_HANDLE
            } else {
                READER_HANDLE
            },
            open_flags: caching | open_flags::NO_FLUSH,
            padding: 0,
        }
    }

    fn attributes(&self) -> AttrOut {
        let since_epoch = self.options.created.duration_since(UNIX_EPOCH);
        let created = since_epoch.unwrap_or_default();
        let mut permissions = if self.options.is_frozen { 0o400 } else { 0o600 };
        if self.options.is_shared {
            permissions |= 0o044;
        }
        AttrOut {
            valid: ATTRIBUTES_LIFETIME_SECONDS,
            ino: ROOT_NODE,
            size: self.size_bytes,
            blocks: self.size_bytes.div_ceil(STAT_BLOCK_BYTES.into()),
            seconds: [created.as_secs(); 3],
            nanoseconds: [created.subsec_nanos(); 3],
            mode: libc::S_IFREG | permissions,
            nlink: 1,
            uid: self.uid,
            gid: self.gid,
            blksize: PREFERRED_IO_BYTES,
            ..AttrOut::default()
        }
    }

    /// How many of these bytes lie within the file.
    fn bytes_within(&self, offset: u64, bytes: u64) -> u64 {
        bytes.min(self.size_bytes.saturating_sub(offset))
    }
}

fn filesystem_status() -> StatfsOut {
    StatfsOut {
        bsize: STAT_BLOCK_BYTES,
        namelen: MAX_NAME_BYTES,
        ..StatfsOut::default()
    }
}

fn succeed(body: &[u8]) -> Reaction {
    Reaction::Answer(Ok(body.to_vec()))
}

fn fail(errno: Errno) -> Reaction {
    Reaction::Answer(Err(errno))
}
