//! Container images: from a source's manifest to the tree that its layers make, with every digest checked.

mod digest;
mod layout;
mod login;
mod manifest;
mod registry;
pub mod saved;

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use snapblk_cache::catalog::Image;
use snapblk_cache::host::root::Root;
use snapblk_cache::{Code, Context, Result};

use self::digest::{Checked, Digest, damaged};
use self::layout::Layout;
use self::manifest::{Config, Descriptor, Manifest};
use self::registry::Registry;
use super::archive::{self, Proof};
use super::stream::{self, Counted};
use super::tree::Tree;
use crate::parallel;
use crate::progress::Progress;

/// Each takes a file descriptor until the filesystem is written. Docker stops at about half of this.
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
const LAYERS_AT_ONCE: usize = 6;

/// Where an image is, in the notation of skopeo and podman.
pub enum Source<'a> {
    Registry(&'a [u8]),
    Layout(&'a Path, Option<&'a [u8]>),
    Saved(&'a Path, Option<&'a [u8]>),
}

impl<'a> Source<'a> {
    /// `None` for a plain path.
    pub fn parse(source: &'a Path) -> Option<Self> {
        let after = |prefix: &str| {
            source
                .as_os_str()
                .as_bytes()
                .strip_prefix(prefix.as_bytes())
        };
        let tagged = |text: &'a [u8]| {
            let mut parts = text.splitn(2, |&byte| byte == b':');
            (
                Path::new(OsStr::from_bytes(parts.next().unwrap_or_default())),
                parts.next(),
            )
        };
        (after("docker://").map(Self::Registry))
            .or_else(|| {
                after("oci:")
                    .map(tagged)
                    .map(|(folder, tag)| Self::Layout(folder, tag))
            })
            .or_else(|| {
                after("docker-archive:")
                    .map(tagged)
                    .map(|(file, tag)| Self::Saved(file, tag))
            })
    }
}

/// Whatever keeps the parts of images by their digests.
trait Blobs: Sync {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>>;

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.blob(digest)
    }
}

/// A layer, before it is read.
struct Packed<'a> {
    name: String,
    size_bytes: u64,
    /// Of its bytes as they are stored, where the source has one.
    digest: Option<&'a Digest>,
    open: Box<dyn Fn() -> Result<Box<dyn Read + 'a>> + Sync + 'a>,
}

/// One image on its way in.
pub struct Unpacker<'a> {
    /// As it was typed.
    pub source: &'a str,
    pub root: &'a Root,
    pub progress: &'a Progress,
}

impl Unpacker<'_> {
    pub fn registry(&self, reference: &[u8]) -> Result<(Tree, Image)> {
        self.progress.stage("asking the registry", 0);
        let registry = Registry::new(&String::from_utf8_lossy(reference))?;
        self.follow(&registry, registry.named_manifest()?)
    }

    pub fn layout(&self, folder: &Path, tag: Option<&[u8]>) -> Result<(Tree, Image)> {
        let layout = Layout(folder);
        let entry = manifest::choose(layout.entries(tag)?)?;
        self.follow(
            &layout,
            document("manifest", &entry, |digest| layout.manifest(digest))?,
        )
    }

    /// Goes from an index or a manifest down to the layers.
    fn follow(&self, blobs: &impl Blobs, mut bytes: Vec<u8>) -> Result<(Tree, Image)> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let digest = Digest::of(&bytes);
            match manifest::parse(&bytes).context(|| format!("manifest {digest}"))? {
                Manifest {
                    manifests: Some(entries),
                    ..
                } => {
                    bytes = document("manifest", &manifest::choose(entries)?, |digest| {
                        blobs.manifest(digest)
                    })?;
                }
                Manifest {
                    config: Some(config),
                    layers,
                    ..
                } => {
                    let config = document("configuration", &config, |digest| blobs.blob(digest))?;
                    let layers = layers.iter().flatten().map(|layer| Packed {
                        name: layer.digest.to_string(),
                        size_bytes: layer.size,
                        digest: Some(&layer.digest),
                        open: Box::new(|| blobs.blob(&layer.digest)),
                    });
                    return self.unpack(&digest, &config, layers.collect());
                }
                Manifest { .. } => {
                    return Err(Code::Unsupported.error(
                        "its manifest is neither OCI's nor Docker's schema 2; push it with a newer tool",
                    ));
                }
            }
        }
        Err(damaged("its indexes are nested too deeply"))
    }

    /// Layers are fetched side by side, and none is looked into before its digests have been checked.
    fn unpack(
        &self,
        digest: &Digest,
        config: &[u8],
        layers: Vec<Packed<'_>>,
    ) -> Result<(Tree, Image)> {
        let mut config: Config = manifest::parse(config).context(|| "its configuration")?;
        let diff_ids = config.rootfs.diff_ids.take().unwrap_or_default();
        let image = config.into_image(self.source, digest)?;
        if layers.len() != diff_ids.len() {
            return Err(damaged(
                "its manifest and its configuration differ in the number of layers",
            ));
        }
        if layers.len() > MAX_LAYERS {
            return Err(
                Code::Unsupported.error(format!("it has more than {MAX_LAYERS} layers; squash it"))
            );
        }
        self.progress.stage(
            "fetching",
            layers
                .iter()
                .fold(0, |sum, layer| layer.size_bytes.saturating_add(sum)),
        );
        let layers: Vec<_> = layers.into_iter().zip(diff_ids).collect();
        let tars = parallel::map(LAYERS_AT_ONCE, &layers, |(): &mut (), (layer, diff_id)| {
            self.fetch(layer, diff_id)
                .context(|| format!("layer {}", layer.name))
        })?;
        self.progress.stage("applying layers", 0);
        let mut tree = Tree::default();
        for ((layer, _), tar) in layers.iter().zip(tars) {
            tree.start_layer();
            archive::apply(&mut tree, tar, Proof::Digest, self.progress)
                .context(|| format!("layer {}", layer.name))?;
        }
        Ok((tree, image))
    }

    fn fetch(&self, layer: &Packed<'_>, diff_id: &Digest) -> Result<File> {
        let spool = |packed: &mut dyn Read| {
            let mut tar = Checked::new(stream::decompressed(packed)?, u64::MAX);
            let file = stream::spool(self.root, &mut tar, self.progress)?;
            tar.finish(diff_id).map(|()| file)
        };
        let mut packed = Counted((layer.open)()?, self.progress);
        let Some(digest) = layer.digest else {
            return spool(&mut packed);
        };
        let mut packed = Checked::new(packed, layer.size_bytes);
        let file = spool(&mut packed)?;
        packed.finish(digest).map(|()| file)
    }
}

fn document<'a>(
    what: &str,
    descriptor: &Descriptor,
    open: impl FnOnce(&Digest) -> Result<Box<dyn Read + 'a>>,
) -> Result<Vec<u8>> {
    let digest = &descriptor.digest;
    let bytes = open(digest).and_then(manifest::read);
    bytes
        .and_then(|bytes| digest.check(&Digest::of(&bytes)).map(|()| bytes))
        .context(|| format!("{what} {digest}"))
}

/// The error for a source that holds several images, or none with the tag that was asked for.
fn no_single_image(
    tag: Option<&[u8]>,
    tags: impl IntoIterator<Item = impl AsRef<str>>,
) -> snapblk_cache::Error {
    let (code, fault) = match tag {
        Some(_) => (Code::NotFound, "it has no image with that tag"),
        None => (Code::Usage, "it does not hold exactly one image"),
    };
    code.error(format!(
        "{fault}; end the source with :TAG, for one of its tags: {}",
        manifest::choices(tags)
    ))
}
