//! Lets the fuzz targets unpack tars, see what came of them, write that as ext4, trim a disk, and read its files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;

use snapblk_cache::Result;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{BLOCK_BYTES, Extent, ZERO_BLOCK, index};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::MAX_DISK_BYTES;

use super::archive::{self, Ending};
use super::contents::Contents;
use super::ext4::view::View;
use super::files::tar::{self, Members};
use super::files::{compare, lookup, walk};
use super::node::{Device, Kind, Node};
use super::tree::{ROOT, Tree};
use super::{device, ext4};
use crate::progress::Progress;

/// What each path leads to. A path has no leading slash, and the root is left out.
pub type Listing = BTreeMap<Vec<u8>, Inode>;

/// All that an import keeps of one file, in a form that can be compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inode {
    /// Its type and its contents.
    pub kind: InodeKind,
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was modified, in nanoseconds since 1970.
    pub modified: i128,
    /// The values of its extended attributes, by name.
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// The type of a file, and its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InodeKind {
    /// A folder, whose entries are listed under paths of their own.
    Folder,
    /// A regular file.
    File {
        /// Its length.
        size_bytes: u64,
        /// The blocks that are not zero, by number.
        blocks: BTreeMap<u64, Vec<u8>>,
    },
    /// A symlink, with its target.
    Symlink(Vec<u8>),
    /// A character device, with its major and minor number.
    CharacterDevice(u32, u32),
    /// A block device, with its major and minor number.
    BlockDevice(u32, u32),
    /// A named pipe.
    Fifo,
}

/// The tree that one or more tars have built.
pub struct Unpacked {
    tree: Tree,
}

impl Unpacked {
    /// Reads a plain tar.
    pub fn from_tar(tar: File) -> Result<Self> {
        let mut tree = Tree::default();
        archive::apply(&mut tree, tar, Ending::MarkerRequired, &Progress::silent())?;
        Ok(Self { tree })
    }

    /// Reads the layers of a container image, bottom first.
    pub fn from_layers(layers: Vec<File>) -> Result<Self> {
        let mut tree = Tree::default();
        for layer in layers {
            tree.start_layer();
            archive::apply(
                &mut tree,
                layer,
                Ending::MarkerOptional,
                &Progress::silent(),
            )?;
        }
        Ok(Self { tree })
    }

    /// Lists the tree. It panics at anything that no filesystem could hold.
    pub fn list(&self) -> Listing {
        let mut listing = Listing::new();
        let mut folders_seen = BTreeSet::new();
        let mut unvisited = vec![(Vec::new(), ROOT)];
        while let Some((prefix, id)) = unvisited.pop() {
            let Kind::Folder(folder) = &self.tree.node(id).kind else {
                continue;
            };
            assert!(folders_seen.insert(id.0), "a folder has two names");
            for (name, link) in &folder.links {
                assert!((1..=255).contains(&name.len()));
                assert!(!name.contains(&b'/') && !name.contains(&0));
                assert!(!matches!(&name[..], b"." | b".."));
                let path = [&prefix, &name[..]].concat();
                unvisited.push(([&path[..], b"/"].concat(), link.node));
                listing.insert(path, describe(self.tree.node(link.node)));
            }
        }
        listing
    }

    /// Writes the tree as ext4 into a layer, and copies what a disk would read from it to `image`.
    pub fn write_ext4(self, size_bytes: Option<u64>, image: &File) -> Result<()> {
        // A fixed hash seed makes a failure repeatable.
        fastrand::seed(1);
        // Sealing syncs, which costs nothing in memory.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let root = Root::open(folder.path())?;
        let layer = Layer::create(&root)?;
        let size_bytes = ext4::write_flat(self.tree, &layer, size_bytes, &Progress::silent())?;

        copy_to_image(&root, &[layer.id()], size_bytes, image)
    }
}

/// Copies what a disk would read from these layers to `image`.
pub fn copy_to_image(root: &Root, layers: &[LayerId], size_bytes: u64, image: &File) -> Result<()> {
    Stack::open(root, layers)?.copy_to(image, &[], |_| Ok(()))?;
    assert!(
        image.metadata()?.len() <= size_bytes,
        "a block lies past the end of the disk"
    );
    Ok(image.set_len(size_bytes)?)
}

/// The bytes that a trim would zero on this disk.
pub fn free_bytes(disk: &[u8]) -> Vec<Range<usize>> {
    let free = ext4::free::find(&mut InMemory(disk), disk.len() as u64).unwrap_or_default();
    let bytes_of = |extent: &Extent| index(extent.start.offset())..index(extent.end.offset());
    free.extents.iter().map(bytes_of).collect()
}

