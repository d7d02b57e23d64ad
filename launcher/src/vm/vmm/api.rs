//! The calls to Firecracker's API that suspend a VM and resume one.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use snapblk_backend::firecracker;
use snapblk_cache::ipc::socket;
use snapblk_cache::{Code, Error, Result};

use super::drives::{self, DRIVE_FILE, DRIVE_ID};
use crate::vm::guest::protocol::VSOCK_PORT;

/// How long a Firecracker that has just been started has to listen on its API socket.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL_INTERVAL: Duration = Duration::from_micros(250);
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A client of one Firecracker.
#[derive(Clone, Debug)]
pub struct Api {
    socket: String,
    /// The host's end of the guest's vsock device.
    vsock: String,
    /// The network interfaces in the user's settings.
    networks: Vec<Value>,
}

impl Api {
    pub(super) fn new(socket: String, vsock: String, networks: Vec<Value>) -> Self {
        Self {
            socket,
            vsock,
            networks,
        }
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
    pub fn check_drives(&self) -> Result<()> {
        let config = self.get("/vm/config")?;
        if !config["drives"].is_array() {
            return Err(Code::Failed.error("Firecracker does not say which drives it has"));
        }
        drives::check_only_disk_is_writable(&config)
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

    /// Loads a VM and lets it run. Its interfaces get the host devices that the user has named.
    pub fn load(&self, state_path: &str, memory_path: &str) -> Result<()> {
        let mut network_overrides = Vec::new();
        for network in &self.networks {
            network_overrides.push(json!({
                "iface_id": network["iface_id"],
                "host_dev_name": network["host_dev_name"],
            }));
        }
        let request = json!({
            "snapshot_path": state_path,
            "mem_backend": { "backend_type": "File", "backend_path": memory_path },
            "track_dirty_pages": true,
            "resume_vm": true,
            "vsock_override": { "uds_path": self.vsock },
            "network_overrides": network_overrides,
        });
        self.send("PUT", "/snapshot/load", &request)
    }

    /// Has Firecracker open the disk's file again, and tell the guest its new size.
    pub fn announce_new_size(&self) -> Result<()> {
        let request = json!({ "drive_id": DRIVE_ID, "path_on_host": DRIVE_FILE });
        self.send("PATCH", &format!("/drives/{DRIVE_ID}"), &request)
    }

    /// Connects to the guest's init. It keeps trying for as long as Firecracker lives.
    pub fn connect_to_guest(&self) -> io::Result<UnixStream> {
        loop {
            let Some(stream) = socket::connect(Path::new(&self.vsock))? else {
                return Err(io::ErrorKind::NotConnected.into());
            };
            if request_guest_port(&stream).is_ok_and(|answer| answer.starts_with("OK ")) {
                return Ok(stream);
            }
            thread::sleep(CONNECT_RETRY_INTERVAL);
        }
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

/// Asks Firecracker to forward a connection to the port of the guest's init. Returns its answer.
fn request_guest_port(mut stream: &UnixStream) -> io::Result<String> {
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
    // The guest says nothing until it is greeted, so the buffer takes no more than this line.
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer)?;
    Ok(answer)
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
