//! Import: makes a snapshot of one layer from an image or a folder.

mod detect;
mod raw;
mod tree;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use snapblk_cache::block::{BLOCK_BYTES, Block, SECTOR_BYTES, nonzero_runs};
use snapblk_cache::catalog::{Kind, Record};
use snapblk_cache::error::if_present;
use snapblk_cache::extents::Content;
use snapblk_cache::layer::{Fill, Layer};
use snapblk_cache::limits::{MAX_DISK_BYTES, check_disk_size};
use snapblk_cache::name::Name;
use snapblk_cache::{Code, Context, Result};

use crate::download::{self, Download, Object};
use crate::job::{Copied, Format};
use crate::process::Work;
use crate::verify;
use crate::vhs::{FOOTER_BYTES, Index, MAX_INDEX_BYTES};

const SPOOL_STEP_BYTES: u64 = 1 << 20;

/// With `stream`, reads that, and `source` only names it.
pub fn import(
    work: &mut Work<'_>,
    source: &Path,
    stream: Option<File>,
    name: &Name,
    size_bytes: Option<u64>,
    format: Option<Format>,
) -> Result<Copied> {
    work.catalog.check_free(name)?;
    let layer = Layer::create(work.catalog.root())?;
    work.litter.push(layer.id());
    let fill = || {
        let file = stream.map_or_else(|| if_present(File::open(source)), |stream| Ok(Some(stream)))?;
        let file = file.ok_or_else(|| Code::NotFound.error("there is no such file or folder"))?;
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return match format {
                None => tree::import(source, &layer, size_bytes, work.progress).map(|size| (layer, size)),
                Some(_) => Err(Code::Usage.error("it is a folder, and --format is for files")),
            };
        }
        let mut file = if kind.is_file() || kind.is_block_device() { file } else { spool(work, file)? };
        let length = file.seek(SeekFrom::End(0))?;
        match format.map_or_else(|| detect::format(&file, length), Ok)? {
            Format::Vhs => import_vhs(work, (&file, source), length, layer, size_bytes),
            Format::Raw => {
                let size = disk_size(length.next_multiple_of(SECTOR_BYTES), size_bytes)?;
                raw::import(&file, length, &layer, work.progress).map(|()| (layer, size))
            }
        }
    };
    let (layer, size_bytes) = fill().context(|| format!("cannot import {}", source.display()))?;
    if layer.digest_file()?.read().is_none() {
        work.progress.stage("hashing", 0);
        verify::hash(work.catalog.root(), layer.id(), crate::parallel::cpus(), work.progress)?;
    }
    work.progress.advance(0)?;
    let record = Record::new(Kind::Snapshot, size_bytes, None, vec![layer.id()]);
    let entry = work.catalog.edit(|edit| edit.add(name, &record))?;
    Ok(Copied { entry, data_bytes: layer.contents()?.extents.bytes(Content::Data) })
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

/// A VHS has its index at the end, and a VHD its signature, so a pipe is read to its end first.
fn spool(work: &Work<'_>, pipe: File) -> Result<File> {
    let (file, mut step, mut offset) = (tempfile::tempfile_in(work.catalog.root().run())?, Vec::new(), 0);
    work.progress.stage("reading", 0);
    while (&pipe).take(SPOOL_STEP_BYTES).read_to_end(&mut step)? > 0 {
        let length = step.len() as u64;
        if offset + length > MAX_DISK_BYTES {
            return Err(Code::Usage.error("it is longer than the largest disk, 8 TiB"));
        }
        step.resize(step.len().next_multiple_of(BLOCK_BYTES), 0);
        for run in nonzero_runs(Block(0), &step) {
            file.write_all_at(
                &step[run.start.0 as usize * BLOCK_BYTES..][..run.bytes()],
                offset + run.start.offset(),
            )?;
        }
        offset += length;
        step.clear();
        work.progress.advance(length)?;
    }
    file.set_len(offset)?;
    Ok(file)
}

fn import_vhs(
    work: &Work<'_>,
    (file, path): (&File, &Path),
    length: u64,
    layer: Layer,
    size_bytes: Option<u64>,
) -> Result<(Layer, u64)> {
    let mut footer = [0; FOOTER_BYTES];
    let read =
        length.checked_sub(FOOTER_BYTES as u64).map(|at| file.read_exact_at(&mut footer, at)).transpose()?;
    let place = Index::offset_in(&footer)..length;
    if read.is_none() || place.is_empty() || place.end - place.start > MAX_INDEX_BYTES as u64 {
        return Err(Code::Corrupt.error("it does not end as a VHS does; it may have been cut short"));
    }
    let object = Object::Local(file, path);
    let (index, _) = object.index(place)?;
    let size = disk_size(index.size_bytes, size_bytes)?;
    let fill = Fill::start(layer, &index.extents)?.map_err(|layer| layer.lost())?;
    let downloads = [Download { object, index, fill }];
    download::download(&downloads, work.progress)?;
    let [Download { fill, .. }] = downloads;
    work.progress.stage("syncing", 0);
    Ok((fill.finish()?, size))
}
