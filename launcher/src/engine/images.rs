//! What a disk can be made from: a snapshot, or a container image that is imported on first use.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Code, Context, Error, Result};
use snapblk_snapshotter::jobs::{self, Annotations, ImageSource};

use super::host::Host;
use super::snapshotter;

/// How much of an image's reference goes into its snapshot's name.
const NAME_CHARS: usize = 100;
/// How much of the reference's hash follows that, to keep similar references apart.
const HASH_DIGITS: usize = 8;

#[derive(Clone, Debug)]
pub enum Source {
    Snapshot(Reference),
    /// A container image, such as `docker://debian:12` or `oci:layout:app`.
    Image(String),
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if ImageSource::parse(Path::new(text)).is_some() {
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

/// As with `docker run`, a tag that has moved in a registry since an earlier import goes unnoticed. A file
/// on this host that has changed is imported again.
fn import_once(host: &Host, image: &str) -> Result<Reference> {
    let stamp = stamp_of_local_image(image)?;
    let identity = stamp.as_deref().unwrap_or(image);
    let hash = &blake3::hash(identity.as_bytes()).to_hex()[..HASH_DIGITS];
    let name = snapshot_name(image, hash)?;
    let find_earlier = || match stamp {
        Some(_) => {
            let entry = host.catalog.find(&Reference::Name(name.clone()), "")?;
            Ok(entry
                .filter(|entry| entry.generation.is_none())
                .map(|entry| entry.record.id))
        }
        None => host.catalog.import_of(image),
    };
    if let Some(earlier) = find_earlier()? {
        return Ok(Reference::Id(earlier));
    }

    // Of the sandboxes that start together, one imports the image and the others wait here.
    let _importing = Lock::wait(&host.root().run().join(format!("import-{hash}")))?;
    if let Some(earlier) = find_earlier()? {
        return Ok(Reference::Id(earlier));
    }

    host.note(format_args!(
        "importing {image} as {name}, which later commands will reuse"
    ));
    let job = jobs::Import {
        source: image.into(),
        name,
        size_bytes: None,
        format: None,
        is_private: false,
        credentials: host.registry_credentials.clone(),
        annotations: Annotations::default(),
    };
    let imported = snapshotter::run(host, job)?;
    Ok(Reference::Id(imported.copied.entry.record.id))
}

/// For an image in a file or a folder, a text that changes whenever the image may have.
fn stamp_of_local_image(image: &str) -> Result<Option<String>> {
    let (path, tag) = match ImageSource::parse(Path::new(image)) {
        Some(ImageSource::Layout { folder, tag }) => (folder.join("index.json"), tag),
        Some(ImageSource::Saved { file, tag }) => (file.into(), tag),
        Some(ImageSource::Registry { .. }) | None => return Ok(None),
    };
    let failed = || format!("cannot import {image}");
    let Some(resolved) = if_present(fs::canonicalize(&path)).context(failed)? else {
        return Err(Code::NotFound
            .error(format!("there is no {}", path.display()))
            .within(failed()));
    };
    let file = fs::metadata(&resolved).context(failed)?;
    let changed = (file.ctime(), file.ctime_nsec());
    Ok(Some(format!(
        "{resolved:?} {tag:?} {} {changed:?}",
        file.len()
    )))
}

/// For `docker://debian:12`, this is `images/debian-12-HASH`.
fn snapshot_name(image: &str, hash: &str) -> Result<Name> {
    let (_scheme, without_scheme) = image.split_once(':').unwrap_or_default();
    let shortened: String = without_scheme.chars().take(NAME_CHARS).collect();
    let mut words: Vec<&str> = shortened
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    words.push(hash);
    Name::try_from(format!("images/{}", words.join("-")))
}
