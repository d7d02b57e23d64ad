//! The limits that writers and readers share, so that whatever is written can be read back.

use crate::model::block::{BLOCK_BYTES, SECTOR_BYTES};
use crate::{Code, Result};

pub use crate::model::block::MAX_BLOCKS;

/// The largest disk.
pub const MAX_DISK_BYTES: u64 = MAX_BLOCKS as u64 * BLOCK_BYTES as u64;

/// The deepest stack, a disk's overlay included.
pub const MAX_LAYERS: usize = 128;
/// The most layers that one import makes or uses.
pub const MAX_IMAGE_LAYERS: usize = 32;

/// The most extents in a list, and so in a VHS. On the host, a block map describes a layer that
/// has more.
pub const MAX_EXTENTS: usize = 1 << 26;
/// The most references in one layer.
pub const MAX_REFERENCES: usize = 1 << 20;

/// The most volumes of one VM. With all their stacks at the limit, a manifest still has room.
pub const MAX_VOLUMES: usize = 8;
/// The longest path at which a guest mounts a volume.
pub const MAX_VOLUME_PATH_BYTES: usize = 1024;
/// The longest name.
pub const MAX_NAME_BYTES: usize = 128;
/// The longest that a record's labels and image settings may be, as JSON.
pub const MAX_DETAILS_BYTES: usize = 256 << 10;
/// The highest generation of a name. The key of the one above it has the setting of the name's lease.
pub const MAX_GENERATION: u64 = 9_999_999_998;
/// The longest state file of a VM. Firecracker itself reads at most 10 MB.
pub const MAX_VM_STATE_BYTES: u64 = 16 << 20;

/// Refuses a size that no disk can have.
pub fn check_disk_size(bytes: u64) -> Result<()> {
    if bytes == 0 || bytes > MAX_DISK_BYTES {
        let message = format!("a disk holds from 512 bytes to 8 TiB, not {bytes} bytes");
        return Err(Code::Usage.error(message));
    }
    if !bytes.is_multiple_of(SECTOR_BYTES) {
        let next = bytes.next_multiple_of(SECTOR_BYTES);
        let message =
            format!("{bytes} bytes is not a whole number of 512-byte sectors; use {next}");
        return Err(Code::Usage.error(message));
    }
    Ok(())
}
