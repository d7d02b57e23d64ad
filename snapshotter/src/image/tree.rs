//! A filesystem in memory, built up from archives.
//!
//! Paths are resolved here and never by the host, so no entry can lead outside, and owners and
//! devices need no privilege.

use snapblk_cache::{Code, Error, Result};

use super::node::{Attributes, Bytes, Contents, Folder, Kind, Link, Node, NodeId, Piece, quoted};

pub const ROOT: NodeId = NodeId(0);

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_NAME_BYTES: usize = 255;
/// As in Linux.
const MAX_SYMLINK_HOPS: usize = 40;
/// What a tree may take, so that a small archive cannot exhaust the host's memory.
const MAX_MEMORY_BYTES: usize = 2 << 30;
/// About what an entry takes, beside its name, its extended attributes and the like.
const ENTRY_BYTES: usize = 400;

/// What an archive puts at a path.
pub enum Item {
    Node(Node),
    /// Another name for what is at this path.
    HardLink(Bytes),
}

pub struct Tree {
    nodes: Vec<Node>,
    /// The container layer that is being applied, from 1. In a plain archive it is 0, and no name is special.
    layer: u32,
    memory_bytes: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: vec![folder(0o755)],
            layer: 0,
            memory_bytes: 0,
        }
    }
}

/// An empty folder that root owns.
pub fn folder(mode: u16) -> Node {
    Node {
        kind: Kind::Folder(Folder::default()),
        attributes: Attributes {
            mode,
            ..Attributes::default()
        },
    }
}

impl Tree {
    /// From here on, whiteouts remove what has been added so far.
    pub fn start_layer(&mut self) {
        self.layer += 1;
    }

