//! Opens what a command needs outside the root, before this process becomes the root's owner.

use snapblk_cache::{Context, Result};

use super::args::Command;
use crate::engine::memory::VmFiles;

/// What a command has reached. Each field is for the commands that name such a thing.
#[derive(Default)]
pub struct Reached {
    pub vm_files: Option<VmFiles>,
}

pub fn reach(command: &Command) -> Result<Reached> {
    let mut reached = Reached::default();
    if let Command::Snapshot { disk, vm_files, .. } = command {
        reached.vm_files = vm_files
            .open()
            .context(|| format!("cannot snapshot \"{disk}\""))?;
    }
    Ok(reached)
}
