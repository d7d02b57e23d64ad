//! An inode, as it lies in a group's table.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::block::{BLOCK_BYTES, Block, SECTOR_BYTES};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::image::node::{Attributes, Device, Kind, Time, permissions};

pub const ROOT_INODE: u32 = 2;
pub const JOURNAL_INODE: u32 = 8;
/// ext4 reserves the inodes before this one.
pub const FIRST_FREE_INODE: u32 = 11;

pub const INODE_BYTES: usize = 256;
/// The length of the fields that ext2 had.
pub const BASE_BYTES: usize = 128;
/// The length of the fields that ext4 adds. The rest of an inode is for extended attributes.
pub const EXTRA_BYTES: u16 = 32;
/// The room for the root of an extent tree, a short symlink, or a device number.
pub const MAP_BYTES: usize = 60;

const SECTORS_PER_BLOCK: u64 = BLOCK_BYTES as u64 / SECTOR_BYTES;
const TYPE_MASK: u16 = 0o170_000;
const FLAG_ENCRYPTED: u32 = 0x800;
const FLAG_INDEXED: u32 = 0x1000;
const FLAG_EXTENTS: u32 = 0x8_0000;
const FLAG_XATTR_VALUE: u32 = 0x20_0000;
const FLAG_INLINE_DATA: u32 = 0x1000_0000;

/// The type of a file. Each has the number that stands for it in a folder's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the types of POSIX")]
pub enum FileType {
    Regular = 1,
    Folder = 2,
    CharacterDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Socket = 6,
    Symlink = 7,
}

impl FileType {
    const ALL: [Self; 7] = [
        Self::Regular,
        Self::Folder,
        Self::CharacterDevice,
        Self::BlockDevice,
        Self::Fifo,
        Self::Socket,
        Self::Symlink,
    ];

    pub(super) fn of(kind: &Kind) -> Self {
        match kind {
            Kind::File(_) => Self::Regular,
            Kind::Folder(_) => Self::Folder,
            Kind::CharacterDevice(_) => Self::CharacterDevice,
            Kind::BlockDevice(_) => Self::BlockDevice,
            Kind::Fifo => Self::Fifo,
            Kind::Symlink(_) => Self::Symlink,
        }
    }

    /// The bits that stand for this type in an inode's mode.
    fn mode_bits(self) -> u16 {
        match self {
            Self::Regular => 0o100_000,
            Self::Folder => 0o040_000,
            Self::CharacterDevice => 0o020_000,
            Self::BlockDevice => 0o060_000,
            Self::Fifo => 0o010_000,
            Self::Socket => 0o140_000,
            Self::Symlink => 0o120_000,
        }
    }
}

/// `struct ext4_inode`.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    mode: U16,
    uid_lo: U16,
    size_lo: U32,
    atime: U32,
    ctime: U32,
    mtime: U32,
    dtime: U32,
    gid_lo: U16,
    links_count: U16,
    /// This counts sectors, despite its name.
    blocks_lo: U32,
    flags: U32,
    version_lo: U32,
    /// The kernel's `i_block`.
    map: [u8; MAP_BYTES],
    generation: U32,
    /// The block of extended attributes.
    file_acl_lo: U32,
    size_hi: U32,
    obso_faddr: U32,
    blocks_hi: U16,
    file_acl_hi: U16,
    uid_hi: U16,
    gid_hi: U16,
    checksum_lo: U16,
    reserved: U16,
    extra_isize: U16,
    checksum_hi: U16,
    ctime_extra: U32,
    mtime_extra: U32,
    atime_extra: U32,
    crtime: U32,
    crtime_extra: U32,
    version_hi: U32,
    projid: U32,
    xattrs: [u8; INODE_BYTES - BASE_BYTES - EXTRA_BYTES as usize],
}

const _: () = assert!(size_of::<Inode>() == INODE_BYTES);

/// Enough of an inode to find its blocks. The superblock keeps this much of the journal's.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InodeBackup {
    map: [u8; MAP_BYTES],
    size_hi: U32,
    size_lo: U32,
}

impl Inode {
    pub fn unused() -> Self {
        Self::new_zeroed()
    }