    /// Puts `item` in place of whatever is at `path`, except that a folder merges into a folder.
    pub fn add(&mut self, path: &[u8], item: Item) -> Result<()> {
        let mut parents = normalized(path);
        let Some(name) = parents.pop() else {
            let Item::Node(Node {
                kind: Kind::Folder(_),
                attributes,
            }) = item
            else {
                return Err(unsound("it names the root, and is not a folder"));
            };
            self.nodes[ROOT.0].attributes = attributes;
            return Ok(());
        };
        if self.layer > 0 && parents.iter().any(|parent| parent.starts_with(WHITEOUT)) {
            // The bookkeeping of aufs, which old images carry.
            return Ok(());
        }
        if self.layer > 0 && name.starts_with(WHITEOUT) {
            return self.white_out(&parents, name);
        }
        let parent = self.make_folders(&parents)?;
        let node = match item {
            Item::HardLink(target) => self.link_target(&target)?,
            Item::Node(node) => {
                self.charge(weight(&node))?;
                match self.child(parent, name) {
                    Some(old) if self.is_folder(old) && matches!(node.kind, Kind::Folder(_)) => {
                        self.nodes[old.0].attributes = node.attributes;
                        old
                    }
                    _ => self.push(node),
                }
            }
        };
        self.link(parent, name, node)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    /// More than any [`NodeId`].
    pub fn id_limit(&self) -> usize {
        self.nodes.len()
    }

    /// The regular file that `path` leads to.
    pub fn file(&self, path: &str) -> Option<&Contents> {
        match &self.node(self.find(&normalized(path.as_bytes()))?).kind {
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
        matches!(self.node(id).kind, Kind::Folder(_))
    }

    /// A whiteout hides only what lower layers put there, wherever it comes in its own layer.
    fn white_out(&mut self, parents: &[&[u8]], marker: &[u8]) -> Result<()> {
        let (layer, name) = (self.layer, &marker[WHITEOUT.len()..]);
        let mut merged = Vec::new();
        if marker == OPAQUE {
            merged.push(self.make_folders(parents)?);
        } else if let Some(folder) = self
            .find(parents)
            .and_then(|parent| self.folder_mut(parent))
        {
            match folder.links.get(name) {
                Some(link) if link.layer == layer => merged.push(link.node),
                _ => drop(folder.links.remove(name)),
            }
        }
        while let Some(id) = merged.pop() {
            // Each folder is cleared once a layer, or repeated markers would take quadratic time.
            if let Some(folder) = self
                .folder_mut(id)
                .filter(|folder| folder.oldest_layer < layer)
            {
                folder.oldest_layer = layer;
                folder.links.retain(|_, link| link.layer == layer);
                merged.extend(folder.links.values().map(|link| link.node));
            }
        }
        Ok(())
    }

    fn link_target(&self, path: &[u8]) -> Result<NodeId> {
        let mut parents = normalized(path);
        let target = parents
            .pop()
            .and_then(|name| self.child(self.find(&parents)?, name));
        target
            .filter(|&target| !self.is_folder(target))
            .ok_or_else(|| {
                unsound(format!(
                    "it is a hard link to {}, which is no file in the image",
                    quoted(path)
                ))
            })
    }

    fn find(&self, path: &[&[u8]]) -> Option<NodeId> {
        let steps = self.resolve(path).ok()?;
        steps.last().map_or(Some(ROOT), |last| last.1)
    }

    /// The way from the root to `path`, with no symlink and no `..` left in it. A step that does not
    /// exist has no node.
    fn resolve<'a>(&'a self, path: &[&'a [u8]]) -> Result<Vec<(&'a [u8], Option<NodeId>)>> {
        let mut ahead: Vec<&[u8]> = path.iter().rev().copied().collect();
        let (mut steps, mut hops) = (Vec::<(_, Option<NodeId>)>::new(), 0);
        while let Some(name) = ahead.pop() {
            if name == b".." {
                steps.pop();
                continue;
            }
            let parent = steps.last().map_or(Some(ROOT), |last| last.1);
            let child = parent.and_then(|parent| self.child(parent, name));
            let Some(Kind::Symlink(target)) = child.map(|child| &self.node(child).kind) else {
                steps.push((name, child));
                continue;
            };
            hops += 1;
            if hops > MAX_SYMLINK_HOPS {
                return Err(unsound("its path leads through a loop of symlinks"));
            }
            if target.starts_with(b"/") {
                steps.clear();
            }
            ahead.extend(names(target).rev());
        }
        Ok(steps)
    }

    /// Makes the folders that are missing on the way, and marks the others as part of this layer.
    fn make_folders(&mut self, path: &[&[u8]]) -> Result<NodeId> {
        let steps: Vec<(Bytes, _)> = self
            .resolve(path)?
            .into_iter()
            .map(|(name, node)| (name.into(), node))
            .collect();
        steps.into_iter().try_fold(ROOT, |parent, (name, node)| {
            let node = node.unwrap_or_else(|| self.push(folder(0o755)));
            self.link(parent, &name, node).map(|()| node)
        })
    }

    fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        if name.len() > MAX_NAME_BYTES || name.contains(&0) {
            return Err(unsound(
                "a name in its path is longer than 255 bytes, or has a NUL in it",
            ));
        }
        let link = Link {
            node,
            layer: self.layer,
        };
        let folder = self
            .folder_mut(parent)
            .ok_or_else(|| unsound("its path leads through a file"))?;
        if let Some(old) = folder.links.get_mut(name) {
            *old = link;
            return Ok(());
        }
        folder.links.insert(name.into(), link);
        self.charge(ENTRY_BYTES / 2 + name.len())
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.memory_bytes += ENTRY_BYTES / 2;
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.memory_bytes += bytes;
        if self.memory_bytes > MAX_MEMORY_BYTES {
            return Err(Code::Unsupported.error(
                "the entries up to it take over 2 GiB of memory; import a disk image instead",
            ));
        }
        Ok(())
    }

    fn folder_mut(&mut self, id: NodeId) -> Option<&mut Folder> {
        match &mut self.nodes[id.0].kind {
            Kind::Folder(folder) => Some(folder),
            _ => None,
        }
    }
}

/// The memory that a node holds beyond its own size.
fn weight(node: &Node) -> usize {
    let xattrs = node.attributes.xattrs.iter();
    let xattr_bytes: usize = xattrs
        .map(|pair| 2 * size_of_val(pair) + pair.0.len() + pair.1.len())
        .sum();
    match &node.kind {
        Kind::File(contents) => xattr_bytes + contents.pieces.capacity() * size_of::<Piece>(),
        Kind::Symlink(target) => xattr_bytes + target.len(),
        _ => xattr_bytes,
    }
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}

/// An entry's own `..` cancels the name before it, as in Docker, and at the root does nothing.
fn normalized(path: &[u8]) -> Vec<&[u8]> {
    names(path).fold(Vec::new(), |mut kept, name| {
        match name {
            b".." => drop(kept.pop()),
            _ => kept.push(name),
        }
        kept
    })
}

fn unsound(why: impl std::fmt::Display) -> Error {
    Code::Corrupt.error(format!("{why}; build the archive again without it"))
}

#[cfg(test)]
mod tests {
    use super::*;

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
                    _ if word.ends_with('/') => (word, Item::Node(folder(0))),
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
            memory_bytes: MAX_MEMORY_BYTES - 10 * ENTRY_BYTES,
            ..Tree::default()
        };
        let error = tree
            .add("a/".repeat(100).as_bytes(), Item::Node(folder(0)))
            .unwrap_err();
        assert_eq!((error.code, tree.id_limit()), (Code::Unsupported, 11));
    }
}
