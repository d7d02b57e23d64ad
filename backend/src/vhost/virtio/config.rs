//! What the device offers: its feature bits and its configuration space.

use std::mem::offset_of;

use snapblk_cache::model::block::SECTOR_BYTES;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
    virtio_blk_config,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use super::limits::{MAX_QUEUES, MAX_ZEROED_SECTORS};

/// The most segments that the guest is told to put into a request. With its header and its status,
/// a request then fits QEMU's default queue without indirect descriptors.
const SEG_MAX: u32 = 126;
/// The guest may address single sectors, and is told that whole blocks of eight are faster.
const LOGICAL_BLOCK_BYTES: u32 = 512;
const BLOCK_SECTORS_LOG2: u8 = 3;
const BLOCK_SECTORS: u16 = 1 << BLOCK_SECTORS_LOG2;
/// Where the configuration space starts among an MMIO device's registers. Some front ends count from there.
const MMIO_CONFIG_AT: usize = 0x100;

/// Where the field `writeback` lies. The keeper writes it to choose the worker's cache mode.
pub const WRITEBACK_AT: usize = offset_of!(ConfigSpace, writeback);

/// The configuration space (virtio 1.2, section 5.2.4), up to the last field that we set.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct ConfigSpace {
    /// The size of the disk in sectors.
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry: [u8; 4],
    blk_size: U32,
    physical_block_exp: u8,
    alignment_offset: u8,
    min_io_size: U16,
    opt_io_size: U32,
    /// 1 if a write is durable only after a flush.
    writeback: u8,
    unused: u8,
    num_queues: U16,
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
    max_write_zeroes_sectors: U32,
    max_write_zeroes_seg: U32,
    write_zeroes_may_unmap: u8,
}

const _: () = assert!(
    offset_of!(ConfigSpace, write_zeroes_may_unmap)
        == offset_of!(virtio_blk_config, write_zeroes_may_unmap)
);

impl ConfigSpace {
    fn new(size_bytes: u64) -> Self {
        Self {
            capacity: U64::new(size_bytes / SECTOR_BYTES),
            seg_max: U32::new(SEG_MAX),
            blk_size: U32::new(LOGICAL_BLOCK_BYTES),
            physical_block_exp: BLOCK_SECTORS_LOG2,
            min_io_size: U16::new(BLOCK_SECTORS),
            writeback: 1,
            num_queues: U16::new(MAX_QUEUES),
            max_discard_sectors: U32::new(MAX_ZEROED_SECTORS),
            max_discard_seg: U32::new(1),
            discard_sector_alignment: U32::new(BLOCK_SECTORS.into()),
            max_write_zeroes_sectors: U32::new(MAX_ZEROED_SECTORS),
            max_write_zeroes_seg: U32::new(1),
            write_zeroes_may_unmap: 1,
            ..Self::default()
        }
    }
}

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

    let mut features = 0;
    for bit in always.iter().chain(by_mode) {
        features |= 1 << bit;
    }
    features
}

/// Exactly `bytes` bytes of the configuration space from `offset`. Past its end there are zeroes.
pub fn read(size_bytes: u64, offset: usize, bytes: usize) -> Vec<u8> {
    let offset = offset.checked_sub(MMIO_CONFIG_AT).unwrap_or(offset);
    let space = ConfigSpace::new(size_bytes);
    let mut part = space.as_bytes().get(offset..).unwrap_or_default().to_vec();
    part.resize(bytes, 0);
    part
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_lies_where_the_kernel_looks_for_it() {
        let mut expected = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($($field:ident = $value:expr),* $(,)?) => {$(
                let value = $value.to_le_bytes();
                let at = offset_of!(virtio_blk_config, $field);
                expected[at..][..value.len()].copy_from_slice(&value);
            )*};
        }
        set! {
            capacity = 1u64 << 33,
            seg_max = 126u32,
            blk_size = 512u32,
            physical_block_exp = 3u8,
            min_io_size = 8u16,
            wce = 1u8,
            num_queues = MAX_QUEUES,
            max_discard_sectors = MAX_ZEROED_SECTORS,
            max_discard_seg = 1u32,
            discard_sector_alignment = 8u32,
            max_write_zeroes_sectors = MAX_ZEROED_SECTORS,
            max_write_zeroes_seg = 1u32,
            write_zeroes_may_unmap = 1u8,
        }
        assert_eq!(read(1 << 42, 0, expected.len()), expected);
        assert_eq!(read(1 << 42, 12, 4), expected[12..16]);
        assert_eq!(read(1 << 42, 0x100, expected.len()), expected);
        assert_eq!(read(1 << 42, 1000, 3), [0; 3]);
    }
}
