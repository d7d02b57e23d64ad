//! One keeper's connection: loads its disk's layers, and passes on what its workers want.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::host::config::{Config, Prefetch};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{
    self, Attach, Farewell, Filling, MAX_WANTED_FRAMES, News, Want,
};
use snapblk_cache::layer::hints::{Hints, Subject};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};

use super::schedule::Lane;
use super::{Daemon, Entry, Target};
use crate::parallel::{self, REQUEST_THREADS};
use crate::transfer::download;

/// How often to look whether the disk is complete, or has a layer to load again.
const LOOK_PERIOD: Duration = Duration::from_secs(1);

struct Client<'a> {
    daemon: &'a Daemon,
    attach: Attach,
    worker: Arc<UnixDatagram>,
    /// The disk's layers that are not sealed, the top one first.
    lacking: Vec<LayerId>,
    /// Why one of them could not be loaded.
    trouble: Option<String>,
}

pub fn serve(daemon: &Daemon, channel: Channel) {
    daemon.state().clients += 1;
    if let Err(error) = converse(daemon, &channel) {
        tracing::warn!("{error}");
    }
    daemon.state().clients -= 1;
}

fn converse(daemon: &Daemon, channel: &Channel) -> Result<()> {
    let Some((attach, mut files)) = channel.receive_with::<Attach>()? else {
        return Ok(());
    };
    let Some(worker) = files.pop() else {
        return Ok(());
    };
    if Client::new(daemon, attach, OwnedFd::from(worker).into())?.serve(channel)? {
        channel.send(&Farewell::Complete)?;
    }
    Ok(())
}

impl<'a> Client<'a> {
    fn new(daemon: &'a Daemon, attach: Attach, worker: UnixDatagram) -> Result<Self> {
        let (layers, hinted) = match attach.filling.clone() {
            Filling::Disk(id) => {
                let disk = daemon
                    .catalog
                    .lock()
                    .expect("a panic ends the process")
                    .reload(id)?;
                (
                    disk.layers,
                    disk.parent
                        .into_iter()
                        .chain([id])
                        .map(Subject::from)
                        .collect(),
                )
            }
            Filling::Frozen(layers, hinted) => (layers, Vec::from_iter(hinted)),
        };
        let is_lacking = |id: &LayerId| layer::state(&daemon.root, *id) == State::Incomplete;
        let lacking: Vec<_> = layers.iter().copied().rev().filter(is_lacking).collect();
        let mut state = daemon.state();
        lacking
            .iter()
            .for_each(|&id| *state.users.entry(id).or_default() += 1);
        drop(state);
        let mut client = Self {
            daemon,
            attach,
            worker: Arc::new(worker),
            lacking,
            trouble: None,
        };
        if let Ok(config) = Config::load(&daemon.root) {
            daemon.state().schedule.bandwidth = config.cache.prefetch_bytes_per_second;
        }
        client.load();
        client.hear_worker();
        if client.attach.prefetch != Prefetch::None {
            client.hint(&layers, &hinted);
        }
        Ok(client)
    }

