//! Starts to fill a layer: finds its object, reads the object's index, and adds the layer to the schedule.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use snapblk_cache::ipc::fill_protocol::Attach;
use snapblk_cache::layer::{History, Layer};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Context, Result};

use super::state::{Daemon, LayerState, Target};
use crate::transfer::{download, origins};

/// Does nothing if the layer is complete by now, or if another client has loaded it meanwhile.
pub fn load_layer(daemon: &Daemon, id: LayerId, attach: &Attach) -> Result<()> {
    let layer = Layer::open(&daemon.root, id)?;
    let mut origin = origins::held_or_best(&daemon.catalog(), id, &attach.store)?
        .ok_or_else(|| layer.missing_error())?;
    if attach.mirror.is_some() {
        origin.store.mirror.clone_from(&attach.mirror);
    }

    let store = daemon.stores.at(&origin.store)?;
    let index = download::index_of(&*store, &origin.object, Some(&layer))?;
    let Some(mut fill) = download::begin(layer, &index)? else {
        return Ok(());
    };
    let history = History::of(fill.layer());
    fill.allow_frame_eviction()?;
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
            history,
        }),
        loaded_at: Instant::now(),
        waiters: HashMap::new(),
        wants_bulk_fetch: false,
        has_unsynced_frames: false,
        has_room: false,
    };
    state.layers.insert(id, layer);
    Ok(())
}
