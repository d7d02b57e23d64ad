//! Opens what a command needs outside the root, before this process becomes the root's owner.

use std::path::Path;

use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::FilesFormat;

use super::args::{Command, Global};
use super::export_format::ExportFormat;
use super::flags::FirecrackerFlags;
use super::global::next_user;
use super::stdio;
use crate::engine::memory::VmFiles;
use crate::engine::privileged::{DriveUpdater, NewFile};
use crate::vm::own::OwnFirecracker;

/// What a command has reached. Each field is for the commands that name such a thing.
#[derive(Default)]
pub struct Reached {
    pub vm_files: Option<VmFiles>,
    /// The file of an `export`, if it takes a helper to write that.
    pub new_file: Option<NewFile>,
    pub firecracker: Option<OwnFirecracker>,
    pub drive_updater: DriveUpdater,
}

pub fn reach(global: &Global, command: &Command) -> Result<Reached> {
    let mut reached = Reached::default();
    match command {
        Command::Snapshot { disk, vm_files, .. } => {
            reached.vm_files = vm_files
                .open()
                .context(|| format!("cannot snapshot \"{disk}\""))?;
        }
        Command::Export {
            file,
            part,
            format,
            since,
            ..
        } => {
            let format = format.unwrap_or(ExportFormat::default_for(file, *part, since.is_some()));
            if !stdio::is_stdout(file) && format != ExportFormat::Files(FilesFormat::Image) {
                reached.new_file = NewFile::begin(Path::new(file), next_user(global)?)
                    .context(|| format!("cannot write {}", file.display()))?;
            }
        }
        Command::Suspend { firecracker, .. } => {
            reached.firecracker = reach_firecracker(global, firecracker)?;
        }
        Command::Resume {
            firecracker_api,
            jail,
            ..
        } => {
            let may_be_starting = true;
            let firecracker = OwnFirecracker::reach(
                firecracker_api,
                jail.as_deref(),
                may_be_starting,
                next_user(global)?,
            )?;
            reached.firecracker = Some(firecracker);
        }
        Command::Resize { firecracker, .. } => {
            reached.firecracker = reach_firecracker(global, firecracker)?;
            if reached.firecracker.is_none() && next_user(global)?.is_some() {
                reached.drive_updater = DriveUpdater::with_helper()?;
            }
        }
        _ => {}
    }
    Ok(reached)
}

fn reach_firecracker(global: &Global, flags: &FirecrackerFlags) -> Result<Option<OwnFirecracker>> {
    let Some(socket) = &flags.firecracker_api else {
        return Ok(None);
    };
    let jail = flags.jail.as_deref();
    let may_be_starting = false;
    OwnFirecracker::reach(socket, jail, may_be_starting, next_user(global)?).map(Some)
}
