//! Stands in for the C library's file calls in the test binary, so that the product needs no hooks.
//!
//! On a thread that has no simulated storage, each goes straight to the kernel.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;

use libc::{iovec, off_t, syscall};
use snapblk_cache::model::block::BLOCK_BYTES;

use super::storage::{self, Call};

/// Has the thread's storage decide on a call, which `real` makes.
fn intercept(call: Call<'_>, real: impl Fn() -> i64) -> i64 {
    match storage::if_simulated(|storage| storage.handle(call, &real)) {
        None => real(),
        Some(Ok(value)) => value,
        Some(Err(errno)) => {
            // SAFETY: the location is this thread's own, and always valid.
            unsafe { *libc::__errno_location() = errno };
            -1
        }
    }
}

fn is_simulated() -> bool {
    storage::if_simulated(|_| ()).is_some()
}

fn borrow<'a>(descriptor: c_int) -> BorrowedFd<'a> {
    // SAFETY: whoever calls the C library with a descriptor keeps it open until the call returns.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

fn status(result: i64) -> c_int {
    if result == 0 { 0 } else { -1 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    file: c_int,
    bytes: *const c_void,
    count: usize,
    offset: off_t,
) -> i64 {
    // SAFETY: the caller's arguments are passed on unchanged.
    let real = || unsafe { syscall(libc::SYS_pwrite64, file, bytes, count, offset) };
    intercept(Call::Write(borrow(file), offset.cast_unsigned()), real)
}

/// A simulated write is cut short after one block, so that a fault can land inside a request.
#[unsafe(no_mangle)]
unsafe extern "C" fn pwritev2(
    file: c_int,
    parts: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> i64 {
    if count > 0 && is_simulated() {
        // SAFETY: the caller vouches for `count` parts, and this writes no more than the first.
        return unsafe {
            pwrite64(
                file,
                (*parts).iov_base,
                (*parts).iov_len.min(BLOCK_BYTES),
                offset,
            )
        };
    }
    // SAFETY: the caller's arguments are passed on unchanged.
    unsafe {
        syscall(
            libc::SYS_pwritev2,
            file,
            parts,
            count,
            offset,
            0usize,
            flags,
        )
    }
}

/// A simulated read is never cold, since a background thread would keep a seed from replaying.
#[unsafe(no_mangle)]
unsafe extern "C" fn preadv2(
    file: c_int,
    parts: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> i64 {
    let flags = if is_simulated() { 0 } else { flags };
    // SAFETY: the caller's buffers are passed on unchanged.
    intercept(Call::Read, || unsafe {
        syscall(libc::SYS_preadv2, file, parts, count, offset, 0usize, flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ftruncate64(file: c_int, length: off_t) -> c_int {
    // SAFETY: the call touches no memory.
    status(intercept(Call::Resize(borrow(file)), || unsafe {
        syscall(libc::SYS_ftruncate, file, length)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    // SAFETY: the call touches no memory.
    status(intercept(Call::Sync(borrow(file)), || unsafe {
        syscall(libc::SYS_fdatasync, file)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    // SAFETY: the call touches no memory.
    status(intercept(Call::Sync(borrow(file)), || unsafe {
        syscall(libc::SYS_fsync, file)
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: the caller's paths are passed on unchanged.
    let real = || unsafe { libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to) }.into();
    status(intercept(Call::Name, real))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    status(intercept(Call::Name, || {
        // SAFETY: the caller's path is passed on unchanged.
        unsafe { libc::unlinkat(libc::AT_FDCWD, path, 0) }.into()
    }))
}