    /// An empty file. All four of its times are the time of modification.
    pub fn new(file_type: FileType, attributes: &Attributes, links: u16) -> Self {
        let time = InodeTime::new(attributes.modified);
        Self {
            mode: U16::new(file_type.mode_bits() | attributes.mode),
            links_count: U16::new(links),
            uid_lo: U16::new(attributes.uid as u16),
            uid_hi: U16::new((attributes.uid >> 16) as u16),
            gid_lo: U16::new(attributes.gid as u16),
            gid_hi: U16::new((attributes.gid >> 16) as u16),
            atime: time.seconds,
            ctime: time.seconds,
            mtime: time.seconds,
            crtime: time.seconds,
            atime_extra: time.extra,
            ctime_extra: time.extra,
            mtime_extra: time.extra,
            crtime_extra: time.extra,
            extra_isize: U16::new(EXTRA_BYTES),
            ..Self::new_zeroed()
        }
    }

    pub fn is_used(&self) -> bool {
        self.mode.get() != 0
    }

    pub fn links(&self) -> u16 {
        self.links_count.get()
    }

    pub fn set_links(&mut self, links: u16) {
        self.links_count.set(links);
    }

    pub fn is_folder(&self) -> bool {
        self.mode.get() & TYPE_MASK == FileType::Folder.mode_bits()
    }

    /// Says that this folder has a hash index.
    pub fn mark_indexed(&mut self) {
        self.flags |= FLAG_INDEXED;
    }

    /// `blocks` counts the blocks of the extent tree as well as those of the data.
    pub fn set_extents(&mut self, tree_root: [u8; MAP_BYTES], blocks: u64, size_bytes: u64) {
        self.flags |= FLAG_EXTENTS;
        self.map = tree_root;
        self.add_blocks(blocks);
        self.set_size(size_bytes);
    }

    /// Keeps a target that is shorter than [`MAP_BYTES`] in the inode itself.
    pub fn set_short_symlink(&mut self, target: &[u8]) {
        self.map[..target.len()].copy_from_slice(target);
        self.set_size(target.len() as u64);
    }

    pub fn set_device(&mut self, device: Device) {
        // The major number lies between the low byte of the minor number and the rest of it.
        let number = (device.minor & 0xff) | (device.major << 8) | ((device.minor & !0xff) << 12);
        // A number that fits in 16 bits goes in the map's first word, and any other in the second.
        let word = if number <= u16::MAX.into() {
            &mut self.map[0..4]
        } else {
            &mut self.map[4..8]
        };
        word.copy_from_slice(&number.to_le_bytes());
    }

    pub fn set_xattr_block(&mut self, block: Block) {
        self.file_acl_lo.set(block.0);
        self.add_blocks(1);
    }

    /// The room for extended attributes in the inode itself.
    pub fn xattr_space(&mut self) -> &mut [u8] {
        &mut self.xattrs
    }

    pub fn backup(&self) -> InodeBackup {
        InodeBackup {
            map: self.map,
            size_hi: self.size_hi,
            size_lo: self.size_lo,
        }
    }

    fn set_size(&mut self, size_bytes: u64) {
        self.size_lo.set(size_bytes as u32);
        self.size_hi.set((size_bytes >> 32) as u32);
    }

    fn add_blocks(&mut self, blocks: u64) {
        let before = (u64::from(self.blocks_hi.get()) << 32) | u64::from(self.blocks_lo.get());
        let sectors = before + blocks * SECTORS_PER_BLOCK;
        self.blocks_lo.set(sectors as u32);
        self.blocks_hi.set((sectors >> 32) as u16);
    }
}

/// Reading.
impl Inode {
    /// Reads an inode of any length from [`BASE_BYTES`] up. A field that it lacks is zero. Also returns its
    /// room for extended attributes.
    pub fn decode(bytes: &[u8]) -> (Self, &[u8]) {
        let extra_bytes = match bytes[BASE_BYTES..].first_chunk() {
            Some(&length) => usize::from(u16::from_le_bytes(length)),
            None => 0,
        };
        let (fields, xattr_space) = bytes.split_at(bytes.len().min(BASE_BYTES + extra_bytes));
        let known_bytes = fields.len().min(BASE_BYTES + usize::from(EXTRA_BYTES));

        let mut inode = Self::new_zeroed();
        inode.as_mut_bytes()[..known_bytes].copy_from_slice(&fields[..known_bytes]);
        (inode, xattr_space)
    }

