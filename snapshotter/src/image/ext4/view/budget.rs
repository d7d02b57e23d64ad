//! Bounds the memory that a filesystem can make us take, and with it the work.

use snapblk_cache::{Code, Result};

/// What is spent never comes back, so a filesystem cannot have the same thing read for ever.
pub struct Budget {
    limit_bytes: usize,
    spent_bytes: usize,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes,
            spent_bytes: 0,
        }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent_bytes += bytes;
        if self.spent_bytes > self.limit_bytes {
            return Err(Code::Unsupported.error(format!(
                "the filesystem's names, inodes and extents take more than {} MiB of memory; read it in a VM instead",
                self.limit_bytes >> 20
            )));
        }
        Ok(())
    }
}
