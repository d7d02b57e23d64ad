//! The life of a disk's server: prepare the disk, serve it, and push it one last time.

use std::os::unix::net::UnixDatagram;
use std::sync::mpsc;

use sd_notify::NotifyState;
use snapblk_backend::fuse::{self, Mount};
use snapblk_backend::metrics::Meters;
use snapblk_backend::owner::ServerEvent;
use snapblk_backend::owner::control::Status;
use snapblk_backend::vhost::keeper::{self, Keeper};
use snapblk_cache::catalog::{Catalog, Entry, Kind};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::fill_protocol::Filling;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::{self, Policy};
use snapblk_cache::space::renewal;
use snapblk_cache::{Code, Context, Result};

use super::event::{Event, notify_service_manager};
use super::filler::Filler;
use super::options::{FrontEnd, ServeOptions};
use super::push_scheduler::PushScheduler;
use super::recorder;
use super::vm_watcher::{VmEvent, VmWatcher};
use crate::engine::host::{Host, HostConfig};
use crate::engine::{background, merge, persist, restore, stack};

/// Serves a disk until the server is stopped.
pub fn serve(
    host: Host,
    reference: &Reference,
    front_end: FrontEnd,
    serve_options: ServeOptions,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    let doing = || format!("cannot serve disk \"{reference}\"");
    // Firecracker resumes a VM only on a drive that is a file.
    let always_boots = matches!(front_end, FrontEnd::Socket { .. });
    let drops_suspended_vm = always_boots && !serve_options.options.read_only;
    let stops_with_first_vm = match front_end {
        FrontEnd::Socket { once, .. } => once,
        FrontEnd::File(_) => true,
    };

    let (disk, policy) = prepare(&host, reference, &serve_options, always_boots).context(doing)?;
    let id = disk.record.id;
    let host_config = host.host_config();
    let prefetch = serve_options.prefetch.unwrap_or(host.config.cache.prefetch);
    let (filler, daemon) = Filler::new(&host, Filling::Disk(id), prefetch)?;
    let mut merges = merge::BackgroundMerger::new(&host, id);

    let server = Server::open(host.catalog, id, front_end, serve_options, daemon).context(doing)?;
    if policy.is_some() {
        // A push may have found the disk clean between `prepare` and the server's taking it.
        mark_may_change(&host_config.open()?, id)?;
    }
    announce_ready(&disk, server.status(), &announce);

    let watcher = VmWatcher {
        host_config: &host_config,
        disk: &disk,
        meters: server.meters().clone(),
        policy,
        drops_suspended_vm,
        announce: &announce,
    };
    let pushes = PushScheduler::new(policy, stops_with_first_vm);
    run_with_threads(server, filler, &mut merges, watcher, pushes)?;

    // This stops a merge that is under way, and waits for it. The merge may itself be waiting for
    // the server, so the server must have gone first.
    drop(merges);
    clean_up(&host_config, &disk)?;

    if let Some(policy) = policy {
        let pushed = persist::push_changes(&host_config.open()?, &disk, policy)
            .context(|| format!("\"{reference}\" is safe on this host, but cannot be pushed"))?;
        if let Some(pushed) = pushed {
            announce(&Event::Pushed(&pushed));
        }
    }
    Ok(())
}

/// Makes a disk ready for a server. Returns it with its push policy, if it is persistent.
///
/// With `always_boots`, the memory of a VM that was suspended on the disk is not fetched.
pub fn prepare(
    host: &Host,
    reference: &Reference,
    serve_options: &ServeOptions,
    always_boots: bool,
) -> Result<(Entry, Option<Policy>)> {
    let mut disk = host.get(reference, Kind::Disk)?;
    if !serve_options.is_caught_up {
        disk = persist::catch_up(host, disk)?;
    }
    let id = disk.record.id;

    let persistence = host.catalog.persistence(id)?;
    let policy = persistence.map(|persistence| serve_options.policy.or(persistence.policy));
    if policy.is_some() {
        mark_may_change(host, id)?;
    } else if serve_options.policy != Policy::default() {
        return Err(Code::Usage.error(
            "--keep, --persist-every and --trim are for a disk that was created with --persist",
        ));
    }

    let _editing = Lock::edit(host.root(), id)?;
    disk.record = stack::prepare_to_write(host, id)?;

    let mut needed = disk.record.clone();
    if always_boots {
        needed.vm = None;
    }
    restore::make_servable(host, &needed)?;
    Ok((disk, policy))
}

