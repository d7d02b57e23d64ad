//! Parses the name of a container image, in the notation of skopeo and podman.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Where a container image is.
#[expect(missing_docs, reason = "each variant shows where its fields come from")]
pub enum Source<'a> {
    /// `docker://REFERENCE`
    Registry { reference: &'a [u8] },
    /// `oci:FOLDER[:TAG]`
    Layout {
        folder: &'a Path,
        tag: Option<&'a [u8]>,
    },
    /// `docker-archive:FILE[:NAME:TAG]`
    Saved {
        file: &'a Path,
        tag: Option<&'a [u8]>,
    },
}

impl<'a> Source<'a> {
    /// Returns `None` for a plain path.
    pub fn parse(source: &'a Path) -> Option<Self> {
        let text = source.as_os_str().as_bytes();
        if let Some(reference) = text.strip_prefix(b"docker://") {
            Some(Self::Registry { reference })
        } else if let Some(rest) = text.strip_prefix(b"oci:") {
            let (folder, tag) = split_tag(rest);
            Some(Self::Layout { folder, tag })
        } else if let Some(rest) = text.strip_prefix(b"docker-archive:") {
            let (file, tag) = split_tag(rest);
            Some(Self::Saved { file, tag })
        } else {
            None
        }
    }
}

/// Splits `PATH[:TAG]` at the first colon, because a tag can have colons of its own.
fn split_tag(text: &[u8]) -> (&Path, Option<&[u8]>) {
    let as_path = |bytes| Path::new(OsStr::from_bytes(bytes));
    match text.iter().position(|&byte| byte == b':') {
        Some(colon) => (as_path(&text[..colon]), Some(&text[colon + 1..])),
        None => (as_path(text), None),
    }
}