/// Lists and reads the files of a disk, writes them as a tar, and compares them with those of a sound disk of the
/// same size. Returns whether all of that worked.
pub fn read_files(sound: &[u8], disk: &[u8]) -> bool {
    const MAX_MEMORY_BYTES: usize = 4 << 20;
    let size_bytes = disk.len() as u64;
    let progress = Progress::silent();
    let with_view = |read: &dyn Fn(&mut View<'_>) -> Result<()>| {
        let mut device = InMemory(disk);
        let view = View::open(&mut device, size_bytes, MAX_MEMORY_BYTES);
        view.and_then(|mut view| read(&mut view)).is_ok()
    };
    let compare_with = |old: &[u8], new: &[u8]| {
        let mut differing = Vec::new();
        let blocks = old.chunks(BLOCK_BYTES).zip(new.chunks(BLOCK_BYTES));
        for (start, (before, after)) in (0..).step_by(BLOCK_BYTES).zip(blocks) {
            if before != after {
                differing.push(start..start + BLOCK_BYTES as u64);
            }
        }
        let (mut old, mut new) = (InMemory(old), InMemory(new));
        let mut old = View::open(&mut old, size_bytes, MAX_MEMORY_BYTES)?;
        let mut new = View::open(&mut new, size_bytes, MAX_MEMORY_BYTES)?;
        let members = Members::changes(compare::compare_for_layer(&mut old, &mut new, &differing)?);
        tar::write(&mut new, &members, &mut io::sink(), &progress)
    };

    let results = [
        with_view(&|view| lookup::list(view, b"/near/..").map(drop)),
        with_view(&|view| lookup::read(view, b"/far", |_| Ok(())).map(drop)),
        with_view(&|view| {
            let members = Members::whole(walk::all_files(view)?);
            tar::write(view, &members, &mut io::sink(), &progress).map(drop)
        }),
        compare_with(sound, disk).is_ok(),
        compare_with(disk, sound).is_ok(),
    ];
    !results.contains(&false)
}

/// Panics at a read past the end of the disk.
struct InMemory<'a>(&'a [u8]);

impl device::Device for InMemory<'_> {
    fn read_each(&mut self, offsets: &[u64], length: usize) -> Result<Vec<Vec<u8>>> {
        let read = |&offset: &u64| self.0[index(offset)..][..length].to_vec();
        Ok(offsets.iter().map(read).collect())
    }

    fn prefetch(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        assert!(ranges.iter().all(|range| range.end <= self.0.len() as u64));
        Ok(())
    }

    fn has_data(&self, _bytes: Range<u64>) -> bool {
        true
    }
}

fn describe(Node { kind, attributes }: &Node) -> Inode {
    let kind = match kind {
        Kind::Folder(_) => InodeKind::Folder,
        Kind::File(contents) => describe_file(contents),
        Kind::Symlink(target) => {
            assert!((1..BLOCK_BYTES).contains(&target.len()) && !target.contains(&0));
            InodeKind::Symlink(target.to_vec())
        }
        Kind::CharacterDevice(Device { major, minor }) => {
            InodeKind::CharacterDevice(*major, *minor)
        }
        Kind::BlockDevice(Device { major, minor }) => InodeKind::BlockDevice(*major, *minor),
        Kind::Fifo => InodeKind::Fifo,
    };
    let time = attributes.modified;
    assert!(attributes.mode <= 0o7777 && time.nanoseconds < 1_000_000_000);
    Inode {
        kind,
        mode: attributes.mode,
        uid: attributes.uid,
        gid: attributes.gid,
        modified: i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanoseconds),
        xattrs: attributes
            .xattrs
            .iter()
            .map(|xattr| (xattr.name.to_vec(), xattr.value.to_vec()))
            .collect(),
    }
}

fn describe_file(contents: &Contents) -> InodeKind {
    assert!(contents.size_bytes <= MAX_DISK_BYTES);
    let reader = contents.open().expect("the archive is open already");
    let mut blocks = BTreeMap::new();
    for block in contents.blocks().flat_map(|run| run.pieces(1)) {
        assert!(
            block.start.offset() < contents.size_bytes,
            "a file has data past its end"
        );
        let mut bytes = vec![0; BLOCK_BYTES];
        reader
            .read(&mut bytes, block.start.offset())
            .expect("a file's data lies inside its archive");
        if bytes != ZERO_BLOCK {
            blocks.insert(block.start.0.into(), bytes);
        }
    }
    InodeKind::File {
        size_bytes: contents.size_bytes,
        blocks,
    }
}
