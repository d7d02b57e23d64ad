//! `gc`: removes the names that have expired, and deletes what killed commands left in the root.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use snapblk_backend::fuse;
use snapblk_backend::owner::control::OwnerConnection;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::lock;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::safety::Need;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Context, Result, layer};
use snapblk_snapshotter::jobs;
use snapblk_snapshotter::jobs::Selection;

use super::remove;
use crate::engine::host::Host;
use crate::engine::{background, persist, snapshotter};

/// How the names of temporary files and folders begin. Each is locked for as long as it is in use.
const TEMPORARY_PREFIXES: [&str; 5] = ["vm-", "memory-", "part-", "import-", "hold-"];
/// A temporary file that is younger than this is kept, since its maker may be about to lock it.
const MIN_TEMPORARY_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Collected {
    pub expired: Vec<Entry>,
    pub deleted_layers: usize,
    pub freed_bytes: u64,
    /// The layers that no record has, and whose removal nobody has recorded. They are kept.
    pub unknown_layers: Vec<LayerId>,
    pub dry_run: bool,
}

/// Collects the store's garbage, and visits each generation that has expired.
pub fn gc_remote(
    host: &Host,
    request: jobs::Collect,
    visit_expired: impl FnMut(Entry) -> Result<()>,
) -> Result<jobs::Collected> {
    snapshotter::run_streaming(host, request, visit_expired)
}

/// Collects this host's garbage.
pub fn gc(host: &Host, dry_run: bool) -> Result<Collected> {
    // A catalog that is damaged or out of date cannot say what is garbage.
    host.catalog.check_pages()?;
    host.catalog.check_overlays()?;

    let mut collected = Collected {
        expired: Vec::new(),
        deleted_layers: 0,
        freed_bytes: 0,
        unknown_layers: sweep::unknown_layers(&host.catalog)?,
        dry_run,
    };
    remove_expired(host, &mut collected)?;
    if dry_run {
        count_garbage(host, &mut collected)?;
    } else {
        delete_garbage(host, &mut collected)?;
    }
    Ok(collected)
}

fn remove_expired(host: &Host, collected: &mut Collected) -> Result<()> {
    let options = remove::Options {
        if_pushed: false,
        dry_run: collected.dry_run,
    };
    for entry in host.catalog.list("")? {
        if !entry.record.has_expired() {
            continue;
        }
        // A disk outlives its time while it owes a push, or is being served.
        if persist::owes_push(host, &entry.record)?
            || OwnerConnection::connect(host.root(), entry.record.id)?.is_some()
        {
            continue;
        }

        let selection = Selection::References(vec![Reference::Id(entry.record.id)]);
        match remove::remove(host, selection, options) {
            Ok(removed) => collected.freed_bytes += removed.freed_bytes,
            // It has gone already, with another name of the same record or by another command.
            Err(error) if error.code == Code::NotFound => {}
            Err(error) if error.code == Code::Busy => continue,
            Err(error) => return Err(error),
        }
        collected.expired.push(entry);
    }
    Ok(())
}

fn count_garbage(host: &Host, collected: &mut Collected) -> Result<()> {
    for id in layer::all(host.root())? {
        if sweep::lock_if(&host.catalog, id, Need::Garbage)?.is_some() {
            collected.deleted_layers += 1;
            collected.freed_bytes += layer::allocated_bytes(host.root(), id);
        }
    }
    Ok(())
}

fn delete_garbage(host: &Host, collected: &mut Collected) -> Result<()> {
    let layers = layer::all(host.root())?;
    let swept = sweep::sweep(host.root(), &host.catalog, &layers)?;
    collected.deleted_layers = swept.layers;
    collected.freed_bytes += swept.bytes;

    delete_stale_files(host)?;
    snapshotter::run(host, jobs::MakeRoom)?;
    sweep::forget_deleted(&host.catalog)?;

    // A refresh drops the records that only the journal has, and those may explain unknown layers.
    if collected.unknown_layers.is_empty()
        && let Err(error) = host.catalog.refresh_journal()
    {
        host.warn(error);
    }
    host.catalog.refill_reserve();
    background::tend_holds(host);
    background::resume(host);
    Ok(())
}

fn delete_stale_files(host: &Host) -> Result<()> {
    fuse::forget_ended_mounts(host.root())?;
    let run_files = fs::read_dir(host.root().run())?;
    // A root need not have a folder of hints.
    let hint_files = fs::read_dir(host.root().hints()).into_iter().flatten();
    for file in run_files.chain(hint_files) {
        let path = file?.path();
        delete_if_stale(host, &path).context(|| format!("cannot delete {}", path.display()))?;
    }
    Ok(())
}

fn delete_if_stale(host: &Host, path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(owner) = owning_record(&name) {
        if host.catalog.record(owner)?.is_none() {
            if_present(fs::remove_file(path))?;
        }
        return Ok(());
    }

    if let Some(pid) = Root::pid_of_firecracker_history(&name) {
        if rustix::process::test_kill_process(pid) == Err(Errno::SRCH) {
            delete_if_unlocked(path)?;
        }
        return Ok(());
    }

    let is_temporary = TEMPORARY_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix));
    if is_temporary {
        delete_if_unlocked(path)?;
    }
    Ok(())
}

/// The names of a record's locks, sockets and hints begin with its ID.
fn owning_record(file_name: &str) -> Option<RecordId> {
    let stem = file_name.split('.').next()?;
    stem.parse().ok()
}

fn delete_if_unlocked(path: &Path) -> Result<()> {
    let Some(file) = if_present(File::open(path))? else {
        return Ok(());
    };
    let age = file.metadata()?.modified()?.elapsed();
    let is_old_enough = age.is_ok_and(|age| age >= MIN_TEMPORARY_AGE);
    if !is_old_enough || !lock::try_exclusive(&file)? {
        return Ok(());
    }

    fuse::detach_dead_mounts(path);
    let deleted = if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    match if_present(deleted) {
        Ok(_) => Ok(()),
        // A file in the folder is still mounted.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(()),
        Err(error) => Err(error.into()),
    }
}
