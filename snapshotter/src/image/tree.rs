//! A filesystem in memory, built up one entry at a time.
//!
//! Paths are resolved here and never by the host. So no entry can lead out of the tree, and owners
//! and devices need no privilege.
//!
//! A container image is a series of layers, each of them a tar. A layer removes what the layers
//! below it have added by means of *whiteouts*, which are entries with special names.

use std::fmt::Display;

use snapblk_cache::{Code, Error, Result};

use super::contents::Contents;
use super::node::{Bytes, Folder, Kind, Link, Node, NodeId, Xattr};
use super::quote::quoted;

pub const ROOT: NodeId = NodeId(0);

/// `.wh.NAME` removes `NAME`.
pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// This whiteout removes everything in its folder.
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";
/// The mode of a folder that has no entry of its own.
const IMPLIED_FOLDER_MODE: u16 = 0o755;
const MAX_NAME_BYTES: usize = 255;
/// Linux has the same limit.
const MAX_SYMLINK_HOPS: usize = 40;
/// What a tree may take, so that a small archive cannot exhaust the host's memory.
const MAX_MEMORY_BYTES: usize = 2 << 30;
/// About what a node takes, apart from its extended attributes and the like.
const NODE_BYTES: usize = 200;
/// About what a link takes, apart from its name.
const LINK_BYTES: usize = 200;

/// What an entry puts at a path.
pub enum Item {
    Node(Node),
    /// Another name for what is at this path.
    HardLink(Bytes),
}

pub struct Tree {
    /// A node stays here even after its last name has been removed.
    nodes: Vec<Node>,
    /// The container layer that is being applied, counted from 1. For a plain tar or a folder it
    /// is 0, and no name is a whiteout.
    layer: u32,
    memory_bytes: usize,
}

/// One name on the way from the root to a path.
struct Step {
    name: Bytes,
    /// This is `None` if nothing has that name yet.
    node: Option<NodeId>,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: vec![Node::empty_folder(IMPLIED_FOLDER_MODE)],
            layer: 0,
            memory_bytes: 0,
        }
    }
}

impl Tree {
    /// Starts a container layer, whose whiteouts remove what has been added so far.
    pub fn start_layer(&mut self) {
        self.layer += 1;
    }

    /// Puts `item` in place of whatever is at `path`, except that a folder merges into a folder.
    pub fn add(&mut self, path: &[u8], item: Item) -> Result<()> {
        let names = normalize(path);
        let Some((&name, parents)) = names.split_last() else {
            return self.set_root(item);
        };
        if self.layer > 0 {
            if parents.iter().any(|parent| is_whiteout(parent)) {
                // Such folders hold the bookkeeping of aufs, which old images carry.
                return Ok(());
            }
            if is_whiteout(name) {
                return self.apply_whiteout(parents, name);
            }
        }

        let parent = self.make_folders(parents)?;
        let id = match item {
            Item::HardLink(target) => self.hard_link_target(&target)?,
            Item::Node(node) => self.merge_or_push(parent, name, node)?,
        };
        self.link(parent, name, id)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    /// Every [`NodeId`] is less than this.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The regular file that `path` leads to.
    pub fn file(&self, path: &str) -> Option<&Contents> {
        let id = self.find(&normalize(path.as_bytes()))?;
        match &self.node(id).kind {
            Kind::File(contents) => Some(contents),
            _ => None,
        }
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        let Kind::Folder(folder) = &self.node(parent).kind else {
            return None;
        };
        folder.links.get(name).map(|link| link.node)
    }

    pub fn is_folder(&self, id: NodeId) -> bool {
        self.node(id).is_folder()
    }

    fn set_root(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Node(mut node) if node.is_folder() => {
                // Docker ignores what a layer says of the root, so an image may come with one that only root can enter.
                if self.layer > 0 {
                    node.attributes.mode = IMPLIED_FOLDER_MODE;
                    node.attributes.uid = 0;
                    node.attributes.gid = 0;
                }
                self.nodes[ROOT.0].attributes = node.attributes;
                Ok(())
            }
            _ => Err(bad_entry("it names the root, and is not a folder")),
        }
    }

    /// Returns the node that `name` is to lead to. A folder that is there already keeps its
    /// entries, and takes only the attributes of a new one.
    fn merge_or_push(&mut self, parent: NodeId, name: &[u8], node: Node) -> Result<NodeId> {
        self.charge_memory(heap_bytes(&node))?;
        if let Some(existing) = self.child(parent, name)
            && self.is_folder(existing)
            && node.is_folder()
        {
            self.nodes[existing.0].attributes = node.attributes;
            return Ok(existing);
        }
        Ok(self.push(node))
    }

