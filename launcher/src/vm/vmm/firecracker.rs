//! Stock Firecracker's configuration, with the user's own settings added.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use snapblk_cache::{Code, Context, Result};

use super::{Api, DISK, INITRAMFS, KERNEL, Launch, Machine, Scratch, drives, on_path, version};
use crate::vm::guest::USE_VSOCK;
use crate::vm::guest::protocol::VSOCK_PORT;

const BOOT_ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd";
/// A suspended VM's state names this and [`DRIVE_FILE`], so neither may change.
pub const DRIVE_ID: &str = "snapblk";
/// A snapshot keeps its drive's path, so that must be the same for every VM. Its input is its scratch folder.
pub const DRIVE_FILE: &str = "/proc/self/fd/0/disk";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// The binary, or why there is none.
pub fn program() -> std::result::Result<PathBuf, String> {
    match std::env::var_os("FIRECRACKER")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
    {
        Some(path) if path.is_file() => {
            std::path::absolute(path).map_err(|error| error.to_string())
        }
        Some(path) => Err(format!(
            "FIRECRACKER names {}, which is no file",
            path.display()
        )),
        None => on_path("firecracker")
            .ok_or_else(|| "Firecracker is neither on PATH nor named by FIRECRACKER".into()),
    }
}

pub fn launch(program: PathBuf, machine: &Machine, scratch: &Scratch) -> Result<Launch> {
    let mut config = config(machine, |name| scratch.path(name));
    if let Some(path) = &machine.config {
        add(
            &mut config,
            read_settings(path)
                .context(|| format!("cannot use --vm-config {}", path.display()))?
                .into(),
        );
    }
    if machine.is_suspendable {
        version::check_can_suspend(&version::of_program(&program)?)
            .context(|| "cannot use --suspendable")?;
        keep_suspendable(&mut config["machine-config"])?;
        drives::check_only_disk_is_writable(&config).context(|| "cannot use --suspendable")?;
    }
    // There is one vsock device. If the user has placed its socket, the guest's call arrives beside that.
    let vsock = config["vsock"]["uds_path"]
        .as_str()
        .ok_or_else(|| Code::Usage.error("in --vm-config, vsock needs a uds_path"))?;
    let (guest_socket, path) = (
        format!("{vsock}_{VSOCK_PORT}"),
        scratch.path("firecracker.json"),
    );
    std::fs::write(&path, config.to_string())?;
    let description = format!("running on Firecracker ({})", program.display());
    let api = Api {
        socket: scratch.path("api"),
        vsock: vsock.into(),
        networks: config["network-interfaces"]
            .as_array()
            .cloned()
            .unwrap_or_default(),
    };
    Ok(Launch {
        program,
        boot_arguments: vec!["--config-file".into(), path],
        guest_socket,
        description,
        api: Some(api),
    })
}

fn config(machine: &Machine, path: impl Fn(&str) -> String) -> Value {
    // With the default, "Unsafe", the guest is never offered a flush, and its fsync reaches no disk.
    let mut drive =
        json!({ "drive_id": DRIVE_ID, "is_root_device": true, "cache_type": "Writeback" });
    match machine.is_suspendable {
        true => add(
            &mut drive,
            json!({ "path_on_host": DRIVE_FILE, "is_read_only": false }),
        ),
        false => add(&mut drive, json!({ "socket": path(DISK) })),
    }
    json!({
        "boot-source": {
            "kernel_image_path": path(KERNEL),
            "initrd_path": path(INITRAMFS),
            "boot_args": format!("{BOOT_ARGUMENTS} {USE_VSOCK}=1"),
        },
        "drives": [drive],
        "machine-config": { "vcpu_count": machine.cpus, "mem_size_mib": machine.memory_mib },
        "vsock": { "guest_cid": 3, "uds_path": path("vsock") },
    })
}

fn keep_suspendable(machine: &mut Value) -> Result<()> {
    // Without it, a diff has the pages that are resident, and so lacks any that were swapped out.
    add(machine, json!({ "track_dirty_pages": true }));
    match machine["huge_pages"].as_str() {
        None | Some("None") => Ok(()),
        _ => Err(Code::Usage.error(
            "Firecracker cannot resume huge pages from a file; take huge_pages out of --vm-config",
        )),
    }
}

fn read_settings(path: &Path) -> Result<Map<String, Value>> {
    let text = std::io::read_to_string(std::io::Read::take(
        std::fs::File::open(path)?,
        MAX_CONFIG_BYTES + 1,
    ))?;
    if text.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Code::Usage.error("it is longer than 1 MiB"));
    }
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Code::Usage.error(format!("it is not a JSON object: {error}")))
}

/// Objects are merged, lists and boot arguments are appended to, and any other value replaces ours.
fn add(ours: &mut Value, theirs: Value) {
    match (ours, theirs) {
        (_, Value::Null) => {}
        (Value::Array(ours), Value::Array(theirs)) => ours.extend(theirs),
        (Value::Object(ours), Value::Object(theirs)) => {
            for (key, value) in theirs {
                match (
                    key == "boot_args",
                    ours.entry(key).or_insert(Value::Null),
                    value,
                ) {
                    (true, Value::String(ours), Value::String(theirs)) => {
                        *ours = format!("{ours} {theirs}")
                    }
                    (_, ours, theirs) => add(ours, theirs),
                }
            }
        }
        (ours, theirs) => *ours = theirs,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_can_make_a_suspend_incomplete_or_useless() {
        let mut machine = json!({ "track_dirty_pages": false });
        keep_suspendable(&mut machine).unwrap();
        assert_eq!(machine["track_dirty_pages"], true);
        assert!(keep_suspendable(&mut json!({ "huge_pages": "2M" })).is_err());
    }

    #[test]
    fn the_users_settings_are_added_and_our_drive_still_flushes() {
        let machine = Machine {
            vmm: None,
            kernel: None,
            memory_mib: 512,
            cpus: 2,
            config: None,
            is_suspendable: false,
        };
        let mut config = config(&machine, str::to_owned);
        let theirs = json!({
            "boot-source": { "boot_args": "ip=dhcp", "initrd_path": null },
            "drives": [{ "drive_id": "extra" }],
            "machine-config": { "smt": true },
            "network-interfaces": [{ "iface_id": "eth0" }],
        });
        add(&mut config, theirs);
        assert_eq!(config["drives"][0]["cache_type"], "Writeback");
        assert_eq!(config["drives"][1]["drive_id"], "extra");
        assert_eq!(
            config["machine-config"],
            json!({ "vcpu_count": 2, "mem_size_mib": 512, "smt": true })
        );
        assert_eq!(
            config["boot-source"]["boot_args"],
            format!("{BOOT_ARGUMENTS} {USE_VSOCK}=1 ip=dhcp")
        );
        assert_eq!(config["boot-source"]["initrd_path"], INITRAMFS);
        assert_eq!(config["network-interfaces"][0]["iface_id"], "eth0");
    }
}
