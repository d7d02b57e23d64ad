//! What Firecracker is asked in order to suspend a VM, and to resume one.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use snapblk_backend::firecracker;
use snapblk_cache::ipc::socket;
use snapblk_cache::{Code, Result};

use super::drives;
use super::firecracker::{DRIVE_FILE, DRIVE_ID};
use crate::vm::guest::protocol::VSOCK_PORT;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_micros(250);
const DIAL_POLL: Duration = Duration::from_millis(5);

/// The sockets of one Firecracker.
#[derive(Clone, Debug)]
pub struct Api {
    pub(super) socket: String,
    pub(super) vsock: String,
    /// The user's network interfaces.
    pub(super) networks: Vec<Value>,
}

impl Api {
    /// Such as `Firecracker 1.16.1`. It waits for one that has only just been started.
    pub fn version(&self) -> Result<String> {
        let started = Instant::now();
        loop {
            match firecracker::call(self.socket.as_ref(), "GET", "/version", "") {
                Err(error)
                    if error.kind() == io::ErrorKind::NotConnected
                        && started.elapsed() < START_TIMEOUT =>
                {
                    std::thread::sleep(START_POLL);
                }
                answer => {
                    let answer: Value =
                        serde_json::from_str(&answer.map_err(refusal)?).unwrap_or_default();
                    return Ok(format!(
                        "Firecracker {}",
                        answer["firecracker_version"].as_str().unwrap_or("?")
                    ));
                }
            }
        }
    }

    /// Refuses a VM that can write to a drive which a suspend leaves out.
    ///
    /// Only Firecracker knows: a VM that was resumed has its drives from its state, and not from our settings.
    pub fn check_drives(&self) -> Result<()> {
        let answer =
            firecracker::call(self.socket.as_ref(), "GET", "/vm/config", "").map_err(refusal)?;
        let config: Value = serde_json::from_str(&answer).unwrap_or_default();
        if !config["drives"].is_array() {
            return Err(Code::Failed.error("Firecracker does not say which drives it has"));
        }
        drives::check_only_disk_is_writable(&config)
    }

    pub fn memory_bytes(&self) -> Result<u64> {
        let config = firecracker::call(self.socket.as_ref(), "GET", "/machine-config", "")
            .map_err(refusal)?;
        let mib = serde_json::from_str::<Value>(&config)
            .ok()
            .and_then(|config| config["mem_size_mib"].as_u64());
        mib.map(|mib| mib << 20)
            .ok_or_else(|| Code::Failed.error("Firecracker does not say how much memory it has"))
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        self.ask(
            "PATCH",
            "/vm",
            &json!({ "state": if is_paused { "Paused" } else { "Resumed" } }),
        )
    }

    /// Writes the state, and either all pages or those written since the last load or snapshot.
    pub fn save(&self, state: &str, memory: &str, is_whole: bool) -> Result<()> {
        let kind = if is_whole { "Full" } else { "Diff" };
        self.ask(
            "PUT",
            "/snapshot/create",
            &json!({ "snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory }),
        )
    }

    /// Loads a VM, and lets it run. Its interfaces get the host devices that the user's settings name.
    pub fn load(&self, state: &str, memory: &str) -> Result<()> {
        let device = |network: &Value| json!({ "iface_id": network["iface_id"], "host_dev_name": network["host_dev_name"] });
        let load = json!({
            "snapshot_path": state,
            "mem_backend": { "backend_type": "File", "backend_path": memory },
            "track_dirty_pages": true,
            "resume_vm": true,
            "vsock_override": { "uds_path": self.vsock },
            "network_overrides": Vec::from_iter(self.networks.iter().map(device)),
        });
        self.ask("PUT", "/snapshot/load", &load)
    }

    /// Tells the guest that its disk has grown.
    pub fn announce_new_size(&self) -> Result<()> {
        self.ask(
            "PATCH",
            &format!("/drives/{DRIVE_ID}"),
            &json!({ "drive_id": DRIVE_ID, "path_on_host": DRIVE_FILE }),
        )
    }

    /// Connects to the guest's init. It tries for as long as Firecracker lives.
    pub fn dial(&self) -> io::Result<UnixStream> {
        loop {
            let mut guest =
                socket::connect(self.vsock.as_ref())?.ok_or(io::ErrorKind::NotConnected)?;
            let (mut answer, request) = (String::new(), format!("CONNECT {VSOCK_PORT}\n"));
            // The guest says nothing until it is greeted, so this reads no more than the one line.
            let _ = guest
                .write_all(request.as_bytes())
                .and_then(|()| BufReader::new(&guest).read_line(&mut answer));
            if answer.starts_with("OK ") {
                return Ok(guest);
            }
            std::thread::sleep(DIAL_POLL);
        }
    }

    fn ask(&self, method: &str, path: &str, body: &Value) -> Result<()> {
        firecracker::call(self.socket.as_ref(), method, path, &body.to_string())
            .map(drop)
            .map_err(refusal)
    }
}

fn refusal(error: io::Error) -> snapblk_cache::Error {
    let (text, fault) = (
        error.to_string(),
        serde_json::from_str::<Value>(&error.to_string()).unwrap_or_default(),
    );
    Code::Failed.error(format!(
        "Firecracker: {}",
        fault["fault_message"].as_str().unwrap_or(&text)
    ))
}
