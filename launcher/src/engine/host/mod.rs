//! What every command starts from: the root, its catalog, the store, and the user to run as.

mod binaries;
mod handle;
mod root;

pub use self::binaries::sibling_binary;
pub use self::handle::{Host, HostConfig};
pub use self::root::{open_root, other_owner, root_path};
