//! The worker: serves one VMM's connection from descriptors that the keeper hands it.
//!
//! It has no orderly end. The keeper kills it, for an upgrade as for a disconnect, so the way back
//! from a crash is the way that every disk takes every day.
//!
//! Four kinds of thread run here: this one takes the keeper's commands, one answers vhost-user
//! messages, one serves the queues, and one syncs.

pub(crate) mod blueprint;
pub(crate) mod confine;
mod device;
mod errand;
pub(crate) mod notices;
pub(crate) mod protocol;
mod syncer;
mod vhost;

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
use snapblk_cache::{Code, Context, Error, Result};

use self::blueprint::Loader;
use self::notices::Notices;
use self::protocol::{Command, Notice};
use self::vhost::{Backend, Ties};
use crate::disk::{Blueprint, Scope};
use crate::metrics::Meters;
use crate::vhost::virtio::inflight::Record;

const GREETING_RETRIES: u32 = 5;
const GREETING_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Runs a worker whose standard input is the channel to its keeper.
pub fn run() -> Result<()> {
    snapblk_cache::sys::sigbus::install();
    snapblk_cache::host::process::prepare_to_serve();
    // A keeper of the first release closes a new connection if its worker exits without a greeting.
    let mut greeted = greet();
    for _ in 0..GREETING_RETRIES {
        if greeted.is_ok() {
            break;
        }
        std::thread::sleep(GREETING_RETRY_DELAY);
        greeted = greet();
    }
    let (channel, notices) = greeted?;
    serve(&channel, &notices).map_err(|error| notices.fail(error))
}

fn greet() -> io::Result<(Channel, Notices)> {
    let channel = Channel::from_stdin()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // A terminal or a service manager signals the whole group, and what follows is the keeper's to decide.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    let notices = Notices::greet(Channel(channel.0.try_clone()?))?;
    Ok((channel, notices))
}

fn serve(channel: &Channel, notices: &Notices) -> Result<()> {
    let Some((start, files)) = channel.receive_with()? else {
        return Ok(());
    };
    let (Command::Start { disk, options }, Ok([_writer_lock, listener, inflight, meters, daemon])) =
        (start, <[File; 5]>::try_from(files))
    else {
        return Err(out_of_turn());
    };
    if options.confined {
        notices.check_confined("Landlock", confine::drop_paths())?;
    }
    let ties = Ties {
        listener: OwnedFd::from(listener).into(),
        inflight: Record::map(&inflight)?,
        meters: Meters::map(&meters)?,
        daemon: OwnedFd::from(daemon).into(),
    };
    let mut loader = if notices.keeper_is_revision_0() {
        Loader::for_revision_0_keeper()
    } else {
        Loader::default()
    };
    let start = |blueprint, limits| {
        Backend::start(disk, &options, blueprint, limits, ties, notices.clone())
    };
    let (backend, first_load) = match channel.receive_with()? {
        Some((
            Command::Load {
                number,
                size_bytes,
                layers,
                limits,
            },
            files,
        )) => {
            let blueprint = loader.prepare(size_bytes, &layers, files)?;
            (start(blueprint, limits)?, number)
        }
        Some((Command::Prepare { size_bytes, layers }, files)) => {
            loader.read_ahead(&layers, files)?;
            let no_layers = Blueprint {
                size_bytes,
                map: StackMap::default(),
                members: Vec::new(),
            };
            let backend = start(no_layers, Limits::default())?;
            notices.send(&Notice::Prepared);
            let number = take_over(channel, &mut loader, &backend)?;
            notices.send(&Notice::TookOver);
            (backend, number)
        }
        _ => return Err(out_of_turn()),
    };
    let report = |number, swapped: Result<()>| {
        let result = swapped.and_then(|()| {
            backend
                .flush(Scope::SwappedOut)
                .context(|| "cannot sync the disk")
        });
        notices.send(&Notice::Loaded { number, result });
    };
    report(first_load, Ok(()));
    while let Some((command, files)) = channel.receive_with()? {
        match command {
            // A stack that cannot be loaded fails the command that made it. The guest keeps the old one.
            Command::Load {
                number,
                size_bytes,
                layers,
                limits,
            } => {
                let prepared = loader.prepare(size_bytes, &layers, files);
                report(
                    number,
                    prepared.map(|blueprint| backend.swap(blueprint, limits)),
                );
            }
            // A failure is logged and latched where it happens.
            Command::Flush => _ = backend.flush(Scope::Everything),
            Command::Start { .. } | Command::Prepare { .. } => return Err(out_of_turn()),
        }
    }
    Ok(())
}

/// Waits for the load that says that the other worker is dead, and turns to it. Returns its number.
fn take_over(channel: &Channel, loader: &mut Loader, backend: &Backend) -> Result<u64> {
    let Some((
        Command::Load {
            number,
            size_bytes,
            layers,
            limits,
        },
        files,
    )) = channel.receive_with()?
    else {
        return Err(out_of_turn());
    };
    backend.swap(loader.prepare(size_bytes, &layers, files)?, limits);
    Ok(number)
}

fn out_of_turn() -> Error {
    Code::Failed.error("the keeper sent a command out of turn")
}
