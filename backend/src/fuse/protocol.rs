//! The part of the kernel's FUSE protocol that one file needs. `linux/fuse.h` defines it.
//!
//! Numbers are in the host's byte order. The structs have the kernel's names for their fields.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most data in one read or write. Linux allows no more unless it is tuned.
pub const MAX_DATA_BYTES: usize = 1 << 20;
/// This much of a message is enough to parse any that we understand. A write's data follows it.
pub const HEAD_BYTES: usize = size_of::<InHeader>() + size_of::<TransferIn>();
/// The kernel gives no message to a shorter buffer.
pub const MAX_MESSAGE_BYTES: usize = HEAD_BYTES + MAX_DATA_BYTES;

/// The version that we speak.
pub const MAJOR_VERSION: u32 = 7;
pub const MINOR_VERSION: u32 = 38;
/// The node of a filesystem's root, which here is the file itself.
pub const ROOT_NODE: u64 = 1;
/// Turns a request's `unique` into that of an interrupt of the request.
pub const INTERRUPT_BIT: u64 = 1;
/// The notification that drops what the kernel has cached of a node.
pub const NOTIFY_INVALIDATE: i32 = 2;

/// The flags of [`InitOut`].
pub mod init_flags {
    pub const ASYNC_READ: u32 = 1 << 0;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const WRITEBACK_CACHE: u32 = 1 << 16;
    pub const MAX_PAGES: u32 = 1 << 22;
}

/// The flags of [`OpenOut`].
pub mod open_flags {
    pub const DIRECT_IO: u32 = 1 << 0;
    pub const KEEP_CACHE: u32 = 1 << 1;
    pub const NO_FLUSH: u32 = 1 << 5;
    pub const PARALLEL_DIRECT_WRITES: u32 = 1 << 6;
}

mod opcode {
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
}

/// The bits of [`SetattrIn::valid`] for the mode, the user and the group.
const SETS_ACCESS: u32 = 0b111;
const SETS_SIZE: u32 = 1 << 3;
/// The bit of [`TransferIn::flags`] for a write that comes from the kernel's cache.
const WRITE_FROM_CACHE: u32 = 1 << 0;

/// One message from the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Its answer repeats this. The kernel never uses one twice.
    pub unique: u64,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Init(InitIn),
    GetAttributes,
    SetAttributes {
        changes_access: bool,
        size: Option<u64>,
    },
    StatFilesystem,
    Open {
        is_for_writing: bool,
    },
    Release,
    Read {
        offset: u64,
        bytes: u64,
    },
    Write {
        offset: u64,
        bytes: u64,
        is_from_cache: bool,
    },
    Sync {
        handle: u64,
    },
    Allocate {
        offset: u64,
        bytes: u64,
        mode: i32,
    },
    /// News that we may ignore, and must not answer.
    Remark,
    Unsupported,
}

impl Message {
    /// Parses the start of a buffer that a message was read into.
    pub fn parse(head: &[u8; HEAD_BYTES]) -> Self {
        let header: InHeader = read(head);
        let body = &head[size_of::<InHeader>()..];
        Self {
            unique: header.unique,
            operation: parse_operation(header.opcode, body),
        }
    }
}

fn parse_operation(opcode: u32, body: &[u8]) -> Operation {
    match opcode {
        opcode::READ => {
            let transfer: TransferIn = read(body);
            Operation::Read {
                offset: transfer.offset,
                bytes: transfer.size.into(),
            }
        }
        opcode::WRITE => {
            let transfer: TransferIn = read(body);
            Operation::Write {
                offset: transfer.offset,
                bytes: transfer.size.into(),
                is_from_cache: transfer.flags & WRITE_FROM_CACHE != 0,
            }
        }
        opcode::FSYNC => Operation::Sync { handle: read(body) },
        opcode::FALLOCATE => {
            let range: FallocateIn = read(body);
            Operation::Allocate {
                offset: range.offset,
                bytes: range.length,
                mode: range.mode,
            }
        }
        opcode::SETATTR => {
            let changes: SetattrIn = read(body);
            Operation::SetAttributes {
                changes_access: changes.valid & SETS_ACCESS != 0,
                size: (changes.valid & SETS_SIZE != 0).then_some(changes.size),
            }
        }
        opcode::OPEN => {
            let flags: i32 = read(body);
            Operation::Open {
                is_for_writing: flags & libc::O_ACCMODE != libc::O_RDONLY,
            }
        }
        opcode::INIT => Operation::Init(read(body)),
        opcode::GETATTR => Operation::GetAttributes,
        opcode::STATFS => Operation::StatFilesystem,
        opcode::RELEASE => Operation::Release,
        opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => Operation::Remark,
        _ => Operation::Unsupported,
    }
}

fn read<T: FromBytes>(bytes: &[u8]) -> T {
    let (value, _rest) = T::read_from_prefix(bytes).expect("the head is as long as any struct");
    value
}

#[derive(FromBytes)]
#[repr(C)]
struct InHeader {
    _len: u32,
    opcode: u32,
    unique: u64,
    _node_and_caller: [u64; 3],
}

#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct InitIn {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
}

/// The arguments of a read or of a write.
#[derive(FromBytes)]
#[repr(C)]
struct TransferIn {
    _fh: u64,
    offset: u64,
    size: u32,
    flags: u32,
    _rest: [u64; 2],
}

#[derive(FromBytes)]
#[repr(C)]
struct FallocateIn {
    _fh: u64,
    offset: u64,
    length: u64,
    mode: i32,
}

#[derive(FromBytes)]
#[repr(C)]
struct SetattrIn {
    valid: u32,
    _padding: u32,
    _fh: u64,
    size: u64,
}

/// The start of each answer. In a notification, `unique` is zero and `error` is its code.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    /// An error number, negated.
    pub error: i32,
    pub unique: u64,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct InitOut {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
    pub max_background: u16,
    pub congestion_threshold: u16,
    pub max_write: u32,
    pub time_gran: u32,
    pub max_pages: u16,
    pub unused: [u16; 17],
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct AttrOut {
    /// For how many seconds the kernel may cache these.
    pub valid: u64,
    pub valid_nsec: u32,
    pub dummy: u32,
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    /// The times of access, modification and change.
    pub seconds: [u64; 3],
    pub nanoseconds: [u32; 3],
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub blksize: u32,
    pub flags: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct OpenOut {
    /// The handle, which the kernel repeats in each request of this open file.
    pub fh: u64,
    pub open_flags: u32,
    pub padding: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct WriteOut {
    pub size: u32,
    pub padding: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct StatfsOut {
    /// The counts of blocks and of files.
    pub counts: [u64; 5],
    pub bsize: u32,
    pub namelen: u32,
    pub unused: [u32; 8],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct InvalidateOut {
    pub ino: u64,
    /// Where the data to drop begins. If this is negative, only the attributes are dropped.
    pub off: i64,
    pub len: i64,
}

const _: () = {
    assert!(size_of::<InHeader>() == 40 && size_of::<TransferIn>() == 40);
    assert!(size_of::<InitOut>() == 64 && size_of::<AttrOut>() == 104);
    assert!(size_of::<StatfsOut>() == 80);
};
