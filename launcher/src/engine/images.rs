//! What a disk can be made from: a snapshot, or a container image that is imported on first use.

use std::str::FromStr;

use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Error, Result};
use snapblk_snapshotter::jobs::{self, Annotations};

use super::host::Host;
use super::snapshotter;

const REGISTRY_SCHEME: &str = "docker://";
/// How much of an image's reference goes into its snapshot's name.
const NAME_CHARS: usize = 100;
/// How much of the reference's hash follows that, to keep similar references apart.
const HASH_DIGITS: usize = 8;

#[derive(Clone, Debug)]
pub enum Source {
    Snapshot(Reference),
    /// An image in a registry, such as `docker://debian:12`.
    Image(String),
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.starts_with(REGISTRY_SCHEME) {
            Ok(Self::Image(text.into()))
        } else {
            Ok(Self::Snapshot(text.parse()?))
        }
    }
}

impl Source {
    /// The snapshot that has the source's contents. An image is imported unless it has been before.
    pub fn find_or_import(&self, host: &Host) -> Result<Reference> {
        match self {
            Self::Snapshot(reference) => Ok(reference.clone()),
            Self::Image(image) => import_once(host, image),
        }
    }
}

/// As with `docker run`, a tag that has moved since an earlier import goes unnoticed.
fn import_once(host: &Host, image: &str) -> Result<Reference> {
    if let Some(earlier) = host.catalog.import_of(image)? {
        return Ok(Reference::Id(earlier));
    }

    // Of the sandboxes that start together, one imports the image and the others wait here.
    let hash = &blake3::hash(image.as_bytes()).to_hex()[..HASH_DIGITS];
    let _importing = Lock::wait(&host.root().run().join(format!("import-{hash}")))?;
    if let Some(earlier) = host.catalog.import_of(image)? {
        return Ok(Reference::Id(earlier));
    }

    let name = snapshot_name(image, hash)?;
    host.note(format_args!(
        "importing {image} as {name}, which later commands will reuse"
    ));
    let job = jobs::Import {
        source: image.into(),
        name,
        size_bytes: None,
        format: None,
        is_private: false,
        annotations: Annotations::default(),
    };
    let imported = snapshotter::run(host, job)?;
    Ok(Reference::Id(imported.copied.entry.record.id))
}

/// For `docker://debian:12`, this is `images/debian-12-HASH`.
fn snapshot_name(image: &str, hash: &str) -> Result<Name> {
    let without_scheme = &image[REGISTRY_SCHEME.len()..];
    let shortened: String = without_scheme.chars().take(NAME_CHARS).collect();
    let mut words: Vec<&str> = shortened
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    words.push(hash);
    Name::try_from(format!("images/{}", words.join("-")))
}
