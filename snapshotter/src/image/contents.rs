//! Where a regular file's bytes lie, so that they can stay there until the filesystem is written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use snapblk_cache::model::block::{Block, Extent, index, nonzero_runs};
use snapblk_cache::{Code, Result};

use super::host_file::HostFile;
use super::stream::FileRange;

/// How much of a file is read at a time.
const STEP_BLOCKS: u32 = 256;
/// How much of each end of a file goes into its fingerprint.
const SAMPLE_BYTES: usize = 1024;

pub struct Contents {
    pub backing: Backing,
    pub size_bytes: u64,
    /// These are in order, and do not overlap. Whatever they leave out is zeroes.
    pub pieces: Vec<Piece>,
}

/// The file that the bytes are read from.
pub enum Backing {
    /// A tar, which stays open and is shared by all of its members.
    Archive(Arc<File>),
    /// A file in a folder. There can be millions, so each is open only while it is read.
    Host(Box<HostFile>),
    /// A layer that an earlier import has made. Such a file is never read, and had this much data.
    Imported { data_bytes: u64 },
}

/// A part of a file that is not a hole.
#[derive(Clone, Copy)]
pub struct Piece {
    pub file_offset: u64,
    pub backing_offset: u64,
    pub bytes: u64,
}

impl Piece {
    fn file_end(&self) -> u64 {
        self.file_offset + self.bytes
    }
}

impl Contents {
    /// The blocks of the file that may hold more than zeroes, each of them once.
    pub fn blocks(&self) -> impl Iterator<Item = Extent> {
        let mut previous_end = Block(0);
        self.pieces.iter().filter_map(move |piece| {
            // A piece may start in the block where the one before it ends.
            let blocks = Extent::covering(piece.file_offset, piece.bytes).starting_at(previous_end);
            previous_end = blocks.end;
            (!blocks.is_empty()).then_some(blocks)
        })
    }

    /// The length of [`Self::blocks`].
    pub fn data_bytes(&self) -> u64 {
        match self.backing {
            Backing::Imported { data_bytes } => data_bytes,
            _ => self.blocks().map(|run| run.bytes() as u64).sum(),
        }
    }

    /// Calls `visit` with each run of the file's blocks that are not zero, and its bytes.
    pub fn for_each_run(&self, mut visit: impl FnMut(Extent, &[u8]) -> Result<()>) -> Result<()> {
        if self.pieces.is_empty() {
            return Ok(());
        }
        let reader = self.open()?;
        let mut buffer = Vec::new();
        for step in self.blocks().flat_map(|run| run.pieces(STEP_BLOCKS)) {
            buffer.resize(step.bytes(), 0);
            reader.read(&mut buffer, step.start.offset())?;
            for run in nonzero_runs(step.start, &buffer) {
                let start = step.until(run.start).bytes();
                visit(run, &buffer[start..][..run.bytes()])?;
            }
        }
        Ok(())
    }

    /// A hash of the file's length and of its two ends. It is quick to take, and says only that two files
    /// are worth comparing.
    pub fn fingerprint(&self) -> Result<u64> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.size_bytes.to_le_bytes());
        if !self.pieces.is_empty() {
            let reader = self.open()?;
            let mut sample = [0; SAMPLE_BYTES];
            for offset in [0, self.size_bytes.saturating_sub(SAMPLE_BYTES as u64)] {
                reader.read(&mut sample, offset)?;
                hasher.update(&sample);
            }
        }
        let [first, ..]: [[u8; 8]; 4] = zerocopy::transmute!(*hasher.finalize().as_bytes());
        Ok(u64::from_le_bytes(first))
    }

    pub fn open(&self) -> Result<ContentsReader<'_>> {
        Ok(ContentsReader {
            contents: self,
            file: self.open_backing()?,
        })
    }

    /// A stream of the bytes as they are stored. For a file without holes, that is the file.
    pub fn stored(&self) -> Result<FileRange<Arc<File>>> {
        let range = match (self.pieces.first(), self.pieces.last()) {
            (Some(first), Some(last)) => first.backing_offset..last.backing_offset + last.bytes,
            _ => 0..0,
        };
        Ok(FileRange::new(self.open_backing()?, range))
    }

    /// The memory that this holds beyond its own size.
    pub fn heap_bytes(&self) -> usize {
        let piece_bytes = self.pieces.capacity() * size_of::<Piece>();
        match &self.backing {
            Backing::Archive(_) | Backing::Imported { .. } => piece_bytes,
            Backing::Host(file) => piece_bytes + file.memory_bytes(),
        }
    }

    fn open_backing(&self) -> Result<Arc<File>> {
        match &self.backing {
            Backing::Archive(archive) => Ok(Arc::clone(archive)),
            Backing::Host(file) => Ok(Arc::new(file.open()?)),
            Backing::Imported { .. } => {
                Err(Code::Failed.error("a file of an earlier import cannot be read again"))
            }
        }
    }
}

/// The contents of a file, open for reading.
pub struct ContentsReader<'a> {
    contents: &'a Contents,
    file: Arc<File>,
}

impl ContentsReader<'_> {
    /// Fills `buffer` from `offset` on. Holes, and whatever lies past the end, read as zeroes.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.fill(0);
        let end = offset + buffer.len() as u64;
        let pieces = &self.contents.pieces;
        let first = pieces.partition_point(|piece| piece.file_end() <= offset);

        for piece in &pieces[first..] {
            if piece.file_offset >= end {
                break;
            }
            let from = piece.file_offset.max(offset);
            let to = piece.file_end().min(end);
            let part = &mut buffer[index(from - offset)..index(to - offset)];
            self.read_backing(part, piece.backing_offset + (from - piece.file_offset))?;
        }
        Ok(())
    }

    fn read_backing(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let Err(error) = self.file.read_exact_at(buffer, offset) else {
            return Ok(());
        };
        match &self.contents.backing {
            Backing::Archive(_) | Backing::Imported { .. } => Err(error.into()),
            Backing::Host(file) => Err(file.read_error(error)),
        }
    }
}
