//! Writes a tree as an ext4 filesystem, in one pass, right into a new layer's data file.
//!
//! `mkfs.ext4 -d` needs the tree on the host, where an ordinary user cannot give files owners or make
//! devices, and it takes quadratic time in a large folder. A writer that never frees or changes
//! anything is small: blocks and inodes are handed out in order, so each bitmap is a run of ones.

#![expect(
    clippy::cast_possible_truncation,
    reason = "fields take the halves of numbers, or bounded lengths"
)]

mod directory;
mod geometry;
mod inode;
mod mapping;
mod superblock;
mod volume;
mod xattr;

use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, nonzero_runs};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Error, Result};

use self::directory::Entry;
use self::geometry::Geometry;
use self::inode::Inode;
use self::mapping::Mapping;
use self::superblock::Identity;
use self::volume::Volume;
use super::node::{Contents, Folder, Kind, NodeId, quoted};
use super::tree::{self, Item, ROOT, Tree};
use crate::progress::Progress;

const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
const FIRST_FREE_INODE: u32 = 11;
const MAX_LINKS: u32 = 65_000;
const LOST_AND_FOUND: &[u8] = b"lost+found";
const STEP_BLOCKS: u32 = 256;
/// What `mkfs.ext4` gives by default, and so what people expect of a filesystem of a given size.
const BYTES_PER_INODE: u64 = 16 << 10;

/// What a tree asks of a filesystem.
#[derive(Clone, Copy)]
pub struct Demand {
    pub files: u64,
    /// In whole blocks.
    pub bytes: u64,
}

impl Demand {
    /// Empty space costs nothing here, and a sandbox that runs out of it is a nuisance.
    pub fn roomy_size(self) -> u64 {
        const GIB: u64 = 1 << 30;
        let taken = self.bytes.max(self.files * BYTES_PER_INODE);
        (taken * 2 + GIB).next_multiple_of(GIB).min(MAX_DISK_BYTES)
    }

    pub fn inodes(self, size_bytes: u64) -> u64 {
        (size_bytes / BYTES_PER_INODE).max(self.files * 2 + 64)
    }

    pub fn exceeds(self, size_bytes: u64) -> Error {
        let Self { files, bytes } = self;
        Code::Usage.error(format!(
            "its {files} files of {bytes} bytes, with the journal and the tables of ext4, do not fit in \
             --size {size_bytes}; give more, or leave it out"
        ))
    }
}

/// Seals `layer` with the filesystem, and returns its size.
pub fn write(
    mut tree: Tree,
    layer: &Layer,
    size_bytes: Option<u64>,
    progress: &Progress,
) -> Result<u64> {
    if !tree
        .child(ROOT, LOST_AND_FOUND)
        .is_some_and(|found| tree.is_folder(found))
    {
        tree.add(LOST_AND_FOUND, Item::Node(tree::folder(0o700)))?;
    }
    let census = Census::take(&tree);
    let size = size_bytes.unwrap_or(census.demand.roomy_size());
    let full = census.demand.exceeds(size);
    let geometry = Geometry::new(size, census.demand.inodes(size)).ok_or_else(|| full.clone())?;
    let data = layer.create_data(Block::at_or_after(size))?;
    progress.stage("building ext4", census.demand.bytes);
    let (volume, identity) = (Volume::new(&data, geometry, full), Identity::new());
    let mut writer = Writer {
        tree: &tree,
        census,
        volume,
        identity,
        buffer: Vec::new(),
        progress,
    };
    let journal = writer.everything()?;
    let extents = superblock::finish(writer.volume, &writer.identity, &journal)?;
    // Closing the spooled archives now spares the host writing them back.
    drop(tree);
    progress.stage("syncing", 0);
    layer.seal_new(&data, &extents).map(|()| size)
}

/// A node that some name still leads to.
#[derive(Clone, Copy)]
struct Member<'a> {
    id: NodeId,
    /// One of its names, and the inode of the folder that has it.
    name: &'a [u8],
    parent: u32,
}

struct Census<'a> {
    /// In the order of their inodes, which keeps a folder's files together. The root is first.
    members: Vec<Member<'a>>,
    /// By node: its inode, and its link count.
    inodes: Vec<(u32, u32)>,
    demand: Demand,
}

impl<'a> Census<'a> {
    fn take(tree: &'a Tree) -> Self {
        let mut members = vec![Member {
            id: ROOT,
            name: b"/",
            parent: ROOT_INODE,
        }];
        let (mut inodes, mut ahead, mut bytes) = (vec![(0, 0); tree.id_limit()], vec![ROOT], 0);
        inodes[ROOT.0] = (ROOT_INODE, 1);
        while let Some(id) = ahead.pop() {
            match &tree.node(id).kind {
                Kind::File(contents) => {
                    bytes += contents.blocks().map(|run| run.bytes() as u64).sum::<u64>()
                }
                Kind::Folder(folder) => {
                    inodes[id.0].1 += 1;
                    for (name, link) in &folder.links {
                        if inodes[link.node.0].0 == 0 {
                            inodes[link.node.0].0 = FIRST_FREE_INODE - 1 + members.len() as u32;
                            members.push(Member {
                                id: link.node,
                                name,
                                parent: inodes[id.0].0,
                            });
                            ahead.push(link.node);
                        }
                        inodes[link.node.0].1 += 1;
                        inodes[id.0].1 += u32::from(tree.is_folder(link.node));
                    }
                }
                _ => {}
            }
        }
        Self {
            demand: Demand {
                files: members.len() as u64,
                bytes,
            },
            members,
            inodes,
        }
    }
}

