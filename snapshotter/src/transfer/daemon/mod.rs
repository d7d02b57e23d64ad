//! The fill daemon: fetches the frames that this root's disks lack, each once for all of them.
//!
//! It keeps nothing that matters. Each layer's arrival map says what has arrived, and a worker asks again for as long
//! as it waits, so a daemon that is killed costs only the time to start another.

mod client;
mod fetch;
mod gauge;
mod hinting;
mod loading;
mod room;
mod schedule;
mod state;
mod upkeep;

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::process::prepare_to_serve;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;

use self::schedule::{Lane, MISS_THREADS};
use self::state::Daemon;
use crate::transfer::download;

/// The most requests at a time for hints and for the bulk fetch.
const BACKGROUND_THREADS: usize = 32;
/// How long to wait after a connection could not be taken, such as for lack of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Serves the root's keepers until it has been idle for a while. Does nothing if the root already has a daemon.
///
/// `inherited` is the socket, if systemd has opened it.
pub fn run(root: Root, inherited: Option<Socket>) -> Result<()> {
    let lock_path = root.daemon_socket().with_extension("lock");
    // A daemon that systemd has started must answer its socket, so it waits for one that is on its way out.
    let lock = if inherited.is_some() {
        Some(Lock::wait(&lock_path)?)
    } else {
        Lock::try_take(&lock_path)?
    };
    let Some(_lock) = lock else {
        return Ok(());
    };

    prepare_to_serve();
    let socket = match inherited {
        Some(socket) => socket,
        None => Socket::bind(&root.daemon_socket())?,
    };
    let bulk_streams = download::streams().min(BACKGROUND_THREADS);
    let daemon = Arc::new(Daemon::new(root, bulk_streams)?);

    let listener = socket.listener.try_clone()?;
    spawn("accept", &daemon, move |daemon| accept(daemon, &listener))?;
    for _ in 0..MISS_THREADS {
        spawn("miss", &daemon, |daemon| fetch::run(daemon, Lane::Miss))?;
    }
    for _ in 0..BACKGROUND_THREADS {
        spawn("background", &daemon, |daemon| {
            fetch::run(daemon, Lane::Background)
        })?;
    }
    let catalog = Catalog::open(&daemon.root)?;
    spawn("room", &daemon, move |daemon| room::run(daemon, &catalog))?;
    upkeep::run(&daemon)
}

fn accept(daemon: &Arc<Daemon>, listener: &UnixListener) {
    let start_client = |stream: UnixStream| {
        spawn("client", daemon, |daemon| {
            client::serve(daemon, &Channel(stream))
        })
    };
    for stream in listener.incoming() {
        if let Err(error) = stream.and_then(start_client) {
            tracing::warn!("cannot take another disk: {error}");
            thread::sleep(ACCEPT_RETRY_DELAY);
        }
    }
}

/// Starts a thread that nobody waits for.
fn spawn(
    name: &str,
    daemon: &Arc<Daemon>,
    work: impl FnOnce(&Arc<Daemon>) + Send + 'static,
) -> io::Result<()> {
    let daemon = Arc::clone(daemon);
    thread::Builder::new()
        .name(name.into())
        .spawn(move || work(&daemon))?;
    Ok(())
}
