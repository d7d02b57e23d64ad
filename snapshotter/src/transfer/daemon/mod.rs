//! The fill daemon: fetches the frames that this root's disks lack, each once for all of them.
//!
//! It keeps nothing that matters. What has arrived is in each layer's map, and a worker asks again for as long
//! as it waits, so a daemon that is killed costs only the time to start another.

mod client;
mod schedule;
mod streams;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Origin};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::layer::Fill;
use snapblk_cache::model::id::LayerId;

use self::schedule::{Lane, Schedule};
use crate::store::Stores;
use crate::transfer::download;
use crate::vhs::Index;

/// The most requests at a time in each lane.
const STREAMS: usize = 32;

/// A layer that is being filled.
struct Target {
    origin: Origin,
    index: Index,
    fill: Fill,
}

struct Entry {
    target: Arc<Target>,
    /// The workers to tell of each frame.
    waiters: HashMap<usize, Vec<Arc<UnixDatagram>>>,
    /// Whether some disk has asked for all of it, and whether the cache has room for that.
    wants_rest: bool,
    has_room: bool,
}

struct State {
    entries: BTreeMap<LayerId, Entry>,
    schedule: Schedule,
    /// How many keepers have each layer.
    users: HashMap<LayerId, usize>,
    clients: usize,
}

struct Daemon {
    root: Root,
    stores: Stores,
    /// Short reads only. The upkeep has a connection of its own.
    catalog: Mutex<Catalog>,
    state: Mutex<State>,
    /// For each lane, signalled when it may have a task.
    work: [Condvar; 2],
}

impl Daemon {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// Each thread that finds a task wakes the next.
    fn wake(&self, lane: Lane) {
        self.work[lane as usize].notify_one();
    }
}

/// Serves the root's keepers until it has been idle for a while. Does nothing if the root has a daemon.
pub fn run(root: Root, inherited: Option<Socket>) -> Result<()> {
    let lock = root.daemon_socket().with_extension("lock");
    // One that systemd has started must answer its socket, so it waits for one that is on its way out.
    let lock = if inherited.is_some() {
        Some(Lock::wait(&lock)?)
    } else {
        Lock::try_take(&lock)?
    };
    let Some(_lock) = lock else { return Ok(()) };
    snapblk_cache::host::process::prepare_to_serve();
    let socket = inherited.map_or_else(|| Socket::bind(&root.daemon_socket()), Ok)?;
    let state = State {
        entries: BTreeMap::new(),
        schedule: Schedule::new(download::streams().min(STREAMS)),
        users: HashMap::new(),
        clients: 0,
    };
    let daemon = Arc::new(Daemon {
        stores: Stores::new(root.clone(), None),
        catalog: Mutex::new(Catalog::open(&root)?),
        state: Mutex::new(state),
        work: Default::default(),
        root,
    });
    let (listener, accepting) = (socket.listener.try_clone()?, Arc::clone(&daemon));
    thread::Builder::new()
        .name("accept".into())
        .spawn(move || {
            for stream in listener.incoming() {
                let daemon = Arc::clone(&accepting);
                let serve = |stream| {
                    thread::Builder::new()
                        .name("client".into())
                        .spawn(move || client::serve(&daemon, Channel(stream)))
                };
                if let Err(error) = stream.and_then(serve) {
                    tracing::warn!("cannot take another disk: {error}");
                    thread::sleep(upkeep::TICK);
                }
            }
        })?;
    for lane in [Lane::Miss, Lane::Background]
        .into_iter()
        .cycle()
        .take(2 * STREAMS)
    {
        let daemon = Arc::clone(&daemon);
        thread::Builder::new()
            .name(format!("{lane:?}").to_lowercase())
            .spawn(move || streams::run(&daemon, lane))?;
    }
    upkeep::run(&daemon)
}
