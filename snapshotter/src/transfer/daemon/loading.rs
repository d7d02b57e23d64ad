//! Starts to fill a layer: finds its object, reads the object's index, and adds the layer to the schedule.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use snapblk_cache::catalog::Origin;
use snapblk_cache::ipc::fill_protocol::Attach;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};

use super::state::{Daemon, LayerState, Target};
use crate::transfer::download;

/// Does nothing if the layer is complete by now, or if another client has loaded it meanwhile.
pub fn load_layer(daemon: &Daemon, id: LayerId, attach: &Attach) -> Result<()> {
    let layer = Layer::open(&daemon.root, id)?;
    let mut origin = best_origin(daemon, id, attach)?.ok_or_else(|| layer.missing_error())?;
    if attach.mirror.is_some() {
        origin.store.mirror.clone_from(&attach.mirror);
    }

    let store = daemon.stores.at(&origin.store)?;
    let index = download::index_of(&*store, &origin.object, Some(&layer))?;
    let Some(fill) = download::begin(layer, &index)? else {
        return Ok(());
    };
    let frames = 0..index.frames.count();
    let missing = fill
        .arrivals()
        .missing(frames.clone())
        .context(|| format!("cannot read the map of layer {id}"))?;

    let mut state = daemon.state();
    if state.layers.contains_key(&id) {
        return Ok(());
    }
    let stored_bytes =
        frames.map(|frame| u32::try_from(index.stored_bytes(frame)).unwrap_or(u32::MAX));
    state.schedule.add(
        id,
        &origin.store.url,
        index.frames.frame_bytes(),
        stored_bytes,
        missing,
    );
    let layer = LayerState {
        target: Arc::new(Target {
            origin,
            index,
            fill,
        }),
        loaded_at: Instant::now(),
        waiters: HashMap::new(),
        wants_bulk_fetch: false,
        is_synced: false,
        has_room: false,
    };
    state.layers.insert(id, layer);
    Ok(())
}

/// The stored copy to read. One that a hold protects comes first, since only that is sure to stay there.
fn best_origin(daemon: &Daemon, id: LayerId, attach: &Attach) -> Result<Option<Origin>> {
    let catalog = daemon.catalog();
    let holds = catalog.holds()?;
    let preferred_store = match holds.iter().find(|hold| hold.protects(id)) {
        Some(hold) => &hold.store.url,
        None => &attach.store,
    };
    let safety = Safety::preferring(&catalog, id, preferred_store)?;
    Ok(safety.origins.into_iter().next())
}
