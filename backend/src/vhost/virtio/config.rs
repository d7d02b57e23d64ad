//! What the device offers: its feature bits and its configuration space.

use std::mem::offset_of;

use snapblk_cache::model::block::SECTOR_BYTES;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::MAX_QUEUES;

/// With its header and status, a request then fits QEMU's default queue without indirect descriptors.
const SEG_MAX: u32 = 126;
/// 1 GiB, which bounds the time that one discard can hold up the queue.
pub const MAX_ZEROED_SECTORS: u32 = 1 << 21;
const BLOCK_SECTORS: u8 = 8;

/// The virtio features. Stock Firecracker takes only VERSION_1, EVENT_IDX, FLUSH and RO.
pub fn features(read_only: bool) -> u64 {
    let always = [
        VIRTIO_F_VERSION_1,
        VIRTIO_RING_F_EVENT_IDX,
        VIRTIO_RING_F_INDIRECT_DESC,
        VIRTIO_BLK_F_SEG_MAX,
        VIRTIO_BLK_F_BLK_SIZE,
        VIRTIO_BLK_F_TOPOLOGY,
        VIRTIO_BLK_F_FLUSH,
        VIRTIO_BLK_F_MQ,
    ];
    let by_mode: &[u32] = if read_only {
        &[VIRTIO_BLK_F_RO]
    } else {
        &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES]
    };
    always.iter().chain(by_mode).map(|bit| 1 << bit).sum()
}

/// Exactly `bytes` bytes of the configuration space from `offset`. Past its end there are zeroes.
pub fn read(size_bytes: u64, offset: usize, bytes: usize) -> Vec<u8> {
    let mut space = [0; size_of::<virtio_blk_config>()];
    macro_rules! set {
        ($($field:ident = $value:expr),* $(,)?) => {$(
            let value = $value.to_le_bytes();
            space[offset_of!(virtio_blk_config, $field)..][..value.len()].copy_from_slice(&value);
        )*};
    }
    set! {
        capacity = size_bytes / SECTOR_BYTES,
        seg_max = SEG_MAX,
        blk_size = 512u32,
        physical_block_exp = 3u8,
        min_io_size = u16::from(BLOCK_SECTORS),
        wce = 1u8,
        num_queues = MAX_QUEUES,
        max_discard_sectors = MAX_ZEROED_SECTORS,
        max_discard_seg = 1u32,
        discard_sector_alignment = u32::from(BLOCK_SECTORS),
        max_write_zeroes_sectors = MAX_ZEROED_SECTORS,
        max_write_zeroes_seg = 1u32,
        write_zeroes_may_unmap = 1u8,
    }
    space
        .into_iter()
        .skip(offset)
        .chain(std::iter::repeat(0))
        .take(bytes)
        .collect()
}
