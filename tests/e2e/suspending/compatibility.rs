//! Resuming a VM that another CPU, kernel or release has suspended.

use std::process::Command;

use snapblk_tests::host::text;
use snapblk_tests::process::tool;

use super::{RUN_UNSUPPORTED, ask, host_with_version, sql, with_firecracker, with_first_release};
use crate::executing::{assert_fails, exec};
use crate::exit::UNSUPPORTED;
use crate::memory;

/// In SQL, a record's VM without the fields that the first release does not know, and so drops.
const AS_FIRST_RELEASED: &str =
    "json_remove(vm, '$.cpu_features', '$.cpu_stepping', '$.host_kernel')";

#[test]
fn a_resume_is_refused_for_a_missing_cpu_feature_or_an_older_kernel_and_for_nothing_less() {
    // The check that comes after those of the host.
    const PASSED: &str = "not started by \"snapblk run\"";
    let host = host_with_version("1.16.1");
    let recorded = memory::attach(&host, "disk vm", &[1; 8192])["vm"].take();
    let kernel = tool(Command::new("uname").arg("-r"));
    assert_eq!(recorded["host_kernel"], kernel.trim());
    let series: Vec<&str> = kernel.split('.').take(2).collect();
    let features = text(&recorded["cpu_features"]);
    let (one_feature, _) = features.split_once(' ').unwrap();

    for (field, value, outcome) in [
        (
            "cpu_features",
            format!("{features} avx9000"),
            "lacks avx9000",
        ),
        ("cpu_features", one_feature.into(), PASSED),
        ("cpu_stepping", "99".into(), PASSED),
        ("host_kernel", "99.1.0".into(), "Linux 99.1.0"),
        (
            "host_kernel",
            format!("{}.9999-1-patched", series.join(".")),
            PASSED,
        ),
        ("host_kernel", "4.14.0".into(), PASSED),
    ] {
        host.ok("create fork --from vm");
        sql(
            &host,
            &format!(
                "UPDATE records SET vm = json_set(vm, '$.{field}', '{value}') WHERE kind = 'disk'"
            ),
        );
        host.fails("run fork --vmm firecracker -d", RUN_UNSUPPORTED, outcome);
        assert_eq!(
            host.ok("inspect fork")["vm"][field],
            value,
            "a refusal keeps the VM"
        );
        host.ok("rm fork");
    }
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_vm_keeps_the_cpu_of_its_boot_and_one_that_records_none_resumes() {
    with_firecracker(|new_host| {
        let host = new_host();
        host.ok("run box --from base --suspendable --memory 192M -d");
        let first = host.ok("suspend box first")["vm"].take();
        let move_from = |vm: &str, name: &str| {
            sql(
                &host,
                &format!("UPDATE records SET vm = {vm} WHERE kind = 'disk'"),
            );
            assert_eq!(host.ok("run box -d")["resumed"], true);
            host.ok(&format!("suspend box {name}"))["vm"].take()
        };

        let (feature, _) = text(&first["cpu_features"]).split_once(' ').unwrap();
        let lesser_host =
            format!("json_set(vm, '$.cpu_features', '{feature}', '$.host_kernel', '4.14.0')");
        let second = move_from(&lesser_host, "second");
        assert_eq!(second["cpu_features"], feature);
        assert_eq!(second["host_kernel"], first["host_kernel"]);

        let third = move_from(AS_FIRST_RELEASED, "third");
        assert_eq!(third["cpu_features"], first["cpu_features"]);
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts, has_release)),
    ignore = "it needs Firecracker, MinIO, root and the first release"
)]
fn a_vm_that_the_first_release_suspended_resumes_from_its_root_and_from_its_store() {
    with_first_release(|new_host, release| {
        let mut host = new_host();
        let today = std::mem::replace(&mut host.binaries, release);
        host.ok("run box --from base --suspendable --memory 192M -d");
        ask(&host, "box", "word=kept; echo written >/file; echo ready");
        let release = std::mem::replace(&mut host.binaries, today.clone());
        let refused = exec(&host, "box", "true").output().unwrap();
        assert_fails(&refused, 125, "first release of snapblk runs");
        host.binaries = release;
        host.ok("suspend box old --push");

        host.binaries = today;
        let limited = "run fork --from old --rm --timeout 1m -d -- true";
        host.fails(limited, (125, "failed"), "neither --user nor --timeout");
        for (host, start) in [(&host, "box"), (&new_host(), "box --from old")] {
            assert_eq!(host.ok(&format!("run {start} -d"))["resumed"], true);
            assert_eq!(ask(host, "box", "echo $word $(cat /file)"), "kept written");
            assert_fails(
                &exec(host, "box", "true").output().unwrap(),
                125,
                "run --boot",
            );
            host.fails("cp box:/bin .", UNSUPPORTED, "run --boot");
            let freeze = host.ok("snapshot box unfrozen")["freeze"].take();
            assert!(text(&freeze["skipped"]).contains("first release"));
            host.ok("suspend box new");
        }
    });
}

#[test]
fn a_vm_whose_record_an_earlier_release_wrote_is_still_the_one_in_the_store() {
    let host = host_with_version("1.16.1");
    let pushed = memory::attach(&host, "disk vm --push", &[1; 8192]);
    assert!(pushed["vm"]["host_kernel"].is_string());
    sql(
        &host,
        &format!("UPDATE records SET vm = {AS_FIRST_RELEASED}"),
    );
    assert_eq!(host.ok("push vm")["id"], pushed["id"]);
    assert_eq!(host.ok("pull vm@latest")["id"], pushed["id"]);
    host.fails(
        "run fork --from vm --vmm firecracker -d",
        RUN_UNSUPPORTED,
        "not started by \"snapblk run\"",
    );
}
