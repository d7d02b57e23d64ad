//! The system calls that write, sync, allocate and free the blocks of a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use crate::model::block::{self, Extent};

/// Opens a file for reading and writing. It is created if it is missing, and never truncated.
pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

/// Writes all of `bytes` at `offset`.
pub fn write(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Replaces the file's contents with `bytes`. This is neither atomic nor durable.
pub(crate) fn overwrite(file: &File, bytes: &[u8]) -> io::Result<()> {
    write(file, bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

/// Makes the file's contents and length durable.
pub fn sync(file: &File) -> io::Result<()> {
    file.sync_data()
}

/// Makes the entries of a folder durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Takes the space of `extent` from the filesystem, without changing what the blocks read as.
pub fn allocate(file: &File, extent: Extent) -> io::Result<()> {
    fallocate(file, FallocateFlags::KEEP_SIZE, extent)
}

/// Gives the space of `extent` back to the filesystem. The blocks then read as zeroes.
pub fn punch(file: &File, extent: Extent) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(file, flags, extent)
}

fn fallocate(file: &File, flags: FallocateFlags, extent: Extent) -> io::Result<()> {
    rustix::fs::fallocate(file, flags, extent.start.offset(), extent.bytes() as u64)?;
    Ok(())
}

/// The blocks that may hold data, in a file that is `file_bytes` long. The rest are holes.
pub fn allocated(file: &File, file_bytes: u64) -> io::Result<Vec<Extent>> {
    // Some filesystems have reported a hole where the data was still only in memory.
    sync_unless_read_only(file)?;

    let mut extents = Vec::new();
    let mut offset = 0;
    while offset < file_bytes {
        let Some(data) = next_data(file, offset, file_bytes)? else {
            break;
        };
        let extent = Extent::covering(data.start, data.end - data.start);
        block::append(&mut extents, extent);
        offset = extent.end.offset();
    }
    Ok(extents)
}

/// Whether any of these blocks takes space, as far as the filesystem says.
pub fn may_have_data(file: &File, extent: Extent) -> bool {
    match rustix::fs::seek(file, SeekFrom::Data(extent.start.offset())) {
        Ok(start) => start < extent.end.offset(),
        Err(errno) => errno != Errno::NXIO,
    }
}

/// A filesystem that cannot be written has nothing to sync, and may say so with an error.
fn sync_unless_read_only(file: &File) -> io::Result<()> {
    let Err(error) = file.sync_data() else {
        return Ok(());
    };
    match Errno::from_io_error(&error) {
        Some(Errno::INVAL | Errno::ROFS) => Ok(()),
        _ => Err(error),
    }
}

/// The first range of bytes between `offset` and `end` that is not a hole.
fn next_data(file: &File, offset: u64, end: u64) -> io::Result<Option<Range<u64>>> {
    let start = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(start) if start < end => start,
        Ok(_) | Err(Errno::NXIO) => return Ok(None),
        // A block device knows of no holes.
        Err(Errno::INVAL) => return Ok(Some(offset..end)),
        Err(errno) => return Err(errno.into()),
    };
    let next_hole = rustix::fs::seek(file, SeekFrom::Hole(start))?;
    Ok(Some(start..next_hole.min(end)))
}