/// From here on, nothing evicts the layers of this persistent disk. If this process dies, the
/// catalog still says that a push is owed.
fn mark_may_change(host: &Host, disk: RecordId) -> Result<()> {
    host.catalog
        .edit(|edit| edit.apply(disk, persistence::Event::MayChange))
}

fn announce_ready(disk: &Entry, status: Status, announce: impl Fn(&Event<'_>)) {
    announce(&Event::Ready {
        name: &disk.name,
        id: disk.record.id,
        size_bytes: disk.record.size_bytes,
        socket: status.socket,
        file: status.file,
        pid: std::process::id(),
    });
    notify_service_manager(NotifyState::Ready);
}

/// Runs the server on this thread, and passes what it reports to the threads that work beside it.
fn run_with_threads(
    server: Server,
    mut filler: Filler,
    merges: &mut merge::BackgroundMerger,
    watcher: VmWatcher<'_>,
    pushes: PushScheduler,
) -> Result<()> {
    let meters = server.meters().clone();
    let root = watcher.host_config.root();
    let name = &watcher.disk.name;
    // Both threads end when the server drops their senders, and so are there for every event.
    let (to_watcher, vm_events) = mpsc::channel();
    let (to_recorder, reports) = mpsc::channel();
    let tell_watcher = move |event| {
        let _ = to_watcher.send(event);
    };

    std::thread::scope(|scope| {
        scope.spawn(move || watcher.run(&vm_events, pushes));
        scope.spawn(move || recorder::run(root, name, reports));
        server.run(move |event| {
            let _ = to_recorder.send(event.clone());
            match event {
                ServerEvent::Filling(layers) => filler.fill(layers),
                ServerEvent::Attached => tell_watcher(VmEvent::Attached),
                ServerEvent::Left => tell_watcher(VmEvent::Left {
                    reads: meters.trail(),
                }),
                ServerEvent::LayerSealed(layer_count) => merges.start_if_too_deep(layer_count),
                _ => {}
            }
        })
    })
}

/// Lets go of what only a running server needed.
fn clean_up(host_config: &HostConfig, disk: &Entry) -> Result<()> {
    // If this fails, the disk looks as if its server had been killed. The next snapshot then gives
    // the overlay a new ID first, which costs only a moment.
    let _ = renewal::after_serving(host_config.root(), disk.record.id);
    notify_service_manager(NotifyState::Stopping);

    if disk.record.vm.is_some() {
        // The disk may have lost its suspended VM, and then no longer needs that VM's memory.
        background::release_holds(&host_config.open()?);
    }
    Ok(())
}

/// Either of the two front ends, once it has the disk.
enum Server {
    Keeper(Box<Keeper>),
    Mount(Box<Mount>),
}

impl Server {
    /// `daemon` is the socket on which the server asks the fill daemon for missing frames.
    fn open(
        catalog: Catalog,
        disk: RecordId,
        front_end: FrontEnd,
        serve_options: ServeOptions,
        daemon: UnixDatagram,
    ) -> Result<Self> {
        let ServeOptions {
            options,
            worker_command,
            ..
        } = serve_options;
        match front_end {
            FrontEnd::Socket {
                listen,
                once,
                drive,
            } => {
                let default_path = catalog.root().run_file(disk, RunFile::VhostSocket);
                let plan = keeper::Plan {
                    disk,
                    once,
                    worker: worker_command,
                    drive,
                    options,
                    daemon,
                };
                let keeper = Keeper::open(catalog, plan, || listen.into_socket(default_path))?;
                Ok(Self::Keeper(Box::new(keeper)))
            }
            FrontEnd::File(target) => {
                let plan = fuse::Plan {
                    backing: fuse::Backing::Disk(disk),
                    site: target.site,
                    is_shared: target.is_shared,
                    for_user: target.owner,
                    cache: target.cache,
                    exit_when_unused: target.exit_when_unused,
                    worker: worker_command,
                    options,
                    daemon,
                };
                let mount = Mount::open(catalog, plan)?;
                Ok(Self::Mount(Box::new(mount)))
            }
        }
    }

    fn status(&self) -> Status {
        match self {
            Self::Keeper(keeper) => keeper.status(),
            Self::Mount(mount) => mount.status(),
        }
    }

    fn meters(&self) -> &Meters {
        match self {
            Self::Keeper(keeper) => keeper.meters(),
            Self::Mount(mount) => mount.meters(),
        }
    }

    fn run(self, report: impl FnMut(ServerEvent)) -> Result<()> {
        match self {
            Self::Keeper(keeper) => keeper.run(report),
            Self::Mount(mount) => mount.run(report),
        }
    }
}
