//! Hashes the layers on this host, and checks them against the hashes on record.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Digest, DigestFile, Layer, State};
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Context, Result};

use super::replace;
use super::work::Work;
use crate::progress::Progress;
use crate::{parallel, vhs};

/// The result of a verification that found no damage.
#[derive(Debug, Serialize, Deserialize)]
pub struct Verified {
    /// The disk or the snapshot.
    #[serde(flatten)]
    pub entry: Entry,
    /// Its layers, bottom first.
    pub stack: Vec<VerifiedLayer>,
}

/// One layer of a verification.
#[derive(Debug, Serialize, Deserialize)]
pub struct VerifiedLayer {
    /// The layer.
    pub id: LayerId,
    /// How far it could be checked.
    pub verdict: Verdict,
}

/// How far a layer could be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Every block matches the layer's hash.
    Matches,
    /// Every block can be read. The layer had no hash, and now has one.
    Hashed,
    /// It is still being written, so only its maps were checked.
    Overlay,
    /// It is in a store, and not on this host.
    NotCached,
}

/// What was found in one layer.
enum Finding {
    Sound(Verdict),
    /// The message says what is wrong, and what became of the layer.
    Damaged(String),
}

/// Checks every layer of a disk or a snapshot. A damaged layer that a store has is fetched again, and still reported.
pub fn verify(work: &mut Work<'_>, entry: Entry) -> Result<Verified> {
    let layers = entry.record.all_layers();
    let total_bytes = layers
        .iter()
        .map(|&id| layer::allocated_bytes(work.catalog.root(), id))
        .sum();
    work.progress.stage("verifying", total_bytes);

    let mut stack = Vec::new();
    let mut damage = Vec::new();
    for id in layers {
        match verify_layer(work, id)? {
            Finding::Sound(verdict) => stack.push(VerifiedLayer { id, verdict }),
            Finding::Damaged(message) => damage.push(message),
        }
    }

    // A plain copy of the VM's memory has no hash to check, so it is deleted. It is made again when it is needed.
    if let Some(vm) = &entry.record.vm
        && let Some(&top_layer) = vm.memory.layers.last()
    {
        memory_image::forget(&work.catalog, top_layer)?;
    }

    if !damage.is_empty() {
        return Err(Code::Corrupt.error(damage.join("; ")));
    }
    check_references(work.catalog.root(), &entry.record)?;
    Ok(Verified { entry, stack })
}

/// Fails unless a layer has references exactly if the record says so.
pub fn check_kind(record: &Record, id: LayerId, extents: &Extents) -> Result<()> {
    let is_declared_floor = record.stacks().iter().any(|(_, stack)| {
        stack.shared_layers.has_references() && stack.visible_layers().first() == Some(&id)
    });
    if is_declared_floor == extents.references().is_empty() {
        return Err(Code::Corrupt.error(format!(
            "the manifest does not say rightly whether layer {id} has references"
        )));
    }
    Ok(())
}

/// Fails if a record's references are not where it says, or lead to no data. It sees only the extent lists that this
/// host has.
pub fn check_references(root: &Root, record: &Record) -> Result<()> {
    for id in record.all_layers() {
        if let Some(layer) = Layer::open_sealed(root, id)? {
            check_kind(record, id, &layer.extents()?)?;
        }
    }
    for (_, stack) in record.stacks() {
        if stack.shared_layers.has_references() {
            let image_layers = stack.layers.iter().copied().take(stack.shared_layers.image);
            Stack::open_begun(root, &Vec::from_iter(image_layers))?;
        }
    }
    Ok(())
}

fn verify_layer(work: &mut Work<'_>, id: LayerId) -> Result<Finding> {
    let layer = Layer::open(work.catalog.root(), id)?;
    let safety = Safety::preferring(&work.catalog, id, &work.store_url)?;
    let origins = safety.origins;
    let is_pushed = !origins.is_empty();

    let damage = match check_layer(work, &layer, is_pushed) {
        Ok(Verdict::NotCached) if safety.is_lost => {
            return Ok(Finding::Damaged(format!(
                "layer {id} is not on this host, and no store is known to have a sound copy of it"
            )));
        }
        Ok(verdict) => {
            layer.set_damaged(false)?;
            return Ok(Finding::Sound(verdict));
        }
        Err(error) if error.code == Code::Corrupt => error,
        Err(error) => return Err(error),
    };
    if let Err(error) = layer.set_damaged(true) {
        tracing::warn!("imports may still share layer {id}: {error}");
    }
    if !is_pushed {
        return Ok(Finding::Damaged(damage.message));
    }

    let message = match replace::from_any_origin(work, &layer, &origins) {
        Ok(()) => format!("{damage}, and has been fetched again (restart any server that uses it)"),
        Err(failure) => replace::not_replaced(&damage, &failure).message,
    };
    Ok(Finding::Damaged(message))
}

fn check_layer(work: &Work<'_>, layer: &Layer, is_pushed: bool) -> Result<Verdict> {
    match layer.state() {
        State::Open => {
            layer.check_overlay()?;
            Ok(Verdict::Overlay)
        }
        State::Incomplete if is_pushed && matches!(layer.contents_if_complete(), Ok(None)) => {
            Ok(Verdict::NotCached)
        }
        State::Incomplete | State::Sealed => {
            let root = work.catalog.root();
            hash(root, layer.id(), parallel::cpus(), work.progress)
        }
    }
}

/// Hashes a layer, and checks the digest against the one on record. If there is none, it records this one.
pub fn hash(root: &Root, id: LayerId, threads: usize, progress: &Progress) -> Result<Verdict> {
    let (stack, _) = Stack::of_layer(root, id)?;
    let digest_file = Layer::open(root, id)?.digest_file()?;
    let frame_blocks = digest_file.read().map(|recorded| recorded.frame_blocks);

    // Hashing must not keep `rm` from freeing the layer.
    stack.unlock()?;
    let digest = vhs::digest(&stack, frame_blocks, threads, progress)
        .context(|| format!("cannot read layer {id}"))?;
    check_digest(&digest_file, id, digest)
}

/// Compares a digest that was just computed with the one on record. If there is none to compare, it records this one.
pub fn check_digest(digest_file: &DigestFile, id: LayerId, digest: Digest) -> Result<Verdict> {
    match digest_file.read() {
        Some(recorded) if recorded == digest => Ok(Verdict::Matches),
        Some(recorded) if recorded.frame_blocks == digest.frame_blocks => {
            let message = format!("layer {id} has changed on this host since it was hashed");
            Err(Code::Corrupt.error(message))
        }
        // Digests over frames of different sizes cannot be compared.
        Some(_) | None => {
            digest_file.write(digest);
            Ok(Verdict::Hashed)
        }
    }
}
