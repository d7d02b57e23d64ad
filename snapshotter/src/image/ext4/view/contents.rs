//! Finds where the bytes of files lie, and reads them.

use std::ops::Range;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Result};

use super::open::{OpenInode, View};
use crate::image::device::Device;
use crate::image::ext4::damage::damaged;
use crate::image::ext4::inode::{FileType, MAP_BYTES};
use crate::image::ext4::mapping::{self, Child};
use crate::image::ext4::xattr::{self, Value};

/// Without extents, an inode points to this many blocks of data, and then to trees of one, two and three levels.
const DIRECT_BLOCKS: usize = 12;
const POINTER_BYTES: usize = 4;
/// About what an extent, or a block of a file's map, takes in memory.
const RUN_BYTES: usize = 96;
const READ_BYTES: u64 = 1 << 20;
const PREFETCH_BYTES: u64 = 64 << 20;
/// `PATH_MAX`, without its NUL.
const MAX_TARGET_BYTES: u64 = 4095;

/// Where the bytes of one file lie.
#[derive(Default)]
pub struct Contents {
    pub size_bytes: u64,
    /// The start of a file that lies in its inode.
    pub(super) inline: Vec<u8>,
    /// In the order of the file, and none past its end.
    runs: Vec<Run>,
    /// Every block that belongs to the file, including those of its map.
    pub(super) blocks: Vec<Range<u64>>,
}

/// Bytes that follow each other both in the file and on the disk.
struct Run {
    in_file: Range<u64>,
    disk_offset: u64,
}

/// A block of a file's map that is yet to be read.
struct Pending {
    /// The file's position among those that are being mapped.
    file: usize,
    block: u64,
    kind: MapBlock,
}

#[derive(Clone, Copy)]
enum MapBlock {
    ExtentNode {
        depth: u16,
    },
    /// Each of its pointers stands for `span` blocks of the file.
    Pointers {
        file_start: u64,
        span: u64,
    },
}

impl Contents {
    /// The parts of the file that are no holes, in order.
    pub fn data(&self) -> Vec<Range<u64>> {
        let inline = 0..self.size_bytes.min(self.inline.len() as u64);
        let mut data: Vec<Range<u64>> = Vec::from_iter((!inline.is_empty()).then_some(inline));
        for run in &self.runs {
            match data.last_mut() {
                Some(last) if last.end == run.in_file.start => last.end = run.in_file.end,
                _ => data.push(run.in_file.clone()),
            }
        }
        data
    }

    /// The bytes of the disk that hold a part of the file.
    pub fn on_disk(&self, in_file: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.runs_in(in_file)
            .map(|run| run.disk_offset..run.disk_offset + (run.in_file.end - run.in_file.start))
    }

    /// Whether a part of the file lies at the very same bytes of the disk as that part of another.
    pub(super) fn has_same_place(&self, other: &Self, in_file: &Range<u64>) -> bool {
        let place = |run: Run| (run.in_file, run.disk_offset);
        let ours = self.runs_in(in_file.clone()).map(place);
        self.inline == other.inline && ours.eq(other.runs_in(in_file.clone()).map(place))
    }

    /// The runs, cut to a part of the file.
    fn runs_in(&self, wanted: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self
            .runs
            .partition_point(|run| run.in_file.end <= wanted.start);
        self.runs[first..].iter().map_while(move |run| {
            let in_file = run.in_file.start.max(wanted.start)..run.in_file.end.min(wanted.end);
            let disk_offset = run.disk_offset + (in_file.start - run.in_file.start);
            (!in_file.is_empty()).then_some(Run {
                in_file,
                disk_offset,
            })
        })
    }

    /// Puts the runs in order, and cuts them to the file's size.
    fn finish(&mut self) -> Result<()> {
        self.runs.sort_unstable_by_key(|run| run.in_file.start);
        let mut pairs = self.runs.array_windows();
        if pairs.any(|[earlier, later]| later.in_file.start < earlier.in_file.end) {
            return Err(damaged("a file's extents overlap"));
        }
        self.runs = self.runs_in(0..self.size_bytes).collect();
        Ok(())
    }
}

/// The contents of some files, while their maps are being read.
struct Mapper {
    files: Vec<Contents>,
    /// For each file, whether its blocks are yet to be claimed.
    is_new: Vec<bool>,
    pending: Vec<Pending>,
}

