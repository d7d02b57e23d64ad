//! A filesystem that follows a tree as the tree grows, and writes only what has changed.

use std::fs::File;

use snapblk_cache::Result;
use snapblk_cache::model::block::Extent;

use super::demand;
use super::file::FileWriter;
use super::geometry::Geometry;
use super::identity::Identity;
use super::inode::{Inode, JOURNAL_INODE, ROOT_INODE};
use super::inode_table::InodeTable;
use super::mapping::Mapping;
use super::superblock::Superblock;
use super::volume::{self, Volume};
use super::walk::{Reachable, Walk};
use super::{groups, journal, node};
use crate::image::contents::Contents;
use crate::image::node::{Kind, Node, NodeId};
use crate::image::tree::{Item, ROOT, Tree};

/// The folder that every filesystem has at its top. It replaces any other kind of file of this name.
pub const LOST_AND_FOUND: &[u8] = b"lost+found";

pub struct Filesystem {
    hash_seed: [u32; 4],
    volume: Volume,
    inodes: InodeTable,
    /// By node. It is `None` for one that the filesystem does not have.
    placed: Vec<Option<Placed>>,
}

/// A node that the filesystem has.
#[derive(Clone)]
struct Placed {
    inode: u32,
    /// All the blocks that it owns.
    blocks: Vec<Extent>,
    /// Of a folder, the hash of all that was written for it.
    folder_hash: Option<Box<blake3::Hash>>,
}

impl Filesystem {
    /// `geometry` may be that of a larger disk than the final one, if both are standard.
    pub fn new(geometry: Geometry, hash_seed: [u32; 4]) -> Self {
        Self {
            hash_seed,
            volume: Volume::new(geometry),
            inodes: InodeTable::new(),
            placed: Vec::new(),
        }
    }

    /// Sends later writes to `file`, which must read as zeroes. Without this, they are only noted.
    pub fn begin_layer(&mut self, file: File) {
        self.volume.begin_layer(file);
    }

    /// Returns the blocks that the layer has been given, in no order.
    pub fn end_layer(&mut self) -> Result<Vec<Extent>> {
        self.inodes.write_changes(&mut self.volume)?;
        Ok(self.volume.end_layer())
    }

