//! What `--from` may name: a snapshot, or a container image that is imported the first time.

use std::str::FromStr;

use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Error, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::transfer;
use crate::engine::host::Host;

const REGISTRY_SCHEME: &str = "docker://";
/// How much of an image's reference its snapshot's name shows.
const SHOWN_CHARS: usize = 100;

#[derive(Clone, Debug)]
pub enum Source {
    Snapshot(Reference),
    /// With its scheme.
    Image(String),
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.starts_with(REGISTRY_SCHEME) {
            Ok(Self::Image(text.into()))
        } else {
            text.parse().map(Self::Snapshot)
        }
    }
}

impl Source {
    /// As with `docker run`, a tag that has moved since an earlier import goes unnoticed.
    pub fn snapshot(&self, host: &Host) -> Result<Reference> {
        let image = match self {
            Self::Snapshot(reference) => return Ok(reference.clone()),
            Self::Image(image) => image,
        };
        let earlier = || Result::Ok(host.catalog.import_of(image)?.map(Reference::Id));
        if let Some(earlier) = earlier()? {
            return Ok(earlier);
        }
        let digest = &blake3::hash(image.as_bytes()).to_hex()[..8];
        // Sandboxes that start together import it once.
        let _importing = Lock::wait(&host.root().run().join(format!("import-{digest}")))?;
        if let Some(earlier) = earlier()? {
            return Ok(earlier);
        }
        let shown: String = image[REGISTRY_SCHEME.len()..]
            .chars()
            .take(SHOWN_CHARS)
            .collect();
        let words = shown
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty());
        let name: Name = format!(
            "images/{}",
            words.chain([digest]).collect::<Vec<_>>().join("-")
        )
        .try_into()?;
        host.note(format_args!("importing {image} as {name}, once"));
        let imported =
            transfer::import(host, image.into(), name, None, None, Annotations::default())?;
        Ok(Reference::Id(imported.entry.record.id))
    }
}
