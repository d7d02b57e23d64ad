//! Grows the root filesystem to the size of its disk, with no program from the image.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use snapblk_snapshotter::Ext4Size;

use crate::sys;

const DISK: &str = "/dev/vda";
/// The kernel leaves out a last block group that is too small for its own tables, so a small gap is normal.
const MIN_GROWTH_BYTES: u64 = 16 << 20;

/// Does nothing if the filesystem lies in a partition, or if the disk has data that lies past it.
pub fn grow_root(data_end: u64) -> io::Result<()> {
    let mut disk = File::open(DISK)?;
    if disk.metadata()?.rdev() != fs::metadata("/")?.dev() {
        return Ok(());
    }
    let mut head = [0; Ext4Size::HEAD_BYTES];
    disk.read_exact(&mut head)?;
    let Some(size) = Ext4Size::parse(&head) else {
        return Ok(());
    };

    let disk_bytes = disk.seek(SeekFrom::End(0))?;
    let has_room = disk_bytes.saturating_sub(size.bytes) >= MIN_GROWTH_BYTES;
    if has_room && data_end <= size.bytes {
        sys::grow_ext4(&File::open("/")?, disk_bytes / size.block_bytes)?;
    }
    Ok(())
}
