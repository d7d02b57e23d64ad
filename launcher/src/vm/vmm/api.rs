//! The calls to Firecracker's API that suspend a VM and resume one.

use std::io;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use snapblk_backend::firecracker;
use snapblk_cache::{Code, Error, Result};

use super::drives;

/// How long a Firecracker that has just been started has to listen on its API socket.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL_INTERVAL: Duration = Duration::from_micros(250);

/// What a VM that is loaded uses on this host, in place of what its saved state names.
#[derive(Debug, Default)]
pub struct HostDevices {
    /// The host's end of the guest's vsock device.
    pub vsock: Option<String>,
    /// Network interfaces, as Firecracker's configuration has them.
    pub networks: Vec<Value>,
}

/// A client of one Firecracker.
#[derive(Debug)]
pub struct Api {
    socket: String,
}

impl Api {
    pub(super) fn new(socket: String) -> Self {
        Self { socket }
    }

    pub(super) fn socket(&self) -> &Path {
        Path::new(&self.socket)
    }

    /// Returns a text such as `Firecracker 1.16.1`. This waits for a VMM that is still starting.
    pub fn version(&self) -> Result<String> {
        let started = Instant::now();
        let body = loop {
            match firecracker::call(self.socket(), "GET", "/version", "") {
                Ok(body) => break body,
                Err(error) => {
                    let is_starting = error.kind() == io::ErrorKind::NotConnected;
                    if !is_starting || started.elapsed() >= START_TIMEOUT {
                        return Err(api_error(error));
                    }
                }
            }
            thread::sleep(START_POLL_INTERVAL);
        };
        let answer = parse_or_null(&body);
        let number = answer["firecracker_version"].as_str().unwrap_or("?");
        Ok(format!("Firecracker {number}"))
    }

    /// Refuses a VM that can write to a drive which a suspend leaves out.
    ///
    /// Only Firecracker knows the drives, since a resumed VM has them from its saved state.
    pub fn check_drives(&self, volume_count: usize) -> Result<()> {
        let config = self.get("/vm/config")?;
        if !config["drives"].is_array() {
            return Err(Code::Failed.error("Firecracker does not say which drives it has"));
        }
        drives::check_only_ours_are_writable(&config, volume_count)
    }

    pub fn memory_bytes(&self) -> Result<u64> {
        let config = self.get("/machine-config")?;
        let Some(mib) = config["mem_size_mib"].as_u64() else {
            return Err(Code::Failed.error("Firecracker does not say how much memory it has"));
        };
        Ok(mib << 20)
    }

    pub fn pause(&self) -> Result<()> {
        self.send("PATCH", "/vm", &json!({ "state": "Paused" }))
    }

    pub fn unpause(&self) -> Result<()> {
        self.send("PATCH", "/vm", &json!({ "state": "Resumed" }))
    }

    /// Writes the state and the memory of a paused VM to two files.
    ///
    /// Without `all_pages`, it writes only the pages that have changed since the last load or save.
    pub fn save(&self, state_path: &str, memory_path: &str, all_pages: bool) -> Result<()> {
        let request = json!({
            "snapshot_type": if all_pages { "Full" } else { "Diff" },
            "snapshot_path": state_path,
            "mem_file_path": memory_path,
        });
        self.send("PUT", "/snapshot/create", &request)
    }

    /// Loads a VM. Without `runs_at_once`, it is then paused.
    pub fn load(
        &self,
        state_path: &str,
        memory_path: &str,
        devices: &HostDevices,
        runs_at_once: bool,
    ) -> Result<()> {
        let mut network_overrides = Vec::new();
        for network in &devices.networks {
            network_overrides.push(json!({
                "iface_id": network["iface_id"],
                "host_dev_name": network["host_dev_name"],
            }));
        }
        let vsock_override = devices
            .vsock
            .as_ref()
            .map(|path| json!({ "uds_path": path }));
        let request = json!({
            "snapshot_path": state_path,
            "mem_backend": { "backend_type": "File", "backend_path": memory_path },
            "track_dirty_pages": true,
            "resume_vm": runs_at_once,
            "vsock_override": vsock_override,
            "network_overrides": network_overrides,
        });
        self.send("PUT", "/snapshot/load", &request)
    }

    /// Has Firecracker open a drive's file again, and tell the guest its new size.
    pub fn announce_new_size(&self, drive_id: &str, file: &str) -> Result<()> {
        let request = json!({ "drive_id": drive_id, "path_on_host": file });
        self.send("PATCH", &format!("/drives/{drive_id}"), &request)
    }

    fn get(&self, path: &str) -> Result<Value> {
        let body = firecracker::call(self.socket(), "GET", path, "").map_err(api_error)?;
        Ok(parse_or_null(&body))
    }

    fn send(&self, method: &str, path: &str, request: &Value) -> Result<()> {
        firecracker::call(self.socket(), method, path, &request.to_string()).map_err(api_error)?;
        Ok(())
    }
}

/// Every field of null is null too, so the caller finds out when it looks for one.
fn parse_or_null(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}

/// When Firecracker has refused a call, the error's text is the JSON of its answer.
fn api_error(error: io::Error) -> Error {
    let text = error.to_string();
    let answer = parse_or_null(&text);
    let message = answer["fault_message"].as_str().unwrap_or(&text);
    Code::Failed.error(format!("Firecracker: {message}"))
}
