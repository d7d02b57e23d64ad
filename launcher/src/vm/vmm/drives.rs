//! A VM's drives: how the VMM reaches its disk, and which others a suspendable VM may have.

use std::path::PathBuf;

use serde_json::Value;
use snapblk_cache::{Code, Error, Result};

/// The disk's ID in Firecracker. A suspended VM's state has it, so it must never change.
pub const DRIVE_ID: &str = "snapblk";
/// The path at which the Firecracker of a suspendable VM opens the disk.
///
/// A suspended VM's state has this path, so it must be the same for every VM and every release.
/// It leads to a different file in each, since the VM's scratch folder is the VMM's standard input.
pub const DRIVE_FILE: &str = "/proc/self/fd/0/disk";

/// Where a VMM expects its backend to offer the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskEndpoint {
    /// A file, which the backend mounts.
    File { path: PathBuf },
    /// A vhost-user socket, on which the backend listens.
    Socket {
        path: PathBuf,
        /// The API socket through which Firecracker is told when [`DRIVE_ID`] grows.
        firecracker_api: Option<PathBuf>,
    },
}

/// Refuses a VM that can write to any drive or pmem device but its disk.
///
/// A snapshot has the memory that caches such a device, and not the device. So every fork would
/// write to one file, each as if nobody else had.
///
/// `config` is Firecracker's configuration, as its file or `GET /vm/config` has it.
pub fn check_only_disk_is_writable(config: &Value) -> Result<()> {
    for drive in as_list(&config["drives"]) {
        // A later drive with the same ID replaces an earlier one, so the ID alone proves nothing.
        let is_the_disk = drive["drive_id"] == DRIVE_ID && drive["path_on_host"] == DRIVE_FILE;
        if !is_the_disk && drive["is_read_only"] != true {
            return Err(writable_error("drive", &drive["drive_id"], "is_read_only"));
        }
    }
    for device in as_list(&config["pmem"]) {
        if device["read_only"] != true {
            return Err(writable_error("pmem device", &device["id"], "read_only"));
        }
    }
    Ok(())
}

fn as_list(devices: &Value) -> &[Value] {
    devices.as_array().map_or(&[], Vec::as_slice)
}

fn writable_error(kind: &str, id: &Value, setting: &str) -> Error {
    Code::Unsupported.error(format!(
        "the VM can write to its {kind} {id}, which a suspend does not save, so a resume or a fork \
         could corrupt that {kind}; in --vm-config, either give it \"{setting}\": true or leave \
         it out, and boot the VM again"
    ))
}
