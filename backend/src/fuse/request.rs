//! A request to a mounted file, with the way to answer it.

use std::borrow::Cow;
use std::io;

use fuser::{Errno, ReplyData, ReplyEmpty, ReplyWrite};
use snapblk_cache::model::error::is_out_of_space;

use crate::disk::Outcome;
use crate::metrics::Class;

/// Offsets and lengths lie within the file. A request that is dropped is answered with EIO.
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
    Sync {
        reply: ReplyEmpty,
    },
}

impl Request<'_> {
    /// What the meters count it as.
    pub fn class(&self) -> Class {
        match self {
            Self::Read { .. } => Class::Read,
            Self::Write { .. } => Class::Write,
            Self::Zero { .. } => Class::Other,
            Self::Sync { .. } => Class::Flush,
        }
    }

    /// The number of bytes that it moves.
    pub fn data_bytes(&self) -> u64 {
        match self {
            Self::Read { bytes, .. } => *bytes as u64,
            Self::Write { data, .. } => data.len() as u64,
            Self::Zero { .. } | Self::Sync { .. } => 0,
        }
    }

    /// Copies a write's data out of the FUSE thread's buffer, so that the request can be parked.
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
                data: Cow::Owned(data.into_owned()),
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
            Self::Sync { reply } => Request::Sync { reply },
        }
    }

    /// Answers the request. A read that has succeeded gets the start of `read_buffer`.
    pub fn answer(self, outcome: Outcome, read_buffer: &[u8]) {
        match outcome {
            Ok(()) => self.succeed(read_buffer),
            Err(error) => self.fail(errno_for(&error)),
        }
    }

    fn succeed(self, read_buffer: &[u8]) {
        match self {
            Self::Read { bytes, reply, .. } => reply.data(&read_buffer[..bytes]),
            Self::Write { data, reply, .. } => {
                let bytes = u32::try_from(data.len()).expect("the kernel's lengths have 32 bits");
                reply.written(bytes);
            }
            Self::Zero { reply, .. } | Self::Sync { reply } => reply.ok(),
        }
    }

    fn fail(self, errno: Errno) {
        match self {
            Self::Read { reply, .. } => reply.error(errno),
            Self::Write { reply, .. } => reply.error(errno),
            Self::Zero { reply, .. } | Self::Sync { reply } => reply.error(errno),
        }
    }
}

/// The host's own errors are about our files, and would mislead the user of this one.
fn errno_for(error: &io::Error) -> Errno {
    if is_out_of_space(error) || error.kind() == io::ErrorKind::FileTooLarge {
        Errno::ENOSPC
    } else {
        Errno::EIO
    }
}
