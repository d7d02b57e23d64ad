//! Finds a kernel's modules, and decompresses its image.
//!
//! Firecracker boots only an uncompressed kernel, and distributions ship only compressed ones.

use std::fs;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_cache::{Code, Context, Result};
use tempfile::NamedTempFile;
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

const SECTOR_BYTES: usize = 512;
const BZIMAGE_MAGIC: [u8; 4] = *b"HdrS";
const ZBOOT_MAGIC: [u8; 8] = *b"MZ\0\0zimg";

/// The first bytes of each format that a kernel may be compressed in.
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const LZ4_MAGIC: &[u8] = b"\x02\x21";
const XZ_MAGIC: &[u8] = b"\xfd7";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5";
const COMPRESSION_MAGICS: [&[u8]; 4] = [GZIP_MAGIC, LZ4_MAGIC, XZ_MAGIC, ZSTD_MAGIC];

/// The start of an x86 bzImage, with the fields of Linux's boot protocol that we need.
#[derive(FromBytes)]
#[repr(C)]
struct BzImageHeader {
    _before_setup_sectors: [u8; 0x1f1],
    /// How many sectors of setup code follow the boot sector.
    setup_sectors: u8,
    _before_magic: [u8; 0x202 - 0x1f2],
    magic: [u8; 4],
    _before_payload: [u8; 0x248 - 0x206],
    /// Where the compressed kernel starts, counted from the end of the setup code.
    payload_offset: U32,
    payload_bytes: U32,
}

/// The start of an EFI program that unpacks a kernel, which Linux calls zboot and builds for arm64.
#[derive(FromBytes)]
#[repr(C)]
struct ZbootHeader {
    magic: [u8; 8],
    /// Where the compressed kernel starts, counted from the start of the file.
    payload_offset: U32,
    payload_bytes: U32,
}

/// For an image at `TREE/boot/vmlinuz-VERSION`, the folder of its modules in that tree.
pub fn modules_of(image: &Path) -> Option<PathBuf> {
    let tree = image.parent()?.parent()?;
    let (_, version) = image.file_name()?.to_str()?.split_once('-')?;
    ["lib/modules", "usr/lib/modules"]
        .iter()
        .map(|folder| tree.join(folder).join(version))
        .find(|folder| folder.is_dir())
}

/// Makes `target` the uncompressed form of `image`.
///
/// With `may_cache`, that form is kept beside the image for the next boot.
pub fn place_uncompressed(
    image: &Path,
    target: &Path,
    busybox: &Path,
    may_cache: bool,
) -> Result<()> {
    let cached = image.with_file_name("uncompressed");
    if may_cache && cached.exists() {
        return Ok(symlink(cached, target)?);
    }
    let cache_at = may_cache.then_some(cached.as_path());
    unpack(image, target, busybox, cache_at)
        .context(|| format!("cannot unpack the kernel {}", image.display()))
}

fn unpack(image: &Path, target: &Path, busybox: &Path, cache_at: Option<&Path>) -> Result<()> {
    let bytes = fs::read(image)?;
    let Some(payload) = compressed_payload(&bytes) else {
        // Firecracker may be able to boot it as it is.
        return Ok(symlink(image, target)?);
    };
    let kernel = decompress(payload, busybox)?;

    let Some(cached) = cache_at else {
        return Ok(fs::write(target, kernel)?);
    };
    // The file gets its name only when it is whole and durable.
    let folder = cached.with_file_name("");
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&kernel)?;
    file.as_file().sync_all()?;
    file.persist(cached).map_err(|failure| failure.error)?;
    Ok(symlink(cached, target)?)
}

/// The compressed kernel within an image, or `None` if this is no compressed image that we know.
fn compressed_payload(image: &[u8]) -> Option<&[u8]> {
    // An arm64 kernel cannot unpack itself, so the whole file may be compressed, as in `Image.gz`.
    if COMPRESSION_MAGICS
        .iter()
        .any(|magic| image.starts_with(magic))
    {
        return Some(image);
    }
    zboot_payload(image).or_else(|| bzimage_payload(image))
}

fn zboot_payload(image: &[u8]) -> Option<&[u8]> {
    let (header, _) = ZbootHeader::read_from_prefix(image).ok()?;
    if header.magic != ZBOOT_MAGIC {
        return None;
    }
    image
        .get(header.payload_offset.get() as usize..)?
        .get(..header.payload_bytes.get() as usize)
}

