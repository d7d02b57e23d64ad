//! Walks a descriptor chain, trusting nothing in it, and sorts its bytes into header, data and
//! status.
//!
//! Each field is read from the guest's memory once. Nothing is assumed about where the descriptors
//! end: the header is the first 16 readable bytes, and the status is the last writable one.
//! "Readable" and "writable" are from the device's point of view.

use arrayvec::ArrayVec;
use snapblk_cache::model::block::index;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileMemory, VolatileSlice,
};

use super::limits::MAX_SEGMENTS;
use super::ring::{Descriptor, Ring};

const HEADER_BYTES: usize = 16;

/// The data segments of a batch of requests, one request's after another's.
pub type Segments<'a> = ArrayVec<VolatileSlice<'a>, { 2 * MAX_SEGMENTS }>;

/// What a walk along a chain has found.
pub struct Chain<'a> {
    header: [u8; HEADER_BYTES],
    /// How much of the header has been found.
    header_bytes: usize,
    /// The length of the readable data, which follows the header.
    pub readable_bytes: u64,
    /// The length of the writable data, which comes before the status.
    pub writable_bytes: u64,
    pub status: Option<VolatileSlice<'a>>,
    /// What is wrong with the chain, if anything.
    pub defect: Option<&'static str>,
    /// The length that the list of segments must not grow past.
    segment_limit: usize,
}

impl<'a> Chain<'a> {
    /// Walks the chain at `head`, and adds its data to `segments`, which must have room for
    /// [`MAX_SEGMENTS`] more.
    #[inline]
    pub fn walk(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Self {
        let mut chain = Self {
            header: [0; _],
            header_bytes: 0,
            readable_bytes: 0,
            writable_bytes: 0,
            status: None,
            defect: None,
            segment_limit: segments.len() + MAX_SEGMENTS,
        };
        if let Err(defect) = chain.follow_descriptors(ring, head, segments) {
            chain.defect = Some(defect);
        }
        chain
    }

    /// The header, if the chain has all of it.
    #[inline]
    pub fn header(&self) -> Option<[u8; HEADER_BYTES]> {
        (self.header_bytes == HEADER_BYTES).then_some(self.header)
    }

    /// Fails if the chain has no status byte that can be reached. After any lesser defect it goes
    /// on, so that the guest can be told of the error.
    #[inline]
    fn follow_descriptors(
        &mut self,
        ring: &Ring<'a>,
        head: u16,
        segments: &mut Segments<'a>,
    ) -> Result<(), &'static str> {
        let mut table = ring.descriptors;
        let mut next = head;
        let mut is_indirect = false;
        let mut has_seen_writable = false;

        // The one step more is for the descriptor that points to an indirect table.
        for _ in 0..=MAX_SEGMENTS {
            let descriptor =
                Descriptor::read(&table, next).ok_or("a descriptor lies outside its table")?;
            if descriptor.has_flag(VRING_DESC_F_INDIRECT) {
                if is_indirect {
                    return Err("an indirect table refers to another");
                }
                is_indirect = true;
                table = indirect_table(ring, &descriptor)?;
                next = 0;
                continue;
            }

            let is_writable = descriptor.has_flag(VRING_DESC_F_WRITE);
            if is_writable {
                has_seen_writable = true;
            } else if has_seen_writable {
                self.defect = Some("a readable buffer follows a writable one");
            }

            let is_last = !descriptor.has_flag(VRING_DESC_F_NEXT);
            let address = descriptor.address.get();
            let mut bytes = u64::from(descriptor.bytes.get());
            if is_last && is_writable && bytes > 0 {
                bytes -= 1;
                if let Some(status_address) = address.checked_add(bytes) {
                    self.status = contiguous(ring, status_address, 1);
                }
            }
            if let Err(defect) = self.add_buffer(ring, address, bytes, is_writable, segments) {
                self.defect = Some(defect);
            }

            if is_last {
                return match self.status {
                    Some(_) => Ok(()),
                    None => Err("it has no status byte"),
                };
            }
            next = descriptor.next.get();
        }
        Err("its descriptors form a loop, or are too many")
    }

    /// Adds a buffer to the header or to the data. It may run across regions of memory that touch,
    /// and then becomes several segments.
    #[inline]
    fn add_buffer(
        &mut self,
        ring: &Ring<'a>,
        mut address: u64,
        mut bytes: u64,
        is_writable: bool,
        segments: &mut Segments<'a>,
    ) -> Result<(), &'static str> {
        while bytes > 0 {
            let is_header = !is_writable && self.header_bytes < HEADER_BYTES;
            let wanted = if is_header {
                bytes.min((HEADER_BYTES - self.header_bytes) as u64)
            } else {
                bytes
            };
            let part = contiguous(ring, address, wanted).ok_or("a buffer lies outside memory")?;

            if is_header {
                self.add_to_header(part);
            } else {
                self.add_segment(part, is_writable, segments)?;
            }
            address = address.wrapping_add(part.len() as u64);
            bytes -= part.len() as u64;
        }
        Ok(())
    }

    /// `part` is no longer than what the header still lacks.
    #[inline]
    fn add_to_header(&mut self, part: VolatileSlice<'_>) {
        // A header nearly always comes in one piece, and then one load reads it.
        if let Ok(whole) = part.get_ref::<u128>(0) {
            self.header = whole.load().to_ne_bytes();
            self.header_bytes = HEADER_BYTES;
        } else {
            let copied = part.copy_to(&mut self.header[self.header_bytes..]);
            self.header_bytes += copied;
        }
    }

    #[inline]
    fn add_segment(
        &mut self,
        part: VolatileSlice<'a>,
        is_writable: bool,
        segments: &mut Segments<'a>,
    ) -> Result<(), &'static str> {
        if segments.len() >= self.segment_limit {
            return Err("it has too many segments");
        }
        segments.push(part);
        if is_writable {
            self.writable_bytes += part.len() as u64;
        } else {
            self.readable_bytes += part.len() as u64;
        }
        Ok(())
    }
}

#[inline]
fn indirect_table<'a>(
    ring: &Ring<'a>,
    descriptor: &Descriptor,
) -> Result<VolatileSlice<'a>, &'static str> {
    let address = GuestAddress(descriptor.address.get());
    let bytes = descriptor.bytes.get() as usize;
    GuestMemoryBackend::get_slice(ring.memory, address, bytes)
        .map_err(|_| "an indirect table lies outside memory")
}

/// As much of `bytes` from `address` as lies in one region of memory.
#[inline]
fn contiguous<'a>(ring: &Ring<'a>, address: u64, bytes: u64) -> Option<VolatileSlice<'a>> {
    let (region, offset) = ring.memory.to_region_addr(GuestAddress(address))?;
    let bytes = bytes.min(region.len() - offset.0);
    region.get_slice(offset, index(bytes)).ok()
}
