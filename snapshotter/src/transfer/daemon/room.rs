//! The thread that keeps the cache within its budget, and starts each bulk fetch that fits.

use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Config;
use snapblk_cache::layer;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::evict::{self, Occupancy};

use super::schedule::Lane;
use super::state::{Daemon, LayerState, State, log_failure};
use crate::transfer::eviction;

const TICK: Duration = Duration::from_millis(100);
/// Guests' writes take space too, and other processes free some, so the cache is measured at least this often.
const MEASURE_PERIOD: Duration = Duration::from_secs(5);
/// Resumes that overlap, or one that hangs, hold back a layer's fill for no longer than this.
const MAX_HEAD_START: Duration = Duration::from_secs(30);

/// Runs for ever.
pub fn run(daemon: &Daemon, catalog: &Catalog) {
    // The first round may be a long one, and fetches need a bound meanwhile.
    daemon.gauge.run_round(|| log_failure(measure(daemon)));

    let mut last_round = Instant::now();
    let mut waiting_after_round = 0;
    loop {
        let is_full = daemon.gauge.wait_until_full(TICK);
        let waiting = daemon.targets(is_waiting_for_room).len();
        let may_admit = waiting > waiting_after_round || last_round.elapsed() >= MEASURE_PERIOD;
        waiting_after_round = waiting;

        if is_full || may_admit {
            daemon.gauge.run_round(|| {
                if may_admit {
                    log_failure(admit_fills(daemon, catalog));
                }
                let incoming_bytes = incoming_bytes(daemon);
                log_failure(eviction::enforce_budget(
                    catalog,
                    &daemon.stores,
                    incoming_bytes,
                ))
            });
        }
        if may_admit {
            last_round = Instant::now();
            waiting_after_round = daemon.targets(is_waiting_for_room).len();
        }
    }
}

fn measure(daemon: &Daemon) -> Result<Occupancy> {
    let budget = Config::load(&daemon.root)?.cache.max_bytes;
    Occupancy::of(&daemon.root, budget, &evict::cached(&daemon.root)?)
}

/// The space that the bulk fetches under way have still to take.
fn incoming_bytes(daemon: &Daemon) -> u64 {
    let admitted = daemon.targets(|_, layer| layer.has_room);
    let state = daemon.state();
    admitted
        .iter()
        .map(|target| state.schedule.incoming_bytes(target.id()))
        .sum()
}

/// Starts each bulk fetch that fits. A layer that does not fit is still fetched on demand.
fn admit_fills(daemon: &Daemon, catalog: &Catalog) -> Result<()> {
    let budget = Config::load(&daemon.root)?.cache.max_bytes;
    note_evictions(daemon)?;
    for target in daemon.targets(is_waiting_for_room) {
        let own_bytes = daemon.state().schedule.incoming_bytes(target.id());
        let needed_bytes = incoming_bytes(daemon) + own_bytes;
        let here_bytes = layer::allocated_bytes(&daemon.root, target.id());
        // Evicting for a layer that could never fit would only empty the cache.
        if needed_bytes + here_bytes > evict::budget_bytes(&daemon.root, budget)? {
            continue;
        }
        if eviction::make_room(catalog, &daemon.stores, needed_bytes)? {
            // From now on, its frames stay or go together.
            target.history.clear();
            admit(daemon, target.id());
        }
    }
    Ok(())
}

/// A layer that has lost frames has to ask for room again.
fn note_evictions(daemon: &Daemon) -> Result<()> {
    for target in daemon.targets(|_, layer| layer.wants_bulk_fetch) {
        // With the state locked, every frame that the schedule takes to be here was published before this look.
        let state = &mut *daemon.state();
        let all_frames = 0..target.index.frames.count();
        let missing = target.fill.arrivals().missing(all_frames)?;
        let has_lost_frames = state.schedule.note_missing(target.id(), missing);
        if has_lost_frames && let Some(layer) = state.layers.get_mut(&target.id()) {
            layer.has_room = false;
        }
    }
    Ok(())
}

fn admit(daemon: &Daemon, id: LayerId) {
    let mut state = daemon.state();
    if let Some(layer) = state.layers.get_mut(&id) {
        layer.has_room = true;
        layer.has_unsynced_frames = true;
    }
    state.schedule.fetch_needed(id);
    daemon.wake(Lane::Background);
}

/// A layer that a VM is being resumed from does not ask for room yet.
fn is_waiting_for_room(state: &State, layer: &LayerState) -> bool {
    let is_resumed_from = state.resumes.contains_key(&layer.target.id());
    let is_held_back = is_resumed_from && layer.loaded_at.elapsed() < MAX_HEAD_START;
    layer.wants_bulk_fetch && !layer.has_room && !is_held_back
}
