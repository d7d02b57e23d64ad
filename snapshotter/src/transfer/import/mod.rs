//! Imports a disk image, a folder, a tar or a container image as a snapshot.
//!
//! A disk image becomes one layer. Files become a filesystem in several layers, which other images share:
//!
//! ```text
//! tables       superblocks, bitmaps and the journal, and zeroes over whatever has been deleted
//! step …       the files and the changed inodes and folders of one image layer
//! references   the files that another layer has already
//! donor …      layers of other images that have such files
//! ```
//!
//! | module | its job |
//! | --- | --- |
//! | `disk` | Imports a raw image or a VHS. |
//! | `layered` | Puts the stack together. |
//! | `builder` | Builds a step, or repeats one from its listing. |
//! | `steps` | Finds the steps that this host or the store has already. |
//! | `donors` | Chooses donors, and compares files with theirs. |
//! | `listing` | What a step has read, and where it has put each file. |
//! | `layers` | Makes, names and locks the layers. |

mod builder;
mod disk;
mod donors;
mod layered;
mod layers;
mod listing;
mod steps;

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Kind, Record};
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use self::layered::Built;
use super::annotations::Annotations;
use super::copied::Copied;
use super::work::Work;
use crate::image::container::RegistryCredentials;
use crate::image::input::{Files, Input, InputReader};
use crate::image::spool::Spooler;
use crate::image::{Format, ext4};

/// Makes a snapshot from a disk image, a folder, a tar or a container image.
#[derive(Debug, Serialize, Deserialize)]
pub struct Import {
    /// A path, or the name of an image.
    pub source: OsString,
    /// The new snapshot.
    pub name: Name,
    /// The size of the disk, if the user chose one.
    pub size_bytes: Option<u64>,
    /// The source's format, if the user named it.
    pub format: Option<Format>,
    /// Whether the snapshot must have nothing in common with any other import, earlier or later.
    #[serde(default)]
    pub is_private: bool,
    /// The credentials for the source's registry, if this job's user could not find them.
    #[serde(default)]
    pub credentials: Option<RegistryCredentials>,
    /// The snapshot's labels and lifetime.
    #[serde(rename = "marks")]
    pub annotations: Annotations,
}

/// The result of an import.
#[derive(Debug, Serialize, Deserialize)]
pub struct Imported {
    /// The snapshot, and the length of its data.
    #[serde(flatten)]
    pub copied: Copied,
    /// How much of that data lies in layers that this host or the store had already.
    pub shared_bytes: u64,
}

/// If the job has a stream, that is read, and the request's source only names it.
pub fn import(work: &mut Work<'_>, request: &Import) -> Result<Imported> {
    work.catalog.check_free(&request.name)?;
    let source = Path::new(&request.source);
    let built =
        build(work, source, request).context(|| format!("cannot import {}", source.display()))?;

    let stack = Stack::open(work.catalog.root(), &built.layers)?;
    let mut record = Record::new(Kind::Snapshot, built.size_bytes, None, built.layers);
    record.shared_layers = built.shared_layers;
    record.details.image = built.image;
    request.annotations.apply(&mut record);

    // This is the last moment at which an interruption keeps the snapshot from being made.
    work.progress.check_not_interrupted()?;
    let entry = work.catalog.edit(|edit| {
        for listing in &built.listings {
            edit.add_import_step(listing.key, listing.layer, &listing.largest_files())?;
        }
        edit.add(&request.name, &record)
    })?;
    Ok(Imported {
        copied: Copied {
            entry,
            data_bytes: stack.data_bytes(),
        },
        shared_bytes: stack.data_bytes_from(|id| !built.new_layers.contains(&id)),
    })
}

fn build(work: &mut Work<'_>, source: &Path, request: &Import) -> Result<Built> {
    // A pipe is read before any layer is made. So however long it stalls, there is nothing of it in the
    // root that a kill could leave behind.
    let stream = work.stream.take();
    let spooler = Spooler::new(work.catalog.root(), request.size_bytes)?;
    let reader = InputReader {
        source,
        format: request.format,
        credentials: request.credentials.as_ref(),
        root: work.catalog.root(),
        spooler: &spooler,
        progress: work.progress,
    };
    match reader.read(stream)? {
        Input::Disk(image) => build_one_layer(work, |work, layer| {
            disk::import(work, &image, source, layer, request.size_bytes)
        }),
        Input::Files(files) => build_files(work, files, &spooler, request),
    }
}

fn build_files(
    work: &mut Work<'_>,
    mut files: Files,
    spooler: &Spooler,
    request: &Import,
) -> Result<Built> {
    if !request.is_private {
        match layered::build(work, &mut files, spooler, request.size_bytes) {
            // One layer has no deleted files, and its tables can be fitted to a small disk.
            Err(error) if error.code == Code::Usage && !spooler.is_over_limit() => {
                tracing::info!("importing without sharing, since {error}")
            }
            result => return result,
        }
    }

    let (tree, image) = match files {
        Files::Tree(tree) => (tree, None),
        Files::Container(container) => {
            // The layers that were fetched above are gone, and no longer count.
            let spooler = Spooler::new(work.catalog.root(), request.size_bytes)?;
            let tree = container.unpack(&spooler, work.progress)?;
            (tree, Some(container.image))
        }
    };
    let built = build_one_layer(work, |work, layer| {
        ext4::write_flat(tree, layer, request.size_bytes, work.progress)
    })?;
    Ok(Built { image, ..built })
}

/// `fill` must seal the layer, and return the size of the disk.
fn build_one_layer(
    work: &mut Work<'_>,
    fill: impl FnOnce(&Work<'_>, &Layer) -> Result<u64>,
) -> Result<Built> {
    let layer = layers::create(work)?;
    let size_bytes = fill(work, &layer)?;
    layers::hash(work, &layer)?;
    let ids = vec![layer.id()];
    work.locked_layers.push(layer);
    Ok(Built {
        size_bytes,
        layers: ids.clone(),
        new_layers: ids,
        ..Built::default()
    })
}
