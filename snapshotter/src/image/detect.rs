//! Tells what a file holds, and refuses those that would import without complaint and then never boot.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};

use super::archive::{self, RECORD_BYTES};
use super::stream::{self, Slice};
use crate::image::Format;
use crate::vhs;

const CONVERT: &str = "convert it with \"qemu-img convert -O raw FILE FILE.raw\"";
const UNPACK: &str = "unpack it, and import the folder or the image inside";

/// Where a signature lies, the signature, what it means, and the remedy.
const FOREIGN: &[(usize, &[u8], &str, &str)] = &[
    (0, b"QFI\xfb", "a qcow2 image", CONVERT),
    (0, b"QED\0", "a QED image", CONVERT),
    (0, b"KDMV", "a VMDK image", CONVERT),
    (0, b"COWD", "a VMDK image", CONVERT),
    (0, b"# Disk DescriptorFile", "a VMDK descriptor", CONVERT),
    (0, b"vhdxfile", "a VHDX image", CONVERT),
    (0, b"conectix", "a VHD image", CONVERT),
    (64, b"\x7f\x10\xda\xbe", "a VDI image", CONVERT),
    (0, b"WithoutFreeSpace", "a Parallels image", CONVERT),
    (0, b"WithouFreSpacExt", "a Parallels image", CONVERT),
    (
        0,
        b"\x3a\xff\x26\xed",
        "an Android sparse image",
        "convert it with simg2img",
    ),
    (
        0,
        b"\x1f\x8b\x08",
        "compressed with gzip",
        "use \"gzip -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        0,
        b"\xfd7zXZ\0",
        "compressed with xz",
        "use \"xz -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        0,
        b"\x28\xb5\x2f\xfd",
        "compressed with zstd",
        "use \"zstd -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        0,
        b"\x50\x2a\x4d\x18",
        "compressed with zstd",
        "use \"zstd -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        4,
        b"1AY&SY",
        "compressed with bzip2",
        "use \"bzip2 -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        0,
        b"\x04\x22\x4d\x18",
        "compressed with lz4",
        "use \"lz4 -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (
        0,
        b"\x02\x21\x4c\x18",
        "compressed with lz4",
        "use \"lz4 -dc FILE | snapblk import - SNAPSHOT\"",
    ),
    (0, b"PK\x03\x04", "a zip archive", UNPACK),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive", UNPACK),
];

/// What a file holds.
#[derive(Clone, Copy)]
pub enum Holds {
    Disk(Format),
    Tar,
    CompressedTar,
}

/// What is in a file of `length` bytes, or what to do about one that cannot be imported as it is.
pub fn contents(file: &File, length: u64) -> Result<Holds> {
    let sector = length.min(512);
    let (mut first, mut last) = (vec![0; index(sector)], vec![0; index(sector)]);
    file.read_exact_at(&mut first, 0)?;
    file.read_exact_at(&mut last, length - sector)?;
    if archive::is_tar(&first) {
        return Ok(Holds::Tar);
    }
    if !vhs::is_vhs(&first) && unpacks_to_tar(file, length) {
        return Ok(Holds::CompressedTar);
    }
    let is_at_start = |(at, signature, ..): &&(usize, &[u8], _, _)| {
        first
            .get(*at..)
            .is_some_and(|rest| rest.starts_with(signature))
    };
    let (what, remedy) = match FOREIGN.iter().find(is_at_start) {
        Some(&(_, _, what, remedy)) => (what, remedy),
        None if vhs::is_vhs(&first) => return Ok(Holds::Disk(Format::Vhs)),
        None if last.starts_with(b"conectix") => (
            "a VHD image",
            "convert it with \"qemu-img convert -f vpc -O raw FILE FILE.raw\"",
        ),
        None => return Ok(Holds::Disk(Format::Raw)),
    };
    Err(Code::Usage.error(format!(
        "it is {what}, not a raw image; {remedy}, or pass --format raw to take it byte for byte"
    )))
}

fn unpacks_to_tar(file: &File, length: u64) -> bool {
    let mut first = [0; RECORD_BYTES];
    let unpacked = stream::decompressed(Slice(file, 0..length));
    unpacked.is_ok_and(|mut unpacked| unpacked.read_exact(&mut first).is_ok())
        && archive::is_tar(&first)
}