impl Mapper {
    fn add_inode(&mut self, view: &mut View<'_>, inode: &OpenInode) -> Result<()> {
        let file = self.files.len();
        self.files.push(Contents::default());
        self.is_new.push(view.mapped_inodes.insert(inode.number));
        let fields = &inode.fields;
        if !matches!(
            inode.file_type,
            FileType::Regular | FileType::Folder | FileType::Symlink
        ) {
            return Ok(());
        }
        self.files[file].size_bytes = fields.size_bytes();

        let is_short_symlink =
            inode.file_type == FileType::Symlink && fields.size_bytes() < MAP_BYTES as u64;
        if is_short_symlink || fields.has_inline_data() {
            self.files[file].inline = inline_data(inode)?;
            return view.spend(self.files[file].inline.len());
        }
        if fields.has_extents() {
            return self.add_extent_node(view, file, fields.map(), None);
        }

        let (direct, trees) = fields.map().split_at(DIRECT_BLOCKS * POINTER_BYTES);
        self.add_pointers(view, file, direct, 0, 1)?;
        let mut file_start = DIRECT_BLOCKS as u64;
        let mut span = 1;
        for pointer in trees.chunks(POINTER_BYTES) {
            span *= view.reader.block_bytes / POINTER_BYTES as u64;
            self.add_pointers(view, file, pointer, file_start, span)?;
            file_start += span;
        }
        Ok(())
    }

    fn add_extent_node(
        &mut self,
        view: &mut View<'_>,
        file: usize,
        node: &[u8],
        depth: Option<u16>,
    ) -> Result<()> {
        for child in mapping::decode_node(node, depth)? {
            match child {
                Child::Data {
                    file_start,
                    blocks,
                    is_written: true,
                } => {
                    self.add_data(view, file, file_start, blocks)?;
                }
                Child::Data { blocks, .. } => self.claim(view, file, blocks)?,
                Child::Node { block, depth } => {
                    self.add_map_block(view, file, block, MapBlock::ExtentNode { depth })?;
                }
            }
        }
        Ok(())
    }

    fn add_pointers(
        &mut self,
        view: &mut View<'_>,
        file: usize,
        pointers: &[u8],
        mut file_start: u64,
        span: u64,
    ) -> Result<()> {
        let (pointers, _) = pointers.as_chunks();
        let blocks = Vec::from_iter(
            pointers
                .iter()
                .map(|&bytes| u64::from(u32::from_le_bytes(bytes))),
        );
        let continues =
            |&earlier: &u64, &later: &u64| span == 1 && earlier != 0 && later == earlier + 1;
        for run in blocks.chunk_by(continues) {
            let (block, count) = (run[0], run.len() as u64);
            if block != 0 && span == 1 {
                self.add_data(view, file, file_start, block..block + count)?;
            } else if block != 0 {
                let span = span / (view.reader.block_bytes / POINTER_BYTES as u64);
                self.add_map_block(view, file, block, MapBlock::Pointers { file_start, span })?;
            }
            file_start += count * span;
        }
        Ok(())
    }

    fn add_data(
        &mut self,
        view: &mut View<'_>,
        file: usize,
        file_start: u64,
        blocks: Range<u64>,
    ) -> Result<()> {
        self.claim(view, file, blocks.clone())?;
        let on_disk = view.reader.bytes_of(&blocks);
        let start = file_start * view.reader.block_bytes;
        self.files[file].runs.push(Run {
            in_file: start..start + (on_disk.end - on_disk.start),
            disk_offset: on_disk.start,
        });
        Ok(())
    }

    fn add_map_block(
        &mut self,
        view: &mut View<'_>,
        file: usize,
        block: u64,
        kind: MapBlock,
    ) -> Result<()> {
        self.claim(view, file, block..block + 1)?;
        self.pending.push(Pending { file, block, kind });
        Ok(())
    }

    /// A block may have only one use. So no map has a loop, and all files together have no more data than the disk.
    fn claim(&mut self, view: &mut View<'_>, file: usize, blocks: Range<u64>) -> Result<()> {
        view.check_inside(&blocks)?;
        view.spend(RUN_BYTES)?;
        if self.is_new[file] {
            if view.claimed_blocks.overlaps(&blocks) {
                return Err(damaged("a block is used twice"));
            }
            view.claimed_blocks.insert(blocks.clone());
        }
        self.files[file].blocks.push(blocks);
        Ok(())
    }
}

