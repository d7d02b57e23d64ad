//! The system calls that have no safe wrapper: I/O on a guest's memory, and the count of page faults.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use snapblk_cache::model::block::Extent;
use snapblk_cache::sys::prefetch::Upcoming;
use vm_memory::VolatileSlice;

use super::buffer::Buffer;

/// The most segments in one system call.
const MAX_VECTORS: usize = 128;

/// The most blocks that one system call writes: 64 KiB.
///
/// A write makes page-cache folios as large as itself, and on ext4 each later write or fault in a
/// folio walks all of it. Compared with 256 KiB, this size makes 4 KiB overwrites during writeback
/// three times as fast, and large first writes 15% slower.
const FOLIO_BLOCKS: u32 = 16;

/// Fills `buffer` from the file, waiting for the host's disk if need be.
pub fn read(file: &File, buffer: Buffer<'_>, offset: u64) -> io::Result<()> {
    transfer(Direction::Read, file, buffer, offset, 0)
}

/// Fills `buffer` if the page cache has all of it, and says whether it did.
pub fn read_cached(file: &File, buffer: Buffer<'_>, offset: u64) -> io::Result<bool> {
    match transfer(Direction::Read, file, buffer, offset, libc::RWF_NOWAIT) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        // Linux 5.9 and 5.10 read nothing instead. If the file is truncated, a later read says so.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        Err(error) => Err(error),
    }
}

/// Writes `payload` to these blocks.
#[inline]
pub fn write_blocks(file: &File, mut payload: Payload<'_>, extent: Extent) -> io::Result<()> {
    for piece in extent.pieces(FOLIO_BLOCKS) {
        let part = payload.take(piece.bytes());
        transfer(Direction::Write, file, part.buffer, piece.start.offset(), 0)?;
    }
    Ok(())
}

/// The data of a write. Unlike a [`Buffer`], it cannot be stored to, so it may stand for bytes that
/// are borrowed immutably.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// For soundness, this must never leave this module, and must only be read here.
    buffer: Buffer<'a>,
}

impl<'a> From<Buffer<'a>> for Payload<'a> {
    #[inline]
    fn from(buffer: Buffer<'a>) -> Self {
        Self { buffer }
    }
}

impl Payload<'_> {
    /// Calls `write` with a payload of `bytes`.
    pub fn with_bytes<T>(bytes: &[u8], write: impl FnOnce(Payload<'_>) -> T) -> T {
        // SAFETY: the bytes outlive the call, and a payload has no method that stores to them.
        let segments = [unsafe { VolatileSlice::new(bytes.as_ptr().cast_mut(), bytes.len()) }];
        write(Buffer::new(&segments).into())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Cuts off and returns the first `bytes`, or all that there is.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Self {
        self.buffer.take(bytes).into()
    }

    /// All that follows its first `bytes`.
    #[inline]
    pub fn after(mut self, bytes: usize) -> Self {
        self.take(bytes);
        self
    }

    /// Copies it to `target`, which is at least as long.
    #[inline]
    pub fn copy_to(self, target: VolatileSlice<'_>) {
        self.buffer.copy_to(target);
    }

    /// Its first contiguous part, for a prefetch.
    #[inline]
    pub fn upcoming(self) -> Upcoming {
        let first_part = self.buffer.parts().next();
        first_part.map_or(Upcoming::NOTHING, Upcoming::from)
    }

    /// Whether a payload of one block holds only zeroes.
    #[inline]
    pub fn is_zero_block(self) -> bool {
        self.buffer.is_zero_block()
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// Moves all of `buffer` from or to the file, in as many calls as that takes.
#[inline]
fn transfer(
    direction: Direction,
    file: &File,
    mut buffer: Buffer<'_>,
    mut offset: u64,
    flags: c_int,
) -> io::Result<()> {
    while buffer.len() > 0 {
        match transfer_once(direction, file, buffer, offset, flags) {
            Ok(0) => {
                let message = "the layer's data file is truncated";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            Ok(moved) => {
                buffer.take(moved);
                offset += moved as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Makes one system call, and returns how many bytes it moved.
#[inline]
fn transfer_once(
    direction: Direction,
    file: &File,
    buffer: Buffer<'_>,
    offset: u64,
    flags: c_int,
) -> io::Result<usize> {
    let mut vectors = ArrayVec::<libc::iovec, MAX_VECTORS>::new();
    for part in buffer.parts().take(MAX_VECTORS) {
        vectors.push(libc::iovec {
            iov_base: part.ptr_guard_mut().as_ptr().cast(),
            iov_len: part.len(),
        });
    }

    let call = match direction {
        Direction::Read => libc::preadv2,
        Direction::Write => libc::pwritev2,
    };
    let count = c_int::try_from(vectors.len()).map_err(io::Error::other)?;
    let offset = offset.cast_signed();
    // SAFETY: each vector lies in a volatile slice that `buffer` borrows, and the kernel turns a
    // page that fails into EFAULT. The buffer of a payload only ever comes here to be written out.
    let moved = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, offset, flags) };
    usize::try_from(moved).map_err(|_negative| io::Error::last_os_error())
}

/// How often this process has waited for the host's disk in a page fault.
pub fn major_faults() -> i64 {
    // SAFETY: all zeroes is a valid `rusage`, and the call only writes to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_majflt
    }
}
