//! One keeper's connection: loads its disk's layers, and passes on the frames that its worker wants.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::Result;
use snapblk_cache::host::config::{Config, Prefetch};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{
    self, Attach, FillEnd, Filling, FrameReply, FrameRequest, MAX_WANTED_FRAMES,
};
use snapblk_cache::layer::hints::RecordPart;
use snapblk_cache::layer::stack::{FrameSets, Stack};
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::LayerId;

use super::hinting::queue_hinted_frames;
use super::loading::load_layer;
use super::schedule::Lane;
use super::state::{Daemon, notify};
use crate::parallel;

/// How often to check whether the disk is complete, or has a layer that must be loaded again.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Serves a keeper until it hangs up, or its disk is complete.
pub fn serve(daemon: &Daemon, channel: &Channel) {
    daemon.state().clients += 1;
    if let Err(error) = try_serve(daemon, channel) {
        tracing::warn!("{error}");
    }
    daemon.state().clients -= 1;
}

fn try_serve(daemon: &Daemon, channel: &Channel) -> Result<()> {
    let Some((attach, mut files)) = channel.receive_with::<Attach>()? else {
        return Ok(());
    };
    let Some(worker) = files.pop() else {
        return Ok(());
    };
    let worker = UnixDatagram::from(OwnedFd::from(worker));

    let outcome = Client::start(daemon, attach, worker)?.run(channel)?;
    match outcome {
        Outcome::DiskComplete => channel.send(&FillEnd::Complete)?,
        Outcome::KeeperHungUp => {}
    }
    Ok(())
}

enum Outcome {
    DiskComplete,
    KeeperHungUp,
}

/// The layers that a keeper serves, and whose hints apply to them.
struct Served {
    /// The bottom layer first.
    layers: Vec<LayerId>,
    hinted_parts: Vec<RecordPart>,
}

impl Served {
    fn of(daemon: &Daemon, filling: &Filling) -> Result<Self> {
        match filling {
            Filling::Disk(id) => {
                let disk = daemon.catalog().reload(*id)?;
                let records = disk.parent.into_iter().chain([*id]);
                Ok(Self {
                    layers: disk.layers,
                    hinted_parts: records.map(RecordPart::from).collect(),
                })
            }
            Filling::Frozen(layers, record_part) => Ok(Self {
                layers: layers.clone(),
                hinted_parts: Vec::from_iter(*record_part),
            }),
        }
    }
}

struct Client<'a> {
    daemon: &'a Daemon,
    attach: Attach,
    worker: Arc<UnixDatagram>,
    /// The disk's layers when it connected, without its overlays.
    fixed_layers: Vec<LayerId>,
    /// Those that have been seen to be incomplete. Of those that were so when it connected, the top one is first.
    incomplete: Vec<LayerId>,
    /// The frames of those that the disk lacked, once all the extent lists are here to tell.
    needed: Option<FrameSets>,
    /// Why one of them could not be loaded.
    load_error: Option<String>,
}

impl<'a> Client<'a> {
    fn start(daemon: &'a Daemon, attach: Attach, worker: UnixDatagram) -> Result<Self> {
        let mut served = Served::of(daemon, &attach.filling)?;
        served
            .layers
            .retain(|&id| layer::state(&daemon.root, id) != State::Open);
        let mut incomplete = served.layers.clone();
        incomplete.reverse();
        incomplete.retain(|&id| layer::state(&daemon.root, id) == State::Incomplete);

        let mut client = Self {
            daemon,
            attach,
            worker: Arc::new(worker),
            fixed_layers: served.layers,
            incomplete,
            needed: None,
            load_error: None,
        };
        client.register(&client.incomplete);
        if let Ok(config) = Config::load(&daemon.root) {
            daemon.state().schedule.bandwidth = config.cache.prefetch_bytes_per_second;
        }

        client.load_layers();
        // What the guest already waits for goes ahead of the hints.
        client.receive_wants();
        if client.attach.prefetch != Prefetch::None
            && let Some(stack) = client.open_stack()
        {
            queue_hinted_frames(daemon, &stack, &served.hinted_parts);
        }
        Ok(client)
    }

    /// Counts this client as a user of these layers, until it is dropped.
    fn register(&self, layers: &[LayerId]) {
        let mut state = self.daemon.state();
        for &id in layers {
            *state.users.entry(id).or_default() += 1;
            if self.attach.is_resuming {
                *state.resumes.entry(id).or_default() += 1;
            }
        }
    }

    fn run(mut self, channel: &Channel) -> Result<Outcome> {
        let timeout = Timespec::try_from(CHECK_PERIOD).ok();
        let mut last_check = Instant::now();
        loop {
            let mut sockets = [
                PollFd::from_borrowed_fd(channel.as_fd(), PollFlags::IN),
                PollFd::from_borrowed_fd(self.worker.as_fd(), PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut sockets, timeout.as_ref()))?;
            // A keeper sends nothing after its first message, so any event means that it has gone.
            let [keeper, _worker] = sockets;
            if !keeper.revents().is_empty() {
                return Ok(Outcome::KeeperHungUp);
            }

            self.receive_wants();
            if last_check.elapsed() >= CHECK_PERIOD {
                let has_work = self.load_layers();
                if !has_work {
                    return Ok(Outcome::DiskComplete);
                }
                last_check = Instant::now();
            }
        }
    }

