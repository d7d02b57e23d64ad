//! A kernel's modules, and its uncompressed form: Firecracker boots no other, and distributions ship no such.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use snapblk_cache::model::format::u32_at;
use snapblk_cache::{Code, Context, Result};

/// For `TREE/boot/vmlinuz-VERSION`, the folder of its modules in that tree.
pub fn modules_of(image: &Path) -> Option<PathBuf> {
    let (tree, version) = (
        image.parent()?.parent()?,
        image.file_name()?.to_str()?.split_once('-')?.1,
    );
    ["lib/modules", "usr/lib/modules"]
        .iter()
        .map(|folder| tree.join(folder).join(version))
        .find(|folder| folder.is_dir())
}

/// Makes `target` the uncompressed form of `image`. With `keep`, that is kept beside the image for next time.
pub fn place_uncompressed(image: &Path, target: &Path, busybox: &Path, keep: bool) -> Result<()> {
    let kept = image.with_file_name("uncompressed");
    if keep && kept.exists() {
        return Ok(symlink(kept, target)?);
    }
    let place = || {
        let bytes = fs::read(image)?;
        let Some(payload) = payload(&bytes) else {
            return Ok(symlink(image, target)?);
        };
        let kernel = decompress(payload, busybox)?;
        if !keep {
            return Ok(fs::write(target, kernel)?);
        }
        let mut file = tempfile::NamedTempFile::new_in(image.with_file_name(""))?;
        file.write_all(&kernel)?;
        file.as_file().sync_all()?;
        file.persist(&kept).map_err(|failed| failed.error)?;
        Result::Ok(symlink(&kept, target)?)
    };
    place().context(|| format!("cannot unpack the kernel {}", image.display()))
}

/// The compressed kernel in an x86 bzImage, by the fields of the boot protocol, without the length that ends it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let header = image
        .get(..0x250)
        .filter(|header| header[0x202..].starts_with(b"HdrS"))?;
    let start = (usize::from(header[0x1f1]) + 1) * 512 + u32_at(header, 0x248) as usize;
    let payload = image.get(start..)?.get(..u32_at(header, 0x24c) as usize)?;
    // In gzip that length is part of the stream.
    if payload.starts_with(b"\x1f\x8b") {
        Some(payload)
    } else {
        payload.get(..payload.len().checked_sub(4)?)
    }
}

fn decompress(payload: &[u8], busybox: &Path) -> Result<Vec<u8>> {
    let applet = |name| {
        let mut input = tempfile::tempfile()?;
        input.write_all(payload)?;
        input.rewind()?;
        let output = Command::new(busybox)
            .arg(name)
            .stdin::<File>(input)
            .stderr(Stdio::null())
            .output()?;
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(Code::Failed.error(format!("busybox {name} failed")))
        }
    };
    match payload {
        [0x02, 0x21, ..] => {
            let mut kernel = Vec::new();
            lz4_flex::frame::FrameDecoder::new(payload).read_to_end(&mut kernel)?;
            Ok(kernel)
        }
        [0x28, 0xb5, ..] => Ok(zstd::decode_all(payload)?),
        [0xfd, b'7', ..] => applet("xzcat"),
        [0x1f, 0x8b, ..] => applet("zcat"),
        _ => Err(Code::Usage.error(
            "it is not compressed with lz4, zstd, xz or gzip; pass an uncompressed vmlinux",
        )),
    }
}
