//! The daemon's slow work: making room, sealing full layers, looking after holds, and knowing when to exit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Origin, StoreAddress};
use snapblk_cache::host::config::Config;
use snapblk_cache::ipc::fill_protocol::FrameReply;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::{evict, sweep};

use super::schedule::Lane;
use super::state::{Daemon, LayerState, State, Target, notify};
use crate::transfer::origins::{self, StoreGroup};
use crate::transfer::{eviction, hold, identity};

const TICK: Duration = Duration::from_millis(100);
/// How often to retry what has failed, and to check the budget while frames arrive on demand.
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// Long enough for the next sandbox to find the connections warm.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A layer that no served disk uses is given up after this many failures in a row, which take about a minute.
const MAX_FAILURES: u32 = 7;
/// Resumes that overlap, or one that hangs, hold back a layer's fill for no longer than this.
const MAX_HEAD_START: Duration = Duration::from_secs(30);

/// Returns when the daemon should exit.
pub fn run(daemon: &Daemon) -> Result<()> {
    let mut upkeep = Upkeep {
        daemon,
        catalog: Catalog::open(&daemon.root)?,
        waiting_for_room: 0,
        refusals: Vec::new(),
    };
    let mut last_busy = Instant::now();
    let mut last_retry = Instant::now();
    while daemon.root.daemon_socket().exists() && last_busy.elapsed() < IDLE_TIMEOUT {
        std::thread::sleep(TICK);
        let is_retry_due = last_retry.elapsed() >= RETRY_PERIOD;
        if is_retry_due {
            last_retry = Instant::now();
        }
        let is_busy = upkeep.tick(is_retry_due);
        if is_busy {
            last_busy = Instant::now();
        }
    }
    Ok(())
}

struct Upkeep<'a> {
    daemon: &'a Daemon,
    catalog: Catalog,
    /// How many layers were waiting for room after the last tick.
    waiting_for_room: usize,
    refusals: Vec<Refusal>,
}

/// A store has refused a hold. It may only be full, so it is asked again after [`REFUSAL_PERIOD`].
struct Refusal {
    store: StoreAddress,
    at: Instant,
}

const REFUSAL_PERIOD: Duration = Duration::from_secs(600);

