//! `mount --read-only` of what never changes: a snapshot's disk, or the memory or state of a VM.

use std::sync::mpsc;
use std::time::Duration;

use sd_notify::NotifyState;
use snapblk_backend::fuse::{self, Mount};
use snapblk_backend::metrics::Meters;
use snapblk_backend::owner::ServerEvent;
use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::ipc::fill_protocol::Filling;
use snapblk_cache::layer::hints::RecordPart;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Result};

use super::event::{Event, notify_service_manager};
use super::filler::Filler;
use super::hints;
use super::options::{MountTarget, ServeOptions};
use crate::engine::host::{Host, HostConfig};
use crate::engine::restore::{self, Base};
use crate::engine::{background, stack, transfer};

/// The memory that VMs read for this long counts as what a resume needs.
const RESUME_TIME: Duration = Duration::from_secs(30);

/// The disk or the snapshot of which a part is mounted.
struct Source {
    entry: Entry,
    /// The snapshot whose hints apply: the source itself, or a disk's parent.
    hinted_snapshot: Option<RecordId>,
    /// Keeps a snapshot's layers in the store while it is mounted.
    base: Option<Base>,
}

/// Mounts one part until it is unmounted. `disk` is what `reference` names, if that is a disk.
pub fn mount(
    host: Host,
    reference: &Reference,
    disk: Option<Entry>,
    target: MountTarget,
    serve_options: ServeOptions,
    announce: impl Fn(&Event<'_>),
) -> Result<()> {
    if !serve_options.options.read_only {
        // A name that does not exist is the more useful error.
        host.catalog.get(reference, &host.store)?;
        return Err(Code::Usage.error("only a disk can be written; add --read-only"));
    }
    let mut source = match disk {
        Some(disk) => Source::from_disk(&host, disk)?,
        None => Source::from_snapshot(&host, reference)?,
    };
    let part = target.part;
    let contents = transfer::part_of(&source.entry, part)?;

    let hinted = source.hinted_snapshot.map(|id| RecordPart(id, part));
    let filling = Filling::Frozen(contents.layers.clone(), hinted);
    let prefetch = serve_options
        .prefetch
        .unwrap_or(default_prefetch(&host, part));
    let (mut filler, daemon) = Filler::new(&host, filling, prefetch)?;

    let host_config = host.host_config();
    let plan = fuse::Plan {
        backing: fuse::Backing::Frozen(contents),
        site: target.site,
        is_shared: target.is_shared,
        for_user: target.owner,
        cache: target.cache,
        exit_when_unused: target.exit_when_unused,
        worker: serve_options.worker_command,
        options: serve_options.options,
        daemon,
        meters: Meters::create()?,
    };
    let mount = Mount::open(host.catalog, plan)?;
    // A snapshot's disk can be larger than the cache, so its frames must be able to go.
    if let Some(base) = &mut source.base {
        base.unlock_layers();
    }
    announce(&Event::Ready {
        name: &source.entry.name,
        id: source.entry.record.id,
        size_bytes: mount.size_bytes(),
        socket: None,
        file: Some(mount.path().display().to_string()),
        pid: std::process::id(),
    });
    notify_service_manager(NotifyState::Ready);

    // Only the reads of memory are worth keeping. Those of a disk come from someone who looks
    // around in it, and say nothing about a boot.
    let hints_to_save = hinted.filter(|_| part == Part::Memory);
    run(mount, &mut filler, &host_config, hints_to_save)?;

    drop(source);
    background::release_holds(&host_config.open()?);
    Ok(())
}

impl Source {
    fn from_disk(host: &Host, disk: Entry) -> Result<Self> {
        let (disk, _layer_locks) = restore::lock_current(host, disk)?;
        let disk = stack::without_stale_vm(host, disk)?;
        restore::make_servable(host, &disk.record)?;
        Ok(Self {
            hinted_snapshot: disk.record.parent,
            entry: disk,
            base: None,
        })
    }

    fn from_snapshot(host: &Host, reference: &Reference) -> Result<Self> {
        let base = Base::find(host, reference)?;
        Ok(Self {
            entry: base.entry.clone(),
            hinted_snapshot: Some(base.entry.record.id),
            base: Some(base),
        })
    }
}

fn default_prefetch(host: &Host, part: Part) -> Prefetch {
    match part {
        // Whoever looks inside a snapshot's disk wants only what they read.
        Part::Disk => Prefetch::None,
        Part::Memory | Part::VmState => host.config.cache.prefetch,
    }
}

/// Serves the file. Its reads become hints after [`RESUME_TIME`], or at an earlier unmount.
fn run(
    mount: Mount,
    filler: &mut Filler,
    host_config: &HostConfig,
    hints_to_save: Option<RecordPart>,
) -> Result<()> {
    std::thread::scope(|scope| {
        // Nothing is ever sent. The receiver wakes when the sender is dropped, after the unmount.
        let (_mounted, unmounted) = mpsc::channel::<()>();
        if let Some(record_part) = hints_to_save {
            let meters = mount.meters().clone();
            scope.spawn(move || {
                let _ = unmounted.recv_timeout(RESUME_TIME);
                if let Ok(host) = host_config.open() {
                    hints::offer(&host, &meters.trail(), record_part);
                }
            });
        }

        mount.run(|event| {
            if let ServerEvent::Filling(layers) = event {
                filler.fill(layers);
            }
        })
    })
}
