//! What a registry and an OCI layout have in common: they hand out an image's parts by digest.

use std::io::Read;

use snapblk_cache::{Context, Result};

use super::digest::Digest;
use super::manifest;

/// The bytes of one part of an image, which have not been checked against its digest.
pub type Blob<'a> = Box<dyn Read + 'a>;

pub trait Blobs: Sync {
    /// Opens a layer or a configuration.
    fn open_blob(&self, digest: &Digest) -> Result<Blob<'_>>;

    /// Opens a manifest or an index, which a registry keeps apart from the other blobs.
    fn open_manifest(&self, digest: &Digest) -> Result<Blob<'_>>;

    /// Reads a manifest or an index, and checks it against its digest.
    fn read_manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        let context = || format!("manifest {digest}");
        let blob = self.open_manifest(digest).context(context)?;
        manifest::read_checked(blob, Some(digest)).context(context)
    }

    /// Reads a configuration, and checks it against its digest.
    fn read_config(&self, digest: &Digest) -> Result<Vec<u8>> {
        let context = || format!("configuration {digest}");
        let blob = self.open_blob(digest).context(context)?;
        manifest::read_checked(blob, Some(digest)).context(context)
    }
}
