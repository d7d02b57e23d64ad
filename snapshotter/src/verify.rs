//! Hashing layers, and checking them against their hashes, on this host or in a store.

use snapblk_cache::catalog::Entry;
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{Digest, DigestFile, Layer, State};
use snapblk_cache::name::Reference;
use snapblk_cache::root::Root;
use snapblk_cache::stack::Stack;
use snapblk_cache::{Code, Context, Result};

use crate::download::{self, Object};
use crate::job::{Verdict, Verified, VerifiedLayer};
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::{Progress, Work};
use crate::store::Stores;
use crate::{names, pull, vhs};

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

/// A damaged layer that a store has is fetched again, and still reported.
pub fn verify(work: &mut Work<'_>, entry: Entry) -> Result<Verified> {
    let (root, mut layers, mut faults) = (work.catalog.root().clone(), Vec::new(), Vec::new());
    work.progress.stage(
        "verifying",
        entry.record.all_layers().iter().map(|&id| snapblk_cache::layer::allocated_bytes(&root, id)).sum(),
    );
    for id in entry.record.all_layers() {
        let (layer, is_pushed) =
            (Layer::open(&root, id)?, !work.catalog.origins(id, &work.store_url)?.is_empty());
        let verdict = match layer.state() {
            State::Open => layer.check_overlay().map(|()| Verdict::Overlay),
            State::Incomplete if is_pushed && matches!(layer.complete(), Ok(None)) => Ok(Verdict::NotCached),
            _ => hash(&root, id, parallel::cpus(), work.progress),
        };
        match verdict {
            Ok(verdict) => layers.push(VerifiedLayer { id, verdict }),
            Err(error) if error.code == Code::Corrupt && is_pushed => {
                faults.push(match layer.discard().and_then(|()| pull::mend(work, &[id])) {
                    Ok(()) => {
                        format!("{error}, and has been fetched again (restart any server that uses it)")
                    }
                    Err(failure) => {
                        format!("{error}, and will be fetched again when the store allows ({failure})")
                    }
                });
            }
            Err(error) if error.code == Code::Corrupt => faults.push(error.message),
            Err(error) => return Err(error),
        }
    }
    if faults.is_empty() {
        Ok(Verified { entry, stack: layers })
    } else {
        Err(Code::Corrupt.error(faults.join("; ")))
    }
}

/// Reads every frame of a generation from the store itself, and keeps none.
pub fn verify_remote(work: &Work<'_>, reference: &Reference) -> Result<Verified> {
    let stores = Stores::new(work.catalog.root().clone(), Some(String::new()));
    let store = &*stores.at_url(&work.store_url)?;
    let (manifest, _) = names::find(store, reference)?;
    let layers = &Vec::from_iter(manifest.layers());
    let indexes =
        parallel::map(REQUEST_THREADS, layers, |(): &mut (), layer| download::index_of(store, layer, None))?;
    let all = Vec::from_iter(indexes.iter().map(|index| (index, Vec::from_iter(0..index.frames.count()))));
    download::in_ranges(&all, "verifying", work.progress, |buffers, at, frames| {
        let (object, index) = (Object::Stored(store, &layers[at].key), &indexes[at]);
        object.stream(index, frames, buffers, |frame, _| work.progress.advance(index.stored_bytes(frame)))
    })?;
    let stack =
        layers.iter().map(|layer| VerifiedLayer { id: layer.id, verdict: Verdict::Matches }).collect();
    Ok(Verified { entry: manifest.entry(), stack })
}
