//! Finds the pages that Firecracker has written to the file of a diff snapshot.
//!
//! It leaves a hole for each page that has not changed. So a filesystem that rounds its holes, or
//! makes holes of zeroes, would give us a wrong memory.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FsWord, SeekFrom};
use rustix::io::Errno;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::{Code, Result};

/// The filesystems that report holes just as they were left, if their blocks are no larger than a
/// page. An overlay asks its upper filesystem, which has to be one of the others or like them.
const EXACT_FILESYSTEMS: [FsWord; 5] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
];

/// Call this before reading the file. A read can bring a hole into the page cache, and some
/// filesystems then report it as data.
pub fn written_extents(file: &File, size_bytes: u64) -> Result<Vec<Extent>> {
    check_filesystem(file)?;

    let mut written = Vec::new();
    let mut end = 0;
    while end < size_bytes {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Ok(start) => start,
            // The rest is a hole.
            Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;

        let is_whole_pages = is_page_boundary(start) && is_page_boundary(end);
        if !is_whole_pages || start == end || end > size_bytes {
            return Err(Code::Usage.error(
                "it was not written in whole pages, or is still being written; give the very file \
                 that Firecracker wrote, once that has answered",
            ));
        }
        written.push(Extent {
            start: Block::containing(start),
            end: Block::containing(end),
        });
    }
    Ok(written)
}

fn is_page_boundary(offset: u64) -> bool {
    offset.is_multiple_of(BLOCK_BYTES as u64)
}

fn check_filesystem(file: &File) -> Result<()> {
    let is_known = EXACT_FILESYSTEMS.contains(&rustix::fs::fstatfs(file)?.f_type);
    // On a tmpfs with huge pages, this is the size of those.
    let has_small_blocks = file.metadata()?.blksize() <= BLOCK_BYTES as u64;
    if is_known && has_small_blocks {
        return Ok(());
    }
    Err(Code::Unsupported.error(
        "its filesystem may not tell a page that is unchanged from a page of zeroes; take a full \
         snapshot now, and write later diffs to ext4, XFS, Btrfs or tmpfs, with blocks of 4 KiB",
    ))
}
