//! The system calls that take a guest's memory, which safe wrappers cannot express, and one counter.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use vm_memory::VolatileSlice;

use super::Buffer;

const MAX_VECTORS: usize = 128;

/// Fills `buffer` from the file, waiting for the device if need be.
pub fn read(file: &File, buffer: Buffer<'_>, offset: u64) -> io::Result<()> {
    transfer(libc::preadv2, file, buffer, offset, 0)
}

/// Fills `buffer` if the page cache has all of it, and says whether it did.
pub fn read_cached(file: &File, buffer: Buffer<'_>, offset: u64) -> io::Result<bool> {
    match transfer(libc::preadv2, file, buffer, offset, libc::RWF_NOWAIT) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        other => other.map(|()| true),
    }
}

/// Writes all of `payload`.
pub fn write(file: &File, payload: Payload<'_>, offset: u64) -> io::Result<()> {
    transfer(libc::pwritev2, file, payload.buffer, offset, 0)
}

/// The data of a write. Unlike a [`Buffer`] it cannot be stored to, so it may stand for bytes that are only borrowed.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    /// Never leaves this module, and is only read here.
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

    /// Copies it to `target`, which is as long.
    #[inline]
    pub fn copy_to(self, target: VolatileSlice<'_>) {
        self.buffer.copy_to(target);
    }

    /// Whether a payload of one block holds only zeroes.
    #[inline]
    pub fn is_zero_block(self) -> bool {
        self.buffer.is_zero_block()
    }
}

type Vectored = unsafe extern "C" fn(
    libc::c_int,
    *const libc::iovec,
    libc::c_int,
    libc::off_t,
    libc::c_int,
) -> isize;

#[inline]
fn transfer(
    call: Vectored,
    file: &File,
    mut buffer: Buffer<'_>,
    mut offset: u64,
    flags: i32,
) -> io::Result<()> {
    while buffer.len() > 0 {
        let vectors: ArrayVec<libc::iovec, MAX_VECTORS> = (buffer.parts().take(MAX_VECTORS))
            .map(|part| libc::iovec {
                iov_base: part.ptr_guard_mut().as_ptr().cast(),
                iov_len: part.len(),
            })
            .collect();
        let count = vectors.len().try_into().map_err(io::Error::other)?;
        // SAFETY: each vector lies in a volatile slice that `buffer` borrows, and the kernel turns a
        // page that fails into EFAULT.
        let moved = unsafe {
            call(
                file.as_raw_fd(),
                vectors.as_ptr(),
                count,
                offset.cast_signed(),
                flags,
            )
        };
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the layer's data file is truncated",
                ));
            }
            Ok(moved) => offset += buffer.take(moved).len() as u64,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// How often this process has waited for the device in a page fault.
pub fn major_faults() -> i64 {
    // SAFETY: all zeroes is a valid `rusage`, and the call only writes to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_majflt
    }
}
