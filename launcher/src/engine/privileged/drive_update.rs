//! Tells Firecracker that a vhost-user drive has grown, even if only the superuser can reach it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use snapblk_backend::firecracker;
use snapblk_cache::ipc::channel::{self, Channel};
use snapblk_cache::{Code, Result};

use super::helper::{self, Helper, Task};
use super::place;

/// Only the disk's server knows these, so they come from the root's owner. That is why the helper
/// makes the one call itself, and never hands out the connection.
#[derive(Serialize, Deserialize)]
struct Request {
    #[serde(with = "channel::path")]
    api_socket: PathBuf,
    drive_id: String,
}

/// By default, this process makes the call itself.
#[derive(Default)]
pub struct DriveUpdater {
    helper: Option<Helper>,
}

impl DriveUpdater {
    pub fn with_helper() -> Result<Self> {
        let helper = Some(Helper::start(Task::DriveUpdate)?);
        Ok(Self { helper })
    }

    /// Call this only once the guest's driver has started. Before that, Firecracker aborts.
    pub fn update(&self, api_socket: &Path, drive_id: &str) -> Result<()> {
        let request = Request {
            api_socket: api_socket.into(),
            drive_id: drive_id.into(),
        };
        match &self.helper {
            Some(helper) => helper.call::<()>(&request, &[]).map(drop),
            None => update(&request),
        }
    }
}

pub fn serve(command: &Channel) -> Result<()> {
    let Some(request) = command.receive()? else {
        return Ok(());
    };
    helper::answer(command, update(&request).map(|()| ((), None)))
}

fn update(request: &Request) -> Result<()> {
    let Some(connection) = place::connect(&request.api_socket)? else {
        return Err(Code::Failed.error("nothing listens there"));
    };
    Ok(firecracker::update_drive(&connection, &request.drive_id)?)
}
