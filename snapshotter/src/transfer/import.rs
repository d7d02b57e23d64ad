//! Import: makes a snapshot of one layer from a disk image, a folder, a tar or a container image.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use snapblk_cache::catalog::{Image, Kind, Record};
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::limits::check_disk_size;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::image::archive::{self, Proof};
use crate::image::container::{Source, Unpacker, saved};
use crate::image::detect::{self, Holds};
use crate::image::stream::{self, Counted, Slice};
use crate::image::tree::Tree;
use crate::image::{Format, ext4, folder, raw};
use crate::jobs::{Annotations, Copied};
use crate::transfer::download::{self, Download, Object};
use crate::transfer::verify;
use crate::transfer::work::Work;
use crate::vhs::{FOOTER_BYTES, Index, MAX_INDEX_BYTES};

/// A layer that is sealed and hashed, and that no record names yet.
struct Imported {
    layer: Layer,
    size_bytes: u64,
    image: Option<Image>,
}

/// A source, read as far as it can be without a layer to put it in.
enum Input {
    Folder,
    Disk(File, u64, Format),
    Tree(Tree, Option<Image>),
}

/// With `stream`, reads that, and `source` only names it.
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
    let Imported {
        layer,
        size_bytes,
        image,
    } = build(work, source, stream, size_bytes, format)
        .context(|| format!("cannot import {}", source.display()))?;
    let mut record = Record::new(Kind::Snapshot, size_bytes, None, vec![layer.id()]);
    record.details.image = image;
    annotations.apply(&mut record);
    let entry = work.catalog.edit(|edit| edit.add(name, &record))?;
    Ok(Copied {
        entry,
        data_bytes: layer.contents()?.extents.bytes(Content::Data),
    })
}

fn build(
    work: &mut Work<'_>,
    source: &Path,
    stream: Option<File>,
    wanted_bytes: Option<u64>,
    format: Option<Format>,
) -> Result<Imported> {
    // Until the layer is made, nothing in the root has a name, however long a pipe or a registry stalls.
    let input = read(work, source, stream, format)?;
    let layer = Layer::create(work.catalog.root())?;
    work.litter.push(layer.id());
    let (size_bytes, layer, image) = match input {
        Input::Folder => (
            folder::import(source, &layer, wanted_bytes, work.progress)?,
            layer,
            None,
        ),
        Input::Tree(tree, image) => (
            ext4::write(tree, &layer, wanted_bytes, work.progress)?,
            layer,
            image,
        ),
        Input::Disk(file, length, Format::Raw) => {
            let size = disk_size(length.next_multiple_of(SECTOR_BYTES), wanted_bytes)?;
            raw::import(&file, length, &layer, work.progress)?;
            (size, layer, None)
        }
        Input::Disk(file, length, Format::Vhs) => {
            let (layer, size) = import_vhs(work, (&file, source), length, layer, wanted_bytes)?;
            (size, layer, None)
        }
    };
    if layer.digest_file()?.read().is_none() {
        work.progress.stage("hashing", 0);
        verify::hash(
            work.catalog.root(),
            layer.id(),
            crate::parallel::cpus(),
            work.progress,
        )?;
    }
    work.progress.advance(0)?;
    Ok(Imported {
        layer,
        size_bytes,
        image,
    })
}

