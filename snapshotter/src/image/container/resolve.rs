//! Leads from each kind of source, through its manifest and its configuration, to the layers.

use std::path::Path;

use snapblk_cache::catalog::Image;
use snapblk_cache::{Code, Context, Result};

use super::blobs::Blobs;
use super::credentials::RegistryCredentials;
use super::digest::{Digest, damaged};
use super::layers::{self, FetchedLayer, PackedLayer};
use super::layout::Layout;
use super::manifest::{self, Config, Descriptor, Manifest};
use super::registry::Registry;
use super::saved::SavedImage;
use crate::image::spool::Spooler;
use crate::image::tree::Tree;
use crate::progress::Progress;

const MAX_NESTED_INDEXES: usize = 4;

/// A container image whose manifest and configuration have been checked. No layer has been read yet.
pub struct ContainerImage {
    /// What the snapshot's record is to say about the image.
    pub image: Image,
    /// The digest of each layer once it is decompressed, bottom first.
    diff_ids: Vec<Digest>,
    layers: Layers,
}

/// Where an image's layers are.
enum Layers {
    Blobs(Box<dyn Blobs>, Vec<Descriptor>),
    Saved(Tree, SavedImage),
}

impl ContainerImage {
    /// The hexadecimal digest of each layer's tar, bottom first.
    pub fn layer_digests(&self) -> Vec<&str> {
        self.diff_ids.iter().map(Digest::hex).collect()
    }

    /// Fetches the layers from the one at this position on.
    pub fn fetch_from(
        &self,
        first: usize,
        spooler: &Spooler,
        progress: &Progress,
    ) -> Result<Vec<FetchedLayer>> {
        layers::fetch_all(
            &self.layers.packed()?[first..],
            &self.diff_ids[first..],
            spooler,
            progress,
        )
    }

    /// Fetches all the layers, and builds the tree that they make.
    pub fn unpack(&self, spooler: &Spooler, progress: &Progress) -> Result<Tree> {
        let layers = self.fetch_from(0, spooler, progress)?;
        progress.stage("applying layers", 0);
        let mut tree = Tree::default();
        for layer in layers {
            layer.apply(&mut tree, progress, |_, _| {})?;
        }
        Ok(tree)
    }
}

impl Layers {
    fn packed(&self) -> Result<Vec<PackedLayer<'_>>> {
        match self {
            Self::Saved(tar, saved) => saved.layers(tar),
            Self::Blobs(blobs, descriptors) => {
                let mut layers = Vec::new();
                for layer in descriptors {
                    layers.push(PackedLayer {
                        name: layer.digest.to_string(),
                        size_bytes: layer.size,
                        digest: Some(&layer.digest),
                        open: Box::new(|| blobs.open_blob(&layer.digest)),
                    });
                }
                Ok(layers)
            }
        }
    }
}

/// Finds one container image.
pub struct Resolver<'a> {
    /// The source as the user typed it, for the record.
    pub source: &'a str,
    pub credentials: Option<&'a RegistryCredentials>,
    pub progress: &'a Progress,
}

impl Resolver<'_> {
    pub fn in_registry(&self, reference: &[u8]) -> Result<ContainerImage> {
        self.progress.stage("asking the registry", 0);
        let registry = Registry::new(&String::from_utf8_lossy(reference), self.credentials)?;
        let document = registry.read_named_manifest()?;
        self.follow_indexes(Box::new(registry), document)
    }

    pub fn in_layout(&self, folder: &Path, tag: Option<&[u8]>) -> Result<ContainerImage> {
        let layout = Layout {
            folder: folder.into(),
        };
        let entry = manifest::choose(layout.entries(tag)?)?;
        let document = layout.read_manifest(&entry.digest)?;
        self.follow_indexes(Box::new(layout), document)
    }

    /// `tar` has the files of a tar that `docker save` wrote.
    pub fn in_saved(&self, tar: Tree, tag: Option<&[u8]>) -> Result<ContainerImage> {
        let saved = SavedImage::find(&tar, tag)?;
        let config = saved.read_config(&tar)?;
        // Such a tar need not have a manifest, so the configuration's digest stands for the image.
        self.configure(&Digest::of(&config), &config, Layers::Saved(tar, saved))
    }

    /// Goes from `document` through any indexes to this host's manifest.
    fn follow_indexes(
        &self,
        blobs: Box<dyn Blobs>,
        mut document: Vec<u8>,
    ) -> Result<ContainerImage> {
        for _ in 0..=MAX_NESTED_INDEXES {
            let digest = Digest::of(&document);
            let parsed: Manifest =
                manifest::parse(&document).context(|| format!("manifest {digest}"))?;
            let Some(entries) = parsed.manifests else {
                return self.follow_manifest(blobs, &digest, parsed);
            };
            let entry = manifest::choose(entries)?;
            document = blobs.read_manifest(&entry.digest)?;
        }
        Err(damaged("its indexes are nested too deeply"))
    }

    fn follow_manifest(
        &self,
        blobs: Box<dyn Blobs>,
        digest: &Digest,
        manifest: Manifest,
    ) -> Result<ContainerImage> {
        let Some(config) = &manifest.config else {
            return Err(Code::Unsupported.error(
                "its manifest is neither OCI's nor Docker's schema 2; push it with a newer tool",
            ));
        };
        let config = blobs.read_config(&config.digest)?;
        let layers = Layers::Blobs(blobs, manifest.layers.unwrap_or_default());
        self.configure(digest, &config, layers)
    }

    fn configure(&self, digest: &Digest, config: &[u8], layers: Layers) -> Result<ContainerImage> {
        let config: Config = manifest::parse(config).context(|| "its configuration")?;
        let diff_ids = config.diff_ids();
        let image = config.into_image(self.source, digest)?;
        layers::check_count(&layers.packed()?, &diff_ids)?;
        Ok(ContainerImage {
            image,
            diff_ids,
            layers,
        })
    }
}
