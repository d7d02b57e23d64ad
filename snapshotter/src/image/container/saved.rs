//! Finds the parts of an image in the tar that `docker save` writes.

use oci_spec::distribution::Reference;
use serde::Deserialize;
use snapblk_cache::{Code, Context, Result};

use super::choices::no_single_image;
use super::digest::{Digest, damaged};
use super::layers::PackedLayer;
use super::manifest;
use crate::image::contents::Contents;
use crate::image::quote::quoted;
use crate::image::tree::Tree;

/// One image in the tar's `manifest.json`. It names its parts by their paths in the tar.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// Whether a tar holds saved images, and so is not itself a root filesystem.
pub fn holds_saved_images(tar: &Tree) -> bool {
    let Ok(images) = list_images(tar) else {
        return false;
    };
    images.iter().any(|image| tar.file(&image.config).is_some())
}

impl SavedImage {
    /// The image with this tag, or else the only one.
    pub fn find(tar: &Tree, tag: Option<&[u8]>) -> Result<Self> {
        let mut images = list_images(tar)?;
        let is_wanted = |image: &Self| tag.is_none_or(|tag| image.has_tag(tag));
        if images.iter().filter(|image| is_wanted(image)).count() != 1 {
            return Err(no_single_image(tag, images.iter().flat_map(Self::tags)));
        }
        images.retain(is_wanted);
        Ok(images.remove(0))
    }

    pub fn read_config(&self, tar: &Tree) -> Result<Vec<u8>> {
        let stored = member(tar, &self.config)?.stored()?;
        // Only the file's name says what its digest should be, as `HEX.json`, `sha256:HEX` or
        // `blobs/sha256/HEX`.
        let name = self.config.rsplit(['/', ':']).next().unwrap_or_default();
        let digest = Digest::from_hex(name.trim_end_matches(".json"));
        manifest::read_checked(stored, digest.as_ref()).context(|| "its configuration")
    }

    pub fn layers<'a>(&self, tar: &'a Tree) -> Result<Vec<PackedLayer<'a>>> {
        let mut layers = Vec::new();
        for path in self.layers.iter().flatten() {
            let contents = member(tar, path)?;
            layers.push(PackedLayer {
                name: quoted(path),
                size_bytes: contents.size_bytes,
                digest: None,
                open: Box::new(|| Ok(Box::new(contents.stored()?))),
            });
        }
        Ok(layers)
    }

    fn tags(&self) -> impl Iterator<Item = &str> {
        self.repo_tags.iter().flatten().map(String::as_str)
    }

    fn has_tag(&self, wanted: &[u8]) -> bool {
        let wanted = full_tag(&String::from_utf8_lossy(wanted));
        self.tags().any(|tag| full_tag(tag) == wanted)
    }
}

/// Spells a tag out, so that `debian` is the same as `docker.io/library/debian:latest`.
fn full_tag(tag: &str) -> String {
    match tag.parse::<Reference>() {
        Ok(reference) => reference.whole(),
        Err(_) => tag.into(),
    }
}

fn list_images(tar: &Tree) -> Result<Vec<SavedImage>> {
    let Some(list) = tar.file("manifest.json") else {
        return Err(Code::Usage.error(
            "it has no manifest.json, as \"docker save\" writes; \
             for a tar of files, leave out \"docker-archive:\"",
        ));
    };
    manifest::read_and_parse(list.stored()?).context(|| "manifest.json")
}

fn member<'a>(tar: &'a Tree, path: &str) -> Result<&'a Contents> {
    tar.file(path)
        .ok_or_else(|| damaged(format!("{} is missing from it", quoted(path))))
}
