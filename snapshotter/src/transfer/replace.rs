//! Replaces a layer that is damaged on this host with a copy from a store.
//!
//! A layer with one bad block is worth more than none, so it goes only once a sound copy has arrived beside it.

use snapblk_cache::catalog::Origin;
use snapblk_cache::layer::{Contents, Layer, State};
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Error, Result};

use super::collision;
use super::download::{self, Download, Object};
use super::identity;
use super::work::Work;

/// Opens what a layer has, complete or not, and first repairs any damage that shows without reading its blocks.
///
/// Returns `None` if it has nothing. `new_origin` is a copy of it that the catalog may not know of yet.
pub fn open_repaired(
    work: &mut Work<'_>,
    layer: &Layer,
    new_origin: Option<Origin>,
) -> Result<Option<Contents>> {
    let damage = match layer.contents_if_begun() {
        Ok(contents) => return Ok(contents),
        Err(error) if error.code == Code::Corrupt => error,
        Err(error) => return Err(error),
    };

    let mut origins = Vec::from_iter(new_origin);
    origins.extend(Safety::preferring(&work.catalog, layer.id(), &work.store_url)?.origins);
    if origins.is_empty() {
        return Err(damage);
    }

    if layer.state() != State::Sealed {
        // All that an unfinished fill has came from a store, so nothing is lost with it.
        layer.discard()?;
        return Ok(None);
    }
    if let Err(failure) = from_any_origin(work, layer, &origins) {
        return Err(not_replaced(&damage, &failure));
    }
    layer.contents_if_begun()
}

/// The error for a layer that has this `damage`, and that could not be replaced because of `failure`.
pub fn not_replaced(damage: &Error, failure: &Error) -> Error {
    Code::Corrupt.error(format!(
        "{damage}, and stays as it is, since no store gives a sound copy ({failure})"
    ))
}

/// Replaces a layer with the first of these copies that arrives whole.
pub fn from_any_origin(work: &mut Work<'_>, layer: &Layer, origins: &[Origin]) -> Result<()> {
    let mut last_failure = layer.missing_error();
    for origin in origins {
        match from_origin(work, layer, origin) {
            // A plain copy of a VM's memory that was made from the layer may have its damage.
            Ok(()) => return memory_image::forget(&work.catalog, layer.id()),
            Err(error) => last_failure = error,
        }
    }
    Err(last_failure)
}

fn from_origin(work: &mut Work<'_>, layer: &Layer, origin: &Origin) -> Result<()> {
    let store = &*work.stores.at(&origin.store)?;
    let index = download::index_of(store, &origin.object, None)
        .map_err(|error| identity::explain(&work.catalog, store, error))?;
    if collision::has_other_digest(layer, &index)? {
        return Err(Code::Corrupt.error("the store has other contents under its ID"));
    }

    let replacement = Layer::create(work.catalog.root())?;
    work.layers_to_sweep.push(replacement.id());
    let fill = download::begin(replacement, &index)?.expect("a new layer is not sealed");
    let download = Download {
        object: Object::Stored(store, &origin.object.key),
        index,
        fill,
    };
    download::download(std::slice::from_ref(&download), work.progress)?;

    download.fill.seal()?;
    layer.replace_with(download.fill.layer())
}
