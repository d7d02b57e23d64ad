//! Checks a VMM's memory file or state file, and copies it into a layer.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{self, BLOCK_BYTES, Block, Extent, ZERO_BLOCK};
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::limits::{MAX_DISK_BYTES, MAX_VM_STATE_BYTES};
use snapblk_cache::{Code, Context, Result};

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
        let Some(metadata) = if_present(fs::metadata(path))? else {
            return Err(Code::NotFound.error("no such file"));
        };
        if !metadata.is_file() {
            return Err(Code::Usage.error("it is not a regular file"));
        }
        Self::check(File::open(path)?, rule)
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
        let whole_file = Extent {
            start: Block(0),
            end: Block::at_or_after(self.size_bytes),
        };
        let data = layer.create_data(whole_file.end)?;

        let mut extents = Extents::default();
        let mut new = Vec::new();
        let mut old = Vec::new();
        for piece in whole_file.pieces(PIECE_BLOCKS) {
            self.read(piece, &mut new)?;
            old.resize(piece.bytes(), 0);
            below.read(piece, &mut old)?;

            for (run, content) in changed_runs(piece.start, &old, &new) {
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

/// The runs of blocks in which `new` differs from `old`, and what `new` has in each. Both buffers
/// begin at block `start`.
fn changed_runs(mut start: Block, old: &[u8], new: &[u8]) -> Vec<(Extent, Content)> {
    let changes: Vec<Option<Content>> = old
        .chunks(BLOCK_BYTES)
        .zip(new.chunks(BLOCK_BYTES))
        .map(|(old, new)| change_in_block(old, new))
        .collect();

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

fn change_in_block(old: &[u8], new: &[u8]) -> Option<Content> {
    if new == old {
        None
    } else if new == ZERO_BLOCK {
        Some(Content::Zero)
    } else {
        Some(Content::Data)
    }
}
