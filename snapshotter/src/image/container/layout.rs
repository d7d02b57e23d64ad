//! Reads images from a folder in the OCI image layout.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use snapblk_cache::{Code, Context, Result};

use super::blobs::{Blob, Blobs};
use super::choices::no_single_image;
use super::digest::{Digest, damaged};
use super::manifest::{self, Descriptor, Manifest};

pub struct Layout {
    pub folder: PathBuf,
}

impl Layout {
    /// The entries of the layout's index that have this tag, or else the index's only tag. If there
    /// are several, they are for different platforms.
    pub fn entries(&self, tag: Option<&[u8]>) -> Result<Vec<Descriptor>> {
        let mut entries = self.read_index()?;
        let is_wanted = |entry: &Descriptor| tag.is_none() || entry.tag().map(str::as_bytes) == tag;

        let wanted = entries.iter().filter(|entry| is_wanted(entry));
        let mut wanted_tags: Vec<_> = wanted.map(Descriptor::tag).collect();
        wanted_tags.dedup();
        if wanted_tags.len() != 1 {
            let tags = entries.iter().filter_map(Descriptor::tag);
            return Err(no_single_image(tag, tags));
        }

        entries.retain(is_wanted);
        check_one_image_per_platform(&entries)?;
        Ok(entries)
    }

    fn read_index(&self) -> Result<Vec<Descriptor>> {
        let Some(file) = self.open("index.json")? else {
            return Err(Code::NotFound
                .error("there is no folder with an index.json there; name an OCI image layout"));
        };
        let index: Manifest = manifest::read_and_parse(file).context(|| "index.json")?;
        Ok(index.manifests.unwrap_or_default())
    }

    /// Returns `None` unless there is a regular file of that name.
    fn open(&self, name: &str) -> Result<Option<File>> {
        let path = self.folder.join(name);
        // If it is a FIFO, opening it must not wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::open(&path, flags, Mode::empty()) {
            Ok(descriptor) => File::from(descriptor),
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            Err(errno) => return Err(errno).context(|| format!("cannot open {}", path.display())),
        };
        if !file.metadata()?.is_file() {
            return Ok(None);
        }
        Ok(Some(file))
    }
}

impl Blobs for Layout {
    fn open_blob(&self, digest: &Digest) -> Result<Blob<'_>> {
        match self.open(&format!("blobs/sha256/{}", digest.hex()))? {
            Some(file) => Ok(Box::new(file)),
            None => Err(damaged("its file is missing")),
        }
    }

    fn open_manifest(&self, digest: &Digest) -> Result<Blob<'_>> {
        self.open_blob(digest)
    }
}

/// Refuses entries among which we could only guess.
fn check_one_image_per_platform(entries: &[Descriptor]) -> Result<()> {
    let mut digests = HashMap::new();
    for entry in entries {
        // Entries that are never chosen may repeat, as attestations do with the platform "unknown".
        let Some(fit) = entry.fit() else {
            continue;
        };
        let earlier = digests.insert(fit, &entry.digest);
        if earlier.is_some_and(|earlier| *earlier != entry.digest) {
            return Err(Code::Usage.error(
                "several of its images have the same tag; copy one to a layout of its own, \
                 or import a tar of \"docker save\" by NAME:TAG",
            ));
        }
    }
    Ok(())
}
