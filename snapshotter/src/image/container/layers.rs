//! Fetches the layers of an image side by side, checks them, and applies them to a tree.

use std::fs::File;
use std::io::Read;

use snapblk_cache::{Code, Context, Result};

use super::blobs::Blob;
use super::digest::{Digest, DigestReader, damaged};
use crate::image::archive::{self, Ending};
use crate::image::decompress::decompress;
use crate::image::spool::Spooler;
use crate::image::stream::ProgressReader;
use crate::image::tree::{Item, Tree};
use crate::parallel;
use crate::progress::Progress;

/// Each layer takes a file descriptor until the filesystem is written. Docker's own limit is about
/// half of this.
const MAX_LAYERS: usize = 256;
const PARALLEL_FETCHES: usize = 6;

/// A layer that has not been read yet, and that may be compressed.
pub struct PackedLayer<'a> {
    /// What messages call it.
    pub name: String,
    pub size_bytes: u64,
    /// The digest of its bytes as they are stored, if the source gives one.
    pub digest: Option<&'a Digest>,
    pub open: Box<dyn Fn() -> Result<Blob<'a>> + Sync + 'a>,
}

impl PackedLayer<'_> {
    fn context(&self) -> String {
        format!("layer {}", self.name)
    }
}

/// A layer as a plain tar, whose digests have been checked.
pub struct FetchedLayer {
    /// What messages call it.
    context: String,
    tar: File,
}

impl FetchedLayer {
    /// Adds its entries to `tree`, and shows each to `note` first.
    pub fn apply(
        self,
        tree: &mut Tree,
        progress: &Progress,
        mut note: impl FnMut(&[u8], &Item),
    ) -> Result<()> {
        tree.start_layer();
        let add = |path: &[u8], item| {
            note(path, &item);
            tree.add(path, item)
        };
        archive::for_each_entry(self.tar, Ending::MarkerOptional, progress, add)
            .context(|| self.context)
    }
}

/// `diff_ids` has the digest of each layer once it is decompressed.
pub fn check_count(layers: &[PackedLayer<'_>], diff_ids: &[Digest]) -> Result<()> {
    if layers.len() != diff_ids.len() {
        return Err(damaged(
            "its manifest and its configuration differ in the number of layers",
        ));
    }
    if layers.len() > MAX_LAYERS {
        let message = format!("it has more than {MAX_LAYERS} layers; squash it");
        return Err(Code::Unsupported.error(message));
    }
    Ok(())
}

/// Fetches all the layers, so that no entry is read until every digest has been checked.
pub fn fetch_all(
    layers: &[PackedLayer<'_>],
    diff_ids: &[Digest],
    spooler: &Spooler,
    progress: &Progress,
) -> Result<Vec<FetchedLayer>> {
    let sizes = layers.iter().map(|layer| layer.size_bytes);
    progress.stage("fetching", sizes.fold(0, u64::saturating_add));
    let pairs: Vec<_> = layers.iter().zip(diff_ids).collect();
    parallel::map(PARALLEL_FETCHES, &pairs, |_: &mut (), (layer, diff_id)| {
        let tar = fetch(layer, diff_id, spooler, progress).context(|| layer.context())?;
        Ok(FetchedLayer {
            context: layer.context(),
            tar,
        })
    })
}

/// Returns a layer as a plain tar, after checking both of its digests.
fn fetch(
    layer: &PackedLayer<'_>,
    diff_id: &Digest,
    spooler: &Spooler,
    progress: &Progress,
) -> Result<File> {
    let packed = ProgressReader::new((layer.open)()?, progress);
    let Some(digest) = layer.digest else {
        return spool_tar(packed, diff_id, spooler, progress);
    };

    let mut packed = DigestReader::new(packed, layer.size_bytes);
    let tar = spool_tar(&mut packed, diff_id, spooler, progress)?;
    packed.finish(digest)?;
    Ok(tar)
}

fn spool_tar(
    packed: impl Read,
    diff_id: &Digest,
    spooler: &Spooler,
    progress: &Progress,
) -> Result<File> {
    let mut plain = DigestReader::new(decompress(packed)?, u64::MAX);
    let tar = spooler.spool(&mut plain, progress)?;
    plain.finish(diff_id)?;
    Ok(tar)
}
