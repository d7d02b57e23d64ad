//! Writes a tree as a filesystem in one layer, which has nothing in common with any other.

use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::{Code, Result};

use super::filesystem::{Filesystem, add_lost_and_found};
use super::geometry::Geometry;
use super::identity::Identity;
use super::walk::Walk;
use crate::image::tree::Tree;
use crate::progress::Progress;

/// Writes the filesystem into `layer`, seals the layer, and returns the size of the disk.
pub fn write_flat(
    mut tree: Tree,
    layer: &Layer,
    size_bytes: Option<u64>,
    progress: &Progress,
) -> Result<u64> {
    add_lost_and_found(&mut tree)?;
    let demand = Walk::of(&tree).demand();
    let size_bytes = size_bytes.unwrap_or(demand.default_size());
    let Some(geometry) = Geometry::fitted(size_bytes, demand.inodes(size_bytes)) else {
        return Err(demand.does_not_fit(size_bytes));
    };

    let data = layer.create_data(Block::at_or_after(size_bytes))?;
    let identity = Identity::random();
    let mut filesystem = Filesystem::new(geometry, identity.hash_seed);
    filesystem.begin_layer(data.try_clone()?);
    progress.stage("building ext4", demand.bytes);
    let mut build = || {
        filesystem.update(&tree, |contents, file| file.copy(contents, progress))?;
        filesystem.finish(geometry, identity.uuid)?;
        filesystem.end_layer()
    };
    let written = match build() {
        Err(error) if error.code == Code::Usage => return Err(demand.does_not_fit(size_bytes)),
        result => result?,
    };

    // Closing the spooled archives before the sync spares the host from writing them back.
    drop(tree);
    progress.stage("syncing", 0);
    layer.seal_new(&data, &Extents::of_unsorted(&written, &[]))?;
    Ok(size_bytes)
}
