//! Finds the nodes of a tree that a name still leads to, and counts their links.

use super::demand::Demand;
use crate::image::node::{Folder, Kind, NodeId};
use crate::image::tree::{ROOT, Tree};

/// Far more than any disk holds, and far from an overflow.
const MAX_COUNTED_BYTES: u64 = 1 << 60;

/// A node that gets an inode.
#[derive(Clone, Copy)]
pub struct Reachable<'a> {
    pub id: NodeId,
    /// One of its names, for messages.
    pub name: &'a [u8],
    /// The folder that has that name.
    pub parent: NodeId,
}

pub struct Walk<'a> {
    /// The root comes first. The order keeps the files of a folder together, and depends only on the names.
    nodes: Vec<Reachable<'a>>,
    /// By node. It is zero for one that has not been reached.
    links: Vec<u32>,
    data_bytes: u64,
}

impl<'a> Walk<'a> {
    pub fn of(tree: &'a Tree) -> Self {
        let mut walk = Self {
            nodes: vec![Reachable {
                id: ROOT,
                name: b"/",
                parent: ROOT,
            }],
            links: vec![0; tree.node_count()],
            data_bytes: 0,
        };
        // The root has no name, but its own `..` links to it.
        walk.links[ROOT.0] = 1;

        let mut unvisited = vec![ROOT];
        while let Some(id) = unvisited.pop() {
            match &tree.node(id).kind {
                Kind::File(contents) => {
                    walk.data_bytes =
                        (walk.data_bytes + contents.data_bytes()).min(MAX_COUNTED_BYTES)
                }
                Kind::Folder(folder) => walk.visit_folder(tree, id, folder, &mut unvisited),
                _ => {}
            }
        }
        walk
    }

    pub fn nodes(&self) -> &[Reachable<'a>] {
        &self.nodes
    }

    pub fn links(&self, id: NodeId) -> u32 {
        self.links[id.0]
    }

    pub fn demand(&self) -> Demand {
        Demand {
            files: self.nodes.len() as u64,
            bytes: self.data_bytes,
        }
    }

    /// Counts a folder's links, and lists the nodes that it is the first to lead to.
    fn visit_folder(
        &mut self,
        tree: &Tree,
        id: NodeId,
        folder: &'a Folder,
        unvisited: &mut Vec<NodeId>,
    ) {
        // The folder's own `.` links to it.
        self.links[id.0] += 1;

        for (name, link) in &folder.links {
            let child = link.node;
            if self.links[child.0] == 0 {
                self.nodes.push(Reachable {
                    id: child,
                    name,
                    parent: id,
                });
                unvisited.push(child);
            }
            self.links[child.0] += 1;
            if tree.is_folder(child) {
                // The child's `..` links back.
                self.links[id.0] += 1;
            }
        }
    }
}
