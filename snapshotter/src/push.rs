//! Push: uploads the layers that the store lacks, then publishes a generation.

use snapblk_cache::catalog::{Entry, Origin, Record, StoredLayer};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::Layer;
use snapblk_cache::limits::MAX_GENERATION;
use snapblk_cache::name::Name;
use snapblk_cache::stack::Stack;
use snapblk_cache::{Code, Context, Result};

use crate::job::Pushed;
use crate::manifest::{self, Manifest};
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::store::{self, Store, keys};
use crate::{pull, verify, vhs};

/// With `new_name`, makes the next generation of that. Without, makes the first of the snapshot's own name.
pub fn push(work: &mut Work<'_>, snapshot: &Entry, new_name: Option<Name>) -> Result<Pushed> {
    let store = &*store::open_current(work)?;
    let (record, may_follow) = (&snapshot.record, new_name.is_some());
    let name = new_name.unwrap_or_else(|| snapshot.name.clone());
    let mut last = manifest::newest(store, &name)?;
    let check_may_follow = |last: &Manifest| {
        let remedy = format!("make the next generation with \"snapblk push {snapshot} --as {name}\"");
        let is_allowed = may_follow || last.id == record.id;
        is_allowed
            .then_some(())
            .ok_or_else(|| last.entry().taken(&remedy))
            .context(|| format!("in {}", store.address().url))
    };
    let earlier = match &last {
        Some(last) if last.id == record.id => Some(last.clone()),
        Some(_) if !may_follow => earlier_generation(work, store, &name, snapshot)?,
        _ => None,
    };
    if earlier.is_none() {
        last.iter().try_for_each(check_may_follow)?;
    }
    let (layers, uploaded) = store_layers(work, store, record, earlier.as_ref())?;
    // If an object of the earlier generation is gone, a new generation names the fresh copy.
    let manifest = match earlier.filter(|earlier| earlier.layers() == layers) {
        Some(earlier) => earlier,
        None => loop {
            let generation = last.as_ref().map_or(1, |last| last.generation + 1);
            if generation > MAX_GENERATION {
                return Err(Code::Failed
                    .error(format!("\"{name}\" has used up its generations; choose another name")));
            }
            work.progress.advance(0)?;
            let winner = Manifest::new(name.clone(), generation, record, layers.clone()).publish(store)?;
            if winner.id == record.id {
                break winner;
            }
            check_may_follow(last.insert(winner))?;
        },
    };
    let pointer = keys::pointer(record.id, &name, manifest.generation);
    store.create(&pointer, &[]).context(|| format!("cannot write {}", store.url_of(&pointer)))?;
    let url = store.address().url.clone();
    let entry = work.catalog.edit(|edit| match work.catalog.record(record.id)? {
        // It was removed here meanwhile, and stays removed.
        None => Ok(manifest.entry()),
        Some(_) => pull::remember(edit, store, &manifest),
    })?;
    Ok(Pushed { entry, store: url, uploaded_layers: uploaded.len(), uploaded_bytes: uploaded.iter().sum() })
}

/// The generation that the snapshot already is, where others have followed it.
fn earlier_generation(
    work: &Work<'_>,
    store: &dyn Store,
    name: &Name,
    snapshot: &Entry,
) -> Result<Option<Manifest>> {
    let known = work.catalog.generations(snapshot.record.id)?;
    let known = known.iter().filter(|known| known.name == name.as_str()).map(|known| known.generation).max();
    Ok(manifest::get(store, name, known.unwrap_or(1))?.filter(|manifest| manifest.id == snapshot.record.id))
}

/// Returns an object for each layer, and the lengths of those that had to be uploaded.
fn store_layers(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    earlier: Option<&Manifest>,
) -> Result<(Vec<StoredLayer>, Vec<u64>)> {
    let candidates_of = |&id: &LayerId| {
        let named = earlier.into_iter().flat_map(Manifest::layers).filter(|layer| layer.id == id).cloned();
        let known = work.catalog.origins(id, &store.address().url)?.into_iter().map(|origin| origin.object);
        let mut candidates: Vec<_> = named.chain(known).collect();
        candidates.dedup();
        Ok(candidates)
    };
    let candidates: Vec<_> = snapshot.layers.iter().map(candidates_of).collect::<Result<_>>()?;
    // What the catalog remembers is only a hint: the store may have been emptied since.
    let present = parallel::map(REQUEST_THREADS, &candidates, |(): &mut (), candidates| {
        for object in candidates {
            if store.length(&object.key).context(|| format!("cannot check {}", store.url_of(&object.key)))?
                == Some(object.stored_bytes())
            {
                return Ok(Some(object.clone()));
            }
        }
        Ok(None)
    })?;
    let lacking: Vec<LayerId> = snapshot
        .layers
        .iter()
        .zip(&present)
        .filter(|(_, object)| object.is_none())
        .map(|(id, _)| *id)
        .collect();
    pull::mend(work, &lacking)?;
    let stacks: Vec<Stack> =
        lacking.iter().map(|&id| Stack::open(work.catalog.root(), &[id])).collect::<Result<_>>()?;
    work.progress.stage("uploading", stacks.iter().map(Stack::data_bytes).sum());
    let mut fresh = Vec::new();
    for (&id, stack) in lacking.iter().zip(stacks) {
        let object = upload(work, store, id, &stack, snapshot.size_bytes)?;
        // Noted at once, so that a push that is cut short does not upload it again.
        work.catalog.edit(|edit| {
            edit.add_origin(&Origin { store: store.address().clone(), object: object.clone() })
        })?;
        fresh.push(object);
    }
    let lengths = fresh.iter().map(StoredLayer::stored_bytes).collect();
    let mut fresh = fresh.into_iter();
    Ok((present.into_iter().filter_map(|object| object.or_else(|| fresh.next())).collect(), lengths))
}

fn upload(
    work: &Work<'_>,
    store: &dyn Store,
    id: LayerId,
    stack: &Stack,
    size_bytes: u64,
) -> Result<StoredLayer> {
    let (key, extents) = (keys::new_layer(id), stack.extents(true));
    let upload = || {
        let mut upload = store.upload(&key, vhs::size_bound(&extents))?;
        let written = vhs::encode(stack, extents, size_bytes, work.progress, |bytes| upload.write(bytes))?;
        // Damage on this host must not become the copy that every other host trusts.
        verify::check(&Layer::open(work.catalog.root(), id)?.digest_file()?, id, written.digest)?;
        upload.finish().map(|()| written)
    };
    let vhs::Written { index_offset, index_bytes, index_hash, .. } =
        upload().context(|| format!("cannot write {}", store.url_of(&key)))?;
    Ok(StoredLayer { id, key, index_offset, index_bytes, index_hash: index_hash.to_string() })
}
