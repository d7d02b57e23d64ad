//! Drives the code that reads a store's objects and imports tars, for the fuzz targets in `tests/fuzz`.
//!
//! Bad input may cause any error. A panic is a bug, and so is accepting input that breaks a limit.

use std::fs::File;

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::{self, Block};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::{MAX_LAYERS, check_disk_size};

use crate::image::fuzzing::copy_to_image;
pub use crate::image::fuzzing::{Inode, InodeKind, Listing, Unpacked, free_bytes, read_files};
use crate::progress::Progress;
use crate::repository::manifest::Manifest;
use crate::store::Stores;
use crate::transfer::annotations::Annotations;
use crate::transfer::import::{self, Import};
use crate::transfer::work::Work;
use crate::vhs::{Decoder, Index};

/// How many frames of one input are decoded. More would only slow the fuzzer down.
const MAX_DECODED_FRAMES: usize = 8;

/// Reads a VHS from its footer to its first frames, and returns whether all of that was accepted.
pub fn vhs(object: &[u8]) -> bool {
    let Some(index) = read_index(object) else {
        return false;
    };
    let disk_end = Block::at_or_after(index.size_bytes);

    let mut decoder = Decoder::default();
    for frame in 0..index.frames.count().min(MAX_DECODED_FRAMES) {
        let extents = index.frames.blocks_of(frame);
        assert!(extents.iter().all(|extent| extent.end <= disk_end));

        let range = index.place_of(frame..frame + 1);
        let compressed = &object[block::index(range.start)..block::index(range.end)];
        let Ok(decoded) = decoder.decode(&index, frame, compressed) else {
            return false;
        };
        let expected_bytes: usize = extents.iter().map(|extent| extent.bytes()).sum();
        assert_eq!(decoded.len(), expected_bytes);
    }
    true
}

fn read_index(object: &[u8]) -> Option<Index> {
    let read_at = |footer: &mut [u8], offset| {
        footer.copy_from_slice(&object[block::index(offset)..]);
        Ok(())
    };
    let offset = Index::locate(object.len() as u64, read_at).ok()?.start;
    let bytes = object.get(block::index(offset)..)?;
    let (index, _hash) = Index::decode(bytes, offset).ok()?;
    Some(index)
}

/// Reads a manifest, and returns whether it was accepted.
pub fn manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::parse(bytes) else {
        return false;
    };

    let record = manifest.entry().record;
    assert!(record.layers.len() < MAX_LAYERS);
    assert!(check_disk_size(record.size_bytes).is_ok());

    assert!(stays_in_store(manifest.name.as_str()));
    assert!(manifest.layers().all(|layer| stays_in_store(&layer.key)));

    let written_again = serde_json::to_vec(&manifest).unwrap();
    assert_eq!(Manifest::parse(&written_again).unwrap(), manifest);
    true
}

/// Imports `source` into a root without a store, and copies the snapshot to `image`. Returns its layers.
pub fn import(root: &Root, source: &str, name: &str, image: &File) -> Result<Vec<LayerId>> {
    let request = Import {
        source: source.into(),
        name: name.parse()?,
        size_bytes: None,
        format: None,
        is_private: false,
        credentials: None,
        annotations: Annotations::default(),
    };
    let store_url = root.path().join("no-store").display().to_string();
    let stores = Stores::new(root.clone(), None);
    let progress = Progress::silent();
    let mut work = Work::new(Catalog::open(root)?, store_url, stores, &progress, None);

    let record = import::import(&mut work, &request)?.copied.entry.record;
    copy_to_image(root, &record.layers, record.size_bytes, image)?;
    Ok(record.layers)
}

/// Whether a name or a key, taken as a path, is sure to stay inside a directory store.
fn stays_in_store(path: &str) -> bool {
    path.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.'))
}
