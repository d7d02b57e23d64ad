//! Copies a stream into a temporary file, so that it can be read in any order.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, index, nonzero_runs};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Result};

use super::stream::unwrap_error;
use crate::progress::Progress;

const STEP_BYTES: u64 = 256 << 10;

/// Copies `source` into a sparse file in the root. The file has no name, so it vanishes however
/// this process ends.
pub fn spool(root: &Root, mut source: impl Read, progress: &Progress) -> Result<File> {
    let file = tempfile::tempfile_in(root.run())?;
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
