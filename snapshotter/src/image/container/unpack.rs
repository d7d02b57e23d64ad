//! Leads from each kind of source, through its manifest and its configuration, to the layers.

use std::path::Path;

use snapblk_cache::catalog::Image;
use snapblk_cache::host::root::Root;
use snapblk_cache::{Code, Context, Result};

use super::blobs::Blobs;
use super::digest::{Digest, damaged};
use super::layers::{self, PackedLayer};
use super::layout::Layout;
use super::manifest::{self, Config, Manifest};
use super::registry::Registry;
use super::saved::SavedImage;
use crate::image::tree::Tree;
use crate::progress::Progress;

const MAX_NESTED_INDEXES: usize = 4;

/// A container image that has been read and checked.
pub struct UnpackedImage {
    pub tree: Tree,
    /// What the snapshot's record is to say about the image.
    pub image: Image,
}

/// Unpacks one container image.
pub struct Unpacker<'a> {
    /// The source as the user typed it, for the record.
    pub source: &'a str,
    pub root: &'a Root,
    pub progress: &'a Progress,
}

impl Unpacker<'_> {
    pub fn unpack_registry(&self, reference: &[u8]) -> Result<UnpackedImage> {
        self.progress.stage("asking the registry", 0);
        let registry = Registry::new(&String::from_utf8_lossy(reference))?;
        let document = registry.read_named_manifest()?;
        self.follow_indexes(&registry, document)
    }

    pub fn unpack_layout(&self, folder: &Path, tag: Option<&[u8]>) -> Result<UnpackedImage> {
        let layout = Layout { folder };
        let entry = manifest::choose(layout.entries(tag)?)?;
        let document = layout.read_manifest(&entry.digest)?;
        self.follow_indexes(&layout, document)
    }

    /// `tar` has the files of a tar that `docker save` wrote.
    pub fn unpack_saved(&self, tar: &Tree, tag: Option<&[u8]>) -> Result<UnpackedImage> {
        let saved = SavedImage::find(tar, tag)?;
        let config = saved.read_config(tar)?;
        // Such a tar need not have a manifest, so the configuration's digest stands for the image.
        self.unpack_layers(&Digest::of(&config), &config, &saved.layers(tar)?)
    }

    /// Goes from `document` through any indexes to this host's manifest, and unpacks that.
    fn follow_indexes(&self, blobs: &impl Blobs, mut document: Vec<u8>) -> Result<UnpackedImage> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let digest = Digest::of(&document);
            let parsed: Manifest =
                manifest::parse(&document).context(|| format!("manifest {digest}"))?;
            let Some(entries) = parsed.manifests else {
                return self.unpack_manifest(blobs, &digest, &parsed);
            };
            let entry = manifest::choose(entries)?;
            document = blobs.read_manifest(&entry.digest)?;
        }
        Err(damaged("its indexes are nested too deeply"))
    }

    fn unpack_manifest(
        &self,
        blobs: &impl Blobs,
        digest: &Digest,
        manifest: &Manifest,
    ) -> Result<UnpackedImage> {
        let Some(config) = &manifest.config else {
            return Err(Code::Unsupported.error(
                "its manifest is neither OCI's nor Docker's schema 2; push it with a newer tool",
            ));
        };
        let config = blobs.read_config(&config.digest)?;

        let mut layers = Vec::new();
        for layer in manifest.layers.iter().flatten() {
            layers.push(PackedLayer {
                name: layer.digest.to_string(),
                size_bytes: layer.size,
                digest: Some(&layer.digest),
                open: Box::new(|| blobs.open_blob(&layer.digest)),
            });
        }
        self.unpack_layers(digest, &config, &layers)
    }

    fn unpack_layers(
        &self,
        digest: &Digest,
        config: &[u8],
        layers: &[PackedLayer<'_>],
    ) -> Result<UnpackedImage> {
        let config: Config = manifest::parse(config).context(|| "its configuration")?;
        let diff_ids = config.diff_ids();
        // This comes first, so that an image for another platform is refused before it is fetched.
        let image = config.into_image(self.source, digest)?;
        let tree = layers::build_tree(layers, &diff_ids, self.root, self.progress)?;
        Ok(UnpackedImage { tree, image })
    }
}
