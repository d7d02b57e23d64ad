//! The calls to Firecracker's API that suspend a VM and resume one.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use snapblk_backend::firecracker;
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Error, Result};

use super::drives;

/// How long a Firecracker that has just been started has to listen on its API socket.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL_INTERVAL: Duration = Duration::from_micros(250);
/// The version goes into a snapshot's record.
const MAX_VERSION_BYTES: usize = 100;

/// What a VM that is loaded uses on this host, in place of what its saved state names.
#[derive(Debug, Default)]
pub struct HostDevices {
    /// The host's end of the guest's vsock device.
    pub vsock: Option<String>,
    /// Network interfaces, as Firecracker's configuration has them.
    pub networks: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmState {
    NotStarted,
    Running,
    Paused,
}

/// A client of one Firecracker.
#[derive(Debug)]
pub struct Api {
    route: Route,
}

#[derive(Debug)]
enum Route {
    /// Each call connects anew.
    Socket(PathBuf),
    /// We may not be able to connect again.
    Connection(UnixStream),
}

impl Api {
    pub(super) fn new(socket: String) -> Self {
        let route = Route::Socket(socket.into());
        Self { route }
    }

    pub fn connected(connection: UnixStream) -> Self {
        let route = Route::Connection(connection);
        Self { route }
    }

    /// Returns a text such as `Firecracker 1.16.1`. This waits for a VMM that is still starting.
    pub fn version(&self) -> Result<String> {
        let started = Instant::now();
        let body = loop {
            match self.call("GET", "/version", "") {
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
        if number.len() > MAX_VERSION_BYTES {
            return Err(Code::Failed.error("Firecracker does not say which version it is"));
        }
        Ok(format!("Firecracker {number}"))
    }

    /// Refuses a VM that can write to a drive which a suspend leaves out.
    ///
    /// Only Firecracker knows the drives, since a resumed VM has them from its saved state.
    pub fn check_drives(&self, volume_count: usize) -> Result<()> {
        drives::check_only_ours_are_writable(&self.config()?, volume_count)
    }

    /// Whether the VM has a network interface.
    pub fn has_network(&self) -> Result<bool> {
        let interfaces = &self.config()?["network-interfaces"];
        Ok(interfaces.as_array().is_none_or(|list| !list.is_empty()))
    }

    /// The VM's configuration, with the devices that it has now.
    pub fn config(&self) -> Result<Value> {
        let config = self.get("/vm/config")?;
        if !config["drives"].is_array() {
            return Err(Code::Failed.error("Firecracker does not say which drives it has"));
        }
        Ok(config)
    }

    pub fn state(&self) -> Result<VmState> {
        match self.get("/")?["state"].as_str() {
            Some("Not started") => Ok(VmState::NotStarted),
            Some("Running") => Ok(VmState::Running),
            Some("Paused") => Ok(VmState::Paused),
            _ => Err(Code::Failed.error("Firecracker does not say whether its VM runs")),
        }
    }

    pub fn memory_bytes(&self) -> Result<u64> {
        let config = self.get("/machine-config")?;
        let mib = config["mem_size_mib"].as_u64();
        let Some(mib) = mib.filter(|mib| (1..=MAX_DISK_BYTES >> 20).contains(mib)) else {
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

    fn call(&self, method: &str, path: &str, body: &str) -> io::Result<String> {
        match &self.route {
            Route::Socket(socket) => {
                firecracker::call(&firecracker::connect(socket)?, method, path, body)
            }
            Route::Connection(connection) => firecracker::call(connection, method, path, body),
        }
    }

    fn get(&self, path: &str) -> Result<Value> {
        let body = self.call("GET", path, "").map_err(api_error)?;
        Ok(parse_or_null(&body))
    }

    fn send(&self, method: &str, path: &str, request: &Value) -> Result<()> {
        self.call(method, path, &request.to_string())
            .map_err(api_error)?;
        Ok(())
    }
}

/// Every field of null is null too, so the caller finds out when it looks for one.
fn parse_or_null(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}

fn api_error(error: io::Error) -> Error {
    Code::Failed.error(format!("Firecracker: {error}"))
}
