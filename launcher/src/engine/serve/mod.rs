//! `serve` and `mount`: runs a disk's server in this process, with the threads that fill, merge and push beside it.

mod filler;
mod frozen;
mod listen;
mod vm_watcher;

use std::path::PathBuf;
use std::sync::mpsc;

use serde::Serialize;
use snapblk_backend::Options;
use snapblk_backend::fuse::{self, Mount};
use snapblk_backend::vhost::keeper::{self, Drive, Happening, Keeper};
use snapblk_cache::catalog::{Entry, Kind, Part, Record};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::fill_protocol::Filling;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{self, Policy};
use snapblk_cache::space::renewal;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Pushed;

use self::filler::Filler;
pub use self::listen::{Listen, inherited};
use self::vm_watcher::{VmEvent, VmWatcher};
use super::{merge, persist, restore, snapshotter, stack};
use crate::engine::host::Host;

/// How to serve.
pub struct Service {
    pub options: Options,
    pub prefetch: Option<Prefetch>,
    /// Beats the policy of a persistent disk.
    pub policy: Policy,
    /// Whether a persistent disk has just been compared with its store.
    pub is_caught_up: bool,
}

/// Where to serve.
pub enum Front {
    Socket {
        listen: Listen,
        once: bool,
        drive: Option<Drive>,
        /// The flags that make a worker log as we do.
        log_flags: Vec<&'static str>,
    },
    File(Place),
}

/// A file to mount on, and what it is to show.
pub struct Place {
    pub path: PathBuf,
    pub owner: Option<(u32, u32)>,
    pub part: Part,
    pub ends_unused: bool,
}

/// One line of output.
#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    /// The socket is listening, or the file is mounted.
    Ready {
        name: &'a Name,
        id: RecordId,
        size_bytes: u64,
        socket: Option<String>,
        file: Option<String>,
        pid: u32,
    },
    Pushed(&'a Pushed),
}

enum Server {
    Keeper(Box<Keeper>),
    Mount(Box<Mount>),
}

pub fn serve(
    host: Host,
    reference: &Reference,
    front: Front,
    service: Service,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    // A deep stack and a VMM with many queues need more than the usual 1024 descriptors between them.
    snapblk_cache::host::process::allow_all_descriptors();
    let disk = host
        .catalog
        .find(reference, &host.store)?
        .filter(|entry| entry.record.kind == Kind::Disk);
    let served = match front {
        Front::File(place) if disk.is_none() || place.part != Part::Disk => {
            frozen::mount(host, reference, disk, place, service, announce)
                .context(|| format!("cannot mount \"{reference}\""))
        }
        front => serve_disk(host, reference, front, service, announce),
    };
    // A service manager kills what we leave behind.
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        snapshotter::finish_background_jobs();
    }
    served
}

