//! A guest that changes its queue as the fuzzer's input says.

use std::cell::Cell;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_WRITE_ZEROES,
};
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

use crate::vhost::virtio::Layout;

/// The first byte chooses an action, and the others are its arguments.
pub type Step = [u8; 8];

pub const SECTOR_BYTES: u32 = 512;
const REGION_BYTES: usize = 0x4000;
/// Two regions that touch, and one past a gap.
const REGIONS: [(GuestAddress, usize); 3] = [
    (GuestAddress(0), REGION_BYTES),
    (GuestAddress(0x4000), REGION_BYTES),
    (GuestAddress(0xc000), REGION_BYTES),
];
const AVAILABLE_AT: u64 = 0x1000;
const AVAILABLE_INDEX_AT: u64 = AVAILABLE_AT + 2;
const AVAILABLE_HEADS_AT: u64 = AVAILABLE_AT + 4;
const USED_AT: u64 = 0x1100;
/// Each valid request has a slot here, with its header and then its status byte.
const SLOTS_AT: u64 = 0x2000;
const SLOT_BYTES: u64 = 32;
/// A valid request's data starts one sector before the end of the first region.
const DATA_AT: u64 = 0x3e00;
/// The size of a descriptor, of a request's header, and of a range to discard or zero.
const ENTRY_BYTES: u32 = 16;

pub struct Guest {
    pub memory: GuestMemoryMmap,
    pub layout: Layout,
    offered: Cell<u16>,
}

impl Guest {
    /// `shape` chooses the size of the queue, and whether it has event indexes.
    pub fn new(shape: u8) -> Self {
        Self {
            memory: GuestMemoryMmap::from_ranges(&REGIONS).unwrap(),
            layout: Layout {
                size: 1 << (shape % 6),
                descriptors: 0,
                available: AVAILABLE_AT,
                used: USED_AT,
                event_idx: shape & 0x80 != 0,
            },
            offered: Cell::new(0),
        }
    }

    /// Writes any descriptor.
    pub fn write_descriptor(&self, step: Step) {
        let [action, number, .., flags, next] = step;
        let misalignment = u64::from(action >> 4);
        let address = i64::from(i16_at(step, 2)).cast_unsigned() << 4 | misalignment;
        let bytes = i32::from(i16_at(step, 4)).cast_unsigned();

        let descriptor = Descriptor::new(address, bytes, flags.into(), next.into());
        self.put(entry_at(number), descriptor.as_slice());
    }

    /// Writes any header into the descriptor table, where descriptors with low addresses point.
    pub fn write_header(&self, step: Step) {
        let [_, number, kind, .., rotation, _] = step;
        let sector = i64::from(i16_at(step, 4)).cast_unsigned();
        let sector = sector.rotate_left(rotation.into());
        self.put_words(entry_at(number), [kind.into(), sector]);
    }

    /// Overwrites any four bytes.
    pub fn scribble(&self, step: Step) {
        let address = i16_at(step, 1).cast_unsigned();
        self.put(address.into(), &step[4..]);
    }

    /// Offers the chain that starts at this descriptor.
    pub fn offer(&self, head: u8) {
        let offered = self.offered.get();
        let slot = u64::from(offered % self.layout.size);
        self.put(AVAILABLE_HEADS_AT + slot * 2, &[head, 0]);

        self.offered.set(offered.wrapping_add(1));
        self.put(AVAILABLE_INDEX_AT, &self.offered.get().to_le_bytes());
    }

    /// Offers a valid request of three descriptors, for later steps to spoil.
    pub fn offer_valid_request(&self, step: Step) {
        let [_, head, kind, sector, sectors, filler, ..] = step;
        let heads_that_fit = self.layout.size.saturating_sub(2).max(1);
        let head = head % u8::try_from(heads_that_fit).unwrap();
        // Half of all requests are reads and writes.
        let kind = u32::from(if kind < 128 { kind % 2 } else { kind % 16 });

        let header_at = SLOTS_AT + u64::from(head) * SLOT_BYTES;
        let status_at = header_at + u64::from(ENTRY_BYTES);
        self.put_words(header_at, [kind.into(), sector.into()]);

        self.put(DATA_AT, &[filler; REGION_BYTES]);
        let data_bytes = if matches!(kind, VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) {
            self.put_words(DATA_AT, [sector.into(), sectors.into()]);
            ENTRY_BYTES
        } else {
            u32::from(sectors % 32) * SECTOR_BYTES
        };
        let data_flags = match kind {
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID => VRING_DESC_F_NEXT | VRING_DESC_F_WRITE,
            _ => VRING_DESC_F_NEXT,
        };

        self.put_in_chain(head, header_at, ENTRY_BYTES, VRING_DESC_F_NEXT);
        self.put_in_chain(head + 1, DATA_AT, data_bytes, data_flags);
        self.put_in_chain(head + 2, status_at, 1, VRING_DESC_F_WRITE);
        self.offer(head);
    }

    /// Writes a descriptor whose next one, if it has any, follows it in the table.
    fn put_in_chain(&self, number: u8, address: u64, bytes: u32, flags: u32) {
        let next = u16::from(number) + 1;
        let descriptor = Descriptor::new(address, bytes, flags.try_into().unwrap(), next);
        self.put(entry_at(number), descriptor.as_slice());
    }

    fn put_words(&self, address: u64, words: [u64; 2]) {
        self.put(address, words.map(u64::to_le_bytes).as_flattened());
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        // A write into the gap between the regions is lost, as it is for a real guest.
        let _ = self.memory.write_slice(bytes, GuestAddress(address));
    }
}

/// The address of an entry in the descriptor table.
fn entry_at(number: u8) -> u64 {
    u64::from(number) * u64::from(ENTRY_BYTES)
}

/// Two bytes of a step. They are signed, so that widening them reaches both ends of a range.
fn i16_at(step: Step, position: usize) -> i16 {
    i16::from_le_bytes([step[position], step[position + 1]])
}
