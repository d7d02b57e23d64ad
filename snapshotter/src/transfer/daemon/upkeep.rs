//! The daemon's slow work: making room, sealing full layers, dropping holds, and knowing when to leave.

use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, StoreAddress};
use snapblk_cache::host::config::Config;
use snapblk_cache::ipc::fill_protocol::{self, News};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::{evict, sweep};

use super::schedule::Lane;
use super::{Daemon, Target};
use crate::repository::{hold, identity};
use crate::transfer::{eviction, origins};

pub const TICK: Duration = Duration::from_millis(100);
/// How often to try again what has failed, and to check the budget while frames arrive on demand.
const SLOW_PERIOD: Duration = Duration::from_secs(5);
/// Long enough for the next sandbox to find the connections warm.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// A layer that no served disk has is given up after this many failures in a row, which take about a minute.
const MAX_FAILURES: u32 = 7;

/// Returns when the daemon should exit.
pub fn run(daemon: &Daemon) -> Result<()> {
    let catalog = Catalog::open(&daemon.root)?;
    let (mut busy, mut slow_turn, mut asking) = (Instant::now(), Instant::now(), 0);
    let mut read_only = Vec::new();
    while daemon.root.daemon_socket().exists() && busy.elapsed() < IDLE_TIME {
        std::thread::sleep(TICK);
        let is_slow_turn = slow_turn.elapsed() >= SLOW_PERIOD;
        if is_slow_turn {
            slow_turn = Instant::now();
        }
        let was_asking = std::mem::replace(&mut asking, without_room(daemon).len());
        if is_slow_turn || asking > was_asking {
            report(admit(daemon, &catalog));
            asking = without_room(daemon).len();
        }
        let targets: Vec<_> = daemon
            .state()
            .entries
            .values()
            .map(|entry| Arc::clone(&entry.target))
            .collect();
        let (before, mut retired) = (targets.len(), Vec::new());
        for target in targets {
            retired.extend(report(retire(daemon, &catalog, &target)).flatten());
        }
        if !retired.is_empty() {
            report(sweep::sweep(&daemon.root, &catalog, &retired));
        }
        if is_slow_turn || !retired.is_empty() {
            report(hold::release(&catalog, &daemon.stores));
        }
        if is_slow_turn {
            report(hold_unheld(daemon, &catalog, &mut read_only));
        }
        if before > 0 || daemon.state().clients > 0 {
            busy = Instant::now();
        }
    }
    Ok(())
}

fn report<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("{error}")).ok()
}

fn without_room(daemon: &Daemon) -> Vec<Arc<Target>> {
    let state = daemon.state();
    let waiting = state
        .entries
        .values()
        .filter(|entry| entry.wants_rest && !entry.has_room);
    waiting.map(|entry| Arc::clone(&entry.target)).collect()
}

/// Evicts for the fills under way, and starts each other one that fits. A layer that does not fit is still
/// fetched on demand, so that a background fill never takes the space that guests' writes need.
fn admit(daemon: &Daemon, catalog: &Catalog) -> Result<()> {
    let budget = Config::load(&daemon.root)?.cache.max_bytes;
    let state = daemon.state();
    let admitted = state.entries.values().filter(|entry| entry.has_room);
    let mut incoming = admitted
        .map(|entry| entry.target.fill.arrivals().missing_bytes())
        .sum::<std::io::Result<u64>>()?;
    drop(state);
    eviction::make_room(catalog, &daemon.stores, incoming)?;
    for target in without_room(daemon) {
        let (id, with_it) = (
            target.origin.object.id,
            incoming + target.fill.arrivals().missing_bytes()?,
        );
        // Evicting for a layer that could never fit would only empty the cache.
        if with_it <= evict::budget_bytes(&daemon.root, budget)?
            && eviction::make_room(catalog, &daemon.stores, with_it)?
        {
            incoming = with_it;
            let mut state = daemon.state();
            state
                .entries
                .get_mut(&id)
                .into_iter()
                .for_each(|entry| entry.has_room = true);
            state.schedule.fetch_rest(id);
            daemon.wake(Lane::Background);
        }
    }
    Ok(())
}

/// Writes the holds that could not be written when their disks started. `read_only` has the stores that refuse them.
fn hold_unheld(
    daemon: &Daemon,
    catalog: &Catalog,
    read_only: &mut Vec<StoreAddress>,
) -> Result<()> {
    let (holds, state) = (catalog.holds()?, daemon.state());
    let is_unheld =
        |id: &LayerId| state.users.contains_key(id) && !holds.iter().any(|hold| hold.protects(*id));
    let unheld = state
        .entries
        .iter()
        .filter(|(id, _)| is_unheld(id))
        .map(|(_, entry)| entry.target.origin.clone());
    let mut groups = origins::by_store(unheld.collect());
    drop(state);
    groups.retain(|(address, _)| !read_only.contains(address));
    for (address, objects) in groups {
        let store = daemon.stores.at(&address)?;
        identity::confirm(catalog, &*store)?;
        if hold::keep(
            catalog,
            &*store,
            &Vec::from_iter(objects.iter().map(|object| object.id)),
        )?
        .is_err()
        {
            read_only.push(address);
        }
    }
    Ok(())
}

/// Lets go of a layer that is full, or that there is no more reason to fill.
fn retire(daemon: &Daemon, catalog: &Catalog, target: &Target) -> Result<Option<LayerId>> {
    let id = target.origin.object.id;
    let is_full = target.fill.arrivals().missing_bytes()? == 0;
    // After a failure, its keepers load it again.
    let sealed = if is_full { target.fill.seal() } else { Ok(()) };
    let is_named =
        is_full || daemon.state().users.contains_key(&id) || catalog.is_referenced(id)?;
    let mut state = daemon.state();
    let is_worth_it = || {
        is_named && state.schedule.is_busy_with(id) && state.schedule.failures(id) < MAX_FAILURES
    };
    if !is_full && (state.users.contains_key(&id) || is_worth_it()) {
        return Ok(None);
    }
    state.schedule.remove(id);
    let waiters = state
        .entries
        .remove(&id)
        .into_iter()
        .flat_map(|entry| entry.waiters.into_values())
        .flatten();
    waiters.for_each(|worker| _ = fill_protocol::send(&worker, &News::Arrived));
    sealed.map(|()| Some(id))
}
