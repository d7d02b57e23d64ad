//! The superblock, which describes the filesystem as a whole.

use std::mem::offset_of;

use snapblk_cache::Result;
use snapblk_cache::model::block::BLOCK_BYTES;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::features::{
    DIR_INDEX, DIR_NLINK, EXT_ATTR, EXTENT, EXTRA_ISIZE, FILETYPE, HAS_JOURNAL, HUGE_FILE,
    LARGE_FILE, META_BG, SPARSE_SUPER, UNINIT_BG,
};
use super::geometry::{BLOCKS_PER_GROUP, Geometry};
use super::groups::FreeCounts;
use super::identity::Identity;
use super::inode::{EXTRA_BYTES, FIRST_FREE_INODE, INODE_BYTES, Inode, InodeBackup, JOURNAL_INODE};
use super::name_hash;
use super::volume::Volume;

/// The first superblock leaves this much room before it.
pub(super) const BOOT_SECTOR_BYTES: usize = 1024;
/// The size of a block is given as a power of two times 1 KiB.
const LOG_BLOCK_SIZE: u32 = (BLOCK_BYTES / 1024).ilog2();

pub(super) const MAGIC: u16 = 0xef53;
/// The start of 2020. The real time would make each import of an image differ from the last.
const CREATION_TIME: U32 = U32::new(1_577_836_800);
/// No number of mounts calls for a check.
const UNLIMITED_MOUNTS: u16 = 0xffff;
pub(super) const STATE_CLEAN: u16 = 1;
const ERRORS_CONTINUE: u16 = 1;
const DYNAMIC_REVISION: u32 = 1;
/// Says that `jnl_blocks` is filled in.
const JOURNAL_BACKUP_BLOCKS: u8 = 1;
const MOUNT_USER_XATTR: u32 = 0x4;
const MOUNT_ACL: u32 = 0x8;
/// Says that names are hashed as unsigned bytes.
const FLAG_UNSIGNED_HASH: u32 = 0x2;

/// `struct ext4_super_block`, up to the last field that we use.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    inodes_count: U32,
    pub(super) blocks_count_lo: U32,
    r_blocks_count_lo: U32,
    free_blocks_count_lo: U32,
    free_inodes_count: U32,
    pub(super) first_data_block: U32,
    pub(super) log_block_size: U32,
    log_cluster_size: U32,
    pub(super) blocks_per_group: U32,
    clusters_per_group: U32,
    pub(super) inodes_per_group: U32,
    mtime: U32,
    wtime: U32,
    mnt_count: U16,
    max_mnt_count: U16,
    pub(super) magic: U16,
    pub(super) state: U16,
    errors: U16,
    minor_rev_level: U16,
    lastcheck: U32,
    checkinterval: U32,
    creator_os: U32,
    pub(super) rev_level: U32,
    def_resuid: U16,
    def_resgid: U16,
    pub(super) first_ino: U32,
    pub(super) inode_size: U16,
    /// The group that this copy lies in.
    block_group_nr: U16,
    pub(super) feature_compat: U32,
    pub(super) feature_incompat: U32,
    pub(super) feature_ro_compat: U32,
    uuid: [u8; 16],
    volume_name: [u8; 16],
    last_mounted: [u8; 64],
    algorithm_usage_bitmap: U32,
    prealloc_blocks: u8,
    prealloc_dir_blocks: u8,
    reserved_gdt_blocks: U16,
    journal_uuid: [u8; 16],
    pub(super) journal_inum: U32,
    journal_dev: U32,
    last_orphan: U32,
    hash_seed: [U32; 4],
    def_hash_version: u8,
    jnl_backup_type: u8,
    pub(super) desc_size: U16,
    default_mount_opts: U32,
    pub(super) first_meta_bg: U32,
    mkfs_time: U32,
    jnl_blocks: InodeBackup,
    pub(super) blocks_count_hi: U32,
    r_blocks_count_hi: U32,
    free_blocks_count_hi: U32,
    /// The extra length that every inode has.
    min_extra_isize: U16,
    /// The extra length that new inodes get.
    want_extra_isize: U16,
    flags: U32,
    _before_quotas: [u8; 0xdc],
    usr_quota_inum: U32,
    grp_quota_inum: U32,
    _before_project_quota: [u8; 0x24],
    prj_quota_inum: U32,
    _before_orphan_file: [u8; 0x10],
    orphan_file_inum: U32,
}

