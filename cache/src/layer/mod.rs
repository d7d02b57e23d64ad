//! A layer's folder, and the steps that take it from writable or empty to sealed.
//!
//! | files | state |
//! | --- | --- |
//! | `data`, `extents` | sealed: complete and durable |
//! | `data`, `map`, `live` | open: an overlay, or one that was swapped out and not yet sealed |
//! | anything else | incomplete: being filled from the store, or lost |
//!
//! The file `extents` gets its name last, after everything else is durable. That name alone
//! therefore proves that a layer is whole, and it goes first when frames are evicted.

mod arrivals;
mod contents;
mod copy;
pub mod diff;
mod digest;
mod file_names;
mod fill;
mod first_write;
mod folder;
pub mod hints;
mod history;
mod inventory;
mod listings;
pub mod merge;
pub mod overlay;
mod punch;
mod read;
mod readers;
mod repair;
mod seal;
pub mod stack;
pub mod stack_map;
mod stamp;
mod watch;
mod writable;

pub use self::arrivals::Arrivals;
pub use self::contents::{Contents, LayerFiles};
pub use self::digest::{Digest, DigestFile};
pub use self::fill::Fill;
pub use self::first_write::{first_write, note_first_write};
pub use self::folder::Layer;
pub use self::history::{FrameHistory, History};
pub use self::inventory::{
    State, all, allocated_bytes, data_inode, has_overlay_map, is_unfinished, last_used, state,
};
pub(crate) use self::inventory::{has_any, keeping_last_used, mark_recorded};
pub use self::punch::EvictionLock;
pub use self::read::PresentFrames;
pub(crate) use self::readers::is_watched;
pub use self::watch::FrameWatch;
