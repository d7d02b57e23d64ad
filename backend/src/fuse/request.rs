//! A request for the contents of a mounted file, and its answer.

use std::io;

use rustix::io::Errno;
use snapblk_cache::model::block::index;
use snapblk_cache::model::error::is_out_of_space;
use zerocopy::IntoBytes;

use super::connection::Answers;
use super::protocol::WriteOut;
use crate::metrics::Class;

/// Its range lies within the file.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub unique: u64,
    pub kind: Kind,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    /// A write from the kernel's cache that was cut off at the file's end. The kernel ignores a short
    /// count there, so the write is answered with an error.
    CutWrite,
    Zero,
    /// A sync by someone who has the file open for writing.
    Sync,
    SyncByReader,
}

impl Kind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 6] = [
        Self::Read,
        Self::Write,
        Self::CutWrite,
        Self::Zero,
        Self::Sync,
        Self::SyncByReader,
    ];
}

impl Request {
    /// What the meters count it as.
    pub fn class(&self) -> Class {
        match self.kind {
            Kind::Read => Class::Read,
            Kind::Write | Kind::CutWrite => Class::Write,
            Kind::Zero => Class::Other,
            Kind::Sync | Kind::SyncByReader => Class::Flush,
        }
    }

    /// The number of bytes that it moves.
    pub fn moved_bytes(&self) -> u64 {
        match self.kind {
            Kind::Read | Kind::Write | Kind::CutWrite => self.bytes,
            Kind::Zero | Kind::Sync | Kind::SyncByReader => 0,
        }
    }

    /// The number of bytes that come with it.
    pub fn payload_bytes(&self) -> usize {
        match self.kind {
            Kind::Write | Kind::CutWrite => index(self.bytes),
            Kind::Read | Kind::Zero | Kind::Sync | Kind::SyncByReader => 0,
        }
    }

    /// Answers it. The bytes of a read that has succeeded must have been prepared in `answers`.
    #[inline]
    pub fn answer(&self, result: Result<(), &io::Error>, answers: &mut Answers) -> io::Result<()> {
        if let Err(error) = result {
            return answers.send(self.unique, Err(errno_for(error)));
        }
        match self.kind {
            Kind::Read => answers.send_prepared(self.unique, index(self.bytes)),
            Kind::Write => {
                let size = self.bytes.try_into().map_err(io::Error::other)?;
                let written = WriteOut { size, padding: 0 };
                answers.send(self.unique, Ok(written.as_bytes()))
            }
            Kind::CutWrite => answers.send(self.unique, Err(Errno::NOSPC)),
            Kind::Zero | Kind::Sync | Kind::SyncByReader => answers.send(self.unique, Ok(&[])),
        }
    }
}

/// The host's own errors are about our files, and would mislead the user of this one.
fn errno_for(error: &io::Error) -> Errno {
    if is_out_of_space(error) || error.kind() == io::ErrorKind::FileTooLarge {
        Errno::NOSPC
    } else {
        Errno::IO
    }
}
