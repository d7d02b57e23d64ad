//! `serve`: runs a disk's keeper in this process, with the threads that fill, merge and push beside it.

mod companion;
mod filler;
mod listen;

use std::sync::mpsc;

use serde::Serialize;
use snapblk_backend::Options;
use snapblk_backend::keeper::{Drive, Happening, Keeper, Plan};
use snapblk_cache::catalog::{Entry, Kind, Policy};
use snapblk_cache::config::Prefetch;
use snapblk_cache::fill_protocol::Attach;
use snapblk_cache::id::RecordId;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::root::RunFile;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::job::Pushed;

use self::companion::{Companion, Visit};
use self::filler::Filler;
pub use self::listen::{Listen, inherited};
use super::{merge, persist, restore};
use crate::host::Host;

/// How to serve.
pub struct Service {
    pub once: bool,
    pub drive: Option<Drive>,
    pub options: Options,
    /// The flags that make a worker log as we do.
    pub log_flags: Vec<&'static str>,
    pub prefetch: Prefetch,
    /// Beats the policy of a persistent disk.
    pub policy: Policy,
}

/// One line of output.
#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    /// The socket is listening.
    Ready {
        name: &'a Name,
        id: RecordId,
        size_bytes: u64,
        socket: Option<String>,
        pid: u32,
    },
    Pushed(&'a Pushed),
}

pub fn serve(
    host: Host,
    disk: &Reference,
    listen: Listen,
    service: Service,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    // A deep stack and a VMM with many queues need more than the usual 1024 descriptors between them.
    snapblk_cache::process::allow_all_descriptors();
    let doing = || format!("cannot serve disk \"{disk}\"");
    let (entry, persist) = prepare(&host, disk, &service).context(doing)?;
    let (id, site, Service { once, drive, options, prefetch, log_flags, .. }) =
        (entry.record.id, host.site(), service);
    let (mut filler, daemon) = Filler::new(
        host.root(),
        Attach { disk: id, prefetch, store: host.store.clone(), mirror: host.mirror.clone() },
    )?;
    let (mut merges, default_path) =
        (merge::Background::new(&host, id), host.root().run_file(id, RunFile::VhostSocket));
    let mut worker = vec![std::env::current_exe()?.into_os_string(), "worker".into()];
    worker.extend(log_flags.into_iter().map(Into::into));
    let plan = Plan { disk: id, once, worker, drive, options, daemon };
    let keeper = Keeper::open(host.catalog, plan, || listen.finish(default_path)).context(doing)?;
    if persist.is_some() {
        // A push may have found the disk clean before the keeper had it.
        site.open()?.catalog.edit(|edit| edit.owe(id))?;
    }

    let (status, meters) = (keeper.status(), keeper.meters().clone());
    announce(&Event::Ready {
        name: &entry.name,
        id,
        size_bytes: entry.record.size_bytes,
        socket: status.socket,
        pid: status.pid,
    });
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let pushed = |pushed: &Pushed| announce(&Event::Pushed(pushed));
    let companion =
        Companion { site: site.clone(), disk: entry.clone(), meters: meters.clone(), persist, once, pushed };
    let (visits, heard) = mpsc::channel();
    // A merge may be waiting for the keeper, so it is waited for only once the keeper has gone.
    let merging = &mut merges;
    std::thread::scope(|scope| {
        scope.spawn(move || companion.run(&heard));
        keeper.run(move |happening| match happening {
            Happening::Filling(layers) => filler.fill(layers),
            Happening::Attached => _ = visits.send(Visit::Began),
            Happening::Left => _ = visits.send(Visit::Ended(meters.trail())),
            Happening::Deepened(layers) => merging.deepened(layers),
        })
    })?;
    drop(merges);
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Stopping]);
    let Some(policy) = persist else { return Ok(()) };
    let last = persist::push(&site.open()?, &entry, None, policy);
    last.map(|last| pushed(&last))
        .context(|| format!("\"{disk}\" is safe on this host, but cannot be pushed"))
}

/// Returns the disk, ready for a keeper, and the policy to push it by if it is persistent.
fn prepare(host: &Host, disk: &Reference, service: &Service) -> Result<(Entry, Option<Policy>)> {
    let entry = persist::catch_up(host, host.get(disk, Kind::Disk)?)?;
    let policy = host.catalog.persistence(entry.record.id)?.map(|known| service.policy.or(known.policy));
    match policy {
        // From here on nothing evicts its layers, and if this process dies, the push stays owed.
        Some(_) => host.catalog.edit(|edit| edit.owe(entry.record.id))?,
        None if service.policy != Policy::default() => {
            return Err(Code::Usage
                .error("--keep and --persist-every are for a disk that was created with --persist"));
        }
        None => {}
    }
    restore::make_servable(host, &entry.record).map(|()| (entry, policy))
}
