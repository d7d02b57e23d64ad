//! Checks the root: its catalog, its filesystem, its free space, its disks and its mounts.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use indicatif::BinaryBytes;
use rustix::fs::FsWord;
use snapblk_backend::fuse;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::medium;
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Error, Result};

use super::check::{Check, Finding};
use crate::engine::commands::stats;
use crate::engine::host::Host;
use crate::engine::location;

/// Less free space than this is worth a warning.
const LOW_FREE_BYTES: u64 = 1 << 30;
/// With less than this, and its reserve spent, a root counts as full.
const MIN_FREE_BYTES: u64 = 8 << 20;
/// The unit in which stat(2) counts a file's blocks.
const STAT_BLOCK_BYTES: u64 = 512;

// The numbers by which statfs(2) names filesystems.
const EXT4: FsWord = 0xef53;
const XFS: FsWord = 0x5846_5342;
const F2FS: FsWord = 0xf2f5_2010;
const TMPFS: FsWord = 0x0102_1994;
const NFS: FsWord = 0x6969;
const CIFS: FsWord = 0xff53_4d42;
const SMB2: FsWord = 0xfe53_4d42;
const CEPH: FsWord = 0x00c3_6400;

const CATALOG_REMEDY: &str = "run \"snapblk recover\" to rebuild the catalog";
const FILESYSTEM_REMEDY: &str = "use --root to put the root on ext4 or XFS";

pub fn checks(host: &Host) -> Vec<Check> {
    vec![
        Finding::ok(host.root().path().display()).named("root"),
        or_failed(catalog(host)).named("catalog"),
        or_failed(filesystem(host)).named("filesystem"),
        or_failed(space(host)).named("space"),
        or_failed(disks(host)).named("disks"),
        or_failed(mounts(host)).named("mounts"),
    ]
}

/// The one check that stands for all of these when the root cannot be opened.
pub fn cannot_open(error: &Error) -> Check {
    if error.code == Code::Corrupt {
        return Finding::failed(error, CATALOG_REMEDY).named("catalog");
    }
    Finding::failed(error, "fix this, or choose another root with --root").named("root")
}

/// A check that cannot even be carried out has failed.
fn or_failed(result: Result<Finding>) -> Finding {
    result.unwrap_or_else(|error| {
        let remedy = "check the filesystem that the root is on, and who owns the files in the root";
        Finding::failed(error, remedy)
    })
}

fn catalog(host: &Host) -> Result<Finding> {
    let catalog = &host.catalog;
    let unknown_layers = match check_and_count_unknown_layers(catalog) {
        Ok(count) => count,
        Err(error) if error.code == Code::Corrupt => {
            return Ok(Finding::failed(error, CATALOG_REMEDY));
        }
        Err(error) => return Err(error),
    };
    if unknown_layers > 0 {
        let detail = format!("the catalog has no record of {unknown_layers} of the root's layers");
        return Ok(Finding::failed(detail, CATALOG_REMEDY));
    }

    for entry in catalog.list("")? {
        if location::find_lost_layer(host, &entry.record)?.is_some() {
            let detail =
                format!("\"{entry}\" has a layer that is neither here nor in any known store");
            let remedy = "bring back the store that had it, and run \"snapblk recover --adopt-store\"; \
                          or remove each name that \"snapblk recover\" reports";
            return Ok(Finding::failed(detail, remedy));
        }
    }

    if let Err(error) = catalog.sync_journal() {
        let remedy = "fix this, since \"snapblk recover\" needs the journal \
                      to rebuild all of a catalog that is lost";
        return Ok(Finding::warning(error, remedy));
    }
    Ok(Finding::ok(
        "the catalog agrees with the root's layers, and its journal holds a full copy of it",
    ))
}

fn check_and_count_unknown_layers(catalog: &Catalog) -> Result<usize> {
    catalog.check_pages()?;
    catalog.check_overlays()?;
    Ok(sweep::unknown_layers(catalog)?.len())
}

