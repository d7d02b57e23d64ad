//! Replacing a layer that is damaged on this host.
//!
//! A copy with one bad block is worth more than none, so it goes only once a sound one has arrived beside it.

use snapblk_cache::catalog::Origin;
use snapblk_cache::layer::{Contents, Layer, State};
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Result};

use crate::transfer::collision;
use crate::transfer::download::{self, Download, Object};
use crate::transfer::work::Work;

/// What a layer has, complete or not, once any damage that shows without reading it has been repaired.
///
/// `offered` is an object of it that the catalog may not know of yet.
pub fn usable(
    work: &mut Work<'_>,
    layer: &Layer,
    offered: Option<Origin>,
) -> Result<Option<Contents>> {
    let damage = match layer.begun() {
        Err(error) if error.code == Code::Corrupt => error,
        other => return other,
    };
    let mut origins = Vec::from_iter(offered);
    origins.extend(Safety::preferring(&work.catalog, layer.id(), &work.store_url)?.origins);
    if origins.is_empty() {
        return Err(damage);
    }
    if layer.state() != State::Sealed {
        // A fill that never finished has nothing that did not come from a store.
        layer.discard()?;
        return Ok(None);
    }
    match from_any(work, layer, &origins) {
        Ok(()) => layer.begun(),
        Err(failure) => Err(Code::Corrupt.error(format!("{damage}, {}", stays(&failure)))),
    }
}

/// The end of a sentence about a damaged layer that could not be replaced.
pub fn stays(failure: &snapblk_cache::Error) -> String {
    format!("and stays as it is, since no store gives a sound copy ({failure})")
}

/// Replaces a layer with the first of these objects that arrives whole.
pub fn from_any(work: &mut Work<'_>, layer: &Layer, origins: &[Origin]) -> Result<()> {
    let mut failure = layer.lost();
    for origin in origins {
        match from(work, layer, origin) {
            Ok(()) => return memory_image::forget(&work.catalog, layer.id()),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn from(work: &mut Work<'_>, layer: &Layer, origin: &Origin) -> Result<()> {
    let store = &*work.stores.at(&origin.store)?;
    let index = download::index_of(store, &origin.object, None)?;
    if !collision::fits_digest(layer, &index)? {
        return Err(Code::Corrupt.error("the store has other contents under its ID"));
    }
    let beside = Layer::create(work.catalog.root())?;
    work.litter.push(beside.id());
    let fill = download::begin(beside, &index)?.expect("a new layer is not sealed");
    let downloads = [Download {
        object: Object::Stored(store, &origin.object.key),
        index,
        fill,
    }];
    download::download(&downloads, work.progress)?;
    let [Download { fill, .. }] = downloads;
    fill.seal()?;
    layer.replace_with(fill.layer())
}
