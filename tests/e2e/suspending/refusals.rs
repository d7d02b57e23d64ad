//! What `run` and `suspend` refuse, since the VM could not be saved or safely resumed.

use std::fs;

use serde_json::{Value, json};
use snapblk_tests::host::{Host, list, text};

use super::{RUN_UNSUPPORTED, ask, host_with_version, replace_firecracker, with_firecracker};
use crate::exit::UNSUPPORTED;

/// Checks that a `run` with these flags gets as far as looking for its kernel.
#[track_caller]
fn assert_would_boot(host: &Host, flags: &str) {
    let (_, result) = host.attempt(&format!(
        "run disk --vmm firecracker --kernel absent -d {flags}"
    ));
    assert!(
        text(&result["error"]["message"]).contains("cannot use the kernel"),
        "{result}"
    );
}

/// Checks that a `run` with these flags is refused before it has made its disk.
#[track_caller]
fn assert_refused(host: &Host, flags: &str, cause: &str) {
    let line = format!("run new --from base --vmm firecracker --kernel absent -d {flags}");
    host.fails(&line, RUN_UNSUPPORTED, cause);
    assert!(host.names("new").is_empty());
}

#[test]
fn a_vm_with_a_device_that_cannot_be_saved_does_not_boot_as_suspendable() {
    let host = host_with_version("1.16.1");
    let configure = |config: Value| fs::write(host.path("vm.json"), config.to_string()).unwrap();
    for (config, cause) in [
        (
            json!({ "drives": [{ "drive_id": "data", "path_on_host": "file" }] }),
            "drive \"data\"",
        ),
        (
            json!({ "drives": [{ "drive_id": "data", "is_read_only": false }] }),
            "drive \"data\"",
        ),
        (
            json!({ "drives": [{ "drive_id": "data", "socket": "socket" }] }),
            "vhost-user drive",
        ),
        (
            json!({ "drives": [{ "drive_id": "data", "socket": "socket", "is_read_only": true }] }),
            "vhost-user drive",
        ),
        (
            json!({ "memory-hotplug": { "total_size_mib": 1024 } }),
            "memory-hotplug",
        ),
        // Firecracker would put this one in the place of ours.
        (
            json!({ "drives": [{ "drive_id": "snapblk", "path_on_host": "file" }] }),
            "drive \"snapblk\"",
        ),
        (
            json!({ "pmem": [{ "id": "data", "path_on_host": "file" }] }),
            "pmem device \"data\"",
        ),
    ] {
        configure(config);
        assert_refused(&host, "--vm-config vm.json --suspendable", cause);
        assert_would_boot(&host, "--vm-config vm.json");
    }
    configure(json!({
        "drives": [{ "drive_id": "data", "path_on_host": "file", "is_read_only": true }],
        "pmem": [{ "id": "more", "path_on_host": "file", "read_only": true }],
    }));
    assert_would_boot(&host, "--vm-config vm.json --suspendable");
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_vm_that_turns_out_to_have_a_writable_drive_runs_on_and_one_with_a_read_only_drive_suspends() {
    with_firecracker(|new_host| {
        let mut host = new_host();
        fs::write(host.path("data"), [b'd'; 4096]).unwrap();
        let drive = json!({
            "drive_id": "data", "path_on_host": host.path("data"), "is_root_device": false, "is_read_only": true,
        });
        fs::write(
            host.path("vm.json"),
            json!({ "drives": [drive] }).to_string(),
        )
        .unwrap();
        let flags = "--from base --suspendable --memory 192M --vm-config vm.json -d";

        host.ok(&format!("run reader {flags}"));
        host.ok("suspend reader first");
        assert_eq!(host.ok("run reader -d")["resumed"], true);
        assert_eq!(ask(&host, "reader", "head -c 4 /dev/vdb; echo"), "dddd");
        host.ok("suspend reader second");

        // As after a resume, Firecracker now has a drive that our settings do not show.
        let real = std::env::var("SNAPBLK_TEST_FIRECRACKER").unwrap();
        let unlock = r#"[ $# -lt 4 ] || sed -i 's/"is_read_only":true/"is_read_only":false/' "$4""#;
        replace_firecracker(&mut host, &format!("{unlock}; exec {real} \"$@\""));
        host.ok(&format!("run writer {flags}"));
        host.fails("suspend writer third", UNSUPPORTED, "drive \"data\"");
        assert_eq!(ask(&host, "writer", "echo running"), "running");
        assert!(host.names("third").is_empty());
        host.ok("stop writer");
    });
}

#[test]
fn a_firecracker_too_old_to_suspend_is_refused_before_the_boot_and_reported_by_the_doctor() {
    let doctor = |host: &Host| {
        let (_, diagnosis) = host.attempt("doctor");
        list(&diagnosis["checks"])
            .iter()
            .find(|check| check["name"] == "vmm")
            .unwrap()
            .clone()
    };
    for old in ["1.16.0", "1.15.9", "1.9.1", "0.25.2"] {
        let host = host_with_version(old);
        assert_refused(&host, "--suspendable", "1.16.1 or later");
        assert_would_boot(&host, "");
        let check = doctor(&host);
        assert_eq!(check["status"], "warning");
        assert!(
            text(&check["detail"]).contains(old) && text(&check["remedy"]).contains("1.16.1"),
            "{check}"
        );
    }
    for recent in ["1.16.1", "1.16.10", "1.17.0-dev", "2.0.0"] {
        let host = host_with_version(recent);
        assert_would_boot(&host, "--suspendable");
        assert_eq!(doctor(&host)["status"], "ok");
    }
}
