//! Imports a raw disk image or a VHS file as one layer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::limits::check_disk_size;
use snapblk_cache::{Code, Result};

use crate::free_space;
use crate::image::input::DiskImage;
use crate::image::{Format, raw};
use crate::transfer::download::{self, Download, Object};
use crate::transfer::work::Work;
use crate::vhs::Index;

/// Fills and seals `layer`, and returns the size of the disk.
pub fn import(
    work: &Work<'_>,
    disk: &DiskImage,
    path: &Path,
    layer: &Layer,
    wanted_bytes: Option<u64>,
) -> Result<u64> {
    match disk.format {
        Format::Raw => {
            let size_bytes = disk_size(disk.length.next_multiple_of(SECTOR_BYTES), wanted_bytes)?;
            raw::import(&disk.file, disk.length, layer, work.progress)?;
            Ok(size_bytes)
        }
        Format::Vhs => import_vhs(work, disk, path, layer, wanted_bytes),
    }
}

/// Fills the layer from a VHS file in the same way as a pull fills it from the store.
fn import_vhs(
    work: &Work<'_>,
    disk: &DiskImage,
    path: &Path,
    layer: &Layer,
    wanted_bytes: Option<u64>,
) -> Result<u64> {
    let object = Object::Local(&disk.file, path);
    let read_at = |footer: &mut [u8], offset| Ok(disk.file.read_exact_at(footer, offset)?);
    let (index, _hash) = object.index(Index::locate(disk.length, read_at)?)?;
    if !index.extents.references().is_empty() {
        return Err(Code::Corrupt.error(
            "it refers to other layers, which it lacks; make a whole .vhs with \"snapblk export\"",
        ));
    }
    let size_bytes = disk_size(index.size_bytes, wanted_bytes)?;
    let data_bytes = (index.frames.count() * index.frames.frame_bytes()) as u64;
    let root_folder = File::open(work.catalog.root().path())?;
    free_space::check_fits(data_bytes, free_space::available_bytes(&root_folder)?)?;

    let layer = Layer::open(work.catalog.root(), layer.id())?;
    let fill = download::begin(layer, &index)?.expect("a new layer is not sealed");
    let download = Download {
        object,
        index,
        fill,
    };
    download::download(std::slice::from_ref(&download), work.progress)?;

    work.progress.stage("syncing", 0);
    download.fill.seal()?;
    Ok(size_bytes)
}

/// The size of the disk that is made from an image of `image_bytes`.
fn disk_size(image_bytes: u64, wanted_bytes: Option<u64>) -> Result<u64> {
    let Some(wanted_bytes) = wanted_bytes else {
        check_disk_size(image_bytes)?;
        return Ok(image_bytes);
    };
    if wanted_bytes < image_bytes {
        return Err(Code::Usage.error(format!(
            "--size {wanted_bytes} would cut off an image of {image_bytes} bytes; \
             give at least that"
        )));
    }
    Ok(wanted_bytes)
}
