//! The names of the files in a layer's folder.

/// The blocks, each at its offset on the disk.
pub(super) const DATA: &str = "data";
/// The extent list of a sealed layer.
pub(super) const EXTENTS: &str = "extents";
/// The hash of a sealed layer's data.
pub(super) const DIGEST: &str = "hash";
/// An overlay's block map, as of its last flush.
pub(super) const DURABLE_MAP: &str = "map";
/// An overlay's block map, as of its last write.
pub(super) const LIVE_MAP: &str = "live";
/// The extent list, until the data that it describes is complete and durable.
pub(super) const PENDING_EXTENTS: &str = "extents.pending";
/// The map of the frames that have arrived. A sealed layer may have one too, for servers to watch.
pub(super) const FILLED_MAP: &str = "filled";
/// Why each frame was fetched, or when it was evicted.
pub(super) const HISTORY: &str = "history";
/// The index of the object that a fill reads.
pub(super) const INDEX: &str = "index";
/// An empty file that a layer has from its creation until a durable record has the layer.
pub(super) const UNRECORDED: &str = "unrecorded";
/// With a key after it, the listing of a step of an import that has made the layer.
pub(super) const LISTING_PREFIX: &str = "listing-";
/// An empty file that says that the data does not match its hash.
pub(super) const DAMAGED: &str = "damaged";
/// An empty file whose time is that of the oldest write in the layer.
pub(super) const FIRST_WRITE: &str = "written";