    /// Returns true once the disk is complete, and false when the keeper has hung up.
    fn serve(&mut self, channel: &Channel) -> Result<bool> {
        let mut looked = Instant::now();
        loop {
            let mut sockets = [channel.as_fd(), self.worker.as_fd()]
                .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
            let patience = Timespec::try_from(LOOK_PERIOD).ok();
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut sockets, patience.as_ref()))?;
            if !sockets[0].revents().is_empty() {
                return Ok(false);
            }
            self.hear_worker();
            if looked.elapsed() >= LOOK_PERIOD {
                if !self.load() {
                    return Ok(true);
                }
                looked = Instant::now();
            }
        }
    }

    /// Starts on the layers that the daemon does not have in hand. Returns false if they are all sealed.
    fn load(&mut self) -> bool {
        let (daemon, attach) = (self.daemon, &self.attach);
        let state = daemon.state();
        let (known, unknown): (Vec<LayerId>, Vec<_>) = self
            .lacking
            .iter()
            .partition(|id| state.entries.contains_key(id));
        drop(state);
        let unknown = Vec::from_iter(
            unknown
                .into_iter()
                .filter(|&id| layer::state(&daemon.root, id) != State::Sealed),
        );
        let loaded = parallel::map(REQUEST_THREADS, &unknown, |(): &mut (), &id| {
            Ok(load(daemon, id, attach).err())
        });
        self.trouble = loaded
            .into_iter()
            .flatten()
            .flatten()
            .next()
            .map(|error| error.message);
        if self.attach.prefetch == Prefetch::All {
            let mut state = daemon.state();
            self.lacking.iter().for_each(|id| {
                state
                    .entries
                    .get_mut(id)
                    .into_iter()
                    .for_each(|entry| entry.wants_rest = true)
            });
        }
        !known.is_empty() || !unknown.is_empty()
    }

    fn hear_worker(&self) {
        // A worker that a guest has taken over still reaches only its own disk's layers.
        for Want { layer, frames } in fill_protocol::receive(&self.worker)
            .filter(|want: &Want| self.lacking.contains(&want.layer))
        {
            let state = &mut *self.daemon.state();
            let Some(entry) = state.entries.get_mut(&layer) else {
                fill_protocol::send(
                    &self.worker,
                    &self.trouble.clone().map_or(News::Arrived, News::Stuck),
                );
                continue;
            };
            let count = entry.target.index.frames.count();
            for frame in frames
                .take(MAX_WANTED_FRAMES)
                .filter(|&frame| frame < count)
            {
                let waiters = entry.waiters.entry(frame).or_default();
                if !waiters
                    .iter()
                    .any(|waiter| Arc::ptr_eq(waiter, &self.worker))
                {
                    waiters.push(Arc::clone(&self.worker));
                }
                state.schedule.want(layer, frame, Instant::now());
            }
            self.daemon.wake(Lane::Miss);
        }
    }

    /// Queues the frames that hold the blocks of the best of these lists, which for a near tie is the first.
    fn hint(&self, layers: &[LayerId], hinted: &[Subject]) {
        let root = &self.daemon.root;
        let Some(hints) = hinted
            .iter()
            .filter_map(|&subject| Hints::load(root, subject))
            .reduce(|old, new| if new.improve_on(&old) { new } else { old })
        else {
            return;
        };
        let state = self.daemon.state();
        let targets: Vec<_> = layers
            .iter()
            .map(|id| Some(Arc::clone(&state.entries.get(id)?.target)))
            .collect();
        drop(state);
        let extents_of = |(&id, target): (&LayerId, &Option<Arc<Target>>)| match target {
            Some(target) => target.index.extents.clone(),
            None => Layer::open(root, id)
                .and_then(|layer| layer.contents())
                .map_or_else(|_| Extents::default(), |it| it.extents),
        };
        let map = StackMap::new(&Vec::from_iter(layers.iter().zip(&targets).map(extents_of)));
        let mut state = self.daemon.state();
        for mut extent in hints.extents().iter().copied() {
            while !extent.is_empty() {
                let (position, end) = map.source(extent);
                if let Some(target) =
                    position.and_then(|position| targets[usize::from(position)].as_ref())
                {
                    let frames = target.index.frames.holding(extent.until(end));
                    frames.for_each(|frame| state.schedule.hint(target.origin.object.id, frame));
                }
                extent.start = end;
            }
        }
        self.daemon.wake(Lane::Background);
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let users = &mut self.daemon.state().users;
        self.lacking
            .iter()
            .for_each(|id| users.get_mut(id).into_iter().for_each(|count| *count -= 1));
        users.retain(|_, count| *count > 0);
    }
}

fn load(daemon: &Daemon, id: LayerId, attach: &Attach) -> Result<()> {
    let (layer, catalog) = (
        Layer::open(&daemon.root, id)?,
        daemon.catalog.lock().expect("a panic ends the process"),
    );
    // Only the copy that is held is sure to be there.
    let held = catalog.holds()?.into_iter().find(|hold| hold.protects(id));
    let origins = Safety::preferring(
        &catalog,
        id,
        held.as_ref().map_or(&attach.store, |hold| &hold.store.url),
    )?
    .origins;
    drop(catalog);
    let mut origin = origins.into_iter().next().ok_or_else(|| layer.lost())?;
    origin.store.mirror = attach.mirror.clone().or(origin.store.mirror);
    let index = download::index_of(
        &*daemon.stores.at(&origin.store)?,
        &origin.object,
        Some(&layer),
    )?;
    let Ok(fill) = download::begin(layer, &index)? else {
        return Ok(());
    };
    let count = index.frames.count();
    let missing = fill
        .arrivals()
        .missing(0..count)
        .context(|| format!("cannot read the map of layer {id}"))?;
    let mut state = daemon.state();
    if !state.entries.contains_key(&id) {
        let stored =
            (0..count).map(|frame| u32::try_from(index.stored_bytes(frame)).unwrap_or(u32::MAX));
        state
            .schedule
            .add(id, index.frames.frame_bytes(), stored, missing);
        let target = Arc::new(Target {
            origin,
            index,
            fill,
        });
        state.entries.insert(
            id,
            Entry {
                target,
                waiters: Default::default(),
                wants_rest: false,
                has_room: false,
            },
        );
    }
    Ok(())
}
