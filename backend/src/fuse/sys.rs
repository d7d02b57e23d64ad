//! Answers a FUSE read straight from a layer's mapping, which saves a copy.

#![allow(unsafe_code)]

use fuser::ReplyData;
use vm_memory::VolatileSlice;

/// Answers a read with `mapped`.
pub fn reply_from_mapping(reply: ReplyData, mapped: VolatileSlice<'_>) {
    let guard = mapped.ptr_guard();
    // SAFETY: `mapped` keeps the range mapped. Nothing stores to it while the slice lives: a volatile slice cannot be
    // shared with another thread, this one runs none of the caller's code, and the disk's lock keeps other processes
    // out. `fuser` only hands the slice to `writev`, where a page that fails gives EFAULT and no signal.
    let bytes = unsafe { std::slice::from_raw_parts(guard.as_ptr(), mapped.len()) };
    reply.data(bytes);
}
