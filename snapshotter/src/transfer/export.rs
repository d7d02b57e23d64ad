//! Export: writes one part of a snapshot as a raw image or a VHS, to a file or down a pipe.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::OFlags;
use snapblk_cache::catalog::{Entry, PartContents};
use snapblk_cache::host::medium;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{self, Block, Extent};
use snapblk_cache::model::error::if_present;
use snapblk_cache::{Code, Context, Result};

use super::copied::Copied;
use super::fetch;
use super::work::Work;
use crate::free_space::{self, Margin};
use crate::image::Format;
use crate::progress::Progress;
use crate::vhs;

/// How many blocks of a raw image go down a pipe with each write.
const STREAM_STEP_BLOCKS: u32 = 256;
/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;
const ALL_PERMISSIONS: u32 = 0o777;
const GROUP_PERMISSIONS: u32 = 0o070;

/// Writes `part` of the snapshot to `target`. With `stream`, it writes to that, and `target` only names it in messages.
pub fn export(
    work: &mut Work<'_>,
    snapshot: Entry,
    part: &PartContents,
    target: &Path,
    stream: Option<File>,
    format: Format,
) -> Result<Copied> {
    let stack = fetch::open_stack(work, &part.layers, None)?;
    let image = Image {
        root: work.catalog.root(),
        stack,
        size_bytes: part.size_bytes,
        format,
        progress: work.progress,
    };
    image
        .write(target, stream)
        .context(|| format!("cannot write {}", target.display()))?;
    Ok(Copied {
        entry: snapshot,
        data_bytes: image.stack.data_bytes(),
    })
}

/// The image that is to be written.
struct Image<'a> {
    root: &'a Root,
    stack: Stack,
    size_bytes: u64,
    format: Format,
    progress: &'a Progress,
}

impl Image<'_> {
    /// Writes it in the way that suits the target.
    fn write(&self, target: &Path, stream: Option<File>) -> Result<()> {
        if let Some(stream) = stream {
            return self.write_stream(&stream);
        }
        let Some(existing) = if_present(fs::metadata(target))? else {
            return self.write_file(&std::path::absolute(target)?);
        };

        if existing.is_dir() {
            Err(Code::Usage.error("it is a directory; name a file"))
        } else if existing.is_file() {
            // If the target is a symbolic link, the file that it leads to is replaced.
            self.write_file(&fs::canonicalize(target)?)
        } else {
            let device_or_pipe = File::options().write(true).open(target)?;
            self.write_stream(&device_or_pipe)
        }
    }

    /// Writes a temporary file, which takes the target's name only when it is whole and durable.
    fn write_file(&self, target: &Path) -> Result<()> {
        let Some(folder) = target.parent().filter(|folder| folder.is_dir()) else {
            return Err(Code::NotFound.error("its folder does not exist"));
        };
        let temporary = tempfile::Builder::new()
            .prefix(".snapblk-")
            .permissions(Permissions::from_mode(NEW_FILE_MODE))
            .tempfile_in(folder)?;
        let file = temporary.as_file();
        if let Some(old) = if_present(fs::metadata(target))? {
            copy_owner_and_mode(&old, file)?;
        }

        match self.format {
            Format::Raw => self.write_sparse(file)?,
            Format::Vhs => self.write_stream(file)?,
        }
        medium::sync(file)?;

        // An interrupted export replaces nothing.
        self.progress.check_not_interrupted()?;
        temporary.persist(target).map_err(|failed| failed.error)?;
        medium::sync_folder(folder)?;
        Ok(())
    }

    /// Writes a raw image, with holes for its zeroes.
    fn write_sparse(&self, file: &File) -> Result<()> {
        let fits = check_fits(file, self.stack.data_bytes());
        if fits.is_err() && !self.can_share_blocks_with(file) {
            return fits;
        }

        self.progress.stage("copying", self.stack.data_bytes());
        self.stack
            .copy_to(file, &[], |bytes| self.progress.advance(bytes))?;
        file.set_len(self.size_bytes)?;
        Ok(())
    }

    /// Whether a copy from the root into this empty file makes reflinks, which take no space.
    fn can_share_blocks_with(&self, file: &File) -> bool {
        tempfile::tempfile_in(self.root.run())
            .is_ok_and(|empty| rustix::fs::ioctl_ficlone(file, empty).is_ok())
    }

    /// Writes from start to end, and syncs. It seeks only in an empty, regular file.
    fn write_stream(&self, mut output: &File) -> Result<()> {
        match self.format {
            Format::Raw if can_have_holes(output)? => {
                self.write_sparse(output)?;
                output.seek(SeekFrom::End(0))?;
            }
            Format::Raw => self.stream_raw(output)?,
            Format::Vhs => self.stream_vhs(output)?,
        }
        match medium::sync(output) {
            Ok(()) => Ok(()),
            // A pipe has nothing to sync.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes every byte of a raw image, even its zeroes.
    fn stream_raw(&self, mut output: &File) -> Result<()> {
        check_fits(output, self.size_bytes)?;
        self.progress.stage("copying", self.size_bytes);
        let whole = Extent {
            start: Block(0),
            end: Block::at_or_after(self.size_bytes),
        };

        let mut buffer = Vec::new();
        for piece in whole.pieces(STREAM_STEP_BLOCKS) {
            buffer.resize(piece.bytes(), 0);
            self.stack.read(piece, &mut buffer)?;

            // The image may end in the middle of its last block.
            let remaining_bytes = block::index(self.size_bytes - piece.start.offset());
            output.write_all(&buffer[..piece.bytes().min(remaining_bytes)])?;
            self.progress.advance(piece.bytes() as u64)?;
        }
        Ok(())
    }

    fn stream_vhs(&self, mut output: &File) -> Result<()> {
        self.progress.stage("compressing", self.stack.data_bytes());
        let extents = self.stack.extents(false);
        let margin = if output.metadata()?.is_file() {
            Some(Margin::on_filesystem_of(output)?)
        } else {
            None
        };
        let write = |bytes: &[u8]| {
            if let Some(margin) = margin {
                margin.check(output, bytes.len() as u64)?;
            }
            Ok(output.write_all(bytes)?)
        };
        vhs::encode(&self.stack, extents, self.size_bytes, self.progress, write)?;
        Ok(())
    }
}

/// Fails if `output` is a regular file whose filesystem has no room for this many bytes.
fn check_fits(output: &File, bytes: u64) -> Result<()> {
    if !output.metadata()?.is_file() {
        return Ok(());
    }
    free_space::check_fits(bytes, free_space::available_bytes(output)?)
}

/// Whether what is skipped in `output` reads as zeroes, and each write lands where it is aimed.
fn can_have_holes(mut output: &File) -> Result<bool> {
    let metadata = output.metadata()?;
    if !metadata.is_file() || metadata.len() > 0 {
        return Ok(false);
    }
    let appends = rustix::fs::fcntl_getfl(output)?.contains(OFlags::APPEND);
    Ok(!appends && output.stream_position()? == 0)
}

/// Gives a file that is still empty the owner and the mode of the one that it will replace.
fn copy_owner_and_mode(old: &Metadata, new: &File) -> std::io::Result<()> {
    // Only root may give a file away. For anyone else, the file stays their own.
    let _ = fchown(new, Some(old.uid()), None);

    let mut mode = old.mode() & ALL_PERMISSIONS;
    let has_same_group = fchown(new, None, Some(old.gid())).is_ok();
    if !has_same_group {
        // The old group's rights must not go to another group.
        mode &= !GROUP_PERMISSIONS;
    }
    new.set_permissions(Permissions::from_mode(mode))
}
