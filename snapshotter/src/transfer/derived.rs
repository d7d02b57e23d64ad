//! Layers whose IDs are derived from their contents, so that hosts which make the same one have it only once.
//!
//! Anyone can put any blocks under any ID. So nothing here relies on an ID without deriving it again.

use snapblk_cache::Result;
use snapblk_cache::catalog::StoredLayer;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Digest, Layer};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::id::LayerId;

use super::download::Object;
use crate::repository::listing;
use crate::store::{Listed, Store, keys};
use crate::vhs::Index;

/// How many copies of one layer are looked at.
const MAX_COPIES: usize = 4;

/// The digest of a layer that is sealed on this host, if its ID derives from that and from its extents, and it is
/// not known to be damaged.
pub fn digest_of(root: &Root, id: LayerId) -> Result<Option<Digest>> {
    let Some(layer) = Layer::open_sealed(root, id)? else {
        return Ok(None);
    };
    if layer.is_known_damaged() {
        return Ok(None);
    }
    let (Some(digest), Ok(contents)) = (layer.digest_file()?.read(), layer.contents()) else {
        return Ok(None);
    };
    Ok((digest.derive_id(&contents.extents)? == id).then_some(digest))
}

/// The store's objects whose indexes derive to this ID, each with its digest.
pub fn find_in_store(store: &dyn Store, id: LayerId) -> Result<Vec<(StoredLayer, Digest)>> {
    let mut found = Vec::new();
    for copy in listing::first(store, &keys::copies(id), MAX_COPIES)? {
        // A copy that cannot be read is being collected, or is damaged. Either way it is of no use.
        if keys::is_layer(id, &copy.key)
            && let Ok(Some(described)) = describe(store, id, copy)
        {
            found.push(described);
        }
    }
    Ok(found)
}

fn describe(store: &dyn Store, id: LayerId, copy: Listed) -> Result<Option<(StoredLayer, Digest)>> {
    let read_at =
        |footer: &mut [u8], offset| store.read(&copy.key, offset..copy.bytes)?.fill(footer);
    let place = Index::locate(copy.bytes, read_at)?;
    let (index, hash) = Object::Stored(store, &copy.key).index(place.clone())?;
    let digest = index.digest();
    if digest.derive_id(&index.extents)? != id {
        return Ok(None);
    }
    let object = StoredLayer {
        id,
        key: copy.key,
        data_bytes: index.extents.bytes(Content::Data),
        index_offset: place.start,
        index_bytes: place.end - place.start,
        index_hash: hash.to_string(),
    };
    Ok(Some((object, digest)))
}
