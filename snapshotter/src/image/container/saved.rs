//! Images in the tar that `docker save` writes.

use oci_spec::distribution::Reference;
use serde::Deserialize;
use snapblk_cache::catalog::Image;
use snapblk_cache::{Code, Context, Result};

use super::digest::{Digest, damaged};
use super::{Packed, Unpacker, manifest, no_single_image};
use crate::image::node::{Contents, quoted};
use crate::image::tree::Tree;

/// One image of `manifest.json`. It names its parts by their paths in the tar.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// Whether a tar holds saved images, and so is not itself a root filesystem.
pub fn is_saved(tar: &Tree) -> bool {
    images(tar).is_ok_and(|images| images.iter().any(|image| tar.file(&image.config).is_some()))
}

impl Unpacker<'_> {
    pub fn saved(&self, tar: &Tree, tag: Option<&[u8]>) -> Result<(Tree, Image)> {
        let images = images(tar)?;
        let wanted: Vec<_> = images
            .iter()
            .filter(|image| tag.is_none_or(|tag| image.has_tag(tag)))
            .collect();
        let [image] = wanted[..] else {
            return Err(no_single_image(
                tag,
                images
                    .iter()
                    .flat_map(|image| image.repo_tags.iter().flatten()),
            ));
        };
        let config =
            manifest::read(member(tar, &image.config)?.stored()).context(|| "its configuration")?;
        let digest = Digest::of(&config);
        // Nothing but the file's name vouches for it.
        let name = image.config.rsplit(['/', ':']).next().unwrap_or_default();
        if let Some(named) = Digest::from_hex(name.trim_end_matches(".json")) {
            named.check(&digest).context(|| "its configuration")?;
        }
        let layers = image.layers.iter().flatten().map(|path| {
            let contents = member(tar, path)?;
            Ok(Packed {
                name: quoted(path),
                size_bytes: contents.size_bytes,
                digest: None,
                open: Box::new(|| Ok(Box::new(contents.stored()))),
            })
        });
        self.unpack(&digest, &config, layers.collect::<Result<_>>()?)
    }
}

impl Saved {
    /// `debian` and `docker.io/library/debian:latest` are the same tag.
    fn has_tag(&self, wanted: &[u8]) -> bool {
        let full = |tag: &str| {
            tag.parse::<Reference>()
                .map_or_else(|_| tag.into(), |tag| tag.whole())
        };
        let wanted = full(&String::from_utf8_lossy(wanted));
        self.repo_tags
            .iter()
            .flatten()
            .any(|tag| full(tag) == wanted)
    }
}

fn images(tar: &Tree) -> Result<Vec<Saved>> {
    let list = tar.file("manifest.json").ok_or_else(|| {
        Code::Usage.error(
            "it has no manifest.json, as \"docker save\" writes; for a tar of files, leave out \"docker-archive:\"",
        )
    })?;
    manifest::read(list.stored())
        .and_then(|bytes| manifest::parse(&bytes))
        .context(|| "manifest.json")
}

fn member<'a>(tar: &'a Tree, path: &str) -> Result<&'a Contents> {
    tar.file(path)
        .ok_or_else(|| damaged(format!("{} is missing from it", quoted(path))))
}
