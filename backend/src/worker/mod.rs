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
pub(crate) mod limiter;
mod poller;
pub(crate) mod protocol;
mod syncer;
mod vhost;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use self::blueprint::Loader;
use self::protocol::{Command, Notice};
use self::vhost::{Backend, Ties};
use crate::disk::Scope;
use crate::meters::Meters;
use crate::virtio::inflight::Record;

/// The sending half of the channel to the keeper, which several threads share.
#[derive(Clone)]
struct Notices(Arc<Mutex<Channel>>);

impl Notices {
    /// If the keeper is gone, so are we, in a moment.
    fn send(&self, notice: &Notice) {
        let _ = self.0.lock().map(|channel| channel.send(notice));
    }

    fn unless_confined(&self, mechanism: &str, result: std::io::Result<()>) {
        result.unwrap_or_else(|error| {
            self.send(&Notice::Unconfined(format!("workers run without {mechanism}: {error}")))
        });
    }

    fn give_up(&self, error: snapblk_cache::Error) -> ! {
        self.send(&Notice::GaveUp(error));
        std::process::exit(1)
    }
}

/// Runs a worker whose standard input is the channel to its keeper.
pub fn run() -> Result<()> {
    let channel = Channel::from_stdin()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // A terminal or a service manager signals the whole group, and what follows is the keeper's to decide.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    snapblk_cache::sigbus::install();
    snapblk_cache::process::prepare_to_serve();
    let notices = Notices(Arc::new(Mutex::new(Channel(channel.0.try_clone()?))));
    notices.send(&Notice::Hello);
    serve(&channel, &notices).map_err(|error| notices.give_up(error))
}

fn serve(channel: &Channel, notices: &Notices) -> Result<()> {
    let unexpected = || Code::Failed.error("the keeper sent a command out of turn");
    let Some((start, files)) = channel.receive_with()? else { return Ok(()) };
    let (Command::Start { disk, options }, Ok([_writer_lock, listener, inflight, meters, daemon])) =
        (start, <[File; 5]>::try_from(files))
    else {
        return Err(unexpected());
    };
    if options.confined {
        notices.unless_confined("Landlock", confine::drop_paths());
    }
    let Some((Command::Load { number, size_bytes, layers, limits }, files)) = channel.receive_with()? else {
        return Err(unexpected());
    };
    let mut loader = Loader::default();
    let blueprint = loader.prepare(size_bytes, &layers, files)?;
    let (listener, daemon) = (OwnedFd::from(listener).into(), OwnedFd::from(daemon).into());
    let ties = Ties { listener, inflight: Record::map(&inflight)?, meters: Meters::map(&meters)?, daemon };
    let backend = Backend::start(disk, &options, blueprint, limits, ties, notices.clone())?;
    let report = |number, swapped: Result<()>| {
        let result =
            swapped.and_then(|()| backend.flush(Scope::SwappedOut).context(|| "cannot sync the disk"));
        notices.send(&Notice::Loaded { number, result });
    };
    report(number, Ok(()));
    while let Some((command, files)) = channel.receive_with()? {
        match command {
            // A stack that cannot be loaded fails the command that made it. The guest keeps the old one.
            Command::Load { number, size_bytes, layers, limits } => {
                report(
                    number,
                    loader
                        .prepare(size_bytes, &layers, files)
                        .map(|blueprint| backend.swap(blueprint, limits)),
                );
            }
            // A failure is logged and latched where it happens.
            Command::Flush => _ = backend.flush(Scope::Everything),
            Command::Start { .. } => return Err(unexpected()),
        }
    }
    Ok(())
}
