//! Images in a folder, as the OCI image layout has them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use snapblk_cache::{Code, Context, Result};

use super::digest::{Digest, damaged};
use super::manifest::{self, Descriptor, Manifest};
use super::{Blobs, no_single_image};

pub struct Layout<'a>(pub &'a Path);

impl Layout<'_> {
    /// The index's entries with this tag, or with the only tag that it has. Several are for several platforms.
    pub fn entries(&self, tag: Option<&[u8]>) -> Result<Vec<Descriptor>> {
        let file = self.open("index.json")?.ok_or_else(|| {
            Code::NotFound
                .error("there is no folder with an index.json there; name an OCI image layout")
        })?;
        let index: Manifest = manifest::read(file)
            .and_then(|bytes| manifest::parse(&bytes))
            .context(|| "index.json")?;
        let mut entries = index.manifests.unwrap_or_default();
        let is_wanted =
            |entry: &Descriptor| tag.is_none() || tag_of(entry).map(str::as_bytes) == tag;
        let mut wanted = entries.iter().filter(|entry| is_wanted(entry)).map(tag_of);
        if !wanted
            .next()
            .is_some_and(|first| wanted.all(|other| other == first))
        {
            return Err(no_single_image(tag, entries.iter().filter_map(tag_of)));
        }
        entries.retain(is_wanted);
        let mut images = HashMap::new();
        // Attestations share the platform "unknown", and are never chosen.
        for entry in entries.iter().filter(|entry| entry.could_run()) {
            if images
                .insert(&entry.platform, &entry.digest)
                .is_some_and(|other| *other != entry.digest)
            {
                let remedy = "copy one to a layout of its own, or import a tar of \"docker save\" by NAME:TAG";
                return Err(
                    Code::Usage.error(format!("several of its images have the same tag; {remedy}"))
                );
            }
        }
        Ok(entries)
    }

    /// Only a regular file counts, and opening does not wait, as it would for a FIFO.
    fn open(&self, name: &str) -> Result<Option<File>> {
        let (path, flags) = (
            self.0.join(name),
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        );
        let file = match rustix::fs::open(&path, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            other => File::from(other.context(|| format!("cannot open {}", path.display()))?),
        };
        Ok(file.metadata()?.is_file().then_some(file))
    }
}

impl Blobs for Layout<'_> {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let file = self.open(&format!("blobs/sha256/{}", digest.hex()))?;
        Ok(Box::new(
            file.ok_or_else(|| damaged("its file is missing"))?,
        ))
    }
}

fn tag_of(entry: &Descriptor) -> Option<&str> {
    entry
        .annotations
        .as_ref()?
        .get("org.opencontainers.image.ref.name")
        .map(String::as_str)
}
