//! Results as people read them. Programs use `--json`, so this text may change.

mod cache;
mod disk;
mod files;
mod health;
mod inspection;
mod query;
mod removal;
mod stats;
mod table;
mod transfer;
mod tree;
mod usage;
mod words;

pub use self::cache::{cache_summary, pinned, pruned};
pub use self::disk::{
    copied_files, created, detached, event, limited, reloaded, resized, resumed, reverted, stopped,
    taken,
};
pub use self::files::{change_row, file_row, last_changes};
pub use self::health::{diagnosis, recovered};
pub use self::inspection::inspection;
pub use self::query::{difference, listing, listing_page, listing_remote, listing_row, tree_rows};
pub use self::removal::{
    collected, collected_remote, expired_page, removed, removed_page, removed_remote,
};
pub use self::stats::stats;
pub use self::transfer::{
    all_pushed, exported, flattened, imported, pulled, push_result, verified,
};
pub use self::usage::usage;
