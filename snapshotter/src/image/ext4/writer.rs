//! Writes each file of a tree in turn, and then the tables that describe the whole.

use std::fs::File;

use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, nonzero_runs};
use snapblk_cache::model::extents::Extents;
use snapblk_cache::{Code, Error, Result};

use super::directory::{self, Entry};
use super::geometry::Geometry;
use super::identity::Identity;
use super::inode::{FIRST_FREE_INODE, FileType, Inode, JOURNAL_INODE, MAP_BYTES, ROOT_INODE};
use super::mapping::Mapping;
use super::numbering::{Numbering, Reachable};
use super::superblock::Superblock;
use super::volume::Volume;
use super::{groups, journal, xattr};
use crate::image::contents::Contents;
use crate::image::node::{Folder, Kind, Node};
use crate::image::quote::quoted;
use crate::image::tree::{Item, ROOT, Tree};
use crate::progress::Progress;

const MAX_LINKS: u32 = 65_000;
/// As the link count of a folder, ext4 reads this as "too many to count".
const UNCOUNTED_LINKS: u16 = 1;
/// The folder that every filesystem has at its top. It replaces any other kind of file of this name.
pub const LOST_AND_FOUND: &[u8] = b"lost+found";
/// How much of a file is copied at a time.
const STEP_BLOCKS: u32 = 256;

/// Writes the filesystem into `layer`, seals the layer, and returns the size of the disk.
pub fn write(
    mut tree: Tree,
    layer: &Layer,
    size_bytes: Option<u64>,
    progress: &Progress,
) -> Result<u64> {
    add_lost_and_found(&mut tree)?;
    let numbering = Numbering::of(&tree);
    let demand = numbering.demand();
    let size_bytes = size_bytes.unwrap_or(demand.default_size());
    let Some(geometry) = Geometry::new(size_bytes, demand.inodes(size_bytes)) else {
        return Err(demand.does_not_fit(size_bytes));
    };

    let data = layer.create_data(Block::at_or_after(size_bytes))?;
    let identity = Identity::random();
    let new_writer = || Writer {
        tree: &tree,
        numbering: &numbering,
        identity: &identity,
        volume: Volume::new(&data, geometry, demand.does_not_fit(size_bytes)),
        buffer: vec![0; STEP_BLOCKS as usize * BLOCK_BYTES],
        progress,
    };

    progress.stage("building ext4", demand.bytes);
    let extents = match new_writer().write_with_journal() {
        // The only usage error here is that the files do not fit.
        Err(error) if error.code == Code::Usage && journal::is_optional(geometry) => {
            erase(&data)?;
            progress.stage("building ext4", demand.bytes);
            new_writer().write(None)?
        }
        result => result?,
    };

    // Closing the spooled archives before the sync spares the host from writing them back.
    drop(tree);
    progress.stage("syncing", 0);
    layer.seal_new(&data, &extents)?;
    Ok(size_bytes)
}

/// `e2fsck` expects this folder.
fn add_lost_and_found(tree: &mut Tree) -> Result<()> {
    if let Some(found) = tree.child(ROOT, LOST_AND_FOUND)
        && tree.is_folder(found)
    {
        return Ok(());
    }
    tree.add(LOST_AND_FOUND, Item::Node(Node::empty_folder(0o700)))
}

/// Turns the whole of a file into a hole.
fn erase(file: &File) -> Result<()> {
    let length = file.metadata()?.len();
    file.set_len(0)?;
    file.set_len(length)?;
    Ok(())
}

struct Writer<'a> {
    tree: &'a Tree,
    numbering: &'a Numbering<'a>,
    identity: &'a Identity,
    volume: Volume<'a>,
    /// Holds one step of the file that is being copied.
    buffer: Vec<u8>,
    progress: &'a Progress,
}

