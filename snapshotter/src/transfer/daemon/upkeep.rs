//! The daemon's slow work: syncing and sealing layers, looking after holds, and knowing when to exit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Origin, StoreAddress};
use snapblk_cache::ipc::fill_protocol::FrameReply;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;

use super::state::{Daemon, State, Target, log_failure, notify};
use crate::transfer::origins::{self, StoreGroup};
use crate::transfer::{hold, identity};

const TICK: Duration = Duration::from_millis(100);
/// How often to retry what has failed, and to make the frames that have arrived on demand durable.
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// Long enough for the next sandbox to find the connections warm.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A layer that no served disk uses is given up after this many failures in a row, which take about a minute.
const MAX_FAILURES: u32 = 7;

/// Returns when the daemon should exit.
pub fn run(daemon: &Daemon) -> Result<()> {
    let mut upkeep = Upkeep {
        daemon,
        catalog: Catalog::open(&daemon.root)?,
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
        let targets = self.daemon.targets(|_, _| true);
        let had_layers = !targets.is_empty();
        for target in &targets {
            log_failure(self.sync_if_due(target, is_retry_due));
        }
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
        // The first release knows only of the folder's lock, and so may delete a layer that we have open.
        if target.fill.was_discarded()? {
            remove_layer(&mut self.daemon.state(), id);
            return Ok(true);
        }
        if target.missing_bytes()? == 0 {
            let sealed = target.fill.seal();
            // The layer goes even if the seal failed. Its keepers then load it again, which retries the seal.
            remove_layer(&mut self.daemon.state(), id);
            sealed?;
            return Ok(true);
        }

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
        let has_unsynced_frames = state.layers[&id].has_unsynced_frames;
        remove_layer(&mut state, id);
        drop(state);

        if is_needed && has_unsynced_frames {
            log_failure(target.fill.finish());
        }
        Ok(true)
    }

    /// Lets a layer's new frames survive a reboot: at the end of its bulk fetch, or else from time to time.
    fn sync_if_due(&self, target: &Target, is_retry_due: bool) -> Result<()> {
        let mut state = self.daemon.state();
        let is_fetched = state.schedule.incoming_bytes(target.id()) == 0;
        let Some(layer) = state.layers.get_mut(&target.id()) else {
            return Ok(());
        };
        let is_due = if layer.has_room {
            is_fetched
        } else {
            is_retry_due
        };
        if !is_due || !layer.has_unsynced_frames {
            return Ok(());
        }
        layer.has_unsynced_frames = false;
        drop(state);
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
