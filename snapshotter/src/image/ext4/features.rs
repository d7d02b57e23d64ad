//! The feature flags of a superblock.

// Features that a kernel may ignore.
pub const HAS_JOURNAL: u32 = 0x4;
pub const EXT_ATTR: u32 = 0x8;
pub const DIR_INDEX: u32 = 0x20;
pub const SPARSE_SUPER2: u32 = 0x200;

// Features that a kernel must know in order to mount the filesystem.
pub const FILETYPE: u32 = 0x2;
/// Set for as long as a filesystem with a journal is mounted for writing, and not frozen.
pub const NEEDS_RECOVERY: u32 = 0x4;
pub const META_BG: u32 = 0x10;
pub const EXTENT: u32 = 0x40;
pub const SIXTY_FOUR_BIT: u32 = 0x80;
/// Guards against mounts by two hosts at once.
pub const MMP: u32 = 0x100;
const FLEX_BG: u32 = 0x200;
const EA_INODE: u32 = 0x400;
const CSUM_SEED: u32 = 0x2000;
const LARGE_DIR: u32 = 0x4000;
const INLINE_DATA: u32 = 0x8000;
const ENCRYPT: u32 = 0x1_0000;
const CASEFOLD: u32 = 0x2_0000;

// Features that a kernel must know in order to write to it.
pub const SPARSE_SUPER: u32 = 0x1;
pub const LARGE_FILE: u32 = 0x2;
pub const HUGE_FILE: u32 = 0x8;
pub const UNINIT_BG: u32 = 0x10;
pub const DIR_NLINK: u32 = 0x20;
pub const EXTRA_ISIZE: u32 = 0x40;
const QUOTA: u32 = 0x100;
const METADATA_CSUM: u32 = 0x400;
const READ_ONLY: u32 = 0x1000;
const PROJECT: u32 = 0x2000;
const VERITY: u32 = 0x8000;
const ORPHAN_PRESENT: u32 = 0x1_0000;

/// Those features of the second kind with which a clear bit in a bitmap still means one free block.
pub const KNOWN_INCOMPAT: u32 = FILETYPE
    | META_BG
    | EXTENT
    | SIXTY_FOUR_BIT
    | FLEX_BG
    | EA_INODE
    | CSUM_SEED
    | LARGE_DIR
    | INLINE_DATA
    | ENCRYPT
    | CASEFOLD;

/// The same, of the third kind.
pub const KNOWN_RO_COMPAT: u32 = SPARSE_SUPER
    | LARGE_FILE
    | HUGE_FILE
    | UNINIT_BG
    | DIR_NLINK
    | EXTRA_ISIZE
    | QUOTA
    | METADATA_CSUM
    | READ_ONLY
    | PROJECT
    | VERITY
    | ORPHAN_PRESENT;
