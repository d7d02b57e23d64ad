//! Imports a disk image, a folder, a tar or a container image as a snapshot of one layer.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use snapblk_cache::catalog::{Image, Kind, Record};
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::limits::check_disk_size;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use super::annotations::Annotations;
use super::copied::Copied;
use crate::image::input::{DiskImage, Input, InputReader};
use crate::image::{Format, ext4, raw};
use crate::parallel;
use crate::transfer::download::{self, Download, Object};
use crate::transfer::verify;
use crate::transfer::work::Work;
use crate::vhs::{FOOTER_BYTES, Index, MAX_INDEX_BYTES};

/// A layer that is sealed, and that no record names yet.
struct Imported {
    layer: Layer,
    size_bytes: u64,
    image: Option<Image>,
}

/// Imports `source` as the snapshot `name`. If there is a `stream`, that is read instead, and
/// `source` only names it.
pub fn import(
    work: &mut Work<'_>,
    source: &Path,
    stream: Option<File>,
    name: &Name,
    size_bytes: Option<u64>,
    format: Option<Format>,
    annotations: &Annotations,
) -> Result<Copied> {
    work.catalog.check_free(name)?;
    let imported = build_layer(work, source, stream, size_bytes, format)
        .context(|| format!("cannot import {}", source.display()))?;

    let layers = vec![imported.layer.id()];
    let mut record = Record::new(Kind::Snapshot, imported.size_bytes, None, layers);
    record.details.image = imported.image;
    annotations.apply(&mut record);
    let entry = work.catalog.edit(|edit| edit.add(name, &record))?;

    let data_bytes = imported.layer.contents()?.extents.bytes(Content::Data);
    Ok(Copied { entry, data_bytes })
}

/// Makes a sealed and hashed layer from the source.
fn build_layer(
    work: &mut Work<'_>,
    source: &Path,
    stream: Option<File>,
    wanted_bytes: Option<u64>,
    format: Option<Format>,
) -> Result<Imported> {
    // The source is read before the layer is made. So however long a pipe or a registry stalls,
    // there is nothing in the root that a kill could leave behind.
    let reader = InputReader {
        source,
        format,
        root: work.catalog.root(),
        progress: work.progress,
    };
    let input = reader.read(stream)?;

    let layer = Layer::create(work.catalog.root())?;
    work.layers_to_sweep.push(layer.id());
    let imported = match input {
        Input::Files { tree, image } => {
            let size_bytes = ext4::write(tree, &layer, wanted_bytes, work.progress)?;
            Imported {
                layer,
                size_bytes,
                image,
            }
        }
        Input::Disk(disk) => match disk.format {
            Format::Raw => import_raw(work, &disk, layer, wanted_bytes)?,
            Format::Vhs => import_vhs(work, &disk, source, layer, wanted_bytes)?,
        },
    };

    ensure_hashed(work, &imported.layer)?;
    // This is the last moment at which an interruption keeps the snapshot from being made.
    work.progress.check_not_interrupted()?;
    Ok(imported)
}

fn import_raw(
    work: &Work<'_>,
    disk: &DiskImage,
    layer: Layer,
    wanted_bytes: Option<u64>,
) -> Result<Imported> {
    let size_bytes = disk_size(disk.length.next_multiple_of(SECTOR_BYTES), wanted_bytes)?;
    raw::import(&disk.file, disk.length, &layer, work.progress)?;
    Ok(Imported {
        layer,
        size_bytes,
        image: None,
    })
}

/// Fills the layer from a VHS file in the same way as a pull fills it from the store.
fn import_vhs(
    work: &Work<'_>,
    disk: &DiskImage,
    path: &Path,
    layer: Layer,
    wanted_bytes: Option<u64>,
) -> Result<Imported> {
    let object = Object::Local(&disk.file, path);
    let (index, _hash) = object.index(locate_index(disk)?)?;
    if !index.extents.references().is_empty() {
        return Err(Code::Corrupt.error(
            "it refers to other layers, which it lacks; make a whole .vhs with \"snapblk export\"",
        ));
    }
    let size_bytes = disk_size(index.size_bytes, wanted_bytes)?;

    let fill = download::begin(layer, &index)?.expect("a new layer is not sealed");
    let download = Download {
        object,
        index,
        fill,
    };
    download::download(std::slice::from_ref(&download), work.progress)?;

    work.progress.stage("syncing", 0);
    download.fill.seal()?;
    Ok(Imported {
        layer: Layer::open(work.catalog.root(), download.fill.layer().id())?,
        size_bytes,
        image: None,
    })
}

/// Where the index lies in a VHS file, according to its footer.
fn locate_index(disk: &DiskImage) -> Result<Range<u64>> {
    let not_a_vhs =
        || Code::Corrupt.error("it does not end as a VHS does; it may have been cut short");

    let Some(footer_offset) = disk.length.checked_sub(FOOTER_BYTES as u64) else {
        return Err(not_a_vhs());
    };
    let mut footer = [0; FOOTER_BYTES];
    disk.file.read_exact_at(&mut footer, footer_offset)?;

    let start = Index::offset_in(&footer);
    if start >= disk.length || disk.length - start > MAX_INDEX_BYTES as u64 {
        return Err(not_a_vhs());
    }
    Ok(start..disk.length)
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

/// Hashes the layer, unless it has its digest already, as one from a VHS does.
fn ensure_hashed(work: &Work<'_>, layer: &Layer) -> Result<()> {
    if layer.digest_file()?.read().is_some() {
        return Ok(());
    }
    work.progress.stage("hashing", 0);
    let root = work.catalog.root();
    verify::hash(root, layer.id(), parallel::cpus(), work.progress)?;
    Ok(())
}