fn bzimage_payload(image: &[u8]) -> Option<&[u8]> {
    let (header, _) = BzImageHeader::read_from_prefix(image).ok()?;
    if header.magic != BZIMAGE_MAGIC {
        return None;
    }
    let setup_bytes = (1 + usize::from(header.setup_sectors)) * SECTOR_BYTES;
    let start = setup_bytes + header.payload_offset.get() as usize;
    let payload = image
        .get(start..)?
        .get(..header.payload_bytes.get() as usize)?;

    // The payload ends with the kernel's uncompressed length. Only gzip has that in its own format.
    if payload.starts_with(GZIP_MAGIC) {
        return Some(payload);
    }
    let (stream, _length) = payload.split_last_chunk::<4>()?;
    Some(stream)
}

fn decompress(payload: &[u8], busybox: &Path) -> Result<Vec<u8>> {
    if payload.starts_with(LZ4_MAGIC) {
        let mut kernel = Vec::new();
        lz4_flex::frame::FrameDecoder::new(payload).read_to_end(&mut kernel)?;
        Ok(kernel)
    } else if payload.starts_with(ZSTD_MAGIC) {
        Ok(zstd::decode_all(payload)?)
    } else if payload.starts_with(XZ_MAGIC) {
        run_applet(busybox, "xzcat", payload)
    } else if payload.starts_with(GZIP_MAGIC) {
        run_applet(busybox, "zcat", payload)
    } else {
        Err(Code::Usage
            .error("it is not compressed with lz4, zstd, xz or gzip; pass an uncompressed vmlinux"))
    }
}

/// Runs one of busybox's commands on `input`, and returns its output.
fn run_applet(busybox: &Path, applet: &str, input: &[u8]) -> Result<Vec<u8>> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input)?;
    stdin.rewind()?;

    let output = Command::new(busybox)
        .arg(applet)
        .stdin(stdin)
        .stderr(Stdio::null())
        .output()?;
    if !output.status.success() {
        return Err(Code::Failed.error(format!("busybox {applet} failed")));
    }
    Ok(output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An image with two sectors of setup code, laid out by the boot protocol's own offsets.
    fn bzimage(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * 512 + 7];
        image[0x1f1] = 2;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x248] = 7;
        image[0x24c] = payload.len().try_into().unwrap();
        [&image, payload, b"trailer"].concat()
    }

    #[test]
    fn a_payload_loses_its_length_unless_it_is_gzip() {
        let xz = bzimage(b"\xfd7data1234");
        assert_eq!(compressed_payload(&xz).unwrap(), b"\xfd7data");
        let gzip = bzimage(b"\x1f\x8bdata1234");
        assert_eq!(compressed_payload(&gzip).unwrap(), b"\x1f\x8bdata1234");
    }

    /// An EFI program that unpacks this payload, laid out by the offsets of Linux's header.
    fn zboot(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 200];
        image[..8].copy_from_slice(b"MZ\0\0zimg");
        image[8] = 200;
        image[12] = payload.len().try_into().unwrap();
        [&image, payload, b"trailer"].concat()
    }

    #[test]
    fn each_form_of_an_arm64_kernel_is_unpacked() {
        let folder = tempfile::tempdir().unwrap();
        // It has the magic number of an EFI program too.
        let kernel = [&b"MZ"[..], &[7; 54], b"ARM\x64", &[1; 4096]].concat();
        // Like busybox, `env` runs the command that it is given.
        let tools = Path::new("env");
        let gzip = run_applet(tools, "gzip", &kernel).unwrap();
        let zstd = zstd::encode_all(&kernel[..], 0).unwrap();

        let images = [zboot(&gzip), zboot(&zstd), gzip, zstd, kernel.clone()];
        for (number, bytes) in images.iter().enumerate() {
            let image = folder.path().join(number.to_string());
            let target = image.with_extension("placed");
            fs::write(&image, bytes).unwrap();
            place_uncompressed(&image, &target, tools, false).unwrap();
            assert!(fs::read(target).unwrap() == kernel, "image {number}");
        }
    }

    #[test]
    fn a_short_or_foreign_image_has_no_payload() {
        assert_eq!(compressed_payload(&bzimage(b"\xfd7data1234")[..1545]), None);
        assert_eq!(compressed_payload(&[0; 4096]), None);
        assert_eq!(compressed_payload(b"\x7fELF"), None);
    }
}
