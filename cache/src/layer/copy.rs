//! Copies blocks from one file to another.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::host::medium;
use crate::model::block::{Block, Extent, index};

/// Copies the blocks from `source_start` on to `extent` of `target`.
///
/// It copies in the kernel if it can. On a filesystem with reflinks, the files then share the blocks.
pub(super) fn copy_extent(
    source: &File,
    source_start: Block,
    target: &File,
    extent: Extent,
) -> io::Result<()> {
    let mut from = source_start.offset();
    let mut to = extent.start.offset();
    let end = extent.end.offset();
    while to < end {
        let bytes_left = index(end - to);
        // The call advances both offsets.
        match rustix::fs::copy_file_range(
            source,
            Some(&mut from),
            target,
            Some(&mut to),
            bytes_left,
        ) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => {}
            // The kernel cannot copy between these two files.
            Err(Errno::XDEV | Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                let mut buffer = vec![0; bytes_left];
                source.read_exact_at(&mut buffer, from)?;
                return medium::write(target, &buffer, to);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
