//! Finds the filesystem on a disk, and names it if it is not ext4.

use std::cmp::Reverse;
use std::ops::Range;

use snapblk_cache::{Code, Error, Result};

use crate::image::device::Device;
use crate::image::ext4::reader::Reader;
use crate::image::partitions;

/// What else a disk may hold, and the offset and the bytes by which it is known.
const SIGNATURES: [(&str, u64, &[u8]); 12] = [
    ("XFS", 0, b"XFSB"),
    ("SquashFS", 0, b"hsqs"),
    ("LUKS", 0, b"LUKS\xba\xbe"),
    ("NTFS", 3, b"NTFS    "),
    ("exFAT", 3, b"EXFAT   "),
    ("FAT", 54, b"FAT1"),
    ("FAT", 82, b"FAT32"),
    ("LVM", 512, b"LABELONE"),
    ("EROFS", 1024, b"\xe2\xe1\xf5\xe0"),
    ("F2FS", 1024, b"\x10\x20\xf5\xf2"),
    ("ISO 9660", 0x8001, b"CD001"),
    ("Btrfs", 0x1_0040, b"_BHRfS_M"),
];

/// The bytes of the filesystem that fills the disk, or else of the largest partition that has one.
pub fn locate(device: &mut dyn Device, size_bytes: u64) -> Result<Range<u64>> {
    let mut partitions = partitions::read(device, size_bytes)?;
    partitions.retain(|partition| !partition.is_extended);
    partitions.sort_by_key(|partition| Reverse(partition.bytes.end - partition.bytes.start));

    let mut places = Vec::from_iter(partitions.into_iter().map(|partition| partition.bytes));
    places.push(0..size_bytes);
    for place in places {
        if Reader::is_present(device, &place)? {
            return Ok(place);
        }
        for (name, offset, signature) in SIGNATURES {
            let start = place.start + offset;
            let fits = start + signature.len() as u64 <= place.end;
            if fits && device.read(start, signature.len())? == signature {
                return Err(refusal(name));
            }
        }
    }
    Err(refusal("no filesystem that snapblk knows"))
}

fn refusal(found: &str) -> Error {
    Code::Unsupported.error(format!(
        "the disk holds {found}, and only ext2, ext3 and ext4 can be read; use \"snapblk mount\" or a VM instead"
    ))
}