fn inline_data(inode: &OpenInode) -> Result<Vec<u8>> {
    let mut data = inode.fields.map().to_vec();
    for found in xattr::decode_in_inode(&inode.xattr_space)? {
        if found.is_inline_data()
            && let Value::Here(rest) = found.value
        {
            data.extend_from_slice(rest);
            break;
        }
    }
    Ok(data)
}

impl View<'_> {
    pub fn contents_of(&mut self, inode: &OpenInode) -> Result<Contents> {
        Ok(self.contents(&[inode])?.swap_remove(0))
    }

    /// Finds the bytes of some files. A device, a pipe or a socket has none.
    pub fn contents(&mut self, inodes: &[&OpenInode]) -> Result<Vec<Contents>> {
        if inodes.iter().any(|inode| inode.fields.is_encrypted()) {
            return Err(Code::Unsupported
                .error("a file or a folder is encrypted; read it in a VM that has the key"));
        }
        self.map(inodes)
    }

    /// Reads one level of all the files' maps at a time.
    pub(super) fn map(&mut self, inodes: &[&OpenInode]) -> Result<Vec<Contents>> {
        let mut mapper = Mapper {
            files: Vec::new(),
            is_new: Vec::new(),
            pending: Vec::new(),
        };
        for inode in inodes {
            mapper.add_inode(self, inode)?;
        }
        while !mapper.pending.is_empty() {
            let level = std::mem::take(&mut mapper.pending);
            let blocks = Vec::from_iter(level.iter().map(|pending| pending.block));
            self.visit_blocks(&blocks, |view, at, bytes| match level[at].kind {
                MapBlock::ExtentNode { depth } => {
                    mapper.add_extent_node(view, level[at].file, bytes, Some(depth))
                }
                MapBlock::Pointers { file_start, span } => {
                    mapper.add_pointers(view, level[at].file, bytes, file_start, span)
                }
            })?;
        }
        for file in &mut mapper.files {
            file.finish()?;
        }
        Ok(mapper.files)
    }

    /// Fetches all the data of some files together.
    pub fn prefetch<'c>(&mut self, files: impl IntoIterator<Item = &'c Contents>) -> Result<()> {
        let ranges = files
            .into_iter()
            .flat_map(|file| file.on_disk(0..file.size_bytes));
        self.device.prefetch(&Vec::from_iter(ranges))
    }

    /// Reads a part of a file, in which holes and whatever lies past the end are zeroes.
    pub fn read(&mut self, file: &Contents, wanted: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; index(wanted.end - wanted.start)];
        let inline = file.inline.get(index(wanted.start)..).unwrap_or_default();
        for (byte, &stored) in bytes.iter_mut().zip(inline) {
            *byte = stored;
        }
        for run in file.runs_in(wanted.clone()) {
            let length = index(run.in_file.end - run.in_file.start);
            let part = self.device.read(run.disk_offset, length)?;
            bytes[index(run.in_file.start - wanted.start)..][..length].copy_from_slice(&part);
        }
        Ok(bytes)
    }

    /// Gives `write` a part of a file, piece by piece.
    pub fn copy(
        &mut self,
        file: &Contents,
        wanted: Range<u64>,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for window in pieces(wanted, PREFETCH_BYTES) {
            if window.end - window.start > self.reader.block_bytes {
                self.device
                    .prefetch(&Vec::from_iter(file.on_disk(window.clone())))?;
            }
            for piece in pieces(window, READ_BYTES) {
                write(&self.read(file, piece)?)?;
            }
        }
        Ok(())
    }

    /// Reads the target of a symbolic link.
    pub fn target(&mut self, link: &Contents) -> Result<Vec<u8>> {
        if !(1..=MAX_TARGET_BYTES).contains(&link.size_bytes) {
            return Err(damaged("a symbolic link is empty, or too long"));
        }
        self.spend(index(link.size_bytes))?;
        let target = self.read(link, 0..link.size_bytes)?;
        if target.contains(&0) {
            return Err(damaged("a symbolic link has a NUL in it"));
        }
        Ok(target)
    }
}

/// Cuts a range into pieces of at most this length.
pub fn pieces(range: Range<u64>, length: u64) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range
        .step_by(index(length))
        .map(move |start| start..end.min(start + length))
}
