//! Checks a VMM's memory file or state file, and copies it into a layer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use snapblk_cache::host::{medium, process};
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Block, Extent, ZERO_BLOCK};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::limits::{MAX_DISK_BYTES, MAX_VM_STATE_BYTES};
use snapblk_cache::{Code, Context, Result};

use super::holes;
use crate::engine::privileged;

/// How many blocks are read and compared at a time.
const PIECE_BLOCKS: u32 = 256;

/// The lengths that one kind of file may have. None may be empty.
struct SizeRule {
    multiple_of: u64,
    max_bytes: u64,
    description: &'static str,
}

const MEMORY_RULE: SizeRule = SizeRule {
    multiple_of: BLOCK_BYTES as u64,
    max_bytes: MAX_DISK_BYTES,
    description: "a memory file must have whole pages, and at most 8 TiB",
};

const STATE_RULE: SizeRule = SizeRule {
    multiple_of: 1,
    max_bytes: MAX_VM_STATE_BYTES,
    description: "a state file must have 1 byte to 16 MiB",
};

pub struct InputFile {
    file: File,
    pub size_bytes: u64,
}

impl InputFile {
    pub fn open_memory(path: &Path) -> Result<Self> {
        Self::open(path, &MEMORY_RULE).context(|| format!("cannot use {}", path.display()))
    }

    pub fn open_state(path: &Path) -> Result<Self> {
        Self::open(path, &STATE_RULE).context(|| format!("cannot use {}", path.display()))
    }

    /// Checks a state file that is open already.
    pub fn state(file: File) -> Result<Self> {
        Self::check(file, &STATE_RULE).context(|| "cannot use the VM's state")
    }

    fn open(path: &Path, rule: &SizeRule) -> Result<Self> {
        let Some(found) = privileged::open_path(path)? else {
            return Err(Code::NotFound.error("no such file"));
        };
        if !found.metadata()?.is_file() {
            return Err(Code::Usage.error("it is not a regular file"));
        }
        Self::check(File::open(process::path_for_us(&found))?, rule)
    }

    fn check(file: File, rule: &SizeRule) -> Result<Self> {
        let size_bytes = file.metadata()?.len();
        let is_in_range = (1..=rule.max_bytes).contains(&size_bytes);
        if !is_in_range || !size_bytes.is_multiple_of(rule.multiple_of) {
            let message = format!("it has {size_bytes} bytes, but {}", rule.description);
            return Err(Code::Usage.error(message));
        }
        Ok(Self { file, size_bytes })
    }

    /// Writes the blocks in which this file differs from `below` to `layer`, and seals that.
    /// Returns those blocks.
    pub fn store_changes(&self, below: &Stack, layer: &Layer) -> Result<Extents> {
        let mut old = Vec::new();
        self.store(&[self.whole_file()], layer, |piece, new| {
            old.resize(piece.bytes(), 0);
            below.read(piece, &mut old)?;
            let pairs = old.chunks(BLOCK_BYTES).zip(new.chunks(BLOCK_BYTES));
            Ok(pairs
                .map(|(old, new)| (new != old).then(|| content_of(new)))
                .collect())
        })
    }

    /// Like [`Self::store_changes`], for a file whose holes are the blocks that have not changed.
    pub fn store_diff(&self, layer: &Layer) -> Result<Extents> {
        let written = holes::written_extents(&self.file, self.size_bytes)?;
        let extents = self.store(&written, layer, |_, new| {
            Ok(new
                .chunks(BLOCK_BYTES)
                .map(|new| Some(content_of(new)))
                .collect())
        })?;

        if written == [self.whole_file()] && extents.bytes(Content::Zero) > 0 {
            return Err(Code::Usage.error(
                "it has no holes, so its pages of zeroes may be holes that a copy has filled; give \
                 the very file that Firecracker wrote, or use --memory if this is a full snapshot",
            ));
        }
        Ok(extents)
    }

    fn whole_file(&self) -> Extent {
        Extent {
            start: Block(0),
            end: Block::at_or_after(self.size_bytes),
        }
    }

    /// Stores some of the blocks in `ranges`. `choose` is given a piece and its bytes, and says for
    /// each of its blocks what the layer gets, if anything.
    fn store(
        &self,
        ranges: &[Extent],
        layer: &Layer,
        mut choose: impl FnMut(Extent, &[u8]) -> Result<Vec<Option<Content>>>,
    ) -> Result<Extents> {
        let data = layer.create_data(self.whole_file().end)?;

        let mut extents = Extents::default();
        let mut new = Vec::new();
        for piece in ranges.iter().flat_map(|range| range.pieces(PIECE_BLOCKS)) {
            self.read(piece, &mut new)?;
            for (run, content) in runs_of(piece.start, &choose(piece, &new)?) {
                if content == Content::Data {
                    let offset_in_piece = piece.until(run.start).bytes();
                    let bytes = &new[offset_in_piece..][..run.bytes()];
                    medium::write(&data, bytes, run.start.offset())?;
                }
                extents.push(run, content);
            }
        }

        layer.seal_new(&data, &extents)?;
        Ok(extents)
    }

    /// Reads some blocks into `buffer`. What lies past the end of the file reads as zeroes.
    fn read(&self, piece: Extent, buffer: &mut Vec<u8>) -> Result<()> {
        let remaining_bytes = block::index(self.size_bytes - piece.start.offset());
        buffer.resize(remaining_bytes.min(piece.bytes()), 0);
        self.file.read_exact_at(buffer, piece.start.offset())?;
        buffer.resize(piece.bytes(), 0);
        Ok(())
    }
}

/// Joins neighbouring blocks that have changed alike. The first of `changes` is for block `start`.
fn runs_of(mut start: Block, changes: &[Option<Content>]) -> Vec<(Extent, Content)> {
    let mut runs = Vec::new();
    for alike in changes.chunk_by(|a, b| a == b) {
        let run = Extent::new(start, block::whole_blocks(alike.len() * BLOCK_BYTES));
        if let Some(content) = alike[0] {
            runs.push((run, content));
        }
        start = run.end;
    }
    runs
}

fn content_of(block: &[u8]) -> Content {
    if block == ZERO_BLOCK {
        Content::Zero
    } else {
        Content::Data
    }
}
