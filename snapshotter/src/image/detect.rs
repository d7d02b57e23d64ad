//! Tells what a file holds, and refuses a format that would import as a raw image and never boot.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use snapblk_cache::model::block::{SECTOR_BYTES, index};
use snapblk_cache::{Code, Error, Result};

use super::archive::{self, RECORD_BYTES};
use super::decompress::decompress;
use super::format::Format;
use super::stream::FileRange;
use crate::vhs;

/// What a file holds.
#[derive(Clone, Copy)]
pub enum Detected {
    Disk(Format),
    Tar,
    CompressedTar,
}

/// Looks into a file of `length` bytes. If it cannot be imported as it is, the error says what to do.
pub fn detect(file: &File, length: u64) -> Result<Detected> {
    let sample_bytes = length.min(SECTOR_BYTES);
    let mut head = vec![0; index(sample_bytes)];
    let mut tail = vec![0; index(sample_bytes)];
    file.read_exact_at(&mut head, 0)?;
    file.read_exact_at(&mut tail, length - sample_bytes)?;

    if archive::is_tar(&head) {
        return Ok(Detected::Tar);
    }
    // A VHS is a valid zstd stream, and its first blocks may well be those of a tar.
    let is_vhs = vhs::is_vhs(&head);
    if !is_vhs && decompresses_to_tar(file, length) {
        return Ok(Detected::CompressedTar);
    }
    if let Some(signature) = SIGNATURES.iter().find(|signature| signature.is_in(&head)) {
        return Err(signature.format.refusal());
    }
    if is_vhs {
        return Ok(Detected::Disk(Format::Vhs));
    }
    if tail.starts_with(VHD_MAGIC) {
        return Err(Foreign::FixedVhd.refusal());
    }
    Ok(Detected::Disk(Format::Raw))
}

fn decompresses_to_tar(file: &File, length: u64) -> bool {
    let Ok(mut decompressed) = decompress(FileRange::new(file, 0..length)) else {
        return false;
    };
    let mut head = [0; RECORD_BYTES];
    decompressed.read_exact(&mut head).is_ok() && archive::is_tar(&head)
}

/// A format that has to be converted before it can be imported.
#[derive(Clone, Copy)]
enum Foreign {
    /// Something that `qemu-img` recognizes by itself.
    Image(&'static str),
    /// A VHD that has its signature only at the end, where `qemu-img` does not look.
    FixedVhd,
    AndroidSparse,
    /// Compressed with this program, and not a tar that we can read.
    Compressed(&'static str),
    Archive(&'static str),
}

impl Foreign {
    fn refusal(self) -> Error {
        let what = match self {
            Self::Image(what) | Self::Archive(what) => what.into(),
            Self::FixedVhd => "a VHD image".into(),
            Self::AndroidSparse => "an Android sparse image".into(),
            Self::Compressed(program) => format!("compressed with {program}"),
        };
        let remedy = match self {
            Self::Image(_) => "convert it with \"qemu-img convert -O raw FILE FILE.raw\"",
            Self::FixedVhd => "convert it with \"qemu-img convert -f vpc -O raw FILE FILE.raw\"",
            Self::AndroidSparse => "convert it with simg2img",
            Self::Compressed(program) => {
                &format!("use \"{program} -dc FILE | snapblk import - SNAPSHOT\"")
            }
            Self::Archive(_) => "unpack it, and import the folder or the image inside",
        };
        Code::Usage.error(format!(
            "it is {what}, not a raw image; {remedy}, or pass --format raw to take it byte for byte"
        ))
    }
}

/// The bytes by which a foreign format is known.
struct Signature {
    offset: usize,
    magic: &'static [u8],
    format: Foreign,
}

impl Signature {
    const fn at(offset: usize, magic: &'static [u8], format: Foreign) -> Self {
        Self {
            offset,
            magic,
            format,
        }
    }

    fn is_in(&self, head: &[u8]) -> bool {
        head.get(self.offset..self.offset + self.magic.len()) == Some(self.magic)
    }
}

const VHD_MAGIC: &[u8] = b"conectix";

const SIGNATURES: &[Signature] = {
    use Foreign::{AndroidSparse, Archive, Compressed, Image};
    &[
        Signature::at(0, b"QFI\xfb", Image("a qcow2 image")),
        Signature::at(0, b"QED\0", Image("a QED image")),
        Signature::at(0, b"KDMV", Image("a VMDK image")),
        Signature::at(0, b"COWD", Image("a VMDK image")),
        Signature::at(0, b"# Disk DescriptorFile", Image("a VMDK descriptor")),
        Signature::at(0, b"vhdxfile", Image("a VHDX image")),
        Signature::at(0, VHD_MAGIC, Image("a VHD image")),
        Signature::at(64, b"\x7f\x10\xda\xbe", Image("a VDI image")),
        Signature::at(0, b"WithoutFreeSpace", Image("a Parallels image")),
        Signature::at(0, b"WithouFreSpacExt", Image("a Parallels image")),
        Signature::at(0, b"\x3a\xff\x26\xed", AndroidSparse),
        Signature::at(0, b"\x1f\x8b\x08", Compressed("gzip")),
        Signature::at(0, b"\xfd7zXZ\0", Compressed("xz")),
        Signature::at(0, b"\x28\xb5\x2f\xfd", Compressed("zstd")),
        Signature::at(0, b"\x50\x2a\x4d\x18", Compressed("zstd")),
        Signature::at(4, b"1AY&SY", Compressed("bzip2")),
        Signature::at(0, b"\x04\x22\x4d\x18", Compressed("lz4")),
        Signature::at(0, b"\x02\x21\x4c\x18", Compressed("lz4")),
        Signature::at(0, b"PK\x03\x04", Archive("a zip archive")),
        Signature::at(0, b"7z\xbc\xaf\x27\x1c", Archive("a 7z archive")),
    ]
};