fn serve_disk(
    host: Host,
    disk: &Reference,
    front: Front,
    service: Service,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    let doing = || format!("cannot serve disk \"{disk}\"");
    let boots = matches!(front, Front::Socket { .. });
    let (entry, persist) = prepare(&host, disk, &service, boots).context(doing)?;
    let (id, site, options) = (entry.record.id, host.site(), service.options);
    let (mut filler, daemon) = Filler::new(
        &host,
        Filling::Disk(id),
        service.prefetch.unwrap_or(host.config.cache.prefetch),
    )?;
    let (mut merges, default_path) = (
        merge::Background::new(&host, id),
        host.root().run_file(id, RunFile::VhostSocket),
    );
    let boots = boots && !options.read_only;
    let (server, once) = match front {
        Front::Socket {
            listen,
            once,
            drive,
            log_flags,
        } => {
            let mut worker = vec![std::env::current_exe()?.into_os_string(), "worker".into()];
            worker.extend(log_flags.into_iter().map(Into::into));
            let plan = keeper::Plan {
                disk: id,
                once,
                worker,
                drive,
                options,
                daemon,
            };
            let keeper =
                Keeper::open(host.catalog, plan, || listen.finish(default_path)).context(doing)?;
            (Server::Keeper(keeper.into()), once)
        }
        Front::File(Place {
            path,
            owner,
            ends_unused,
            ..
        }) => {
            let plan = fuse::Plan {
                subject: fuse::Subject::Disk(id),
                path,
                owner,
                ends_unused,
                options,
                daemon,
            };
            (
                Server::Mount(Mount::open(host.catalog, plan).context(doing)?.into()),
                true,
            )
        }
    };
    if persist.is_some() {
        // A push may have found the disk clean before the server had it.
        site.open()?
            .catalog
            .edit(|edit| edit.apply(id, persistence::Event::MayChange))?;
    }

    let (status, meters) = match &server {
        Server::Keeper(keeper) => (keeper.status(), keeper.meters().clone()),
        Server::Mount(mount) => (mount.status(), mount.meters().clone()),
    };
    say_ready(
        &announce,
        &entry,
        entry.record.size_bytes,
        status.socket,
        status.file,
    );
    let pushed = |pushed: &Pushed| announce(&Event::Pushed(pushed));
    let watcher = VmWatcher {
        site: site.clone(),
        disk: entry.clone(),
        meters: meters.clone(),
        persist,
        once,
        boots,
        pushed,
    };
    let (visits, heard) = mpsc::channel();
    // A merge may be waiting for the server, so it is waited for only once the server has gone.
    let merging = &mut merges;
    std::thread::scope(|scope| {
        scope.spawn(move || watcher.run(&heard));
        let tell = move |happening| match happening {
            Happening::Filling(layers) => filler.fill(layers),
            Happening::Attached => _ = visits.send(VmEvent::Began),
            Happening::Left => _ = visits.send(VmEvent::Ended(meters.trail())),
            Happening::Deepened(layers) => merging.deepened(layers),
        };
        match server {
            Server::Keeper(keeper) => keeper.run(tell),
            Server::Mount(mount) => mount.run(tell),
        }
    })?;
    drop(merges);
    // A mark that stays only costs the next snapshot a moment.
    let _ = renewal::after_serving(site.root(), id);
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Stopping]);
    if entry.record.vm.is_some() {
        // The disk may have lost its VM, and with that the need for its memory.
        snapshotter::release_holds_later(&site.open()?);
    }
    let Some(policy) = persist else { return Ok(()) };
    let last = persist::push_changes(&site.open()?, &entry, policy);
    last.map(|last| last.iter().for_each(pushed))
        .context(|| format!("\"{disk}\" is safe on this host, but cannot be pushed"))
}

fn say_ready(
    announce: impl Fn(&Event<'_>),
    entry: &Entry,
    size_bytes: u64,
    socket: Option<String>,
    file: Option<String>,
) {
    announce(&Event::Ready {
        name: &entry.name,
        id: entry.record.id,
        size_bytes,
        socket,
        file,
        pid: std::process::id(),
    });
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}

/// Returns the disk, ready for a server, and the policy to push it by if it is persistent.
pub fn prepare(
    host: &Host,
    disk: &Reference,
    service: &Service,
    boots: bool,
) -> Result<(Entry, Option<Policy>)> {
    let entry = host.get(disk, Kind::Disk)?;
    let entry = if service.is_caught_up {
        entry
    } else {
        persist::catch_up(host, entry)?
    };
    let policy = host
        .catalog
        .persistence(entry.record.id)?
        .map(|known| service.policy.or(known.policy));
    match policy {
        // From here on nothing evicts its layers, and if this process dies, the push stays owed.
        Some(_) => host
            .catalog
            .edit(|edit| edit.apply(entry.record.id, persistence::Event::MayChange))?,
        None if service.policy != Policy::default() => {
            return Err(Code::Usage.error(
                "--keep and --persist-every are for a disk that was created with --persist",
            ));
        }
        None => {}
    }
    let _editing = Lock::edit(host.root(), entry.record.id)?;
    let entry = Entry {
        record: stack::prepare_to_write(host, entry.record.id)?,
        ..entry
    };
    let needed = Record {
        vm: entry.record.vm.clone().filter(|_| !boots),
        ..entry.record.clone()
    };
    restore::make_servable(host, &needed).map(|()| (entry, policy))
}