    /// A whiteout removes only what lower layers have added, wherever it comes in its own layer.
    fn apply_whiteout(&mut self, parents: &[&[u8]], whiteout: &[u8]) -> Result<()> {
        if whiteout == OPAQUE_WHITEOUT {
            let folder = self.make_folders(parents)?;
            self.remove_lower_layers(folder);
            return Ok(());
        }

        let name = &whiteout[WHITEOUT_PREFIX.len()..];
        let layer = self.layer;
        let Some(folder) = self.find(parents).and_then(|id| self.folder_mut(id)) else {
            return Ok(());
        };
        match folder.links.get(name).copied() {
            Some(link) if link.layer == layer => self.remove_lower_layers(link.node),
            _ => {
                folder.links.remove(name);
            }
        }
        Ok(())
    }

    /// Removes everything below `top` that is not from the current layer.
    fn remove_lower_layers(&mut self, top: NodeId) {
        let layer = self.layer;
        let mut unvisited = vec![top];
        while let Some(id) = unvisited.pop() {
            let Some(folder) = self.folder_mut(id) else {
                continue;
            };
            // A folder is cleared only once for each layer, or a layer with many whiteouts would
            // take quadratic time.
            if folder.oldest_layer < layer {
                folder.oldest_layer = layer;
                folder.links.retain(|_, link| link.layer == layer);
                unvisited.extend(folder.links.values().map(|link| link.node));
            }
        }
    }

    /// If the last name in `path` is a symlink, the target is that symlink itself.
    fn hard_link_target(&self, path: &[u8]) -> Result<NodeId> {
        if let Some((name, parents)) = normalize(path).split_last()
            && let Some(parent) = self.find(parents)
            && let Some(target) = self.child(parent, name)
            && !self.is_folder(target)
        {
            return Ok(target);
        }
        Err(bad_entry(format!(
            "it is a hard link to {}, which is no file in the image",
            quoted(path)
        )))
    }

    fn find(&self, path: &[&[u8]]) -> Option<NodeId> {
        let steps = self.resolve(path).ok()?;
        destination(&steps)
    }

    /// The way from the root to `path`, with no symlink and no `..` left in it.
    fn resolve<'a>(&'a self, path: &[&'a [u8]]) -> Result<Vec<Step>> {
        // The next name is the last one, so that a symlink can put its own names in front.
        let mut remaining: Vec<&[u8]> = path.iter().rev().copied().collect();
        let mut steps = Vec::new();
        let mut hops = 0;

        while let Some(name) = remaining.pop() {
            if name == b".." {
                steps.pop();
                continue;
            }
            let node = destination(&steps).and_then(|parent| self.child(parent, name));
            let Some(target) = node.and_then(|id| self.symlink_target(id)) else {
                let name = name.into();
                steps.push(Step { name, node });
                continue;
            };

            hops += 1;
            if hops > MAX_SYMLINK_HOPS {
                return Err(bad_entry("its path leads through a loop of symlinks"));
            }
            if target.starts_with(b"/") {
                steps.clear();
            }
            remaining.extend(split_path(target).rev());
        }
        Ok(steps)
    }

    /// Makes the folders that are missing on the way to `path`, and marks the others as part of
    /// this layer. Returns the last one.
    fn make_folders(&mut self, path: &[&[u8]]) -> Result<NodeId> {
        let mut parent = ROOT;
        for step in self.resolve(path)? {
            let id = match step.node {
                Some(existing) => existing,
                None => self.push(Node::empty_folder(IMPLIED_FOLDER_MODE)),
            };
            self.link(parent, &step.name, id)?;
            parent = id;
        }
        Ok(parent)
    }

    /// Makes `name` in `parent` lead to `node`.
    fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        if name.len() > MAX_NAME_BYTES || name.contains(&0) {
            return Err(bad_entry(
                "a name in its path is longer than 255 bytes, or has a NUL in it",
            ));
        }
        let link = Link {
            node,
            layer: self.layer,
        };
        let Some(folder) = self.folder_mut(parent) else {
            return Err(bad_entry("its path leads through a file"));
        };

        if let Some(existing) = folder.links.get_mut(name) {
            *existing = link;
            return Ok(());
        }
        folder.links.insert(name.into(), link);
        self.charge_memory(LINK_BYTES + name.len())
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.memory_bytes += NODE_BYTES;
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    fn charge_memory(&mut self, bytes: usize) -> Result<()> {
        self.memory_bytes += bytes;
        if self.memory_bytes > MAX_MEMORY_BYTES {
            return Err(Code::Unsupported.error(
                "the entries up to it take over 2 GiB of memory; import a disk image instead",
            ));
        }
        Ok(())
    }

    fn symlink_target(&self, id: NodeId) -> Option<&[u8]> {
        match &self.node(id).kind {
            Kind::Symlink(target) => Some(target),
            _ => None,
        }
    }

    fn folder_mut(&mut self, id: NodeId) -> Option<&mut Folder> {
        match &mut self.nodes[id.0].kind {
            Kind::Folder(folder) => Some(folder),
            _ => None,
        }
    }
}

/// The node at the end of these steps from the root, if there is one.
fn destination(steps: &[Step]) -> Option<NodeId> {
    match steps.last() {
        Some(last) => last.node,
        None => Some(ROOT),
    }
}

