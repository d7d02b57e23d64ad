//! `gc`: removes the names whose time is up, and deletes what killed commands left in the root.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use snapblk_backend::fuse;
use snapblk_backend::owner::control::Keeper;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::lock;
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::id::{HoldId, LayerId};
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::safety::Need;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Context, Result, layer};
use snapblk_snapshotter::jobs;

use crate::engine::commands::remove::{self, Caution};
use crate::engine::host::Host;
use crate::engine::{persist, snapshotter};

#[derive(Debug)]
pub struct Collected {
    pub expired: Vec<Entry>,
    pub deleted_layers: usize,
    pub freed_bytes: u64,
    /// The layers that no record has, and whose removal nobody has recorded. They stay.
    pub unknown_layers: Vec<LayerId>,
    pub dry_run: bool,
}

pub fn gc_remote(
    host: &Host,
    grace: Duration,
    drop_holds: Vec<HoldId>,
    dry_run: bool,
) -> Result<jobs::Collected> {
    snapshotter::run(
        host,
        jobs::Collect {
            grace,
            drop_holds,
            dry_run,
        },
    )
}

pub fn gc(host: &Host, dry_run: bool) -> Result<Collected> {
    let root = host.root();
    host.catalog.check_pages()?;
    host.catalog.check_overlays()?;
    let unknown_layers = sweep::unknown_layers(&host.catalog)?;
    let mut collected = Collected {
        expired: Vec::new(),
        deleted_layers: 0,
        freed_bytes: 0,
        unknown_layers,
        dry_run,
    };
    for entry in host
        .catalog
        .list("")?
        .into_iter()
        .filter(|entry| entry.record.has_expired())
    {
        // A disk that is in use, or that promised its writes to the store, outlives its time.
        if persist::owes_push(host, &entry.record)?
            || Keeper::connect(root, entry.record.id)?.is_some()
        {
            continue;
        }
        match remove::remove_here(
            host,
            &[Reference::Id(entry.record.id)],
            Caution {
                if_pushed: false,
                dry_run,
            },
        ) {
            Ok(removed) => collected.freed_bytes += removed.freed_bytes,
            Err(error) if error.code == Code::NotFound => {}
            Err(error) if error.code == Code::Busy => continue,
            Err(error) => return Err(error),
        }
        collected.expired.push(entry);
    }
    let layers = layer::all(root)?;
    if dry_run {
        for id in layers {
            if sweep::lock_if(&host.catalog, id, Need::Garbage)?.is_some() {
                collected.deleted_layers += 1;
                collected.freed_bytes += layer::allocated_bytes(root, id);
            }
        }
        return Ok(collected);
    }
    let swept = sweep::sweep(root, &host.catalog, &layers)?;
    for entry in fs::read_dir(root.run())?.chain(fs::read_dir(root.hints()).into_iter().flatten()) {
        let path = entry?.path();
        delete_if_stale(host, &path).context(|| format!("cannot delete {}", path.display()))?;
    }
    snapshotter::run(host, jobs::MakeRoom)?;
    sweep::forget_deleted(&host.catalog)?;
    // A refresh drops the records that only the journal has, and those may explain the unknown layers.
    if collected.unknown_layers.is_empty()
        && let Err(error) = host.catalog.refresh_journal()
    {
        host.warn(error);
    }
    host.catalog.restock();
    snapshotter::release_holds_later(host);
    Ok(Collected {
        deleted_layers: swept.layers,
        freed_bytes: collected.freed_bytes + swept.bytes,
        ..collected
    })
}

/// A record's locks, sockets and hints go with it. The other things are locked while in use.
fn delete_if_stale(host: &Host, path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(Ok(disk)) = name.split('.').next().map(str::parse) {
        if host.catalog.record(disk)?.is_none() {
            if_present(fs::remove_file(path))?;
        }
    } else if ["vm-", "memory-", "part-", "import-", "hold-"].iter().any(|start| name.starts_with(start))
        && let Some(file) = if_present(File::open(path))?
        // Its maker may be just about to lock it.
        && file.metadata()?.modified()?.elapsed().is_ok_and(|age| age.as_secs() >= 1)
        && lock::try_exclusive(&file)?
    {
        fuse::detach_dead_mounts(path);
        match if_present(if path.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        }) {
            // A file in it is still mounted.
            Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {}
            removed => drop(removed?),
        }
    }
    Ok(())
}