impl Writer<'_> {
    fn write_with_journal(mut self) -> Result<Extents> {
        let journal = journal::create(&mut self.volume, self.identity)?;
        self.write(Some(&journal))
    }

    /// Writes everything but the journal, and returns the blocks that are not zero.
    fn write(mut self, journal: Option<&Inode>) -> Result<Extents> {
        for number in 1..FIRST_FREE_INODE {
            let inode = match (number, journal) {
                (ROOT_INODE, _) => self.write_node(Reachable::ROOT)?,
                (JOURNAL_INODE, Some(journal)) => journal.clone(),
                _ => Inode::unused(),
            };
            self.volume.add_inode(&inode)?;
        }
        for &reachable in self.numbering.below_root() {
            let inode = self.write_node(reachable)?;
            self.volume.add_inode(&inode)?;
            self.progress.check_not_interrupted()?;
        }

        let free = groups::write_tables(&mut self.volume, self.identity)?;
        let superblock = Superblock::new(self.volume.geometry(), self.identity, journal, free);
        superblock.write_copies(&mut self.volume)?;
        self.volume.finish()
    }

    /// Writes the blocks that a node owns, and returns its inode.
    fn write_node(&mut self, reachable: Reachable<'_>) -> Result<Inode> {
        let node = self.tree.node(reachable.id);
        let links = self.link_count(reachable)?;
        let mut inode = Inode::new(FileType::of(&node.kind), &node.attributes, links);

        match &node.kind {
            Kind::Folder(folder) => self.write_folder(&mut inode, reachable, folder)?,
            Kind::File(contents) => {
                let mapping = self.copy_contents(contents)?;
                mapping.attach(&mut inode, contents.size_bytes, &mut self.volume)?;
            }
            Kind::Symlink(target) if target.len() < MAP_BYTES => inode.set_short_symlink(target),
            Kind::Symlink(target) => self.write_data(&mut inode, target.to_vec())?,
            Kind::CharacterDevice(device) | Kind::BlockDevice(device) => inode.set_device(*device),
            Kind::Fifo => {}
        }

        let xattr_block = xattr::place(&node.attributes.xattrs, inode.xattr_space())
            .map_err(|why| beyond_ext4(reachable.name, why))?;
        if let Some(bytes) = xattr_block {
            let block = self.volume.add_block(&bytes)?;
            inode.set_xattr_block(block);
        }
        Ok(inode)
    }

    fn link_count(&self, reachable: Reachable<'_>) -> Result<u16> {
        let links = self.numbering.links(reachable.id);
        if links <= MAX_LINKS {
            Ok(links as u16)
        } else if self.tree.is_folder(reachable.id) {
            Ok(UNCOUNTED_LINKS)
        } else {
            let why = "has more than 65000 hard links";
            Err(beyond_ext4(reachable.name, why))
        }
    }

    fn write_folder(
        &mut self,
        inode: &mut Inode,
        reachable: Reachable<'_>,
        folder: &Folder,
    ) -> Result<()> {
        let mut entries = Vec::with_capacity(folder.links.len());
        for (name, link) in &folder.links {
            let file_type = FileType::of(&self.tree.node(link.node).kind);
            entries.push(Entry::new(name, self.numbering.inode(link.node), file_type));
        }

        let own_inode = self.numbering.inode(reachable.id);
        let seed = self.identity.hash_seed;
        let Some(blocks) = directory::encode(own_inode, reachable.parent_inode, entries, seed)
        else {
            let why = "has more entries than an index can hold";
            return Err(beyond_ext4(reachable.name, why));
        };

        if blocks.len() > BLOCK_BYTES {
            inode.mark_indexed();
        }
        self.write_data(inode, blocks)
    }

    /// Makes `bytes` the whole contents of `inode`.
    fn write_data(&mut self, inode: &mut Inode, mut bytes: Vec<u8>) -> Result<()> {
        let size_bytes = bytes.len();
        bytes.resize(size_bytes.next_multiple_of(BLOCK_BYTES), 0);

        let mut mapping = Mapping::default();
        mapping.write(Block(0), &bytes, &mut self.volume)?;
        mapping.attach(inode, size_bytes as u64, &mut self.volume)
    }

    /// Copies a regular file. Its blocks of zeroes become holes.
    fn copy_contents(&mut self, contents: &Contents) -> Result<Mapping> {
        let mut mapping = Mapping::default();
        if contents.pieces.is_empty() {
            return Ok(mapping);
        }

        let reader = contents.open()?;
        for step in contents.blocks().flat_map(|run| run.pieces(STEP_BLOCKS)) {
            let bytes = &mut self.buffer[..step.bytes()];
            reader.read(bytes, step.start.offset())?;
            for run in nonzero_runs(step.start, bytes) {
                let start = step.until(run.start).bytes();
                mapping.write(run.start, &bytes[start..][..run.bytes()], &mut self.volume)?;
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
