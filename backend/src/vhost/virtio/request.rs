//! Decodes a descriptor chain as a block request (virtio 1.2, section 5.2.6).

use std::ops::Range;

use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::sys::sigbus::{Fault, guarded};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use vm_memory::VolatileSlice;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::chain::{Chain, Segments};
use super::limits::MAX_ZEROED_SECTORS;
use super::ring::Ring;
use crate::io::Buffer;

/// The start of every request.
#[derive(FromBytes)]
#[repr(C)]
struct Header {
    request_type: U32,
    _reserved: U32,
    sector: U64,
}

/// The data of a discard or a write-zeroes.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SectorRange {
    sector: U64,
    sectors: U32,
    flags: U32,
}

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

/// A request, as it was when it was read from the guest's memory.
#[derive(Debug)]
pub struct Request<'a> {
    /// The first descriptor of its chain, which also names it.
    pub head: u16,
    pub kind: Kind,
    /// Its data, as a range of the batch's segments.
    pub segments: Range<usize>,
    pub data_bytes: u64,
    /// The byte that takes its status, unless the chain is too broken to have one.
    pub status: Option<VolatileSlice<'a>>,
}

impl<'a> Request<'a> {
    /// Reads the chain at `head`, and adds its data to `segments`, which must have room for
    /// [`MAX_SEGMENTS`](super::limits::MAX_SEGMENTS) more.
    #[inline]
    pub fn parse(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Self {
        match guarded(|| Self::parse_unguarded(ring, head, segments)) {
            Ok(request) => request,
            Err(Fault) => Self::unbacked(ring, head),
        }
    }

    #[inline]
    fn parse_unguarded(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Self {
        let first_segment = segments.len();
        let chain = Chain::walk(ring, head, segments);
        let kind = decode(&chain, &segments[first_segment..]).unwrap_or_else(Kind::Malformed);
        Self {
            head,
            kind,
            segments: first_segment..segments.len(),
            data_bytes: chain.readable_bytes + chain.writable_bytes,
            status: chain.status,
        }
    }

    /// A request of which the header or a table of descriptors is not backed by memory.
    #[cold]
    fn unbacked(ring: &Ring<'a>, head: u16) -> Self {
        // The status byte may still be there, so the chain is walked again and the fault ignored.
        // A descriptor that is read from a failed page is all zeroes, and so names no byte that
        // could be written by mistake.
        let mut status = None;
        let mut scratch = Segments::new();
        let _ = guarded(|| {
            status = Chain::walk(ring, head, &mut scratch).status;
        });
        Self {
            head,
            kind: Kind::Malformed("part of it is not backed by memory"),
            segments: 0..0,
            data_bytes: 0,
            status,
        }
    }

    /// Whether `next` starts where this request ends, and both are reads or both are writes.
    ///
    /// Firecracker's guests send one segment in each request, so a large transfer arrives as many
    /// such neighbours.
    #[inline]
    pub fn is_followed_by(&self, next: &Self) -> bool {
        match (self.kind, next.kind) {
            (Kind::Read { offset }, Kind::Read { offset: next })
            | (Kind::Write { offset }, Kind::Write { offset: next }) => {
                offset.checked_add(self.data_bytes) == Some(next)
            }
            _ => false,
        }
    }
}

/// Says what a chain asks for, or why it is malformed.
#[inline]
fn decode(chain: &Chain<'_>, data: &[VolatileSlice<'_>]) -> Result<Kind, &'static str> {
    if let Some(defect) = chain.defect {
        return Err(defect);
    }
    let header = chain.header().ok_or("its header is too short")?;
    let header: Header = transmute!(header);

    let request_type = header.request_type.get();
    match request_type {
        VIRTIO_BLK_T_IN => {
            check_no_data(chain.readable_bytes)?;
            let offset = transfer_offset(&header, chain.writable_bytes)?;
            Ok(Kind::Read { offset })
        }
        VIRTIO_BLK_T_OUT => {
            check_no_data(chain.writable_bytes)?;
            let offset = transfer_offset(&header, chain.readable_bytes)?;
            Ok(Kind::Write { offset })
        }
        VIRTIO_BLK_T_GET_ID => {
            check_no_data(chain.readable_bytes)?;
            Ok(Kind::GetId)
        }
        VIRTIO_BLK_T_FLUSH => Ok(Kind::Flush),
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
            check_no_data(chain.writable_bytes)?;
            decode_range(request_type, data)
        }
        _ => Ok(Kind::Unsupported),
    }
}

/// Fails if a request has data in the direction in which its type has none.
#[inline]
fn check_no_data(bytes: u64) -> Result<(), &'static str> {
    if bytes > 0 {
        return Err("its data goes the wrong way");
    }
    Ok(())
}

/// Checks the length of a read or a write, and returns where it starts.
#[inline]
fn transfer_offset(header: &Header, bytes: u64) -> Result<u64, &'static str> {
    if !bytes.is_multiple_of(SECTOR_BYTES) || bytes >= u64::from(u32::MAX) {
        return Err("its length is not a number of sectors below 4 GiB");
    }
    sector_offset(header.sector.get())
}

/// Decodes a discard or a write-zeroes.
fn decode_range(request_type: u32, data: &[VolatileSlice<'_>]) -> Result<Kind, &'static str> {
    let buffer = Buffer::new(data);
    if buffer.len() != size_of::<SectorRange>() {
        return Err("it must name exactly one range");
    }
    let mut range = SectorRange::new_zeroed();
    buffer.copy_to(range.as_mut_bytes().into());

    let offset = sector_offset(range.sector.get())?;
    if range.sectors.get() > MAX_ZEROED_SECTORS {
        return Err("its range is longer than the device allows");
    }
    let bytes = u64::from(range.sectors.get()) * SECTOR_BYTES;

    match (request_type, range.flags.get()) {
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
