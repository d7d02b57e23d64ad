//! The cap on the space that an overlay's data takes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

/// Counts first writes, and asks the filesystem only when they would pass the cap. Zeroed blocks then count no more.
#[derive(Debug)]
pub struct Cap {
    max_bytes: u64,
    /// How much may be written before the next look.
    room_bytes: u64,
}

impl Cap {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            max_bytes,
            room_bytes: 0,
        }
    }

    /// Takes room for `bytes` more in `data`, or fails with [`io::ErrorKind::FileTooLarge`].
    pub fn take(&mut self, data: &File, bytes: u64) -> io::Result<()> {
        if bytes > self.room_bytes {
            self.room_bytes = self
                .max_bytes
                .saturating_sub(data.metadata()?.blocks() * 512);
        }
        self.room_bytes = self.room_bytes.checked_sub(bytes).ok_or_else(|| {
            let message = format!(
                "the overlay has reached its cap of {} bytes; raise that with \"snapblk limit\", or take a snapshot",
                self.max_bytes
            );
            io::Error::new(io::ErrorKind::FileTooLarge, message)
        })?;
        Ok(())
    }
}