const _: () = assert!(offset_of!(Superblock, flags) == 0x160);
const _: () = assert!(offset_of!(Superblock, orphan_file_inum) == 0x280);

impl Superblock {
    pub fn new(
        geometry: Geometry,
        identity: &Identity,
        journal: Option<&Inode>,
        free: FreeCounts,
    ) -> Self {
        let mut superblock = Self {
            inodes_count: U32::new(geometry.groups * geometry.inodes_per_group),
            blocks_count_lo: U32::new(geometry.blocks),
            free_blocks_count_lo: U32::new(free.blocks),
            free_inodes_count: U32::new(free.inodes),
            log_block_size: U32::new(LOG_BLOCK_SIZE),
            log_cluster_size: U32::new(LOG_BLOCK_SIZE),
            blocks_per_group: U32::new(BLOCKS_PER_GROUP),
            clusters_per_group: U32::new(BLOCKS_PER_GROUP),
            inodes_per_group: U32::new(geometry.inodes_per_group),
            wtime: CREATION_TIME,
            max_mnt_count: U16::new(UNLIMITED_MOUNTS),
            magic: U16::new(MAGIC),
            state: U16::new(STATE_CLEAN),
            errors: U16::new(ERRORS_CONTINUE),
            lastcheck: CREATION_TIME,
            rev_level: U32::new(DYNAMIC_REVISION),
            first_ino: U32::new(FIRST_FREE_INODE),
            inode_size: U16::new(INODE_BYTES as u16),
            feature_compat: U32::new(EXT_ATTR | DIR_INDEX),
            feature_incompat: U32::new(FILETYPE | META_BG | EXTENT),
            feature_ro_compat: U32::new(
                SPARSE_SUPER | LARGE_FILE | HUGE_FILE | UNINIT_BG | DIR_NLINK | EXTRA_ISIZE,
            ),
            uuid: identity.uuid,
            hash_seed: identity.hash_seed.map(U32::new),
            def_hash_version: name_hash::VERSION_TEA,
            default_mount_opts: U32::new(MOUNT_USER_XATTR | MOUNT_ACL),
            mkfs_time: CREATION_TIME,
            min_extra_isize: U16::new(EXTRA_BYTES),
            want_extra_isize: U16::new(EXTRA_BYTES),
            flags: U32::new(FLAG_UNSIGNED_HASH),
            ..Self::new_zeroed()
        };
        if let Some(journal) = journal {
            superblock.feature_compat |= HAS_JOURNAL;
            superblock.journal_inum.set(JOURNAL_INODE);
            superblock.jnl_backup_type = JOURNAL_BACKUP_BLOCKS;
            superblock.jnl_blocks = journal.backup();
        }
        superblock
    }

    /// The files that the filesystem keeps for itself, and that have no name.
    pub fn internal_inodes(&self) -> Vec<u32> {
        let fields = [
            self.journal_inum,
            self.usr_quota_inum,
            self.grp_quota_inum,
            self.prj_quota_inum,
            self.orphan_file_inum,
        ];
        let numbers = fields.into_iter().map(U32::get);
        numbers.filter(|&number| number != 0).collect()
    }

    /// Writes the superblock into each group that keeps a copy.
    pub fn write_copies(mut self, volume: &mut Volume) -> Result<()> {
        let geometry = volume.geometry;
        for number in 0..geometry.groups {
            let Some(block) = geometry.group(number).superblock else {
                continue;
            };
            self.block_group_nr.set(number as u16);

            let offset = if number == 0 { BOOT_SECTOR_BYTES } else { 0 };
            let mut bytes = [0; BLOCK_BYTES];
            bytes[offset..][..size_of::<Self>()].copy_from_slice(self.as_bytes());
            volume.write(block, &bytes)?;
        }
        Ok(())
    }
}
