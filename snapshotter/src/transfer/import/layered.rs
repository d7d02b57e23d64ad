//! Builds the stack of an image that shares its layers.

use snapblk_cache::catalog::Image;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{self, Extent};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::model::shared_layers::SharedLayers;
use snapblk_cache::{Code, Result};

use super::builder::Builder;
use super::layers::NewLayer;
use super::listing::Listing;
use super::steps::{self, Step};
use crate::image::container::{ContainerImage, FetchedLayer};
use crate::image::entry_log::EntryLog;
use crate::image::ext4::{self, Filesystem, Geometry, Identity, Walk};
use crate::image::input::Files;
use crate::image::spool::Spooler;
use crate::image::tree::Tree;
use crate::transfer::work::Work;

/// A stack whose layers are sealed, hashed and locked, and that no record has yet.
#[derive(Default)]
pub struct Built {
    pub size_bytes: u64,
    pub layers: Vec<LayerId>,
    pub shared_layers: SharedLayers,
    /// The layers that neither this host nor the store had.
    pub new_layers: Vec<LayerId>,
    pub listings: Vec<Listing>,
    pub image: Option<Image>,
}

/// Fails with a usage error if the standard layout does not fit in `wanted_bytes`.
pub fn build(
    work: &mut Work<'_>,
    files: &mut Files,
    spooler: &Spooler,
    wanted_bytes: Option<u64>,
) -> Result<Built> {
    let room = Geometry::standard(wanted_bytes.unwrap_or(MAX_DISK_BYTES)).ok_or_else(ext4::full)?;
    match files {
        Files::Tree(tree) => {
            let mut builder = Builder::new(Filesystem::new(room, seed_from_names(tree)));
            ext4::add_lost_and_found(tree)?;
            builder.build(work, tree, None, Vec::new())?;
            finish(work, builder, tree, wanted_bytes)
        }
        Files::Container(container) => {
            let (builder, mut tree) = build_steps(work, container, spooler, room)?;
            let built = finish(work, builder, &mut tree, wanted_bytes)?;
            Ok(Built {
                image: Some(container.image.clone()),
                ..built
            })
        }
    }
}

/// Whoever changes a name in order to make hashes collide changes the seed too.
fn seed_from_names(tree: &Tree) -> [u32; 4] {
    let mut hasher = blake3::Hasher::new();
    for node in Walk::of(tree).nodes() {
        hasher.update(node.name).update(b"/");
    }
    Identity::derived(hasher.finalize().as_bytes()).hash_seed
}

fn build_steps(
    work: &mut Work<'_>,
    container: &ContainerImage,
    spooler: &Spooler,
    room: Geometry,
) -> Result<(Builder, Tree)> {
    let steps = steps::divide(&container.layer_digests());
    let (mut builder, mut tree) = repeat_done_steps(work, &steps, room)?;

    let new_steps = &steps[builder.listings.len()..];
    let Some(first) = new_steps.first() else {
        return Ok((builder, tree));
    };
    let fetched = container.fetch_from(first.image_layers.start, spooler, work.progress)?;
    let mut fetched = fetched.into_iter();
    for step in new_steps {
        let tars = apply(
            work,
            &mut tree,
            fetched.by_ref().take(step.image_layers.len()),
        )?;
        builder.build(work, &tree, Some(step.key), tars)?;
    }
    Ok((builder, tree))
}

/// Starts a filesystem with the steps that earlier imports have done. If their listings are wrong, it has none.
fn repeat_done_steps(
    work: &mut Work<'_>,
    steps: &[Step],
    room: Geometry,
) -> Result<(Builder, Tree)> {
    let hash_seed = Identity::derived(&steps[0].key.to_bytes()).hash_seed;
    let empty = || {
        (
            Builder::new(Filesystem::new(room, hash_seed)),
            Tree::default(),
        )
    };

    let (mut builder, mut tree) = empty();
    for step in steps {
        let Some(listing) = steps::find_done(work, step)? else {
            break;
        };
        match builder.repeat(work, &mut tree, listing) {
            Ok(()) => {}
            Err(error) if matches!(error.code, Code::Corrupt | Code::Unsupported) => {
                tracing::warn!("fetching all of the image, since {error}");
                return Ok(empty());
            }
            Err(error) => return Err(error),
        }
    }
    Ok((builder, tree))
}

/// Adds some image layers to `tree`, and returns their entries unless those are too many.
fn apply(
    work: &Work<'_>,
    tree: &mut Tree,
    layers: impl Iterator<Item = FetchedLayer>,
) -> Result<Vec<EntryLog>> {
    work.progress.stage("applying layers", 0);
    let mut logs = Vec::new();
    for layer in layers {
        let mut log = EntryLog::default();
        layer.apply(tree, work.progress, |path, item| log.push(path, item))?;
        logs.push(log);
    }
    if !logs.iter().all(EntryLog::is_complete) {
        logs.clear();
    }
    Ok(logs)
}

/// Puts the references below the steps, and the tables on top.
fn finish(
    work: &mut Work<'_>,
    mut builder: Builder,
    tree: &mut Tree,
    wanted_bytes: Option<u64>,
) -> Result<Built> {
    ext4::add_lost_and_found(tree)?;
    let size_bytes = wanted_bytes.unwrap_or_else(|| builder.filesystem.default_size(tree));
    let min_inodes = Walk::of(tree).demand().min_inodes();
    let geometry =
        Geometry::standard(size_bytes).filter(|geometry| geometry.inodes() >= min_inodes);
    let geometry = geometry.ok_or_else(ext4::full)?;

    let mut layers = Vec::new();
    let mut donors = None;
    if !builder.references.is_empty() {
        layers = builder.donors();
        donors = Some(layers.len());
        let references = Extents::of_references(builder.references.drain(..));
        let layer = NewLayer::begin(work)?;
        layers.push(builder.install(work, layer, &references)?);
    }
    layers.extend(builder.step_layers());

    let tables = write_tables(work, &mut builder, tree, geometry, &layers)?;
    layers.push(tables);
    Ok(Built {
        size_bytes,
        shared_layers: SharedLayers::of_image(layers.len(), donors),
        layers,
        new_layers: builder.new_layers,
        listings: builder.listings,
        image: None,
    })
}

/// Makes the top layer. It also hides what the layers `below` have of deleted files, which no guest may read.
fn write_tables(
    work: &mut Work<'_>,
    builder: &mut Builder,
    tree: &Tree,
    geometry: Geometry,
    below: &[LayerId],
) -> Result<LayerId> {
    let last_step = builder.listings.last().expect("every image has a step");
    let uuid = Identity::derived(
        &[
            &last_step.key.to_bytes()[..],
            &geometry.blocks.to_le_bytes(),
        ]
        .concat(),
    )
    .uuid;

    let layer = NewLayer::begin(work)?;
    let filesystem = &mut builder.filesystem;
    filesystem.begin_layer(layer.data.try_clone()?);
    filesystem.update(tree, |contents, file| file.copy(contents, work.progress))?;
    let in_use = filesystem.finish(geometry, uuid)?;
    let mut written = filesystem.end_layer()?;
    written.sort_unstable_by_key(|extent: &Extent| extent.start);

    let shown = Stack::open(work.catalog.root(), below)?.extents(true);
    let stale = block::subtract(shown.of(Content::Data), &in_use);
    let stale = block::subtract(stale, &written);
    builder.install(work, layer, &Extents::of_unsorted(&written, &stale))
}
