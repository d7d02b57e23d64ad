//! Turns a descriptor chain into a block request, trusting nothing in it (virtio 1.2, section 5.2.6).
//!
//! Each field is read from the guest's memory once. Nothing is assumed about where the descriptors
//! end: the header is the first 16 readable bytes, and the status is the last writable one.

use std::ops::Range;

use arrayvec::ArrayVec;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::format::{u32_at, u64_at};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileMemory, VolatileSlice,
};

use super::MAX_QUEUE_SIZE;
use super::config::MAX_ZEROED_SECTORS;
use super::ring::{DESCRIPTOR_BYTES, Ring};
use crate::io::Buffer;

const HEADER_BYTES: usize = 16;
/// The most descriptors, and the most segments, in one request.
pub const MAX_SEGMENTS: usize = MAX_QUEUE_SIZE as usize;

/// The data segments of a batch of requests, one request's after another's.
pub type Segments<'a> = ArrayVec<VolatileSlice<'a>, { 2 * MAX_SEGMENTS }>;

/// What a request asks for. Offsets and lengths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read { offset: u64 },
    Write { offset: u64 },
    Flush,
    GetId,
    Discard { offset: u64, bytes: u64 },
    WriteZeroes { offset: u64, bytes: u64 },
    Unsupported,
    Malformed(&'static str),
}

#[derive(Debug)]
pub struct Request<'a> {
    pub head: u16,
    pub kind: Kind,
    /// Its data, as a range of the batch's segments.
    pub segments: Range<usize>,
    pub data_bytes: u64,
    /// One byte, unless the chain is too broken to have it.
    pub status: Option<VolatileSlice<'a>>,
}

struct Descriptor {
    address: u64,
    bytes: u32,
    flags: u32,
    next: u16,
}

impl Descriptor {
    #[inline]
    fn read(table: &VolatileSlice<'_>, number: u16) -> Result<Self, &'static str> {
        let entry = table.get_ref::<u128>(usize::from(number) * DESCRIPTOR_BYTES);
        let raw = entry
            .map_err(|_| "a descriptor lies outside its table")?
            .load()
            .to_ne_bytes();
        let (flags, next) = (
            u16::from_le_bytes([raw[12], raw[13]]),
            u16::from_le_bytes([raw[14], raw[15]]),
        );
        Ok(Self {
            address: u64_at(&raw, 0),
            bytes: u32_at(&raw, 8),
            flags: flags.into(),
            next,
        })
    }
}

/// What a walk along a chain has found.
struct Chain<'a> {
    header: [u8; HEADER_BYTES],
    header_bytes: usize,
    /// The data after the header that the device may read, and before the status that it may write.
    readable_bytes: u64,
    writable_bytes: u64,
    status: Option<VolatileSlice<'a>>,
    /// A fault that leaves the status byte to be found.
    fault: Option<&'static str>,
}

/// Reads the chain at `head`, and adds its data to `segments`, which has room for [`MAX_SEGMENTS`] more.
#[inline]
pub fn parse<'a>(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Request<'a> {
    let first = segments.len();
    let mut chain = Chain {
        header: [0; _],
        header_bytes: 0,
        readable_bytes: 0,
        writable_bytes: 0,
        status: None,
        fault: None,
    };
    let kind = match chain.walk(ring, head, segments).err().or(chain.fault) {
        Some(fault) => Kind::Malformed(fault),
        None => chain
            .decode(&segments[first..])
            .unwrap_or_else(Kind::Malformed),
    };
    let data_bytes = chain.readable_bytes + chain.writable_bytes;
    Request {
        head,
        kind,
        segments: first..segments.len(),
        data_bytes,
        status: chain.status,
    }
}

