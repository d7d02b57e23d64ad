//! Turns one node of a tree into an inode, and writes the blocks that describe it.

use snapblk_cache::model::block::{BLOCK_BYTES, Block};
use snapblk_cache::{Code, Error, Result};
use zerocopy::IntoBytes;

use super::directory::{self, Entry};
use super::inode::{FileType, Inode, MAP_BYTES};
use super::mapping::Mapping;
use super::volume::Volume;
use super::walk::Reachable;
use super::xattr;
use crate::image::node::{Kind, NodeId};
use crate::image::quote::quoted;
use crate::image::tree::Tree;

const MAX_LINKS: u32 = 65_000;
/// As the link count of a folder, ext4 reads this as "too many to count".
const UNCOUNTED_LINKS: u16 = 1;

/// A node's number of links, as its inode has it.
pub fn link_count(tree: &Tree, reachable: Reachable<'_>, links: u32) -> Result<u16> {
    if links <= MAX_LINKS {
        Ok(links as u16)
    } else if tree.is_folder(reachable.id) {
        Ok(UNCOUNTED_LINKS)
    } else {
        Err(beyond_ext4(
            reachable.name,
            "has more than 65000 hard links",
        ))
    }
}

/// Returns the inode of a node that is not a folder. `mapping` has the data of a regular file.
pub fn write_file(
    tree: &Tree,
    reachable: Reachable<'_>,
    links: u16,
    mapping: Mapping,
    volume: &mut Volume,
) -> Result<Inode> {
    let mut draft = Draft::new(tree, reachable, links)?;
    let inode = &mut draft.inode;
    match &tree.node(reachable.id).kind {
        Kind::File(contents) => mapping.attach(inode, contents.size_bytes, volume)?,
        Kind::Symlink(target) if target.len() < MAP_BYTES => inode.set_short_symlink(target),
        Kind::Symlink(target) => write_data(inode, target.to_vec(), volume)?,
        Kind::CharacterDevice(device) | Kind::BlockDevice(device) => inode.set_device(*device),
        Kind::Fifo | Kind::Folder(_) => {}
    }
    draft.finish(volume)
}

/// A folder that has no blocks yet.
pub struct EncodedFolder {
    draft: Draft,
    entries: Vec<u8>,
}

impl EncodedFolder {
    pub fn new(
        tree: &Tree,
        reachable: Reachable<'_>,
        links: u16,
        inode_of: impl Fn(NodeId) -> u32,
        hash_seed: [u32; 4],
    ) -> Result<Self> {
        let mut entries = Vec::new();
        if let Kind::Folder(folder) = &tree.node(reachable.id).kind {
            for (name, link) in &folder.links {
                let file_type = FileType::of(&tree.node(link.node).kind);
                entries.push(Entry::new(name, inode_of(link.node), file_type));
            }
        }
        let Some(entries) = directory::encode(
            inode_of(reachable.id),
            inode_of(reachable.parent),
            entries,
            hash_seed,
        ) else {
            return Err(beyond_ext4(
                reachable.name,
                "has more entries than an index can hold",
            ));
        };

        let mut draft = Draft::new(tree, reachable, links)?;
        if entries.len() > BLOCK_BYTES {
            draft.inode.mark_indexed();
        }
        Ok(Self { draft, entries })
    }

    /// Differs whenever [`Self::write`] would write something else.
    pub fn hash(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.draft.inode.as_bytes());
        hasher.update(&self.entries);
        if let Some(bytes) = &self.draft.xattr_block {
            hasher.update(bytes);
        }
        hasher.finalize()
    }

    pub fn write(mut self, volume: &mut Volume) -> Result<Inode> {
        write_data(&mut self.draft.inode, self.entries, volume)?;
        self.draft.finish(volume)
    }
}

/// An inode with its attributes, and those extended ones that need a block.
struct Draft {
    inode: Inode,
    xattr_block: Option<[u8; BLOCK_BYTES]>,
}

impl Draft {
    fn new(tree: &Tree, reachable: Reachable<'_>, links: u16) -> Result<Self> {
        let node = tree.node(reachable.id);
        let mut inode = Inode::new(FileType::of(&node.kind), &node.attributes, links);
        let xattr_block = xattr::place(&node.attributes.xattrs, inode.xattr_space())
            .map_err(|why| beyond_ext4(reachable.name, why))?;
        Ok(Self { inode, xattr_block })
    }

    fn finish(mut self, volume: &mut Volume) -> Result<Inode> {
        if let Some(bytes) = &self.xattr_block {
            self.inode.set_xattr_block(volume.add_block(bytes)?);
        }
        Ok(self.inode)
    }
}

/// Makes `bytes` the whole contents of `inode`.
fn write_data(inode: &mut Inode, mut bytes: Vec<u8>, volume: &mut Volume) -> Result<()> {
    let size_bytes = bytes.len();
    bytes.resize(size_bytes.next_multiple_of(BLOCK_BYTES), 0);
    let mut mapping = Mapping::default();
    mapping.write(Block(0), &bytes, volume)?;
    mapping.attach(inode, size_bytes as u64, volume)
}

fn beyond_ext4(name: &[u8], why: &str) -> Error {
    Code::Unsupported.error(format!(
        "ext4 cannot hold {}, which {why}; build the image without it",
        quoted(name)
    ))
}
