//! Answers a FUSE read straight from a layer's mapping, which saves a copy.

#![allow(unsafe_code)]

use fuser::ReplyData;

use crate::disk::Disk;

/// Answers a read if its bytes are in memory and in one piece. Otherwise it hands the reply back.
pub fn try_reply_from_mapping(
    disk: &mut Disk,
    offset: u64,
    bytes: usize,
    reply: ReplyData,
) -> Result<(), ReplyData> {
    let Some(mapped) = disk.mapped_slice(offset, bytes) else {
        return Err(reply);
    };
    let guard = mapped.ptr_guard();

    // SAFETY: `mapped` keeps the range mapped. Nothing stores to it while the slice lives: we have the
    // only reference to the disk, and its writer lock keeps other processes out. `fuser` only hands the
    // slice to `writev`, where a page that fails gives EFAULT and no signal.
    let data = unsafe { std::slice::from_raw_parts(guard.as_ptr(), mapped.len()) };
    reply.data(data);
    Ok(())
}
