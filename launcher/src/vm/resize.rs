//! `resize`: grows a disk, and sees to it that the guest which uses the disk is told.

use std::path::Path;

use snapblk_backend::owner::{self, control::SizeNotice};
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::ipc::socket;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use super::own::{self, OwnFirecracker};
use super::run::control;
use crate::engine::commands::resize;
use crate::engine::host::Host;
use crate::engine::privileged::DriveUpdater;

pub struct Resized {
    pub entry: Entry,
    /// `None` if nothing uses the disk, or if its server is too old to say.
    pub guest_told: Option<bool>,
}

/// Fails if there is a way to tell the guest, and that does not work. The disk has grown even so.
pub fn resize(
    host: &Host,
    disk: &Reference,
    size_bytes: u64,
    firecracker: Option<&OwnFirecracker>,
    updater: &DriveUpdater,
) -> Result<Resized> {
    let doing = || format!("cannot resize \"{disk}\"");
    // A disk cannot shrink again, so a Firecracker that does not have it is refused first.
    let mut own_drive = None;
    if let Some(firecracker) = firecracker {
        let entry = host.get(disk, Kind::Disk).context(doing)?;
        let drive = own::drive_of(host, &entry, firecracker).context(doing)?;
        own_drive = Some((firecracker, drive));
    }

    let entry = resize::resize(host, disk, size_bytes).context(doing)?;
    let told = match own_drive {
        Some((firecracker, drive)) => own::announce_size(firecracker, &drive).map(|()| Some(true)),
        None => tell_guest(host, &entry, updater),
    };
    let guest_told = told.context(|| {
        format!("\"{disk}\" has grown, but its guest was not told, so run this command again")
    })?;

    if guest_told == Some(false) {
        host.warn(format_args!(
            "whatever uses \"{disk}\" has not been told its new size; send Firecracker a PATCH for \
             the drive, or name it with --firecracker-api: to \"serve\", or for a mount to \"resize\""
        ));
    }
    Ok(Resized { entry, guest_told })
}

fn tell_guest(host: &Host, disk: &Entry, updater: &DriveUpdater) -> Result<Option<bool>> {
    let has_run = control::announce_size(host, disk.record.id)?;
    let status = owner::control::status(host.root(), disk.record.id)?;
    let Some(status) = status.filter(|status| status.attached) else {
        return Ok(None);
    };
    if status.file.is_some() {
        return Ok(Some(has_run));
    }

    match status.size_notice {
        None => Ok(None),
        Some(SizeNotice::Never) => Ok(Some(false)),
        Some(SizeNotice::OverVhostUser) => Ok(Some(true)),
        Some(SizeNotice::ThroughApi {
            socket,
            drive_id,
            has_driver_started,
        }) => {
            // A relative path is relative to the server's working folder.
            let path = Path::new(&format!("/proc/{}/cwd", status.pid)).join(&socket);
            if has_driver_started {
                // The server makes this call too, but tells nobody whether that has worked.
                updater
                    .update(&path, &drive_id)
                    .context(|| format!("Firecracker at {}", socket.display()))?;
            } else {
                check_server_can_reach(&path)?;
            }
            Ok(Some(true))
        }
    }
}

/// Only the server can wait for the guest's driver. It runs as our user, and so reaches what we do.
fn check_server_can_reach(api_socket: &Path) -> Result<()> {
    match socket::connect(api_socket) {
        Ok(Some(_)) => Ok(()),
        Ok(None) | Err(_) => Err(Code::Busy.error("the guest has not started its driver yet")),
    }
}
