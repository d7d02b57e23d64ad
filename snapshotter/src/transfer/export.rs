//! Export: writes one part of a snapshot as a raw image or a VHS, to a file or down a pipe.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use rustix::fs::OFlags;
use snapblk_cache::catalog::{Entry, PartContents};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{self, Block, Extent};
use snapblk_cache::{Context, Result};

use super::copied::Copied;
use super::work::Work;
use super::{fetch, output_file};
use crate::free_space::{self, MarginWriter};
use crate::image::Format;
use crate::progress::Progress;
use crate::vhs;

/// How many blocks of a raw image go down a pipe with each write.
const STREAM_STEP_BLOCKS: u32 = 256;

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
    output_file::write(target, stream, work.progress, |file| image.write(file))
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

    /// Writes from start to end. It seeks only in an empty, regular file.
    fn write(&self, mut output: &File) -> Result<()> {
        match self.format {
            Format::Raw if can_have_holes(output)? => {
                self.write_sparse(output)?;
                output.seek(SeekFrom::End(0))?;
            }
            Format::Raw => self.stream_raw(output)?,
            Format::Vhs => self.stream_vhs(output)?,
        }
        Ok(())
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

    fn stream_vhs(&self, output: &File) -> Result<()> {
        self.progress.stage("compressing", self.stack.data_bytes());
        let extents = self.stack.extents(false);
        let mut output = MarginWriter::new(output)?;
        let write = |bytes: &[u8]| Ok(output.write_all(bytes)?);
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
