//! Opens the root and the store that the options of every command name.

use std::path::Path;
use std::sync::Arc;

use snapblk_cache::Result;

use super::args::Global;
use super::terminal::Terminal;
use crate::engine::host::{self, Host, HostConfig};

/// The root that the user has named. An empty `SNAPBLK_ROOT` counts as unset.
pub fn requested_root(global: &Global) -> Option<&Path> {
    let root = global.root.as_deref();
    root.filter(|root| !root.as_os_str().is_empty())
}

/// The user and the group that this process becomes when it opens the root, if it changes at all.
pub fn next_user(global: &Global) -> Result<Option<(u32, u32)>> {
    let root = host::root_path(requested_root(global))?;
    Ok(host::other_owner(&root))
}

/// Opens the root and chooses the store, but leaves the catalog closed.
pub fn host_config(global: &Global) -> Result<HostConfig> {
    let store = global.store.as_deref();
    HostConfig::new(requested_root(global), store, global.mirror.clone())
}

/// Opens the host, with its notes and progress going to standard error.
pub fn open_host(global: &Global) -> Result<Host> {
    let host = host_config(global)?.open()?;
    let terminal = Terminal {
        quiet: global.quiet,
    };
    Ok(host.reporting_to(Arc::new(terminal)))
}
