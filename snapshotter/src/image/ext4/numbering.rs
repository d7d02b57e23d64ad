//! Gives an inode number and a link count to each node that a name still leads to.

use super::demand::Demand;
use super::inode::{FIRST_FREE_INODE, ROOT_INODE};
use crate::image::node::{Folder, Kind, NodeId};
use crate::image::tree::{ROOT, Tree};

/// A node that gets an inode.
#[derive(Clone, Copy)]
pub struct Reachable<'a> {
    pub id: NodeId,
    /// One of its names, for messages.
    pub name: &'a [u8],
    /// The inode of the folder that has that name.
    pub parent_inode: u32,
}

impl Reachable<'_> {
    pub const ROOT: Self = Self {
        id: ROOT,
        name: b"/",
        parent_inode: ROOT_INODE,
    };
}

#[derive(Clone, Copy, Default)]
struct Numbers {
    /// Zero until the node has been reached.
    inode: u32,
    links: u32,
}

pub struct Numbering<'a> {
    /// In the order of their inodes, from [`FIRST_FREE_INODE`]. That order keeps the files of a
    /// folder together.
    below_root: Vec<Reachable<'a>>,
    by_node: Vec<Numbers>,
    data_bytes: u64,
}

impl<'a> Numbering<'a> {
    pub fn of(tree: &'a Tree) -> Self {
        let mut numbering = Self {
            below_root: Vec::new(),
            by_node: vec![Numbers::default(); tree.node_count()],
            data_bytes: 0,
        };
        // The root has no name, but its own `..` links to it.
        numbering.by_node[ROOT.0] = Numbers {
            inode: ROOT_INODE,
            links: 1,
        };

        let mut unvisited = vec![ROOT];
        while let Some(id) = unvisited.pop() {
            match &tree.node(id).kind {
                Kind::File(contents) => {
                    for run in contents.blocks() {
                        numbering.data_bytes += run.bytes() as u64;
                    }
                }
                Kind::Folder(folder) => numbering.visit_folder(tree, id, folder, &mut unvisited),
                _ => {}
            }
        }
        numbering
    }

    /// Every node but the root, in the order of their inodes.
    pub fn below_root(&self) -> &[Reachable<'a>] {
        &self.below_root
    }

    pub fn inode(&self, id: NodeId) -> u32 {
        self.by_node[id.0].inode
    }

    pub fn links(&self, id: NodeId) -> u32 {
        self.by_node[id.0].links
    }

    pub fn demand(&self) -> Demand {
        Demand {
            files: self.below_root.len() as u64 + 1,
            bytes: self.data_bytes,
        }
    }

    /// Counts a folder's links, and numbers the nodes that it is the first to lead to.
    fn visit_folder(
        &mut self,
        tree: &Tree,
        id: NodeId,
        folder: &'a Folder,
        unvisited: &mut Vec<NodeId>,
    ) {
        // The folder's own `.` links to it.
        self.by_node[id.0].links += 1;

        for (name, link) in &folder.links {
            let child = link.node;
            if self.inode(child) == 0 {
                self.by_node[child.0].inode = FIRST_FREE_INODE + self.below_root.len() as u32;
                self.below_root.push(Reachable {
                    id: child,
                    name,
                    parent_inode: self.inode(id),
                });
                unvisited.push(child);
            }

            self.by_node[child.0].links += 1;
            if tree.is_folder(child) {
                // The child's `..` links back.
                self.by_node[id.0].links += 1;
            }
        }
    }
}
