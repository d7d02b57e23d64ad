//! How a running Firecracker is configured, and whether a VM like that can be suspended.

use serde_json::Value;
use snapblk_cache::{Code, Error, Result};

use crate::vm::vmm::{Api, savable};

/// A drive that is a file.
pub struct Drive {
    pub id: String,
    /// The path by which Firecracker knows the file.
    pub file: String,
    pub is_read_only: bool,
}

/// Firecracker's answer to `GET /vm/config`.
pub struct VmConfig {
    json: Value,
}

impl VmConfig {
    pub fn of(api: &Api) -> Result<Self> {
        let json = api.config()?;
        Ok(Self { json })
    }

    fn devices(&self, kind: &str) -> &[Value] {
        self.json[kind].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn file_drives(&self) -> Vec<Drive> {
        let mut file_drives = Vec::new();
        for drive in self.devices("drives") {
            if let Some(id) = drive["drive_id"].as_str()
                && let Some(file) = drive["path_on_host"].as_str()
            {
                file_drives.push(Drive {
                    id: id.to_owned(),
                    file: file.to_owned(),
                    is_read_only: drive["is_read_only"] == true,
                });
            }
        }
        file_drives
    }

    /// Without this, a diff has the pages that are resident, and so lacks any that were swapped out.
    pub fn tracks_dirty_pages(&self) -> bool {
        self.json["machine-config"]["track_dirty_pages"] == true
    }

    /// Refuses a VM that could not be resumed, or not safely. `saved_drives` are the IDs of
    /// those that the snapshot will have.
    pub fn check_can_suspend(&self, saved_drives: &[String]) -> Result<()> {
        let huge_pages = &self.json["machine-config"]["huge_pages"];
        if !huge_pages.is_null() && huge_pages != "None" {
            return Err(Code::Unsupported.error(
                "the VM has huge pages, which Firecracker cannot resume from a file; boot it without",
            ));
        }
        savable::check_devices(&self.json)?;

        for drive in self.devices("drives") {
            let id = &drive["drive_id"];
            let is_saved = saved_drives.iter().any(|saved| id == saved);
            if !is_saved && drive["is_read_only"] != true {
                return Err(writable_error("drive", id, ", or add its disk with --with"));
            }
        }
        for device in self.devices("pmem") {
            if device["read_only"] != true {
                return Err(writable_error("pmem device", &device["id"], ""));
            }
        }
        Ok(())
    }
}

fn writable_error(kind: &str, id: &Value, other_remedy: &str) -> Error {
    Code::Unsupported.error(format!(
        "the VM can write to its {kind} {id}, which the snapshot would lack, so a resume or a fork \
         could corrupt that {kind}; make it read-only{other_remedy}"
    ))
}
