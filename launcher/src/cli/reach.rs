//! Opens what a command needs outside the root, before this process becomes the root's owner.

use std::path::Path;

use snapblk_cache::{Context, Result};

use super::args::{Command, Global};
use super::global::next_user;
use super::stdio;
use crate::engine::memory::VmFiles;
use crate::engine::privileged::NewFile;

/// What a command has reached. Each field is for the commands that name such a thing.
#[derive(Default)]
pub struct Reached {
    pub vm_files: Option<VmFiles>,
    /// The file of an `export`, if it takes a helper to write that.
    pub new_file: Option<NewFile>,
}

pub fn reach(global: &Global, command: &Command) -> Result<Reached> {
    let mut reached = Reached::default();
    match command {
        Command::Snapshot { disk, vm_files, .. } => {
            reached.vm_files = vm_files
                .open()
                .context(|| format!("cannot snapshot \"{disk}\""))?;
        }
        Command::Export { file, .. } if !stdio::is_stdout(file) => {
            reached.new_file = NewFile::begin(Path::new(file), next_user(global)?)
                .context(|| format!("cannot write {}", file.display()))?;
        }
        _ => {}
    }
    Ok(reached)
}