impl<'a> Chain<'a> {
    #[inline]
    fn walk(
        &mut self,
        ring: &Ring<'a>,
        head: u16,
        segments: &mut Segments<'a>,
    ) -> Result<(), &'static str> {
        let limit = segments.len() + MAX_SEGMENTS;
        let (mut table, mut next, mut indirect, mut writing) =
            (ring.descriptors, head, false, false);
        for _ in 0..=MAX_SEGMENTS {
            let descriptor = Descriptor::read(&table, next)?;
            if descriptor.flags & VRING_DESC_F_INDIRECT != 0 {
                if std::mem::replace(&mut indirect, true) {
                    return Err("an indirect table refers to another");
                }
                let found = GuestMemoryBackend::get_slice(
                    ring.memory,
                    GuestAddress(descriptor.address),
                    descriptor.bytes as usize,
                );
                (table, next) = (
                    found.map_err(|_| "an indirect table lies outside memory")?,
                    0,
                );
                continue;
            }
            let (writable, last) = (
                descriptor.flags & VRING_DESC_F_WRITE != 0,
                descriptor.flags & VRING_DESC_F_NEXT == 0,
            );
            if writing && !writable {
                self.fault = Some("a readable buffer follows a writable one");
            }
            writing |= writable;
            let mut bytes = u64::from(descriptor.bytes);
            if last && writable && bytes > 0 {
                bytes -= 1;
                self.status = descriptor
                    .address
                    .checked_add(bytes)
                    .and_then(|address| contiguous(ring, address, 1));
            }
            if let Err(fault) = self.add(ring, descriptor.address, bytes, writable, segments, limit)
            {
                self.fault = Some(fault);
            }
            if last {
                return self.status.map(drop).ok_or("it has no status byte");
            }
            next = descriptor.next;
        }
        Err("its descriptors form a loop, or are too many")
    }

    /// A buffer may run across regions that touch, and then becomes several segments.
    #[inline]
    fn add(
        &mut self,
        ring: &Ring<'a>,
        mut address: u64,
        mut bytes: u64,
        writable: bool,
        segments: &mut Segments<'a>,
        limit: usize,
    ) -> Result<(), &'static str> {
        while bytes > 0 {
            let is_header = !writable && self.header_bytes < HEADER_BYTES;
            let most = if is_header {
                bytes.min((HEADER_BYTES - self.header_bytes) as u64)
            } else {
                bytes
            };
            let part = contiguous(ring, address, most).ok_or("a buffer lies outside memory")?;
            if let (true, Ok(whole)) = (is_header, part.get_ref::<u128>(0)) {
                (self.header, self.header_bytes) = (whole.load().to_ne_bytes(), HEADER_BYTES);
            } else if is_header {
                self.header_bytes += part.copy_to(&mut self.header[self.header_bytes..]);
            } else if segments.len() < limit {
                segments.push(part);
                *(if writable {
                    &mut self.writable_bytes
                } else {
                    &mut self.readable_bytes
                }) += part.len() as u64;
            } else {
                return Err("it has too many segments");
            }
            (address, bytes) = (
                address.wrapping_add(part.len() as u64),
                bytes - part.len() as u64,
            );
        }
        Ok(())
    }

    #[inline]
    fn decode(&self, data: &[VolatileSlice<'_>]) -> Result<Kind, &'static str> {
        if self.header_bytes < HEADER_BYTES {
            return Err("its header is too short");
        }
        let (readable, writable) = (self.readable_bytes, self.writable_bytes);
        let offset = || {
            let is_sectors = (readable + writable).is_multiple_of(SECTOR_BYTES)
                && readable + writable < u32::MAX.into();
            is_sectors
                .then_some(())
                .ok_or("its length is not a number of sectors below 4 GiB")?;
            sector_offset(u64_at(&self.header, 8))
        };
        match u32_at(&self.header, 0) {
            VIRTIO_BLK_T_IN if readable == 0 => Ok(Kind::Read { offset: offset()? }),
            VIRTIO_BLK_T_OUT if writable == 0 => Ok(Kind::Write { offset: offset()? }),
            VIRTIO_BLK_T_GET_ID if readable == 0 => Ok(Kind::GetId),
            VIRTIO_BLK_T_FLUSH => Ok(Kind::Flush),
            kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) if writable == 0 => {
                decode_range(kind, data)
            }
            VIRTIO_BLK_T_IN
            | VIRTIO_BLK_T_OUT
            | VIRTIO_BLK_T_GET_ID
            | VIRTIO_BLK_T_DISCARD
            | VIRTIO_BLK_T_WRITE_ZEROES => Err("its data goes the wrong way"),
            _ => Ok(Kind::Unsupported),
        }
    }
}

fn decode_range(kind: u32, data: &[VolatileSlice<'_>]) -> Result<Kind, &'static str> {
    let (buffer, mut range) = (
        Buffer::new(data),
        [0; size_of::<virtio_blk_discard_write_zeroes>()],
    );
    if buffer.len() != range.len() {
        return Err("it must name exactly one range");
    }
    buffer.copy_to(range.as_mut_slice().into());
    let (offset, sectors, flags) = (
        sector_offset(u64_at(&range, 0))?,
        u32_at(&range, 8),
        u32_at(&range, 12),
    );
    let bytes = u64::from(sectors) * SECTOR_BYTES;
    match (kind, flags) {
        _ if sectors > MAX_ZEROED_SECTORS => Err("its range is longer than the device allows"),
        (VIRTIO_BLK_T_DISCARD, 0) => Ok(Kind::Discard { offset, bytes }),
        (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
            Ok(Kind::WriteZeroes { offset, bytes })
        }
        _ => Ok(Kind::Unsupported),
    }
}

#[inline]
fn sector_offset(sector: u64) -> Result<u64, &'static str> {
    sector
        .checked_mul(SECTOR_BYTES)
        .ok_or("its sector is beyond any disk")
}

/// As much of `bytes` from `address` as lies in one region.
#[inline]
fn contiguous<'a>(ring: &Ring<'a>, address: u64, bytes: u64) -> Option<VolatileSlice<'a>> {
    let (region, inside) = ring.memory.to_region_addr(GuestAddress(address))?;
    region
        .get_slice(
            inside,
            snapblk_cache::model::block::index(bytes.min(region.len() - inside.0)),
        )
        .ok()
}
