//! Refuses writes that would fill a filesystem, on which guests may be writing too.

use std::fs::File;
use std::io::{self, ErrorKind, Write};

use snapblk_cache::{Code, Result};

const MIB: u64 = 1 << 20;
/// A write of unknown length leaves a tenth of the free space that it has found, or else this much.
const MAX_MARGIN_BYTES: u64 = 256 * MIB;
const MARGIN_DIVISOR: u64 = 10;

/// The free space on the filesystem that has this file or folder.
pub fn available_bytes(file: &File) -> Result<u64> {
    let stat = rustix::fs::fstatvfs(file)?;
    // Some filesystems, such as ramfs and many on FUSE, report no size at all.
    if stat.f_blocks == 0 {
        return Ok(u64::MAX);
    }
    Ok(stat.f_bavail.saturating_mul(stat.f_frsize))
}

/// Fails if a write of known length needs more than is available.
pub fn check_fits(needed_bytes: u64, available_bytes: u64) -> Result<()> {
    if needed_bytes <= available_bytes {
        return Ok(());
    }
    Err(Code::NoSpace.error(format!(
        "it needs {} MiB, and the filesystem has room for {} MiB; free some space and try again",
        needed_bytes.div_ceil(MIB),
        available_bytes / MIB
    )))
}

/// The free space that a write of unknown length must leave.
#[derive(Clone, Copy)]
pub struct Margin {
    bytes: u64,
}

impl Margin {
    /// Call this before the first write to the filesystem that has this file or folder.
    pub fn on_filesystem_of(file: &File) -> Result<Self> {
        let bytes = MAX_MARGIN_BYTES.min(available_bytes(file)? / MARGIN_DIVISOR);
        Ok(Self { bytes })
    }

    /// Fails if this many more bytes in `file` would take some of the margin.
    pub fn check(self, file: &File, bytes: u64) -> Result<()> {
        if available_bytes(file)? < self.bytes + bytes {
            return Err(
                Code::NoSpace.error("it would fill the filesystem; free some space and try again")
            );
        }
        Ok(())
    }
}

/// Writes to a file or a pipe. For a regular file, it leaves a [`Margin`] free.
pub struct MarginWriter<'a> {
    file: &'a File,
    margin: Option<Margin>,
}

impl<'a> MarginWriter<'a> {
    pub fn new(file: &'a File) -> Result<Self> {
        let margin = if file.metadata()?.is_file() {
            Some(Margin::on_filesystem_of(file)?)
        } else {
            None
        };
        Ok(Self { file, margin })
    }
}

impl Write for MarginWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fits = self
            .margin
            .map_or(Ok(()), |margin| margin.check(self.file, bytes.len() as u64));
        match fits {
            Ok(()) => self.file.write(bytes),
            Err(error) if error.code == Code::NoSpace => Err(io::Error::new(
                ErrorKind::StorageFull,
                "it would fill the filesystem",
            )),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