struct Writer<'a> {
    tree: &'a Tree,
    census: Census<'a>,
    volume: Volume<'a>,
    identity: Identity,
    buffer: Vec<u8>,
    progress: &'a Progress,
}

impl Writer<'_> {
    /// Writes every inode and all that it owns. Returns the journal's.
    fn everything(&mut self) -> Result<Inode> {
        let journal = superblock::journal(&mut self.volume, &self.identity)?;
        let members = std::mem::take(&mut self.census.members);
        for number in 1..FIRST_FREE_INODE {
            let inode = match number {
                ROOT_INODE => self.inode(members[0])?,
                JOURNAL_INODE => journal.clone(),
                _ => Inode::UNUSED,
            };
            self.volume.add_inode(&inode)?;
        }
        for &member in &members[1..] {
            let inode = self.inode(member)?;
            self.volume.add_inode(&inode)?;
            self.progress.advance(0)?;
        }
        Ok(journal)
    }

    fn inode(&mut self, member: Member<'_>) -> Result<Inode> {
        let (node, (number, links)) = (self.tree.node(member.id), self.census.inodes[member.id.0]);
        let links = match node.kind {
            _ if links <= MAX_LINKS => links,
            // For a folder, ext4 reads this as "too many to count".
            Kind::Folder(_) => 1,
            _ => return Err(beyond_ext4(member.name, "has more than 65000 hard links")),
        };
        let mut inode = Inode::new(inode::types(&node.kind).0, &node.attributes, links);
        match &node.kind {
            Kind::Folder(folder) => {
                let entries = self.entries(folder);
                let blocks =
                    directory::blocks(number, member.parent, entries, self.identity.hash_seed)
                        .ok_or_else(|| {
                            beyond_ext4(member.name, "has more entries than an index can hold")
                        })?;
                if blocks.len() > BLOCK_BYTES {
                    inode.mark_indexed();
                }
                self.store(&mut inode, blocks)?;
            }
            Kind::File(contents) => {
                self.copy(contents)?
                    .attach(&mut inode, contents.size_bytes, &mut self.volume)?
            }
            Kind::Symlink(target) if target.len() < inode::MAP_BYTES => {
                inode.set_short_symlink(target)
            }
            Kind::Symlink(target) => self.store(&mut inode, target.to_vec())?,
            Kind::CharacterDevice(device) | Kind::BlockDevice(device) => inode.set_device(*device),
            Kind::Fifo => {}
        }
        let block = xattr::place(&node.attributes.xattrs, inode.xattr_space())
            .map_err(|why| beyond_ext4(member.name, why))?;
        if let Some(block) = block {
            inode.set_xattr_block(self.volume.add_block(&block)?);
        }
        Ok(inode)
    }

    fn entries<'f>(&self, folder: &'f Folder) -> Vec<Entry<'f>> {
        let entries = folder.links.iter().map(|(name, link)| Entry {
            name,
            inode: self.census.inodes[link.node.0].0,
            file_type: inode::types(&self.tree.node(link.node).kind).1,
        });
        entries.collect()
    }

    fn store(&mut self, inode: &mut Inode, mut bytes: Vec<u8>) -> Result<()> {
        let (size_bytes, mut mapping) = (bytes.len(), Mapping::default());
        bytes.resize(size_bytes.next_multiple_of(BLOCK_BYTES), 0);
        mapping.write(Block(0), &bytes, &mut self.volume)?;
        mapping.attach(inode, size_bytes as u64, &mut self.volume)
    }

    /// Blocks of zeroes become holes.
    fn copy(&mut self, contents: &Contents) -> Result<Mapping> {
        let mut mapping = Mapping::default();
        self.buffer
            .resize(Extent::new(Block(0), STEP_BLOCKS).bytes(), 0);
        for step in contents.blocks().flat_map(|run| run.pieces(STEP_BLOCKS)) {
            let bytes = &mut self.buffer[..step.bytes()];
            contents.read(bytes, step.start.offset())?;
            for run in nonzero_runs(step.start, bytes) {
                let bytes = &bytes[step.until(run.start).bytes()..][..run.bytes()];
                mapping.write(run.start, bytes, &mut self.volume)?;
            }
            self.progress.advance(step.bytes() as u64)?;
        }
        Ok(mapping)
    }
}

fn beyond_ext4(name: &[u8], why: &str) -> Error {
    Code::Unsupported.error(format!(
        "ext4 cannot hold {}, which {why}; build the image without it",
        quoted(name)
    ))
}

/// Little-endian fields at the offsets that the kernel's description of ext4 gives.
trait Fields {
    fn set(&mut self, at: usize, bytes: &[u8]);

    /// Takes the low half of `value`.
    fn set16(&mut self, at: usize, value: u32) {
        self.set(at, &(value as u16).to_le_bytes());
    }

    fn set32(&mut self, at: usize, value: u32) {
        self.set(at, &value.to_le_bytes());
    }
}

impl Fields for [u8] {
    fn set(&mut self, at: usize, bytes: &[u8]) {
        self[at..][..bytes.len()].copy_from_slice(bytes);
    }
}
