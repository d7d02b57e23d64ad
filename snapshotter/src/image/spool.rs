//! Copies streams into temporary files, so that they can be read in any order.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, index, nonzero_runs};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Result};

use super::stream::unwrap_error;
use crate::free_space::Margin;
use crate::progress::Progress;

const STEP_BYTES: u64 = 256 << 10;
/// The temporary files may take this many times the disk's size, and [`EXTRA_BYTES`] more. Files that fit
/// can be there in up to three forms, and beside them those that a later layer deletes.
const MAX_EXPANSION: u64 = 4;
const EXTRA_BYTES: u64 = 16 << 20;

/// Makes the temporary files of one import, and limits the space that they take together.
pub struct Spooler {
    folder: PathBuf,
    margin: Margin,
    max_bytes: u64,
    used_bytes: AtomicU64,
}

impl Spooler {
    /// `disk_bytes` is the size of the disk, if the user has chosen one.
    pub fn new(root: &Root, disk_bytes: Option<u64>) -> Result<Self> {
        let folder = root.run();
        let disk_bytes = disk_bytes.unwrap_or(MAX_DISK_BYTES).min(MAX_DISK_BYTES);
        Ok(Self {
            margin: Margin::on_filesystem_of(&File::open(&folder)?)?,
            folder,
            max_bytes: disk_bytes * MAX_EXPANSION + EXTRA_BYTES,
            used_bytes: AtomicU64::new(0),
        })
    }

    /// Whether a source has been refused as far too large for the disk.
    pub fn is_over_limit(&self) -> bool {
        self.used_bytes.load(Ordering::Relaxed) > self.max_bytes
    }

    /// Copies `source` into a sparse file in the root. The file has no name, so it vanishes however
    /// this process ends.
    pub fn spool(&self, mut source: impl Read, progress: &Progress) -> Result<File> {
        let file = tempfile::tempfile_in(&self.folder)?;
        let mut buffer = Vec::new();
        let mut offset = 0;
        loop {
            buffer.clear();
            let mut step = source.by_ref().take(STEP_BYTES);
            let length = step.read_to_end(&mut buffer).map_err(unwrap_error)? as u64;
            if length == 0 {
                break;
            }
            if offset + length > MAX_DISK_BYTES {
                return Err(Code::Usage.error("it is longer than the largest disk, 8 TiB"));
            }

            buffer.resize(buffer.len().next_multiple_of(BLOCK_BYTES), 0);
            for run in nonzero_runs(Block(0), &buffer) {
                self.take_space(&file, run.bytes() as u64)?;
                let bytes = &buffer[index(run.start.offset())..][..run.bytes()];
                file.write_all_at(bytes, offset + run.start.offset())?;
            }
            offset += length;
            progress.check_not_interrupted()?;
        }

        // This cuts off the last block's padding, or adds the zeroes that the stream ended with.
        file.set_len(offset)?;
        Ok(file)
    }

    fn take_space(&self, file: &File, bytes: u64) -> Result<()> {
        self.used_bytes.fetch_add(bytes, Ordering::Relaxed);
        if self.is_over_limit() {
            return Err(Code::Usage.error(format!(
                "it expands to more than {MAX_EXPANSION} times the size of the disk; \
                 give a larger --size, or none"
            )));
        }
        self.margin.check(file, bytes)
    }
}
