//! The life of a disk's server: take any lease, prepare the disk, serve it, and push it one last time.

use std::fs::File;
use std::sync::mpsc::{self, Receiver, Sender};

use sd_notify::NotifyState;
use snapblk_backend::CacheMode;
use snapblk_backend::metrics::Meters;
use snapblk_backend::owner::ServerEvent;
use snapblk_backend::owner::control::Status;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::host::lock::Lock;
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
use super::server::Server;
use super::vm_watcher::{VmEvent, VmWatcher};
use super::{leasing, recorder};
use crate::engine::host::{Host, HostConfig};
use crate::engine::persist::{LeasedDisk, Streaks};
use crate::engine::{background, merge, persist, restore, stack};

/// Serves a disk until the server is stopped.
pub fn serve(
    host: Host,
    reference: &Reference,
    front_end: FrontEnd,
    mut serve_options: ServeOptions,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    let doing = || format!("cannot serve disk \"{reference}\"");
    let disk = resume(&host, reference, &serve_options).context(doing)?;
    let wiring = Wiring::new()?;

    let mut leased = None;
    if !serve_options.options.read_only {
        leased = LeasedDisk::lock(&host, &disk).context(doing)?;
    }
    let Some(leased) = leased else {
        return serve_resumed(host, disk, front_end, serve_options, wiring, announce);
    };

    check_obeys_lease(&front_end).context(doing)?;
    serve_options.options.is_leased = true;
    let meters = Meters::map(&wiring.meters)?;
    let to_watcher = wiring.to_watcher.clone();
    let on_loss = move || {
        // A server that is ending pushes in any case.
        let _ = to_watcher.send(VmEvent::LeaseLost);
    };
    let lease =
        leasing::take(leased, &disk, serve_options.take_over, &meters, on_loss).context(doing)?;

    let host_config = host.host_config();
    let caught_up = if serve_options.is_caught_up && lease.is_inherited {
        Ok(disk.clone())
    } else {
        persist::catch_up_as_holder(&host, disk.clone()).context(doing)
    };
    let result = caught_up
        .and_then(|disk| serve_resumed(host, disk, front_end, serve_options, wiring, announce));
    // The lease is renewed until the last push has ended, however long that takes.
    drop(lease.renewer);
    persist::release_lease(&host_config.open()?, &disk);
    result
}

/// What connects a server, which does not exist yet, to the threads beside it.
struct Wiring {
    /// The memory that it shares with its workers.
    meters: File,
    to_watcher: Sender<VmEvent>,
    vm_events: Receiver<VmEvent>,
}

impl Wiring {
    fn new() -> Result<Self> {
        let (to_watcher, vm_events) = mpsc::channel();
        Ok(Self {
            meters: Meters::create()?,
            to_watcher,
            vm_events,
        })
    }
}

/// Finds the disk. If it is persistent, it has caught up, unless it must have its lease first.
pub fn resume(host: &Host, reference: &Reference, serve_options: &ServeOptions) -> Result<Entry> {
    let disk = host.get(reference, Kind::Disk)?;
    if serve_options.is_caught_up {
        Ok(disk)
    } else if serve_options.options.read_only {
        persist::catch_up(host, disk)
    } else {
        persist::announce(host, disk)
    }
}

fn check_obeys_lease(front_end: &FrontEnd) -> Result<()> {
    if matches!(front_end, FrontEnd::File(target) if target.cache == CacheMode::Writeback) {
        return Err(Code::Usage.error(
            "it has a lease, and with --cache writeback the kernel would complete writes after that has run out; use \
             --cache read",
        ));
    }
    Ok(())
}

