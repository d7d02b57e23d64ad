//! A FUSE filesystem whose root is one file of a fixed length.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite,
    TimeOrNow, WriteFlags,
};
use snapblk_cache::model::block::index;
use snapblk_cache::model::error::is_out_of_space;

use crate::disk::{Outcome, Scope};

/// The most that Linux puts in one request, unless it is tuned.
const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// Room for the readahead of many VMs that share a file, so that a few which wait for the store hold up no other.
const MAX_BACKGROUND_REQUESTS: u16 = 256;

/// What is asked of the file, with the way to answer. Offsets and lengths lie within it.
pub enum Request<'a> {
    Read {
        offset: u64,
        bytes: usize,
        reply: ReplyData,
    },
    Write {
        offset: u64,
        data: Cow<'a, [u8]>,
        reply: ReplyWrite,
    },
    Zero {
        offset: u64,
        bytes: u64,
        reply: ReplyEmpty,
    },
    Sync(Scope, Box<dyn FnOnce(Outcome) + Send>),
}

impl Request<'_> {
    pub fn into_owned(self) -> Request<'static> {
        match self {
            Self::Read {
                offset,
                bytes,
                reply,
            } => Request::Read {
                offset,
                bytes,
                reply,
            },
            Self::Write {
                offset,
                data,
                reply,
            } => Request::Write {
                offset,
                data: data.into_owned().into(),
                reply,
            },
            Self::Zero {
                offset,
                bytes,
                reply,
            } => Request::Zero {
                offset,
                bytes,
                reply,
            },
            Self::Sync(scope, reply) => Request::Sync(scope, reply),
        }
    }

    /// A read is answered with the start of `read`.
    pub fn answer(self, outcome: Outcome, read: &[u8]) {
        match (self, outcome) {
            (Self::Read { bytes, reply, .. }, Ok(())) => reply.data(&read[..bytes]),
            (Self::Read { reply, .. }, Err(error)) => reply.error(errno(&error)),
            (Self::Write { data, reply, .. }, Ok(())) => {
                reply.written(
                    data.len()
                        .try_into()
                        .expect("the kernel gave its length in 32 bits"),
                );
            }
            (Self::Write { reply, .. }, Err(error)) => reply.error(errno(&error)),
            (Self::Zero { reply, .. }, outcome) => answer_empty(reply, outcome),
            (Self::Sync(_, reply), outcome) => reply(outcome),
        }
    }
}

/// What the file holds.
pub trait Contents: Send + Sync + 'static {
    fn size_bytes(&self) -> u64;

    /// Answers the request, now or from another thread.
    fn ask(&self, request: Request<'_>);
}

pub struct OneFile<C> {
    contents: Arc<C>,
    owner: (u32, u32),
    /// Whether the contents never change. Only then may the kernel cache them, and share them between mappings.
    /// Otherwise each write reaches us before it completes, so that a snapshot has it and a kill cannot lose it.
    is_frozen: bool,
    made: SystemTime,
    pub users: Arc<Users>,
}

#[derive(Debug, Default)]
pub struct Users {
    /// How often the file is open. A mapping counts until it is gone.
    pub open: AtomicUsize,
    /// Set by each open, so that a short one is not missed.
    pub has_had_any: AtomicBool,
}

impl<C: Contents> OneFile<C> {
    pub fn new(contents: Arc<C>, owner: Option<(u32, u32)>, is_frozen: bool) -> Self {
        let ours = (
            rustix::process::getuid().as_raw(),
            rustix::process::getgid().as_raw(),
        );
        Self {
            contents,
            owner: owner.unwrap_or(ours),
            is_frozen,
            made: SystemTime::now(),
            users: Arc::default(),
        }
    }

    fn describe(&self, reply: ReplyAttr) {
        let (size, (uid, gid), time) = (self.contents.size_bytes(), self.owner, self.made);
        let attributes = FileAttr {
            ino: INodeNo::ROOT,
            size,
            blocks: size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: FileType::RegularFile,
            perm: if self.is_frozen { 0o400 } else { 0o600 },
            nlink: 1,
            uid,
            gid,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        // A disk can grow at any moment.
        reply.attr(
            &Duration::from_secs(if self.is_frozen { 3600 } else { 0 }),
            &attributes,
        );
    }

    /// How many of these bytes lie within the file.
    fn within(&self, offset: u64, bytes: u64) -> u64 {
        bytes.min(self.contents.size_bytes().saturating_sub(offset))
    }
}

impl<C: Contents> Filesystem for OneFile<C> {
    fn init(&mut self, _: &fuser::Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = (
            config.set_max_write(MAX_REQUEST_BYTES),
            config.set_max_background(MAX_BACKGROUND_REQUESTS),
        );
        Ok(())
    }

    fn getattr(&self, _: &fuser::Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.describe(reply);
    }

    /// Truncating fails. A program that believed in it would skip its holes, and leave old bytes there.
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
        match mode.or(uid).or(gid).is_none()
            && size.is_none_or(|size| size == self.contents.size_bytes())
        {
            true => self.describe(reply),
            false => reply.error(Errno::EPERM),
        }
    }

    fn open(&self, _: &fuser::Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.users.open.fetch_add(1, Ordering::Relaxed);
        self.users.has_had_any.store(true, Ordering::Relaxed);
        let caching = if self.is_frozen {
            FopenFlags::FOPEN_KEEP_CACHE
        } else {
            FopenFlags::FOPEN_DIRECT_IO
        };
        reply.opened(
            FileHandle(0),
            caching | FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES,
        );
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
        self.users.open.fetch_sub(1, Ordering::Relaxed);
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
        match index(self.within(offset, bytes.into())) {
            0 => reply.data(&[]),
            bytes => self.contents.ask(Request::Read {
                offset,
                bytes,
                reply,
            }),
        }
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
        match index(self.within(offset, data.len() as u64)) {
            0 => reply.error(Errno::ENOSPC),
            bytes => self.contents.ask(Request::Write {
                offset,
                data: data[..bytes].into(),
                reply,
            }),
        }
    }

    fn fsync(&self, _: &fuser::Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        match self.is_frozen {
            true => reply.ok(),
            false => self.contents.ask(Request::Sync(
                Scope::Everything,
                Box::new(|done| answer_empty(reply, done)),
            )),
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
        match (
            mode & !libc::FALLOC_FL_KEEP_SIZE,
            self.within(offset, bytes) == bytes,
        ) {
            (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE, true) => {
                self.contents.ask(Request::Zero {
                    offset,
                    bytes,
                    reply,
                });
            }
            (_, false) => reply.error(Errno::ENOSPC),
            _ => reply.error(Errno::EOPNOTSUPP),
        }
    }
}

fn answer_empty(reply: ReplyEmpty, outcome: Outcome) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(&error)),
    }
}

/// The host's own errors would speak of our files, not of this one.
fn errno(error: &io::Error) -> Errno {
    if is_out_of_space(error) || error.kind() == io::ErrorKind::FileTooLarge {
        Errno::ENOSPC
    } else {
        Errno::EIO
    }
}