impl Upkeep<'_> {
    /// Returns whether the daemon still had layers to fill, or clients. What fails is logged, and retried later.
    fn tick(&mut self, is_retry_due: bool) -> bool {
        let mut waiting = self.targets(is_waiting_for_room).len();
        if is_retry_due || waiting > self.waiting_for_room {
            log_failure(self.admit_fills());
            waiting = self.targets(is_waiting_for_room).len();
        }
        self.waiting_for_room = waiting;

        let targets = self.targets(|_, _| true);
        let had_layers = !targets.is_empty();
        let retired = self.retire_finished(targets);
        if !retired.is_empty() {
            log_failure(sweep::sweep(&self.daemon.root, &self.catalog, &retired));
        }
        if is_retry_due || !retired.is_empty() {
            log_failure(hold::release(&self.catalog, &self.daemon.stores));
        }
        if is_retry_due {
            log_failure(self.write_missing_holds());
        }
        had_layers || self.daemon.state().clients > 0
    }

    fn targets(&self, is_selected: fn(&State, &LayerState) -> bool) -> Vec<Arc<Target>> {
        let state = self.daemon.state();
        let selected = state
            .layers
            .values()
            .filter(|layer| is_selected(&state, layer));
        selected.map(|layer| Arc::clone(&layer.target)).collect()
    }

    /// Evicts for the fills under way, and starts each other fill that fits. A layer that does not fit is still
    /// fetched on demand, so a background fill never takes the space that guests' writes need.
    fn admit_fills(&self) -> Result<()> {
        let daemon = self.daemon;
        let budget = Config::load(&daemon.root)?.cache.max_bytes;
        let mut incoming_bytes = 0;
        for target in self.targets(|_, layer| layer.has_room) {
            incoming_bytes += daemon.state().schedule.incoming_bytes(target.id());
        }
        eviction::make_room(&self.catalog, &daemon.stores, incoming_bytes)?;

        for target in self.targets(is_waiting_for_room) {
            let needed_bytes = incoming_bytes + daemon.state().schedule.incoming_bytes(target.id());
            // Evicting for a layer that could never fit would only empty the cache.
            if needed_bytes > evict::budget_bytes(&daemon.root, budget)? {
                continue;
            }
            let has_room = eviction::make_room(&self.catalog, &daemon.stores, needed_bytes)?;
            if has_room {
                incoming_bytes = needed_bytes;
                self.admit(target.id());
            }
        }
        Ok(())
    }

    fn admit(&self, id: LayerId) {
        let mut state = self.daemon.state();
        if let Some(layer) = state.layers.get_mut(&id) {
            layer.has_room = true;
            layer.is_synced = false;
        }
        state.schedule.fetch_needed(id);
        self.daemon.wake(Lane::Background);
    }

    /// Returns the layers that were retired. Their files are closed by then, so that they can be swept.
    fn retire_finished(&self, targets: Vec<Arc<Target>>) -> Vec<LayerId> {
        let mut retired = Vec::new();
        for target in targets {
            match self.try_retire(&target) {
                Ok(true) => retired.push(target.id()),
                Ok(false) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        retired
    }

    /// Stops filling a layer that is full, or that there is no more reason to fill. Returns whether it did.
    fn try_retire(&self, target: &Target) -> Result<bool> {
        let id = target.id();
        if target.missing_bytes()? == 0 {
            let sealed = target.fill.seal();
            // The layer goes even if the seal failed. Its keepers then load it again, which retries the seal.
            remove_layer(&mut self.daemon.state(), id);
            sealed?;
            return Ok(true);
        }

        self.sync_if_fetched(target)?;

        let is_used = self.daemon.state().users.contains_key(&id);
        let is_needed = is_used || self.catalog.is_referenced(id)?;

        let mut state = self.daemon.state();
        // A keeper may have connected while the catalog was read.
        if state.users.contains_key(&id) {
            return Ok(false);
        }
        let schedule = &state.schedule;
        if is_needed && schedule.is_busy_with(id) && schedule.failures(id) < MAX_FAILURES {
            return Ok(false);
        }
        remove_layer(&mut state, id);
        Ok(true)
    }

    /// Makes a layer's frames durable once its bulk fetch has ended, though the hidden ones are missing.
    fn sync_if_fetched(&self, target: &Target) -> Result<()> {
        let mut guard = self.daemon.state();
        let state = &mut *guard;
        let Some(layer) = state.layers.get_mut(&target.id()) else {
            return Ok(());
        };
        if !layer.has_room || layer.is_synced || state.schedule.incoming_bytes(target.id()) > 0 {
            return Ok(());
        }
        layer.is_synced = true;
        drop(guard);
        target.fill.finish()
    }

    /// Writes the holds that could not be written when their disks started.
    fn write_missing_holds(&mut self) -> Result<()> {
        self.refusals
            .retain(|refusal| refusal.at.elapsed() < REFUSAL_PERIOD);
        for StoreGroup { address, objects } in origins::by_store(self.origins_without_holds()?) {
            if self.refusals.iter().any(|refusal| refusal.store == address) {
                continue;
            }
            let store = self.daemon.stores.at(&address)?;
            identity::confirm(&self.catalog, &*store)?;
            let is_denied = hold::keep_existing(&self.catalog, &*store, &objects)?.is_err();
            if is_denied {
                self.refusals.push(Refusal {
                    store: address,
                    at: Instant::now(),
                });
            }
        }
        Ok(())
    }

    /// The origins of the layers that a served disk uses, and that no hold protects.
    fn origins_without_holds(&self) -> Result<Vec<Origin>> {
        let holds = self.catalog.holds()?;
        let state = self.daemon.state();
        let mut origins = Vec::new();
        for (&id, layer) in &state.layers {
            if state.users.contains_key(&id) && !holds.iter().any(|hold| hold.protects(id)) {
                origins.push(layer.target.origin.clone());
            }
        }
        Ok(origins)
    }
}

/// A layer that a VM is being resumed from does not ask for room yet.
fn is_waiting_for_room(state: &State, layer: &LayerState) -> bool {
    let is_resumed_from = state.resumes.contains_key(&layer.target.id());
    let is_held_back = is_resumed_from && layer.loaded_at.elapsed() < MAX_HEAD_START;
    layer.wants_bulk_fetch && !layer.has_room && !is_held_back
}

/// Forgets a layer, and wakes the workers that wait for it, so that they look at its arrival map again.
fn remove_layer(state: &mut State, id: LayerId) {
    state.schedule.remove(id);
    let Some(layer) = state.layers.remove(&id) else {
        return;
    };
    for worker in layer.waiters.values().flatten() {
        notify(worker, &FrameReply::Arrived);
    }
}

fn log_failure<T>(result: Result<T>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}
