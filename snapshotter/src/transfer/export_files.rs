//! Export of a snapshot's files, as a tar or as a container image.

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Entry;
use snapblk_cache::{Code, Context, Result};

use super::copied::Copied;
use super::files::{with_view, with_views};
use super::output_file;
use super::work::Work;
use crate::free_space::MarginWriter;
use crate::image::container::{NewImage, Source};
use crate::image::files::tar::{self, Members};
use crate::image::files::{compare, walk};
use crate::image::quote::quoted;

const BUFFER_BYTES: usize = 1 << 20;
const DEFAULT_TAG: &str = "latest";

/// Writes a snapshot's files.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExportFiles {
    /// The snapshot.
    pub snapshot: Entry,
    /// With this, only what has changed since.
    pub since: Option<Entry>,
    /// The file, or the image as `oci:DIR[:TAG]`. If a stream comes with the job, this only names it in messages.
    pub target: OsString,
    /// What the target is.
    pub format: FilesFormat,
}

/// What a snapshot's files are written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FilesFormat {
    /// One tar.
    Tar,
    /// An image in an OCI layout.
    Image,
}

pub fn export(work: &mut Work<'_>, request: ExportFiles) -> Result<Copied> {
    let ExportFiles {
        snapshot,
        since,
        target,
        format,
    } = request;
    let (target, since) = (Path::new(&target), since.as_ref());
    let written = match format {
        FilesFormat::Tar => export_tar(work, &snapshot, since, target),
        FilesFormat::Image => export_image(work, &snapshot, since, target),
    };
    let data_bytes =
        written.context(|| format!("cannot export \"{snapshot}\" to {}", target.display()))?;
    Ok(Copied {
        entry: snapshot,
        data_bytes,
    })
}

fn export_tar(
    work: &mut Work<'_>,
    snapshot: &Entry,
    since: Option<&Entry>,
    target: &Path,
) -> Result<u64> {
    output_file::write(target, work.stream.take(), work.progress, |file| {
        let mut output = BufWriter::with_capacity(BUFFER_BYTES, MarginWriter::new(file)?);
        let data_bytes = match since {
            Some(base) => write_changes(work, base, snapshot, &mut output)?,
            None => write_whole(work, snapshot, FilesFormat::Tar, &mut output)?,
        };
        output.flush()?;
        Ok(data_bytes)
    })
}

/// With `since`, the image has two layers: all of that snapshot, and the changes.
fn export_image(
    work: &mut Work<'_>,
    snapshot: &Entry,
    since: Option<&Entry>,
    target: &Path,
) -> Result<u64> {
    let Some(Source::Layout { folder, tag }) = Source::parse(target) else {
        return Err(Code::Usage.error("name the image as oci:DIR:TAG"));
    };
    if folder.as_os_str().is_empty() {
        return Err(Code::Usage.error("it has no folder; name the image as oci:DIR:TAG"));
    }
    let tag = tag.map_or(Ok(DEFAULT_TAG), parse_tag)?;

    let mut image = NewImage::begin(folder)?;
    let bottom = since.unwrap_or(snapshot);
    let mut data_bytes =
        image.add_layer(|output| write_whole(work, bottom, FilesFormat::Image, output))?;
    if let Some(base) = since {
        data_bytes += image.add_layer(|output| write_changes(work, base, snapshot, output))?;
    }
    work.progress.check_not_interrupted()?;
    image.finish(tag, snapshot.record.details.image.as_ref())?;
    Ok(data_bytes)
}

fn parse_tag(tag: &[u8]) -> Result<&str> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._:@+/".contains(byte);
    let has_plain_ends = [tag.first(), tag.last()]
        .iter()
        .all(|end| end.is_some_and(u8::is_ascii_alphanumeric));
    match str::from_utf8(tag) {
        Ok(text) if has_plain_ends && tag.iter().all(is_allowed) => Ok(text),
        _ => Err(Code::Usage.error(format!(
            "{} is no tag; use letters and digits, with any of -._:@+/ between them",
            quoted(tag)
        ))),
    }
}

fn write_whole(
    work: &mut Work<'_>,
    snapshot: &Entry,
    format: FilesFormat,
    output: &mut dyn Write,
) -> Result<u64> {
    let progress = work.progress;
    with_view(work, snapshot, |view| {
        let members = Members::whole(walk::all_files(view)?);
        if format == FilesFormat::Image {
            members.check_fit_for_layer()?;
        }
        tar::write(view, &members, output, progress)
    })
}

fn write_changes(
    work: &mut Work<'_>,
    base: &Entry,
    snapshot: &Entry,
    output: &mut dyn Write,
) -> Result<u64> {
    let progress = work.progress;
    with_views(work, base, snapshot, |old, new, differing| {
        let members = Members::changes(compare::compare_for_layer(old, new, differing)?);
        members.check_fit_for_layer()?;
        tar::write(new, &members, output, progress)
    })
}
