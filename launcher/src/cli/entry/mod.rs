//! The `main` function of each of the three binaries.

mod backend;
mod cp;
mod registry_login;
mod snapblk;
mod snapshotter;

pub use self::backend::backend_main;
pub use self::snapblk::snapblk_main;
pub use self::snapshotter::snapshotter_main;
