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

/// Writes all of `buffer`.
pub fn write(file: &File, buffer: Buffer<'_>, offset: u64) -> io::Result<()> {
    transfer(libc::pwritev2, file, buffer, offset, 0)
}

/// Shows bytes that are only borrowed to `write`, which must not store to them.
pub fn as_source<T>(bytes: &[u8], write: impl FnOnce(Buffer<'_>) -> T) -> T {
    // SAFETY: the bytes outlive the call, and the buffer of a write is only ever read.
    write(Buffer::new(&[unsafe {
        VolatileSlice::new(bytes.as_ptr().cast_mut(), bytes.len())
    }]))
}

/// Shows mapped bytes to `send`, which must only hand them to a system call. Nobody writes them meanwhile.
pub fn for_kernel(mapped: VolatileSlice<'_>, send: impl FnOnce(&[u8])) {
    // SAFETY: the range stays mapped and unchanged for the call, and the kernel turns a page that fails into EFAULT.
    send(unsafe { std::slice::from_raw_parts(mapped.ptr_guard().as_ptr(), mapped.len()) });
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
