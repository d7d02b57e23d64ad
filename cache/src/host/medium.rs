//! The calls that change what a layer's files hold, or make it durable.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use crate::model::block::Extent;

/// Writes all of `bytes` at `offset`.
pub fn write(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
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
    Ok(rustix::fs::fallocate(
        file,
        FallocateFlags::KEEP_SIZE,
        extent.start.offset(),
        extent.bytes() as u64,
    )?)
}

/// Gives the space of `extent` back to the filesystem. The blocks then read as zeroes.
pub fn punch(file: &File, extent: Extent) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(
        file,
        flags,
        extent.start.offset(),
        extent.bytes() as u64,
    )?)
}

/// The blocks of a file that may hold data. The rest are holes.
///
/// The file is synced first, since some filesystems have reported a hole where the data was still
/// only in memory.
pub fn allocated(file: &File, bytes: u64) -> io::Result<Vec<Extent>> {
    match file.sync_data() {
        // A filesystem that cannot be written has nothing to sync, and may say so.
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::INVAL | Errno::ROFS)
            ) => {}
        other => other?,
    }
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < bytes {
        let (start, end) = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(start) if start < bytes => (
                start,
                rustix::fs::seek(file, SeekFrom::Hole(start))?.min(bytes),
            ),
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device knows of no holes.
            Err(Errno::INVAL) => (offset, bytes),
            Err(errno) => return Err(errno.into()),
        };
        let extent = Extent::covering(start, end - start);
        crate::model::block::append(&mut extents, extent);
        offset = extent.end.offset();
    }
    Ok(extents)
}
