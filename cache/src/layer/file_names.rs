//! The names of the files in a layer's folder.

pub(super) const DATA: &str = "data";

pub(super) const EXTENTS: &str = "extents";

pub(super) const DIGEST: &str = "hash";

pub(super) const DURABLE_MAP: &str = "map";

pub(super) const LIVE_MAP: &str = "live";

/// The extent list, until the data that it describes is complete and durable.
pub(super) const PENDING_EXTENTS: &str = "extents.pending";

/// The map of the frames that a fill has published.
pub(super) const FILLED_MAP: &str = "filled";

/// The index of the object that a fill reads.
pub(super) const INDEX: &str = "index";

/// An empty file that a layer has from its creation until a durable record has the layer.
pub(super) const UNRECORDED: &str = "unrecorded";
