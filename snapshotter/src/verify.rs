//! Hashing layers, and checking them against their hashes, on this host or in a store.

use snapblk_cache::catalog::{Entry, Origin, StoredLayer};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{Digest, DigestFile, Layer, State};
use snapblk_cache::name::Reference;
use snapblk_cache::root::Root;
use snapblk_cache::stack::Stack;
use snapblk_cache::{Code, Context, Error, Result, memory_image};

use crate::download::{self, Object};
use crate::job::{Verdict, Verified, VerifiedLayer};
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::{Progress, Work};
use crate::store::{Store, Stores};
use crate::{collect, names, origins, pull, vhs};

/// Records the digest of a layer that has none, and otherwise checks it.
pub fn hash(root: &Root, id: LayerId, threads: usize, progress: &Progress) -> Result<Verdict> {
    let stack = Stack::open(root, &[id])?;
    let file = Layer::open(root, id)?.digest_file()?;
    let recorded = file.read();
    // Hashing must not keep `rm` from freeing the layer.
    stack.unlock()?;
    let found = vhs::digest(&stack, recorded.map(|digest| digest.frame_blocks), threads, progress)
        .context(|| format!("cannot read layer {id}"))?;
    check(&file, id, found)
}

/// Compares a digest that was just computed with the one on record, or records it.
pub fn check(file: &DigestFile, id: LayerId, found: Digest) -> Result<Verdict> {
    match file.read().filter(|recorded| recorded.frame_blocks == found.frame_blocks) {
        Some(recorded) if recorded == found => Ok(Verdict::Matches),
        Some(_) => {
            Err(Code::Corrupt.error(format!("layer {id} has changed on this host since it was hashed")))
        }
        None => {
            file.write(found);
            Ok(Verdict::Hashed)
        }
    }
}

/// A damaged layer that a store has whole is fetched again, and still reported.
pub fn verify(work: &mut Work<'_>, entry: Entry) -> Result<Verified> {
    let (root, mut layers, mut faults) = (work.catalog.root().clone(), Vec::new(), Vec::new());
    work.progress.stage(
        "verifying",
        entry.record.all_layers().iter().map(|&id| snapblk_cache::layer::allocated_bytes(&root, id)).sum(),
    );
    for id in entry.record.all_layers() {
        let (layer, is_pushed) = (Layer::open(&root, id)?, origins::has_any(work, id)?);
        let verdict = match layer.state() {
            State::Open => layer.check_overlay().map(|()| Verdict::Overlay),
            State::Incomplete if is_pushed && matches!(layer.complete(), Ok(None)) => Ok(Verdict::NotCached),
            _ => hash(&root, id, parallel::cpus(), work.progress),
        };
        match verdict {
            Ok(verdict) => layers.push(VerifiedLayer { id, verdict }),
            Err(error) if error.code == Code::Corrupt && is_pushed => {
                faults.push(format!("{error}, {}", fetch_again(work, &layer)));
                memory_image::forget(&work.catalog, id)?;
            }
            Err(error) if error.code == Code::Corrupt => faults.push(error.message),
            Err(error) => return Err(error),
        }
    }
    // A plain copy of its memory has no hash to check, and is made again when it is wanted.
    if let Some(&top) = entry.record.vm.as_ref().and_then(|vm| vm.memory.layers.last()) {
        memory_image::forget(&work.catalog, top)?;
    }
    if faults.is_empty() {
        Ok(Verified { entry, stack: layers })
    } else {
        Err(Code::Corrupt.error(faults.join("; ")))
    }
}

/// Says what came of it. A copy with one bad block is worth more than none, so it goes only for one that is sound.
fn fetch_again(work: &mut Work<'_>, layer: &Layer) -> String {
    let discard = || {
        let Origin { store, object } = origins::choose(work, &[layer.id()])?.remove(0);
        read_all(&*work.stores.at(&store)?, &[&object], work.progress, |_| {})?;
        layer.discard()
    };
    match discard().map(|()| pull::mend(work, &[layer.id()])) {
        Ok(Ok(())) => "and has been fetched again (restart any server that uses it)".into(),
        Ok(Err(failure)) => format!("and will be fetched again when the store allows ({failure})"),
        Err(failure) => format!("and stays as it is, since no store gives a sound copy ({failure})"),
    }
}

/// Reads a generation from the store itself. A damaged object is marked, so that the next push uploads a fresh copy.
pub fn verify_remote(work: &Work<'_>, reference: &Reference) -> Result<Verified> {
    let stores = Stores::new(work.catalog.root().clone(), Some(String::new()));
    let store = &*stores.at_url(&work.store_url)?;
    let (manifest, _) = names::find(store, reference)?;
    let layers = Vec::from_iter(manifest.layers());
    // Keys that cannot write are enough to verify.
    read_all(store, &layers, work.progress, |damaged| _ = collect::mark_in_use(store, &damaged.key))?;
    let stack =
        layers.iter().map(|layer| VerifiedLayer { id: layer.id, verdict: Verdict::Matches }).collect();
    Ok(Verified { entry: manifest.entry(), stack })
}

/// Checks every frame of some objects, and keeps none.
fn read_all(
    store: &dyn Store,
    layers: &[&StoredLayer],
    progress: &Progress,
    on_damage: impl Fn(&StoredLayer) + Sync,
) -> Result<()> {
    let note =
        |layer: &StoredLayer, error: &Error| _ = (error.code == Code::Corrupt).then(|| on_damage(layer));
    let indexes = parallel::map(REQUEST_THREADS, layers, |(): &mut (), layer| {
        download::index_of(store, layer, None).inspect_err(|error| note(layer, error))
    })?;
    let all = Vec::from_iter(indexes.iter().map(|index| (index, Vec::from_iter(0..index.frames.count()))));
    let read = download::in_ranges(&all, "verifying", progress, |buffers, at, frames| {
        let (object, index) = (Object::Stored(store, &layers[at].key), &indexes[at]);
        object
            .stream(index, frames, buffers, |frame, _| progress.advance(index.stored_bytes(frame)))
            .inspect_err(|error| note(layers[at], error))
    });
    read.map(drop)
}
