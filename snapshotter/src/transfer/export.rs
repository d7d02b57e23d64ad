//! Export: a part of a snapshot as one raw image or one VHS, in a file or down a pipe.

use std::fs::{self, File, Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use snapblk_cache::catalog::{Entry, Layered};
use snapblk_cache::host::medium;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{Block, Extent, index};
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Result};

use crate::image::Format;
use crate::jobs::Copied;
use crate::progress::Progress;
use crate::transfer::pull;
use crate::transfer::work::Work;
use crate::vhs;

const STREAM_STEP_BLOCKS: u32 = 256;

/// With `stream`, writes to that, and `target` only names it.
pub fn export(
    work: &mut Work<'_>,
    snapshot: Entry,
    part: &Layered,
    target: &Path,
    stream: Option<File>,
    format: Format,
) -> Result<Copied> {
    pull::mend(work, &part.layers)?;
    let stack = Stack::open(work.catalog.root(), &part.layers)?;
    let image = Image {
        stack,
        size_bytes: part.size_bytes,
        format,
        progress: work.progress,
    };
    let write = || match (stream, if_present(fs::metadata(target))?) {
        (Some(stream), _) => image.stream(&stream),
        (None, Some(existing)) if existing.is_dir() => {
            Err(Code::Usage.error("it is a directory; name a file"))
        }
        (None, Some(existing)) if !existing.is_file() => {
            image.stream(&File::options().write(true).open(target)?)
        }
        (None, Some(_)) => image.replace(&fs::canonicalize(target)?),
        (None, None) => image.replace(&std::path::absolute(target)?),
    };
    write().context(|| format!("cannot write {}", target.display()))?;
    Ok(Copied {
        entry: snapshot,
        data_bytes: image.stack.data_bytes(),
    })
}

struct Image<'a> {
    stack: Stack,
    size_bytes: u64,
    format: Format,
    progress: &'a Progress,
}

impl Image<'_> {
    /// The file gets its name only when it is whole and durable.
    fn replace(&self, target: &Path) -> Result<()> {
        let folder = target.parent().filter(|folder| folder.is_dir());
        let folder = folder.ok_or_else(|| Code::NotFound.error("its folder does not exist"))?;
        let file = tempfile::Builder::new()
            .prefix(".snapblk-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        if let Some(old) = if_present(fs::metadata(target))? {
            copy_access(&old, file.as_file())?;
        }
        if self.format == Format::Raw {
            self.progress.stage("copying", self.stack.data_bytes());
            self.stack
                .copy_to(file.as_file(), |bytes| self.progress.advance(bytes))?;
            file.as_file().set_len(self.size_bytes)?;
        } else {
            self.stream(file.as_file())?;
        }
        medium::sync(file.as_file())?;
        self.progress.advance(0)?;
        file.persist(target).map_err(|failed| failed.error)?;
        Ok(medium::sync_folder(folder)?)
    }

    /// Writes from start to end, with a raw image's zeroes spelled out.
    fn stream(&self, mut out: &File) -> Result<()> {
        if self.format == Format::Vhs {
            self.progress.stage("compressing", self.stack.data_bytes());
            vhs::encode(
                &self.stack,
                self.stack.extents(false),
                self.size_bytes,
                self.progress,
                |bytes| Ok(out.write_all(bytes)?),
            )?;
        } else {
            self.progress.stage("copying", self.size_bytes);
            let mut bytes = Vec::new();
            for piece in (Extent {
                start: Block(0),
                end: Block::at_or_after(self.size_bytes),
            })
            .pieces(STREAM_STEP_BLOCKS)
            {
                bytes.resize(piece.bytes(), 0);
                self.stack.read(piece, &mut bytes)?;
                out.write_all(
                    &bytes[..piece
                        .bytes()
                        .min(index(self.size_bytes - piece.start.offset()))],
                )?;
                self.progress.advance(piece.bytes() as u64)?;
            }
        }
        match medium::sync(out) {
            // A pipe has nothing to sync.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
            other => Ok(other?),
        }
    }
}

/// Gives a file that is still empty the owner and the mode of the one that it will replace.
fn copy_access(old: &Metadata, new: &File) -> std::io::Result<()> {
    // Only root may give a file away.
    let _ = fchown(new, Some(old.uid()), None);
    // The old group's rights must not go to another.
    let rights = if fchown(new, None, Some(old.gid())).is_ok() {
        0o777
    } else {
        0o707
    };
    new.set_permissions(Permissions::from_mode(old.mode() & rights))
}
