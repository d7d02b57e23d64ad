//! Writes stock Firecracker's configuration, with the user's own settings merged into ours.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use snapblk_cache::{Code, Context, Result};

use super::api::{Api, HostDevices};
use super::drives::{self, Drive};
use super::launch::Launch;
use super::machine::Machine;
use super::scratch::{Scratch, VmFile};
use super::{discard, savable, version};
use crate::vm::guest::protocol::{USE_VSOCK, VSOCK_PORT};

const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd";
/// The guest's vsock address. The lower ones are reserved.
const GUEST_CID: u32 = 3;
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Writes the configuration into the scratch folder, and says how to start Firecracker with it.
pub fn launch(program: PathBuf, machine: &Machine, scratch: &Scratch) -> Result<Launch> {
    let mut config = base_config(machine, |file| scratch.path(file));
    if let Some(path) = &machine.config {
        let settings =
            read_settings(path).context(|| format!("cannot use --vm-config {}", path.display()))?;
        merge(&mut config, Value::Object(settings));
    }
    if machine.is_suspendable {
        let version = version::of_program(&program)?;
        version::check_can_suspend(&version).context(|| "cannot use --suspendable")?;
        savable::check_devices(&config).context(|| "cannot use --suspendable")?;
        keep_suspendable(&mut config["machine-config"])?;
        if discard::is_offered(&program, &version) {
            offer_discard(&mut config, machine.volumes.len());
        }
        drives::check_only_ours_are_writable(&config, machine.volumes.len())
            .context(|| "cannot use --suspendable")?;
    }

    // A VM has only one vsock device, so we share it with a user who has moved its socket.
    let Some(vsock) = config["vsock"]["uds_path"].as_str() else {
        return Err(Code::Usage.error("in --vm-config, vsock needs a uds_path"));
    };
    let networks = config["network-interfaces"].as_array().cloned();
    let host_devices = HostDevices {
        vsock: Some(vsock.to_owned()),
        networks: networks.unwrap_or_default(),
    };

    let config_path = scratch.path(VmFile::FirecrackerConfig);
    fs::write(&config_path, config.to_string())?;
    Ok(Launch {
        description: format!("running on Firecracker ({})", program.display()),
        program,
        boot_arguments: vec!["--config-file".into(), config_path],
        // Firecracker forwards a guest's connection to the socket that is named after its port.
        guest_socket: format!("{vsock}_{VSOCK_PORT}"),
        api: Some(Api::new(scratch.path(VmFile::FirecrackerApi))),
        host_devices,
    })
}

fn base_config(machine: &Machine, path_of: impl Fn(VmFile) -> String) -> Value {
    let mut drives = Vec::new();
    for drive in Drive::all(machine.volumes.len()) {
        drives.push(drive_config(machine, drive, path_of(VmFile::Drive(drive))));
    }

    json!({
        "boot-source": {
            "kernel_image_path": path_of(VmFile::Kernel),
            "initrd_path": path_of(VmFile::Initramfs),
            "boot_args": format!("{KERNEL_ARGUMENTS} {USE_VSOCK}=1"),
        },
        "drives": drives,
        "machine-config": { "vcpu_count": machine.cpus, "mem_size_mib": machine.memory_mib },
        "vsock": { "guest_cid": GUEST_CID, "uds_path": path_of(VmFile::Vsock) },
    })
}

fn drive_config(machine: &Machine, drive: Drive, socket: String) -> Value {
    let mut config = json!({
        "drive_id": drive.id(),
        "is_root_device": drive == Drive::Disk,
        // With the default, "Unsafe", the guest is offered no flush, and its fsync reaches no disk.
        "cache_type": "Writeback",
    });
    if machine.is_suspendable {
        let read_only = matches!(drive, Drive::Volume(index) if machine.volumes[index].read_only);
        config["path_on_host"] = drive.file().into();
        config["is_read_only"] = read_only.into();
    } else {
        // Over vhost-user, the backend says whether the drive is read-only.
        config["socket"] = socket.into();
    }
    config
}

/// Turns discard on for those of our drives that can be written. They come before any of the user's.
fn offer_discard(config: &mut Value, volume_count: usize) {
    let drives = config["drives"].as_array_mut().into_iter().flatten();
    for drive in drives.take(1 + volume_count) {
        if drive["is_read_only"] == false {
            drive["discard"] = true.into();
        }
    }
}

/// Overrides or refuses the settings of the user's that would spoil a suspend.
fn keep_suspendable(machine_config: &mut Value) -> Result<()> {
    // Without this, a diff has the pages that are resident, and so lacks any that were swapped out.
    merge(machine_config, json!({ "track_dirty_pages": true }));

    match machine_config["huge_pages"].as_str() {
        None | Some("None") => Ok(()),
        Some(_) => Err(Code::Usage.error(
            "Firecracker cannot resume huge pages from a file; take huge_pages out of --vm-config",
        )),
    }
}

fn read_settings(path: &Path) -> Result<Map<String, Value>> {
    let file = File::open(path)?;
    let text = io::read_to_string(file.take(MAX_CONFIG_BYTES + 1))?;
    if text.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Code::Usage.error("it is longer than 1 MiB"));
    }
    serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK))
        .map_err(|error| Code::Usage.error(format!("it is not a JSON object: {error}")))
}

/// Objects are merged, and lists and boot arguments are appended to. Any other value but null
/// replaces ours.
fn merge(ours: &mut Value, theirs: Value) {
    match (ours, theirs) {
        (_, Value::Null) => {}
        (Value::Array(ours), Value::Array(theirs)) => ours.extend(theirs),
        (Value::Object(ours), Value::Object(theirs)) => merge_objects(ours, theirs),
        (ours, theirs) => *ours = theirs,
    }
}

fn merge_objects(ours: &mut Map<String, Value>, theirs: Map<String, Value>) {
    for (key, their_value) in theirs {
        let is_boot_args = key == "boot_args";
        let our_value = ours.entry(key).or_insert(Value::Null);
        if is_boot_args
            && let Value::String(our_arguments) = our_value
            && let Value::String(their_arguments) = &their_value
        {
            our_arguments.push(' ');
            our_arguments.push_str(their_arguments);
        } else {
            merge(our_value, their_value);
        }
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
            volumes: Vec::new(),
        };
        let mut config = base_config(&machine, VmFile::name);
        let theirs = json!({
            "boot-source": { "boot_args": "ip=dhcp", "initrd_path": null },
            "drives": [{ "drive_id": "extra" }],
            "machine-config": { "smt": true },
            "network-interfaces": [{ "iface_id": "eth0" }],
        });
        merge(&mut config, theirs);
        assert_eq!(config["drives"][0]["cache_type"], "Writeback");
        assert_eq!(config["drives"][1]["drive_id"], "extra");
        assert_eq!(
            config["machine-config"],
            json!({ "vcpu_count": 2, "mem_size_mib": 512, "smt": true })
        );
        assert_eq!(
            config["boot-source"]["boot_args"],
            format!("{KERNEL_ARGUMENTS} {USE_VSOCK}=1 ip=dhcp")
        );
        assert_eq!(config["boot-source"]["initrd_path"], "initramfs");
        assert_eq!(config["network-interfaces"][0]["iface_id"], "eth0");
    }
}