/// The memory that a node holds beyond its own size.
fn heap_bytes(node: &Node) -> usize {
    let mut bytes = match &node.kind {
        Kind::File(contents) => contents.heap_bytes(),
        Kind::Symlink(target) => target.len(),
        _ => 0,
    };
    for xattr in &node.attributes.xattrs {
        // The factor allows for what the allocator adds to two small allocations.
        bytes += 2 * size_of::<Xattr>() + xattr.name.len() + xattr.value.len();
    }
    bytes
}

fn is_whiteout(name: &[u8]) -> bool {
    name.starts_with(WHITEOUT_PREFIX)
}

/// The names in a path, without the empty ones and `.`.
fn split_path(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}

/// The names in an entry's path. As in Docker, `..` cancels the name before it, even if that is a
/// symlink, and at the root it does nothing.
fn normalize(path: &[u8]) -> Vec<&[u8]> {
    let mut names = Vec::new();
    for name in split_path(path) {
        if name == b".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    names
}

fn bad_entry(why: impl Display) -> Error {
    Code::Corrupt.error(format!("{why}; build the archive again without it"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::node::Attributes;

    /// A layer's entries are words: `folder/`, `symlink>target`, `link=target`, or else a FIFO.
    fn apply(layers: &[&str]) -> Result<String> {
        let (mut tree, bytes) = (Tree::default(), |text: &str| Bytes::from(text.as_bytes()));
        let node = |kind| {
            Item::Node(Node {
                kind,
                attributes: Attributes::default(),
            })
        };
        for layer in layers {
            tree.start_layer();
            for word in layer.split(' ') {
                let (path, item) = match (word.split_once('>'), word.split_once('=')) {
                    (Some((path, target)), _) => (path, node(Kind::Symlink(bytes(target)))),
                    (_, Some((path, target))) => (path, Item::HardLink(bytes(target))),
                    _ if word.ends_with('/') => (word, Item::Node(Node::empty_folder(0))),
                    _ => (word, node(Kind::Fifo)),
                };
                tree.add(path.as_bytes(), item)?;
            }
        }
        Ok(paths(&tree, ROOT, "").join(" "))
    }

    fn paths(tree: &Tree, id: NodeId, prefix: &str) -> Vec<String> {
        let Kind::Folder(folder) = &tree.node(id).kind else {
            return Vec::new();
        };
        let below = |(name, link): (&Bytes, &Link)| {
            let path = format!("{prefix}{}", String::from_utf8_lossy(name));
            [
                vec![path.clone()],
                paths(tree, link.node, &format!("{path}/")),
            ]
            .concat()
        };
        folder.links.iter().flat_map(below).collect()
    }

    #[test]
    fn a_whiteout_hides_lower_layers_and_never_its_own() {
        for (layers, left) in [
            (["a/x b", ".wh.a"], "b"),
            (["a/x", "a/y .wh.a"], "a a/y"),
            (["a/x", ".wh.a a/y"], "a a/y"),
            (["a", "b .wh.b gone/.wh.c .wh. .wh..."], "a b"),
            (
                ["a/x a/sub/x", "a/sub/y a/.wh..wh..opq a/z"],
                "a a/sub a/sub/y a/z",
            ),
            (["a b=a", ".wh.a .wh..wh.plnk/1"], "b"),
            (["usr/x lib>usr", "lib/ lib/.wh..wh..opq"], "lib usr usr/x"),
        ] {
            assert_eq!(apply(&layers).unwrap(), left, "{layers:?}");
        }
    }

    #[test]
    fn folders_merge_and_anything_else_replaces() {
        assert_eq!(
            apply(&["a/x b/x c", "a/ b c/ c/x"]).unwrap(),
            "a a/x b c c/x"
        );
    }

    #[test]
    fn every_path_resolves_inside_the_tree() {
        assert_eq!(apply(&["../../a /b c/../../d"]).unwrap(), "a b d");
        assert_eq!(
            apply(&["d/up>../../.. d/up/a d/abs>/e d/abs/b"]).unwrap(),
            "a d d/abs d/up e e/b"
        );
        assert_eq!(apply(&["a b=../../a"]).unwrap(), "a b");
    }

    #[test]
    fn an_entry_that_no_filesystem_could_hold_is_refused() {
        let long = "n".repeat(256);
        for layer in [
            "a>b b>a a/x",
            "a a/x",
            "a=/etc/passwd",
            "a/ b=a",
            "..",
            "a\0b",
            &long,
        ] {
            assert_eq!(apply(&[layer]).unwrap_err().code, Code::Corrupt, "{layer}");
        }
    }

    #[test]
    fn a_tree_stops_growing_at_its_memory_limit() {
        let mut tree = Tree {
            memory_bytes: MAX_MEMORY_BYTES - 10 * (NODE_BYTES + LINK_BYTES),
            ..Tree::default()
        };
        let error = tree
            .add(
                "a/".repeat(100).as_bytes(),
                Item::Node(Node::empty_folder(0)),
            )
            .unwrap_err();
        assert_eq!((error.code, tree.node_count()), (Code::Unsupported, 11));
    }
}
