//! `mount --read-only` of what never changes: a snapshot's disk, or the memory or state of a VM.

use std::sync::mpsc;
use std::time::Duration;

use snapblk_backend::fuse::{Mount, Plan, Subject};
use snapblk_backend::vhost::keeper::Happening;
use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::ipc::fill_protocol::Filling;
use snapblk_cache::layer::hints;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Result};

use super::filler::Filler;
use super::{Event, Place, Service, vm_watcher};
use crate::engine::host::Host;
use crate::engine::restore::{self, Base};
use crate::engine::{snapshotter, stack, transfer};

/// The memory that VMs read for this long counts as what a resume needs.
const RESUME_TIME: Duration = Duration::from_secs(30);

/// `disk` is what the reference means, if that is a disk.
pub fn mount(
    host: Host,
    reference: &Reference,
    disk: Option<Entry>,
    place: Place,
    service: Service,
    announce: impl Fn(&Event<'_>),
) -> Result<()> {
    let Place {
        path,
        owner,
        part,
        ends_unused,
    } = place;
    if !service.options.read_only {
        host.catalog.get(reference, &host.store)?;
        return Err(Code::Usage.error("only a disk can be written; add --read-only"));
    }
    let (entry, base) = match disk {
        Some(disk) => {
            let (disk, _layers) = restore::lock_current(&host, disk)?;
            let disk = stack::without_stale_vm(&host, disk)?;
            restore::make_servable(&host, &disk.record).map(|()| (disk, None))?
        }
        None => Base::find(&host, reference).map(|base| (base.entry.clone(), Some(base)))?,
    };
    let contents = transfer::part_of(&entry, part)?;
    let snapshot = if base.is_some() {
        Some(entry.record.id)
    } else {
        entry.record.parent
    };
    let hinted = snapshot.map(|id| hints::Subject(id, part));
    // Whoever looks inside a snapshot wants only what they read.
    let usual = if part == Part::Disk {
        Prefetch::None
    } else {
        host.config.cache.prefetch
    };
    let filling = Filling::Frozen(contents.layers.clone(), hinted);
    let (mut filler, daemon) = Filler::new(&host, filling, service.prefetch.unwrap_or(usual))?;
    let (site, subject, options) = (host.site(), Subject::Frozen(contents), service.options);
    let mount = Mount::open(
        host.catalog,
        Plan {
            subject,
            path,
            owner,
            ends_unused,
            options,
            daemon,
        },
    )?;
    super::say_ready(
        &announce,
        &entry,
        mount.size_bytes(),
        None,
        Some(mount.path().display().to_string()),
    );

    let ((mounted, unmounted), meters, site) =
        (mpsc::channel::<()>(), mount.meters().clone(), &site);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = unmounted.recv_timeout(RESUME_TIME);
            if let (Some(subject), Part::Memory, Ok(host)) = (hinted, part, site.open()) {
                vm_watcher::offer_hints(&host, &meters.trail(), subject);
            }
        });
        let _mounted = mounted;
        mount.run(|happening| {
            if let Happening::Filling(layers) = happening {
                filler.fill(layers);
            }
        })
    })?;
    drop(base);
    site.open()
        .map(|host| snapshotter::release_holds_later(&host))
}