    /// The files with data that the next [`Self::update`] will place, in its order.
    pub fn new_files<'a>(&self, tree: &'a Tree) -> Vec<&'a Contents> {
        let walk = Walk::of(tree);
        let new_nodes = walk.nodes().iter().filter(|node| !self.has(node.id));
        new_nodes
            .filter_map(|node| file_with_data(tree, node.id))
            .collect()
    }

    /// Makes the filesystem hold `tree`. `place` must give each of the [`Self::new_files`] its blocks.
    pub fn update(
        &mut self,
        tree: &Tree,
        mut place: impl FnMut(&Contents, &mut FileWriter<'_>) -> Result<()>,
    ) -> Result<()> {
        let walk = Walk::of(tree);
        self.placed.resize(tree.node_count(), None);
        self.free_unreachable(&walk);

        // All the data goes first, so that the same files lie in the same long runs in any image.
        let mut new_nodes = Vec::new();
        for &reachable in walk.nodes() {
            if !self.has(reachable.id) {
                let mapping = self.add(tree, reachable.id, &mut place)?;
                new_nodes.push((reachable.id, mapping));
            }
        }

        let mut new_nodes = new_nodes.into_iter().peekable();
        for &reachable in walk.nodes() {
            let links = node::link_count(tree, reachable, walk.links(reachable.id))?;
            let new_node = new_nodes.next_if(|(id, _)| *id == reachable.id);
            match new_node {
                _ if tree.is_folder(reachable.id) => self.update_folder(tree, reachable, links)?,
                Some((_, mapping)) => self.write_file(tree, reachable, links, mapping)?,
                None => self.update_links(reachable.id, links),
            }
        }
        Ok(())
    }

    /// The size for a user who gives none. Files that have been deleted count only as far as they must.
    pub fn default_size(&self, tree: &Tree) -> u64 {
        let reached = demand::size_to_reach(self.volume.next_block().offset(), self.inodes.count());
        Walk::of(tree).demand().default_size().max(reached)
    }

    /// Writes all that depends on the size of the disk. Returns every block of a file or an inode table that
    /// is not zero, in order. Whichever layer has any other block must be hidden, unless it is this one.
    pub fn finish(&mut self, geometry: Geometry, uuid: [u8; 16]) -> Result<Vec<Extent>> {
        if self.volume.next_block().0 > geometry.blocks || self.inodes.count() > geometry.inodes() {
            return Err(volume::full());
        }
        self.volume.geometry = geometry;
        let identity = Identity {
            uuid,
            hash_seed: self.hash_seed,
        };

        let journal = journal::create(&mut self.volume, &identity)?;
        if let Some(journal) = &journal {
            self.inodes.set(JOURNAL_INODE, journal.clone());
        }
        let of_journal = self.volume.take_allocated();

        let owners = self.placed.iter().flatten();
        let of_files: Vec<Extent> = owners
            .flat_map(|placed| placed.blocks.iter().copied())
            .collect();
        let allocated = sorted(of_files.iter().copied().chain(of_journal));
        let free = groups::write_tables(&mut self.volume, &self.inodes, &allocated, &identity)?;
        Superblock::new(geometry, &identity, journal.as_ref(), free)
            .write_copies(&mut self.volume)?;

        Ok(sorted(
            of_files
                .into_iter()
                .chain(self.inodes.used_blocks(geometry)),
        ))
    }

    fn has(&self, id: NodeId) -> bool {
        matches!(self.placed.get(id.0), Some(Some(_)))
    }

    fn placed_mut(&mut self, id: NodeId) -> &mut Placed {
        self.placed[id.0]
            .as_mut()
            .expect("each reachable node has been added")
    }

    fn free_unreachable(&mut self, walk: &Walk<'_>) {
        for (index, slot) in self.placed.iter_mut().enumerate() {
            if walk.links(NodeId(index)) == 0
                && let Some(freed) = slot.take()
            {
                self.inodes.set(freed.inode, Inode::unused());
            }
        }
    }

    /// Gives a new node its number, and the blocks of its data if it is a regular file.
    fn add(
        &mut self,
        tree: &Tree,
        id: NodeId,
        place: &mut impl FnMut(&Contents, &mut FileWriter<'_>) -> Result<()>,
    ) -> Result<Mapping> {
        let inode = if id == ROOT {
            ROOT_INODE
        } else {
            self.inodes.allocate(self.volume.geometry)?
        };
        let mut file = FileWriter {
            mapping: Mapping::default(),
            volume: &mut self.volume,
        };
        if let Some(contents) = file_with_data(tree, id) {
            place(contents, &mut file)?;
        }
        let mapping = file.mapping;
        self.placed[id.0] = Some(Placed {
            inode,
            blocks: self.volume.take_allocated(),
            folder_hash: None,
        });
        Ok(mapping)
    }

    /// Writes the inode of a new node that is not a folder.
    fn write_file(
        &mut self,
        tree: &Tree,
        reachable: Reachable<'_>,
        links: u16,
        mapping: Mapping,
    ) -> Result<()> {
        let inode = node::write_file(tree, reachable, links, mapping, &mut self.volume)?;
        let blocks = self.volume.take_allocated();
        let placed = self.placed_mut(reachable.id);
        placed.blocks.extend(blocks);
        let number = placed.inode;
        self.inodes.set(number, inode);
        Ok(())
    }

    /// Nothing else about a file ever changes, since a new version of it is a new node.
    fn update_links(&mut self, id: NodeId, links: u16) {
        let number = self.placed_mut(id).inode;
        if self.inodes.get(number).links() != links {
            let mut inode = self.inodes.get(number).clone();
            inode.set_links(links);
            self.inodes.set(number, inode);
        }
    }

    /// Writes a folder to new blocks, unless it is as it was.
    fn update_folder(&mut self, tree: &Tree, reachable: Reachable<'_>, links: u16) -> Result<()> {
        let inode_of = |id: NodeId| self.placed[id.0].as_ref().map_or(0, |placed| placed.inode);
        let folder = node::EncodedFolder::new(tree, reachable, links, inode_of, self.hash_seed)?;
        let folder_hash = Some(Box::new(folder.hash()));
        if self.placed_mut(reachable.id).folder_hash == folder_hash {
            return Ok(());
        }

        let inode = folder.write(&mut self.volume)?;
        let number = self.placed_mut(reachable.id).inode;
        self.inodes.set(number, inode);
        self.placed[reachable.id.0] = Some(Placed {
            inode: number,
            blocks: self.volume.take_allocated(),
            folder_hash,
        });
        Ok(())
    }
}

/// `e2fsck` expects this folder.
pub fn add_lost_and_found(tree: &mut Tree) -> Result<()> {
    if let Some(found) = tree.child(ROOT, LOST_AND_FOUND)
        && tree.is_folder(found)
    {
        return Ok(());
    }
    tree.add(LOST_AND_FOUND, Item::Node(Node::empty_folder(0o700)))
}

fn file_with_data(tree: &Tree, id: NodeId) -> Option<&Contents> {
    match &tree.node(id).kind {
        Kind::File(contents) if contents.data_bytes() > 0 => Some(contents),
        _ => None,
    }
}

fn sorted(extents: impl Iterator<Item = Extent>) -> Vec<Extent> {
    let mut extents: Vec<Extent> = extents.collect();
    extents.sort_unstable_by_key(|extent| extent.start);
    extents
}