fn read(
    work: &Work<'_>,
    source: &Path,
    stream: Option<File>,
    format: Option<Format>,
) -> Result<Input> {
    let unpacker = Unpacker {
        source: &source.to_string_lossy(),
        root: work.catalog.root(),
        progress: work.progress,
    };
    let not_a_file =
        |what| Err(Code::Usage.error(format!("it is {what}, and --format is for files")));
    let (tree, image) = match Source::parse(source) {
        Some(_) if format.is_some() => return not_a_file("a container image"),
        Some(Source::Registry(reference)) => unpacker.registry(reference)?,
        Some(Source::Layout(folder, tag)) => unpacker.layout(folder, tag)?,
        Some(Source::Saved(path, tag)) => match read_file(work, open(path)?, None) {
            Ok(Input::Tree(tar, _)) => unpacker.saved(&tar, tag)?,
            Err(error) if error.code != Code::Usage => return Err(error),
            _ => return Err(Code::Usage.error("it is not a tar; make one with \"docker save\"")),
        },
        None => match read_file(work, stream.map_or_else(|| open(source), Ok)?, format)? {
            Input::Folder if format.is_some() => return not_a_file("a folder"),
            Input::Tree(tar, _) if saved::is_saved(&tar) => unpacker.saved(&tar, None)?,
            Input::Tree(tar, _)
                if ["oci-layout", "index.json"]
                    .iter()
                    .all(|name| tar.file(name).is_some()) =>
            {
                return Err(Code::Usage
                    .error("it is an OCI archive; unpack it with tar, and import oci:DIR"));
            }
            input => return Ok(input),
        },
    };
    Ok(Input::Tree(tree, Some(image)))
}

fn open(path: &Path) -> Result<File> {
    if_present(File::open(path))?
        .ok_or_else(|| Code::NotFound.error("there is no such file or folder"))
}

fn read_file(work: &Work<'_>, mut file: File, format: Option<Format>) -> Result<Input> {
    let (root, progress, kind) = (
        work.catalog.root(),
        work.progress,
        file.metadata()?.file_type(),
    );
    if kind.is_dir() {
        return Ok(Input::Folder);
    }
    if !kind.is_file() && !kind.is_block_device() {
        // A VHS has its index at the end, and a VHD its signature, so a pipe is read to its end first.
        progress.stage("reading", 0);
        file = stream::spool(root, Counted(file, progress), progress)?;
    }
    let length = file.seek(SeekFrom::End(0))?;
    let tar = match format.map_or_else(
        || detect::contents(&file, length),
        |format| Ok(Holds::Disk(format)),
    )? {
        Holds::Disk(format) => return Ok(Input::Disk(file, length, format)),
        Holds::Tar => file,
        Holds::CompressedTar => {
            progress.stage("decompressing", length);
            stream::spool(
                root,
                stream::decompressed(Counted(Slice(&file, 0..length), progress))?,
                progress,
            )?
        }
    };
    progress.stage("reading the tar", 0);
    let mut tree = Tree::default();
    archive::apply(&mut tree, tar, Proof::EndMarker, progress)?;
    Ok(Input::Tree(tree, None))
}

fn disk_size(image_bytes: u64, wanted: Option<u64>) -> Result<u64> {
    match wanted {
        Some(wanted) if wanted < image_bytes => Err(Code::Usage.error(format!(
            "--size {wanted} would cut off an image of {image_bytes} bytes; give at least that"
        ))),
        Some(wanted) => Ok(wanted),
        None => check_disk_size(image_bytes).map(|()| image_bytes),
    }
}

fn import_vhs(
    work: &Work<'_>,
    (file, path): (&File, &Path),
    length: u64,
    layer: Layer,
    size_bytes: Option<u64>,
) -> Result<(Layer, u64)> {
    let mut footer = [0; FOOTER_BYTES];
    let read = length
        .checked_sub(FOOTER_BYTES as u64)
        .map(|at| file.read_exact_at(&mut footer, at))
        .transpose()?;
    let place = Index::offset_in(&footer)..length;
    if read.is_none() || place.is_empty() || place.end - place.start > MAX_INDEX_BYTES as u64 {
        return Err(
            Code::Corrupt.error("it does not end as a VHS does; it may have been cut short")
        );
    }
    let object = Object::Local(file, path);
    let (index, _) = object.index(place)?;
    let size = disk_size(index.size_bytes, size_bytes)?;
    let fill = download::begin(layer, &index)?.map_err(|layer| layer.lost())?;
    let downloads = [Download {
        object,
        index,
        fill,
    }];
    download::download(&downloads, work.progress)?;
    let [Download { fill, .. }] = downloads;
    work.progress.stage("syncing", 0);
    fill.seal()?;
    Ok((Layer::open(work.catalog.root(), fill.layer().id())?, size))
}
