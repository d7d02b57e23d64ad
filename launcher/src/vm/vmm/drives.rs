//! Which drives a VM may have if it is to be suspended.

use serde_json::Value;
use snapblk_cache::{Code, Error, Result};

use super::firecracker::{DRIVE_FILE, DRIVE_ID};

/// Refuses a VM that can write to any drive or pmem device but its disk.
///
/// A snapshot has the memory that caches such a device, and not the device. So every fork would write to one
/// file, each as if nobody else had.
///
/// `config` is Firecracker's configuration, as its file or `GET /vm/config` has it.
pub fn check_only_disk_is_writable(config: &Value) -> Result<()> {
    for drive in list(&config["drives"]) {
        // A later drive with the same ID replaces an earlier one, so the ID alone proves nothing.
        let is_the_disk = drive["drive_id"] == DRIVE_ID && drive["path_on_host"] == DRIVE_FILE;
        if !is_the_disk && drive["is_read_only"] != true {
            return Err(writable("drive", &drive["drive_id"], "is_read_only"));
        }
    }
    for device in list(&config["pmem"]) {
        if device["read_only"] != true {
            return Err(writable("pmem device", &device["id"], "read_only"));
        }
    }
    Ok(())
}

fn list(devices: &Value) -> &[Value] {
    devices.as_array().map_or(&[], Vec::as_slice)
}

fn writable(kind: &str, id: &Value, setting: &str) -> Error {
    Code::Unsupported.error(format!(
        "the VM can write to its {kind} {id}, which a suspend does not save, so a resume or a fork could corrupt \
         that; boot with \"{setting}\": true for it in --vm-config, or without it"
    ))
}