/// Serves a disk that is this host's to run, and pushes it one last time.
fn serve_resumed(
    host: Host,
    disk: Entry,
    front_end: FrontEnd,
    serve_options: ServeOptions,
    wiring: Wiring,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    let name = disk.name.clone();
    let doing = || format!("cannot serve disk \"{name}\"");
    // Firecracker resumes a VM only on a drive that is a file.
    let always_boots = matches!(front_end, FrontEnd::Socket { .. });
    let is_read_only = serve_options.options.read_only;
    let stops_with_first_vm = match front_end {
        FrontEnd::Socket { once, .. } => once,
        FrontEnd::File(_) => true,
    };

    let (disk, policy) = prepare(&host, disk, &serve_options, always_boots).context(doing)?;
    let id = disk.record.id;
    let host_config = host.host_config();
    let prefetch = serve_options.prefetch.unwrap_or(host.config.cache.prefetch);
    let (filler, daemon) = Filler::new(&host, Filling::Disk(id), prefetch)?;
    let mut merges = merge::BackgroundMerger::new(&host, id, policy);

    let server = Server::open(
        host.catalog,
        id,
        front_end,
        serve_options,
        daemon,
        wiring.meters,
    )
    .context(doing)?;
    if policy.is_some() {
        // A push may have found the disk clean between `prepare` and the server's taking it.
        mark_served(&host_config.open()?, id, is_read_only)?;
    }
    announce_ready(&disk, server.status(), &announce);

    let watcher = VmWatcher {
        host_config: &host_config,
        disk: &disk,
        meters: server.meters().clone(),
        policy,
        streaks: Streaks::new(host_config.clone()),
        is_read_only,
        drops_suspended_vm: always_boots && !is_read_only,
        announce: &announce,
        events: wiring.vm_events,
        pushes: PushScheduler::new(policy, stops_with_first_vm),
    };
    run_with_threads(server, filler, &mut merges, watcher, &wiring.to_watcher)?;

    // This stops a merge that is under way, and waits for it. The merge may itself be waiting for
    // the server, so the server must have gone first.
    drop(merges);
    clean_up(&host_config, &disk)?;

    if let Some(policy) = policy {
        let push = if is_read_only {
            persist::push_as_reader
        } else {
            persist::push_changes
        };
        let pushed = push(&host_config.open()?, &disk, policy)
            .context(|| format!("\"{name}\" is safe on this host, but cannot be pushed"))?;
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
    mut disk: Entry,
    serve_options: &ServeOptions,
    always_boots: bool,
) -> Result<(Entry, Option<Policy>)> {
    let id = disk.record.id;
    let persistence = host.catalog.persistence(id)?;
    let policy = persistence.map(|persistence| serve_options.policy.or(persistence.policy));
    if policy.is_some() {
        mark_served(host, id, serve_options.options.read_only)?;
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
fn mark_served(host: &Host, disk: RecordId, is_read_only: bool) -> Result<()> {
    let event = if is_read_only {
        persistence::Event::MayChange
    } else {
        persistence::Event::Served
    };
    host.catalog.edit(|edit| edit.apply(disk, event))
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
    to_watcher: &Sender<VmEvent>,
) -> Result<()> {
    let meters = server.meters().clone();
    let root = watcher.host_config.root();
    let name = &watcher.disk.name;
    // Both threads outlast the server, and so are there for every event.
    let (to_recorder, reports) = mpsc::channel();
    let tell_watcher = |event| {
        let _ = to_watcher.send(event);
    };

    std::thread::scope(|scope| {
        scope.spawn(move || watcher.run());
        scope.spawn(move || recorder::run(root, name, reports));
        let served = server.run(move |event| {
            let _ = to_recorder.send(event.clone());
            match event {
                ServerEvent::Filling(layers) => filler.fill(layers),
                ServerEvent::Attached => tell_watcher(VmEvent::Attached),
                ServerEvent::Left => tell_watcher(VmEvent::Left {
                    reads: meters.trail(),
                }),
                ServerEvent::LayerSealed(layer_count) => merges.after_seal(layer_count),
                _ => {}
            }
        });
        tell_watcher(VmEvent::ServerEnded);
        served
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
