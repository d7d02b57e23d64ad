//! The cap on the space that an overlay's data takes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use snapblk_cache::catalog::Limits;

/// The unit in which `stat` counts the space that a file takes.
const STAT_BLOCK_BYTES: u64 = 512;

/// Keeps an overlay's data file under a size.
///
/// It counts first writes, and asks the filesystem only when they would pass the cap. The answer
/// no longer includes the blocks that were zeroed and freed in the meantime.
#[derive(Debug)]
pub struct Cap {
    max_bytes: u64,
    /// The cap on the whole disk, if `max_bytes` is what that leaves for the overlay.
    disk_max_bytes: Option<u64>,
    /// How much may be written before the filesystem is asked again.
    room_bytes: u64,
}

impl Cap {
    /// `limits` come from [`Limits::for_overlay`].
    pub fn of(limits: Limits) -> Option<Self> {
        Some(Self {
            max_bytes: limits.max_overlay_bytes?,
            disk_max_bytes: limits.max_bytes,
            room_bytes: 0,
        })
    }

    /// Reserves room for `bytes` more in `data`, or fails with [`io::ErrorKind::FileTooLarge`].
    /// `pending_bytes` have been reserved, and may not be in the file yet.
    pub fn reserve(&mut self, data: &File, bytes: u64, pending_bytes: u64) -> io::Result<()> {
        if bytes > self.room_bytes {
            let used_bytes = data.metadata()?.blocks() * STAT_BLOCK_BYTES;
            self.room_bytes = self.max_bytes.saturating_sub(used_bytes + pending_bytes);
        }
        if bytes > self.room_bytes {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, self.refusal()));
        }
        self.room_bytes -= bytes;
        Ok(())
    }

    fn refusal(&self) -> String {
        match self.disk_max_bytes {
            Some(bytes) => format!(
                "the disk has reached its cap of {bytes} bytes; raise that with \"snapblk limit --max-bytes\""
            ),
            None => format!(
                "the overlay has reached its cap of {} bytes; \
                 raise that with \"snapblk limit\", or take a snapshot",
                self.max_bytes
            ),
        }
    }
}