    /// Loads the incomplete layers that the daemon is not filling yet. Returns false if every layer is sealed.
    fn load_layers(&mut self) -> bool {
        let daemon = self.daemon;
        let state = daemon.state();
        let mut unloaded = self.incomplete.clone();
        unloaded.retain(|id| !state.layers.contains_key(id));
        drop(state);
        let is_filling_some = unloaded.len() < self.incomplete.len();
        unloaded.retain(|&id| layer::state(&daemon.root, id) != State::Sealed);

        // One layer's failure must not stop the others, so each error is passed back as a value.
        let errors = parallel::map_requests(&unloaded, |&id| {
            Ok(load_layer(daemon, id, &self.attach).err())
        });
        let first_error = errors.unwrap_or_default().into_iter().flatten().next();
        self.load_error = first_error.map(|error| error.message);

        if self.attach.prefetch == Prefetch::All {
            self.ask_for_bulk_fetch();
        }
        is_filling_some || !unloaded.is_empty()
    }

    /// Returns `None` if a layer could not be loaded, and then `load_error` says why.
    fn open_stack(&self) -> Option<Stack> {
        Stack::open_begun(&self.daemon.root, &self.fixed_layers).ok()?
    }

    fn ask_for_bulk_fetch(&mut self) {
        if self.attach.skips_hidden && self.needed.is_none() {
            self.needed = self
                .open_stack()
                .and_then(|stack| stack.frames_to_fetch().ok());
        }
        let state = &mut *self.daemon.state();
        for &id in &self.incomplete {
            let Some(layer) = state.layers.get_mut(&id) else {
                continue;
            };
            let has_grown = match self.needed.as_ref().map(|needed| needed.get(&id)) {
                Some(Some(frames)) => state.schedule.need(id, frames.iter().copied()),
                Some(None) => false,
                None => state
                    .schedule
                    .need(id, 0..layer.target.index.frames.count()),
            };
            // A layer that lacks nothing is admitted once too, since that is what gets it synced.
            if has_grown || !layer.wants_bulk_fetch {
                layer.wants_bulk_fetch = true;
                layer.has_room = false;
            }
        }
    }

    fn receive_wants(&mut self) {
        let worker = Arc::clone(&self.worker);
        for request in fill_protocol::receive::<FrameRequest>(&worker) {
            // A worker that a guest has taken over still reaches only its own disk's layers.
            if self.fixed_layers.contains(&request.layer) {
                self.load_if_unsealed(request.layer);
                self.queue(request);
            }
        }
    }

    /// Starts to fill a layer that was complete, and has had frames evicted since.
    fn load_if_unsealed(&mut self, id: LayerId) {
        let is_new = !self.incomplete.contains(&id);
        let is_loaded = self.daemon.state().layers.contains_key(&id);
        // After a failure, only the periodic check tries again.
        if !is_new && (is_loaded || self.load_error.is_some()) {
            return;
        }
        if layer::state(&self.daemon.root, id) != State::Incomplete {
            return;
        }
        if is_new {
            self.incomplete.push(id);
            self.register(&[id]);
        }
        self.load_layers();
    }

    fn queue(&self, request: FrameRequest) {
        let state = &mut *self.daemon.state();
        let Some(layer) = state.layers.get_mut(&request.layer) else {
            // Unless it failed to load, the layer has been completed.
            let reply = match &self.load_error {
                Some(error) => FrameReply::Stuck(error.clone()),
                None => FrameReply::Arrived,
            };
            notify(&self.worker, &reply);
            return;
        };

        let frame_count = layer.target.index.frames.count();
        let frames = request.frames.take(MAX_WANTED_FRAMES);
        for frame in frames.filter(|&frame| frame < frame_count) {
            let waiters = layer.waiters.entry(frame).or_default();
            let is_waiting = waiters
                .iter()
                .any(|waiter| Arc::ptr_eq(waiter, &self.worker));
            if !is_waiting {
                waiters.push(Arc::clone(&self.worker));
            }
            state.schedule.want(request.layer, frame, Instant::now());
        }
        self.daemon.wake(Lane::Miss);
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let mut state = self.daemon.state();
        count_down(&mut state.users, &self.incomplete);
        if self.attach.is_resuming {
            count_down(&mut state.resumes, &self.incomplete);
        }
    }
}

/// Takes one from each layer's count, and drops the counts that reach zero.
fn count_down(counts: &mut HashMap<LayerId, usize>, layers: &[LayerId]) {
    for id in layers {
        if let Some(count) = counts.get_mut(id) {
            *count -= 1;
        }
    }
    counts.retain(|_, count| *count > 0);
}
