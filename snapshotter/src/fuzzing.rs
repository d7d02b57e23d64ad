//! Drives the code that reads a store's objects and imports tars, for the fuzz targets in `tests/fuzz`.
//!
//! Bad input may earn any error. A panic is a bug, and so is accepting what breaks a limit.

use snapblk_cache::model::block::{Block, index};
use snapblk_cache::model::limits::{MAX_LAYERS, check_disk_size};

pub use crate::image::fuzzing::{Inode, InodeKind, Listing, Unpacked};
use crate::repository::manifest::Manifest;
use crate::vhs::{Decoder, Index};

/// Reads a VHS from its footer to its first frames, and says whether all of that was accepted.
pub fn vhs(object: &[u8]) -> bool {
    let Some(offset) = object.last_chunk().map(Index::offset_in) else {
        return false;
    };
    let Some(Ok((found, _))) = object
        .get(index(offset)..)
        .map(|bytes| Index::decode(bytes, offset))
    else {
        return false;
    };
    let mut decoder = Decoder::default();
    (0..found.frames.count().min(8)).all(|frame| {
        let (blocks, place) = (
            found.frames.blocks_of(frame),
            found.place_of(frame..frame + 1),
        );
        assert!(
            blocks
                .iter()
                .all(|extent| extent.end <= Block::at_or_after(found.size_bytes))
        );
        let decoded = decoder.decode(&found, frame, &object[index(place.start)..index(place.end)]);
        let expected: usize = blocks.iter().map(|extent| extent.bytes()).sum();
        decoded
            .inspect(|bytes| assert_eq!(bytes.len(), expected))
            .is_ok()
    })
}

/// Reads a manifest, and says whether it was accepted.
pub fn manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::parse(bytes) else {
        return false;
    };
    let record = manifest.entry().record;
    assert!(record.layers.len() < MAX_LAYERS && check_disk_size(record.size_bytes).is_ok());
    let names = manifest
        .layers()
        .map(|layer| layer.key.as_str())
        .chain([manifest.name.as_str()]);
    assert!(
        names
            .flat_map(|name| name.split('/'))
            .all(|part| !part.is_empty() && !part.starts_with('.'))
    );
    assert_eq!(
        Manifest::parse(&serde_json::to_vec(&manifest).unwrap()).unwrap(),
        manifest
    );
    true
}
