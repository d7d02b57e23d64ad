//! The worker: serves one VMM's connection from descriptors that the keeper hands it.
//!
//! It has no orderly end. The keeper kills it, for an upgrade as for a disconnect, so recovery from a
//! crash is the path that every disk takes every day.
//!
//! Four kinds of thread run here: this one takes the keeper's commands, one answers vhost-user
//! messages, one serves the queues, and one syncs.

mod backend;
mod commands;
pub(crate) mod confine;
mod device;
mod notices;
pub(crate) mod protocol;
mod queues;
mod syncer;
mod timer;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::catalog::Limits;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::{Code, Error, Result};

use self::backend::{Backend, Startup};
use self::notices::Notices;
use self::protocol::{Command, Notice};
use crate::disk::Blueprint;
use crate::disk::driver::{Confirmation, LoadTarget, Loader};
use crate::metrics::Meters;
use crate::vhost::virtio::inflight::Record;

const GREETING_RETRIES: u32 = 5;
const GREETING_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Runs a worker whose standard input is the channel to its keeper.
pub fn run() -> Result<()> {
    snapblk_cache::sys::sigbus::install();
    snapblk_cache::host::process::prepare_to_serve();

    let keeper = greet_with_retries()?;
    match serve(&keeper) {
        Ok(()) => Ok(()),
        Err(error) => keeper.notices.fail(error),
    }
}

/// Both directions of the channel to the keeper.
struct KeeperChannel {
    commands: Channel,
    notices: Notices,
}

impl KeeperChannel {
    /// Returns the next command and its descriptors, or `None` once the keeper has gone.
    fn receive(&self) -> io::Result<Option<(Command, Vec<File>)>> {
        self.commands.receive_with()
    }
}

/// A keeper of the first release closes a new connection if its worker exits without a greeting.
fn greet_with_retries() -> io::Result<KeeperChannel> {
    for _ in 0..GREETING_RETRIES {
        if let Ok(keeper) = greet() {
            return Ok(keeper);
        }
        std::thread::sleep(GREETING_RETRY_DELAY);
    }
    greet()
}

fn greet() -> io::Result<KeeperChannel> {
    let commands = Channel::from_stdin()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;

    // A terminal or a service manager signals the whole group, and only the keeper may act on that.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        let ignored = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal, ignored)?;
    }

    let notices = Notices::greet(Channel(commands.0.try_clone()?))?;
    Ok(KeeperChannel { commands, notices })
}

/// Follows the keeper's commands until it has gone.
fn serve(keeper: &KeeperChannel) -> Result<()> {
    let Some((command, files)) = keeper.receive()? else {
        return Ok(());
    };
    let Command::Start { disk, options } = command else {
        return Err(out_of_turn());
    };
    let Ok([writer_lock, listener, inflight, meters, daemon]) = <[File; 5]>::try_from(files) else {
        return Err(out_of_turn());
    };
    // The other threads may still be in a write or a sync when this function returns. So the lock is
    // left for the kernel to close, which it does once the last of them is gone.
    std::mem::forget(writer_lock);

    if options.confined {
        let result = confine::drop_paths();
        keeper.notices.check_confined("Landlock", result)?;
    }
    let startup = Startup {
        disk,
        options,
        listener: OwnedFd::from(listener).into(),
        inflight: Record::map(&inflight)?,
        meters: Meters::map(&meters)?,
        daemon: OwnedFd::from(daemon).into(),
        notices: keeper.notices.clone(),
    };
    let mut loader = if keeper.notices.keeper_is_revision_0() {
        Loader::for_revision_0_keeper()
    } else {
        Loader::default()
    };

    let (backend, first_load) = start_backend(keeper, startup, &mut loader)?;
    let loaded = Confirmation::start(first_load, &*backend).wait();
    keeper.notices.send(&Notice::Loaded(loaded));

    while let Some((command, files)) = keeper.receive()? {
        match command {
            Command::Load(load) => {
                let loaded = loader.load(&*backend, &load, files).wait();
                keeper.notices.send(&Notice::Loaded(loaded));
            }
            Command::Flush => backend.sync_everything(),
            Command::Start { .. } | Command::Prepare { .. } => return Err(out_of_turn()),
        }
    }
    Ok(())
}

/// Returns a backend that serves the keeper's first load, and the number of that load.
fn start_backend(
    keeper: &KeeperChannel,
    startup: Startup,
    loader: &mut Loader,
) -> Result<(Arc<Backend>, u64)> {
    match keeper.receive()? {
        Some((Command::Load(load), files)) => {
            let stack = loader.prepare(&load, files)?;
            let backend = Backend::start(startup, stack, load.limits)?;
            Ok((backend, load.number))
        }
        Some((Command::Prepare { size_bytes, layers }, files)) => {
            loader.preload(&layers, files)?;
            let empty_stack = Blueprint {
                size_bytes,
                map: StackMap::default(),
                members: Vec::new(),
                pauses_writes: false,
            };
            let backend = Backend::start(startup, empty_stack, Limits::default())?;
            keeper.notices.send(&Notice::Prepared);

            let first_load = take_over(keeper, loader, &backend)?;
            Ok((backend, first_load))
        }
        _ => Err(out_of_turn()),
    }
}

/// Waits for the load that says that the other worker is dead, and swaps it in. Returns its number.
fn take_over(keeper: &KeeperChannel, loader: &mut Loader, backend: &Backend) -> Result<u64> {
    let Some((Command::Load(load), files)) = keeper.receive()? else {
        return Err(out_of_turn());
    };
    let stack = loader.prepare(&load, files)?;
    backend.swap(stack, load.limits);
    keeper.notices.send(&Notice::TookOver);
    Ok(load.number)
}

fn out_of_turn() -> Error {
    Code::Failed.error("the keeper sent a command out of turn")
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::fd::AsFd;
    use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

    use snapblk_cache::host::lock::Lock;

    use super::*;
    use crate::Options;
    use crate::vhost::virtio::inflight;

    #[test]
    fn the_writer_lock_is_still_held_when_the_keeper_has_gone() {
        let folder = tempfile::tempdir().unwrap();
        let lock_path = folder.path().join("lock");
        let writer_lock = Lock::wait(&lock_path).unwrap();
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let inflight = inflight::create().unwrap();
        let meters = Meters::create().unwrap();
        let daemon = UnixDatagram::unbound().unwrap();

        let (keepers_end, workers_end) = UnixStream::pair().unwrap();
        let to_worker = Channel(keepers_end);
        let start = Command::Start {
            disk: "0123456789abcdef0123456789abcdef".parse().unwrap(),
            options: Options {
                confined: false,
                ..Options::default()
            },
        };
        let descriptors = [
            writer_lock.as_fd(),
            listener.as_fd(),
            inflight.as_fd(),
            meters.as_fd(),
            daemon.as_fd(),
        ];
        to_worker.send_with(&start, &descriptors).unwrap();
        to_worker.0.shutdown(Shutdown::Write).unwrap();
        drop(writer_lock);

        let keeper = KeeperChannel {
            notices: Notices::greet(Channel(workers_end.try_clone().unwrap())).unwrap(),
            commands: Channel(workers_end),
        };
        serve(&keeper).unwrap_err();
        assert!(Lock::try_take(&lock_path).unwrap().is_none());
    }
}