    /// Returns `None` for an unused inode, and for a type that does not exist.
    pub fn file_type(&self) -> Option<FileType> {
        let bits = self.mode.get() & TYPE_MASK;
        let mut types = FileType::ALL.into_iter();
        types.find(|file_type| file_type.mode_bits() == bits)
    }

    pub fn permissions(&self) -> u16 {
        permissions(self.mode.into())
    }

    pub fn uid(&self) -> u32 {
        (u32::from(self.uid_hi) << 16) | u32::from(self.uid_lo)
    }

    pub fn gid(&self) -> u32 {
        (u32::from(self.gid_hi) << 16) | u32::from(self.gid_lo)
    }

    pub fn size_bytes(&self) -> u64 {
        (u64::from(self.size_hi) << 32) | u64::from(self.size_lo)
    }

    pub fn modified(&self) -> Time {
        let time = InodeTime {
            seconds: self.mtime,
            extra: self.mtime_extra,
        };
        time.decode()
    }

    /// The reverse of [`Self::set_device`].
    pub fn device(&self) -> Device {
        let (words, _) = self.map.as_chunks();
        let number = match u32::from_le_bytes(words[0]) {
            0 => u32::from_le_bytes(words[1]),
            short => short & 0xffff,
        };
        Device {
            major: (number >> 8) & 0xfff,
            minor: (number & 0xff) | ((number >> 12) & !0xff),
        }
    }

    pub fn map(&self) -> &[u8; MAP_BYTES] {
        &self.map
    }

    pub fn xattr_block(&self) -> Option<u64> {
        let block = (u64::from(self.file_acl_hi) << 32) | u64::from(self.file_acl_lo);
        (block != 0).then_some(block)
    }

    pub fn has_extents(&self) -> bool {
        self.flags.get() & FLAG_EXTENTS != 0
    }

    /// Whether its data lies in the map, and goes on in an extended attribute.
    pub fn has_inline_data(&self) -> bool {
        self.flags.get() & FLAG_INLINE_DATA != 0
    }

    pub fn is_encrypted(&self) -> bool {
        self.flags.get() & FLAG_ENCRYPTED != 0
    }

    /// Whether it has no name, and holds the value of another inode's extended attribute.
    pub fn is_xattr_value(&self) -> bool {
        self.flags.get() & FLAG_XATTR_VALUE != 0
    }

    /// Whether the two differ only in what reading a file changes.
    pub fn equals_but_for_access(&self, other: &Self) -> bool {
        let accessed = Self {
            atime: other.atime,
            atime_extra: other.atime_extra,
            checksum_lo: other.checksum_lo,
            checksum_hi: other.checksum_hi,
            version_lo: other.version_lo,
            version_hi: other.version_hi,
            ..*self
        };
        accessed.as_bytes() == other.as_bytes()
    }
}

/// A time between 1901 and 2446, in the two fields that an inode has for it.
struct InodeTime {
    /// The seconds since 1970, as a signed number that wraps around.
    seconds: U32,
    /// The nanoseconds, above two bits that count how often the seconds have wrapped.
    extra: U32,
}

impl InodeTime {
    const EARLIEST_SECONDS: i64 = i32::MIN as i64;
    const LATEST_SECONDS: i64 = i32::MAX as i64 + (3 << 32);

    fn decode(&self) -> Time {
        let wraps = i64::from(self.extra.get() & 3);
        Time {
            seconds: i64::from(self.seconds.get().cast_signed()) + (wraps << 32),
            nanoseconds: (self.extra.get() >> 2).min(999_999_999),
        }
    }

    fn new(time: Time) -> Self {
        let seconds = time
            .seconds
            .clamp(Self::EARLIEST_SECONDS, Self::LATEST_SECONDS);
        let wrapped = seconds as i32;
        let wraps = (seconds - i64::from(wrapped)) >> 32;
        Self {
            seconds: U32::new(wrapped.cast_unsigned()),
            extra: U32::new((time.nanoseconds << 2) | wraps.cast_unsigned() as u32),
        }
    }
}
