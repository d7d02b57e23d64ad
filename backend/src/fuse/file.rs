//! A FUSE filesystem whose root is one file, which its users cannot grow or shrink.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite,
    TimeOrNow, WriteFlags,
};
use rustix::process::{getgid, getuid};
use snapblk_cache::model::block::index;

use super::request::Request;
use super::users::Users;

/// The most that Linux puts in one request, unless it is tuned.
const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// Room for the readahead of many VMs that share a file, so that a few which wait for the store hold
/// up no other.
const MAX_BACKGROUND_REQUESTS: u16 = 256;
/// The unit in which `stat` counts a file's blocks.
const STAT_BLOCK_BYTES: u64 = 512;
const PREFERRED_IO_BYTES: u32 = 4096;
/// How long the kernel may cache the attributes of a frozen file.
const FROZEN_ATTRIBUTES_LIFETIME: Duration = Duration::from_secs(3600);

/// What the file holds.
pub trait Contents: Send + Sync + 'static {
    fn size_bytes(&self) -> u64;

    /// Answers the request, now or later from another thread.
    fn submit(&self, request: Request<'_>);
}

/// How the file appears. By default it is ours, and can be written.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileOptions {
    /// The user and the group that the file is for, if not us.
    pub for_user: Option<(u32, u32)>,
    pub is_read_only: bool,
    /// Whether the contents never change. Only then may the kernel cache them, and share them between
    /// mappings. Otherwise each write reaches us before it completes, so that a snapshot has it and a
    /// kill cannot lose it.
    pub is_frozen: bool,
}

pub struct OneFile<C> {
    contents: Arc<C>,
    uid: u32,
    gid: u32,
    is_frozen: bool,
    created: SystemTime,
    users: Arc<Users>,
}

impl<C: Contents> OneFile<C> {
    pub fn new(contents: Arc<C>, options: FileOptions) -> Self {
        let (uid, gid) = match options.for_user {
            Some(ids) => ids,
            None => (getuid().as_raw(), getgid().as_raw()),
        };
        Self {
            contents,
            uid,
            gid,
            is_frozen: options.is_frozen,
            created: SystemTime::now(),
            users: Arc::default(),
        }
    }

    pub fn users(&self) -> Arc<Users> {
        Arc::clone(&self.users)
    }

    fn reply_with_attributes(&self, reply: ReplyAttr) {
        let size = self.contents.size_bytes();
        let attributes = FileAttr {
            ino: INodeNo::ROOT,
            size,
            blocks: size.div_ceil(STAT_BLOCK_BYTES),
            atime: self.created,
            mtime: self.created,
            ctime: self.created,
            crtime: self.created,
            kind: FileType::RegularFile,
            perm: if self.is_frozen { 0o400 } else { 0o600 },
            nlink: 1,
            uid: self.uid,
            gid: self.gid,
            rdev: 0,
            blksize: PREFERRED_IO_BYTES,
            flags: 0,
        };

        let lifetime = if self.is_frozen {
            FROZEN_ATTRIBUTES_LIFETIME
        } else {
            // A disk can grow at any moment.
            Duration::ZERO
        };
        reply.attr(&lifetime, &attributes);
    }

    /// How many of these bytes lie within the file.
    fn bytes_within(&self, offset: u64, bytes: u64) -> u64 {
        bytes.min(self.contents.size_bytes().saturating_sub(offset))
    }
}

impl<C: Contents> Filesystem for OneFile<C> {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        // If either value is refused, the default is slower but works.
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(MAX_BACKGROUND_REQUESTS);
        Ok(())
    }

    fn getattr(&self, _: &fuser::Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.reply_with_attributes(reply);
    }

    fn setattr(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes_access = mode.is_some() || uid.is_some() || gid.is_some();
        // A program that believed that it had truncated the file would skip its holes when it wrote,
        // and leave old bytes there.
        let changes_size = size.is_some_and(|size| size != self.contents.size_bytes());

        if changes_access || changes_size {
            reply.error(Errno::EPERM);
        } else {
            self.reply_with_attributes(reply);
        }
    }

    fn open(&self, _: &fuser::Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.users.note_open();

        let caching = if self.is_frozen {
            FopenFlags::FOPEN_KEEP_CACHE
        } else {
            FopenFlags::FOPEN_DIRECT_IO
        };
        let flags = caching | FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
        reply.opened(FileHandle(0), flags);
    }

    fn release(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.users.note_close();
        reply.ok();
    }

    fn read(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes = index(self.bytes_within(offset, bytes.into()));
        if bytes == 0 {
            reply.data(&[]);
            return;
        }
        self.contents.submit(Request::Read {
            offset,
            bytes,
            reply,
        });
    }

    fn write(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let bytes = index(self.bytes_within(offset, data.len() as u64));
        if bytes == 0 {
            reply.error(Errno::ENOSPC);
            return;
        }
        self.contents.submit(Request::Write {
            offset,
            data: Cow::Borrowed(&data[..bytes]),
            reply,
        });
    }

    fn fsync(&self, _: &fuser::Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        if self.is_frozen {
            reply.ok();
        } else {
            self.contents.submit(Request::Sync { reply });
        }
    }

    /// This is how a loop device passes on discard and write-zeroes.
    fn fallocate(
        &self,
        _: &fuser::Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        if self.bytes_within(offset, bytes) != bytes {
            reply.error(Errno::ENOSPC);
            return;
        }

        match mode & !libc::FALLOC_FL_KEEP_SIZE {
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
                self.contents.submit(Request::Zero {
                    offset,
                    bytes,
                    reply,
                });
            }
            _ => reply.error(Errno::EOPNOTSUPP),
        }
    }
}
