//! Refuses the devices that keep any VM from being suspended, whoever has started it.

use serde_json::Value;
use snapblk_cache::{Code, Result};

/// `config` is Firecracker's configuration, as its file or `GET /vm/config` has it.
pub fn check_devices(config: &Value) -> Result<()> {
    if !config["memory-hotplug"].is_null() {
        return Err(Code::Unsupported.error(
            "the VM has memory-hotplug, and snapblk cannot save such memory; boot it without",
        ));
    }

    for drive in config["drives"].as_array().into_iter().flatten() {
        if drive["socket"].is_string() {
            return Err(Code::Unsupported.error(format!(
                "Firecracker cannot save a VM with a vhost-user drive, such as {}; give it a \
                 file from \"snapblk mount\" instead",
                drive["drive_id"]
            )));
        }
    }
    Ok(())
}
