//! `serve` and `mount`: runs a server in this process, with the threads that work beside it.

mod disk;
mod event;
mod filler;
mod frozen;
mod head_start;
mod hints;
mod leasing;
mod listen;
mod options;
mod push_scheduler;
mod recorder;
mod server;
mod vm_watcher;

use snapblk_cache::catalog::{Kind, Part};
use snapblk_cache::host::process;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};

#[cfg(test)]
pub use self::disk::{prepare, resume};
pub use self::event::Event;
pub use self::head_start::HeadStart;
pub use self::listen::{Listen, inherited};
pub use self::options::{FrontEnd, MountTarget, ServeOptions};
use crate::engine::background;
use crate::engine::host::Host;

/// Serves a disk, or mounts a part of a snapshot, and returns when the server has stopped.
pub fn serve(
    host: Host,
    reference: &Reference,
    front_end: FrontEnd,
    serve_options: ServeOptions,
    announce: impl Fn(&Event<'_>) + Sync,
) -> Result<()> {
    // A deep stack and a VMM with many queues together need more than the usual 1024 descriptors.
    process::raise_open_file_limit();

    let found = host.catalog.find(reference, &host.store)?;
    let disk = found.filter(|entry| entry.record.kind == Kind::Disk);
    let result = match front_end {
        FrontEnd::File(target) if disk.is_none() || target.part != Part::Disk => {
            frozen::mount(host, reference, disk, target, serve_options, announce)
                .context(|| format!("cannot mount \"{reference}\""))
        }
        front_end => disk::serve(host, reference, front_end, serve_options, announce),
    };

    // A service manager kills any child that outlives us, so the background jobs must end first.
    let has_service_manager = std::env::var_os("NOTIFY_SOCKET").is_some();
    if has_service_manager {
        background::finish_short_jobs();
    }
    result
}