fn filesystem(host: &Host) -> Result<Finding> {
    let file = tempfile::tempfile_in(host.root().run())?;
    if !supports_holes(&file)? {
        let detail = "the root's filesystem has no sparse files, or cannot punch holes in them";
        return Ok(Finding::failed(detail, FILESYSTEM_REMEDY));
    }

    Ok(match rustix::fs::fstatfs(&file)?.f_type {
        EXT4 => Finding::ok("ext4"),
        XFS => Finding::ok("XFS"),
        F2FS => Finding::ok("F2FS"),
        TMPFS => Finding::warning(
            "the root is on tmpfs, so a reboot loses everything in it",
            FILESYSTEM_REMEDY,
        ),
        NFS | CIFS | SMB2 | CEPH => Finding::failed(
            "the root is on a network filesystem, which snapblk does not support",
            FILESYSTEM_REMEDY,
        ),
        _ => Finding::warning(
            "on this kind of filesystem, snapblk notices that unsynced writes were lost \
             only after a reboot, and not after a remount",
            FILESYSTEM_REMEDY,
        ),
    })
}

/// Writes one block far into an empty file, and punches it out again.
fn supports_holes(file: &File) -> Result<bool> {
    let block = Extent::new(Block(256), 1);
    let offset = block.start.offset();
    file.write_all_at(&[1; 4096], offset)?;
    if medium::punch(file, block).is_err() {
        return Ok(false);
    }
    // Without sparse files, all that lies before the block takes space too.
    let allocated_bytes = file.metadata()?.blocks() * STAT_BLOCK_BYTES;
    Ok(allocated_bytes < offset)
}

fn space(host: &Host) -> Result<Finding> {
    let stats = stats::stats(host, None, None)?;
    let totals = stats.host.expect("no disk was named");
    let detail = format!(
        "{} is free; the cache holds {}, and its limit is {}",
        BinaryBytes(totals.free_bytes),
        BinaryBytes(totals.cached_bytes),
        BinaryBytes(totals.cache_max_bytes)
    );
    let remedy = "run \"snapblk gc\" and \"snapblk cache prune\", \
                  and push or remove what \"snapblk ls --unpushed\" shows";

    let has_reserve = host.root().reserve().exists();
    let is_full = totals.free_bytes == 0 || (!has_reserve && totals.free_bytes < MIN_FREE_BYTES);
    if is_full {
        return Ok(Finding::failed(detail, remedy));
    }
    if totals.free_bytes < LOW_FREE_BYTES || totals.cached_bytes > totals.cache_max_bytes {
        return Ok(Finding::warning(detail, remedy));
    }
    Ok(Finding::ok(detail))
}

fn disks(host: &Host) -> Result<Finding> {
    let stats = stats::stats(host, None, None)?;
    for disk in &stats.disks {
        if let Some(server) = &disk.server
            && let Some(why) = &server.stalled
        {
            return Ok(Finding::failed(
                format!("the I/O of \"{}\" is stalled: {why}", disk.name),
                "fix this before the server's --io-deadline passes, and the guest sees no error",
            ));
        }
    }

    let served = stats.disks.len();
    let totals = stats.host.expect("no disk was named");
    let owed = totals.owed_disks;
    if owed > 0 {
        return Ok(Finding::warning(
            format!("{owed} of the disks must still be pushed"),
            "run \"snapblk push --owed\" to upload the changes of these persistent disks",
        ));
    }
    let diverged = totals.diverged_disks;
    if diverged > 0 {
        return Ok(Finding::warning(
            format!("{diverged} of the disks diverged: another host pushed the same name first"),
            "find them with \"snapblk ls\", and use \"snapblk revert\" to choose a version for each",
        ));
    }
    Ok(Finding::ok(format!(
        "snapblk is serving {served} of the disks, and none is stalled"
    )))
}

fn mounts(host: &Host) -> Result<Finding> {
    let dead = fuse::dead_mounts(host.root())?;
    if dead.is_empty() {
        return Ok(Finding::ok("no mount has lost its keeper"));
    }

    let files: Vec<String> = dead
        .iter()
        .map(|mount| format!("{:?}", mount.file))
        .collect();
    let detail = format!(
        "the keeper of these mounted files has died, so their I/O fails: {}",
        files.join(", ")
    );
    if dead.iter().any(|mount| mount.is_at_path) {
        let remedy = "kill any VM that uses one, and then mount it again, or remove it with \"umount -l FILE\"";
        return Ok(Finding::failed(detail, remedy));
    }
    let remedy =
        "they are unmounted already; kill any VM that still has one open, and run \"snapblk gc\"";
    Ok(Finding::warning(detail, remedy))
}
