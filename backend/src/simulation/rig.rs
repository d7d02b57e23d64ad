//! A disk of one block and a guest with one queue, for the tests that drive a queue step by step.

use snapblk_cache::catalog::Limits;
use snapblk_cache::layer::overlay::OverlayFiles;
use snapblk_cache::model::block::{BLOCK_BYTES, Block};
use snapblk_cache::model::id::LayerId;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

use super::worker::disk_of;
use crate::disk::Disk;
use crate::disk::driver::{LayerKind, Load, Loader, Writes};
use crate::vhost::virtio::Layout;

pub const LAYOUT: Layout = Layout {
    size: 4,
    descriptors: 0,
    available: 0x100,
    used: 0x200,
    event_idx: false,
};
/// The available ring's index follows its flags.
const AVAILABLE_INDEX_AT: u64 = LAYOUT.available + 2;
const HEADER_AT: u64 = 0x300;
const HEADER_BYTES: u32 = 16;
const STATUS_AT: u64 = 0x310;
const DATA_AT: u64 = 0x1000;
const MEMORY_BYTES: usize = 0x2000;

/// A disk that has nothing but an empty overlay.
pub fn one_block_disk() -> Disk {
    let files = [(); 3].map(|()| tempfile::tempfile().unwrap());
    let copies = files.each_ref().map(|file| file.try_clone().unwrap());
    OverlayFiles::new(copies).format(Block(1)).unwrap();

    let load = Load {
        number: 0,
        size_bytes: BLOCK_BYTES as u64,
        layers: vec![(LayerId::random(), LayerKind::Overlay { failed: false })],
        limits: Limits::default(),
        writes: Writes::Proceed,
    };
    let stack = Loader::default().prepare(&load, files.into());
    let (disk, _no_job_comes) = disk_of(stack.unwrap());
    disk
}

/// A guest whose every request starts at descriptor 0, and is for the disk's first block.
pub struct Guest {
    pub memory: GuestMemoryMmap,
}

impl Guest {
    pub fn new() -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_BYTES)]).unwrap();
        let guest = Self { memory };
        // A write of zeroes would only change the map.
        guest.put(DATA_AT, 7u8);
        guest
    }

    pub fn prepare_read(&self) {
        self.prepare_transfer(VIRTIO_BLK_T_IN, VRING_DESC_F_WRITE);
    }

    pub fn prepare_write(&self) {
        self.prepare_transfer(VIRTIO_BLK_T_OUT, 0);
    }

    pub fn prepare_flush(&self) {
        self.put(HEADER_AT, VIRTIO_BLK_T_FLUSH);
        self.put_descriptor(0, HEADER_AT, HEADER_BYTES, VRING_DESC_F_NEXT);
        self.put_descriptor(1, STATUS_AT, 1, VRING_DESC_F_WRITE);
    }

    /// Offers the request that was prepared, as the `count`th one.
    pub fn offer(&self, count: u16) {
        self.put(AVAILABLE_INDEX_AT, count);
    }

    fn prepare_transfer(&self, kind: u32, data_flags: u32) {
        let data_bytes = BLOCK_BYTES.try_into().unwrap();
        self.put(HEADER_AT, kind);
        self.put_descriptor(0, HEADER_AT, HEADER_BYTES, VRING_DESC_F_NEXT);
        self.put_descriptor(1, DATA_AT, data_bytes, VRING_DESC_F_NEXT | data_flags);
        self.put_descriptor(2, STATUS_AT, 1, VRING_DESC_F_WRITE);
    }

    fn put_descriptor(&self, number: u16, address: u64, bytes: u32, flags: u32) {
        let descriptor = Descriptor::new(address, bytes, flags.try_into().unwrap(), number + 1);
        let offset = u64::from(number) * size_of::<Descriptor>() as u64;
        self.put(LAYOUT.descriptors + offset, descriptor);
    }

    fn put(&self, address: u64, value: impl ByteValued) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }
}
