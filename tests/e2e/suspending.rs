//! Suspending, resuming and forking real VMs on stock Firecracker, through MinIO behind a slow link.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use snapblk_cache::model::id::LayerId;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, files_in, list, number, text};
use snapblk_tests::link::Link;
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::process::{descendants, signal, tool, wait_until};
use snapblk_tests::{MIB, nested};

use crate::detaching::visit;
use crate::exit::{EXISTS, UNSUPPORTED};
use crate::{memory, released};

/// `run` exits with 125 for any error of its own.
const RUN_UNSUPPORTED: (i32, &str) = (125, "unsupported");
/// In SQL, a record's VM without the fields that the first release does not know, and so drops.
const AS_FIRST_RELEASED: &str =
    "json_remove(vm, '$.cpu_features', '$.cpu_stepping', '$.host_kernel')";

/// Runs the calling test where Firecracker works, with a tree of busybox as the snapshot `base`.
pub fn with_firecracker(test: impl FnOnce(&dyn Fn() -> Host)) {
    with_firecracker_and(Vec::new(), test);
}

/// Like [`with_firecracker`]. If the test has to run in a guest, that has `files` in `/`.
fn with_firecracker_and(mut files: Vec<PathBuf>, test: impl FnOnce(&dyn Fn() -> Host)) {
    let (outside, mut image) = (Host::default(), Path::new("/base.vhs").to_owned());
    if !nested::is_nested() {
        Tree::new(&outside).install(&outside);
        outside.ok("export base base.vhs");
        image = outside.path("base.vhs");
    }
    if nested::is_needed() {
        let (thread, outer) = (std::thread::current(), Host::default());
        files.push(image);
        let said = tool(&mut nested::again(
            &outer,
            &["curl", "sqlite3"],
            &files,
            &[thread.name().unwrap(), "--exact", "--nocapture"],
        ));
        return assert!(said.contains("1 passed"), "{said}");
    }
    let minio = Minio::start();
    let link = Link::like_s3(minio.address);
    tool(
        minio
            .host()
            .wrapped(&["sh", "-ec", "$0 import \"$1\" base; $0 push base"], "")
            .arg(image),
    );
    test(&|| {
        let mut host = host_at(link.address);
        host.environment.push((
            "FIRECRACKER",
            std::env::var_os("SNAPBLK_TEST_FIRECRACKER").unwrap(),
        ));
        guest::share_kernel(&host);
        host
    });
}

pub fn sql(host: &Host, statement: &str) {
    tool(
        Command::new("sqlite3")
            .args(["-cmd", ".timeout 60000"])
            .arg(host.root.join("catalog.db"))
            .arg(statement),
    );
}

pub fn ask(host: &Host, disk: &str, line: &str) -> String {
    visit(host, disk, line, 1).1
}

/// The file that has the hints for a snapshot's memory.
fn memory_hints(host: &Host, snapshot: &Value) -> PathBuf {
    let id = text(&snapshot["id"]);
    host.root.join(format!("hints/{id}.memory"))
}

/// Has the host start a shell script in place of Firecracker.
fn replace_firecracker(host: &mut Host, script: &str) {
    let path = host.path("firecracker");
    // Another thread's child could inherit a file that we have open for writing, and then it would not run.
    tool(
        Command::new("sh")
            .args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\""])
            .arg(&path)
            .arg(script),
    );
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    host.environment.push(("FIRECRACKER", path.into()));
}

/// A host with the snapshot `base`, whose Firecracker does nothing but give this version.
pub fn host_with_version(version: &str) -> Host {
    let mut host = Host::with_disk(&[1; 512]);
    replace_firecracker(&mut host, &format!("echo Firecracker v{version}"));
    host
}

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
    let (release, programs) = if nested::is_nested() {
        (PathBuf::from("/"), Vec::new())
    } else {
        (released::release(), files_in(released::release()))
    };
    with_firecracker_and(programs, |new_host| {
        let mut host = new_host();
        let today = std::mem::replace(&mut host.binaries, release);
        host.ok("run box --from base --suspendable --memory 192M -d");
        ask(&host, "box", "word=kept; echo written >/file; echo ready");
        host.ok("suspend box old --push");

        host.binaries = today;
        for (host, start) in [(&host, "box"), (&new_host(), "box --from old")] {
            assert_eq!(host.ok(&format!("run {start} -d"))["resumed"], true);
            assert_eq!(ask(host, "box", "echo $word $(cat /file)"), "kept written");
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

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_process_the_uptime_and_an_unsynced_file_survive_five_moves_and_ten_forks_diverge() {
    with_firecracker(|new_host| {
        let (hosts, command) = (
            [new_host(), new_host()],
            "run box --from base --persist --suspendable --memory 192M -d",
        );
        assert_eq!(hosts[0].ok(command)["resumed"], false);
        ask(&hosts[0], "box", "exec 3>/root/open; count=0; echo ready");
        let mut uptime = 0.0;
        for round in 1..=5 {
            let (here, there) = (&hosts[(round + 1) % 2], &hosts[round % 2]);
            ask(
                here,
                "box",
                "count=$((count + 1)); printf $count >&3; echo counted",
            );
            let taken = here.ok(&format!("suspend box round-{round}"));
            assert!(
                round == 1 || number(&taken["memory_bytes"]) < 16 * MIB,
                "{taken}"
            );
            assert_eq!(there.ok(command)["resumed"], true);
            let said = ask(
                there,
                "box",
                "echo $count $(cat /root/open) $(cut -d' ' -f1 /proc/uptime)",
            );
            let (counted, now) = said.rsplit_once(' ').unwrap();
            assert_eq!(counted, format!("{round} {}", &"12345"[..round]));
            assert!(
                now.parse::<f64>().unwrap() > std::mem::replace(&mut uptime, now.parse().unwrap())
            );
        }
        hosts[1].ok("suspend box template --push --keep-running");
        assert_eq!(ask(&hosts[1], "box", "echo $count"), "5");
        hosts[1].ok("stop box");

        let (host, forks) = (new_host(), 0..10);
        let started = Vec::from_iter(
            forks
                .clone()
                .map(|n| host.ok(&format!("run fork-{n} --from template -d"))),
        );
        let diverge = |n| {
            ask(
                &host,
                &format!("fork-{n}"),
                &format!("printf {n} >&3; head -c 16 /dev/urandom | md5sum"),
            )
        };
        assert_eq!(BTreeSet::from_iter(forks.clone().map(diverge)).len(), 10);
        for n in forks.clone() {
            assert_eq!(
                ask(
                    &host,
                    &format!("fork-{n}"),
                    "echo $(hostname) $(cat /root/open)"
                ),
                format!("fork-{n} 12345{n}")
            );
        }
        // They share the pages of one mount, or of the plain copy that soon follows it.
        let mapped = |started: &Value| {
            let helpers = descendants(number(&started["pid"]).try_into().unwrap());
            let maps = String::from_iter(
                helpers
                    .iter()
                    .flat_map(|pid| fs::read_to_string(format!("/proc/{pid}/maps"))),
            );
            let is_memory = |line: &&str| {
                line.ends_with("/memory") || line.contains("rw-p") && line.ends_with("/data")
            };
            let words = Vec::from_iter(maps.lines().find(is_memory).unwrap().split_whitespace());
            (words[5].ends_with("/data"), words[3..5].join(" "))
        };
        let files = BTreeSet::from_iter(started.iter().map(mapped));
        assert_eq!(
            files.len(),
            BTreeSet::from_iter(files.iter().map(|file| file.0)).len(),
            "{files:?}"
        );
        host.ok("pull template");
        forks.for_each(|n| drop(host.ok(&format!("stop fork-{n}"))));
        wait_until("the memory to be unmounted", || {
            !fs::read_to_string("/proc/mounts")
                .unwrap()
                .contains(host.root.to_str().unwrap())
        });
        assert_eq!(guest::run(&host, "fork-3", "cat /root/open"), "123453");
        let runs_on_plain_copy = || {
            let (is_plain, _) = mapped(&host.ok("run late --from template -d"));
            assert_eq!(
                ask(&host, "late", "echo $count $(cat /root/open)"),
                "5 12345"
            );
            host.ok("stop late");
            host.ok("rm late");
            is_plain
        };
        if !runs_on_plain_copy() {
            // The copy is made at idle priority, so nothing else may keep the CPU busy.
            let template = host.ok("inspect template");
            let top = list(&template["vm"]["memory"]["layers"]).last().unwrap();
            let copy = text(top).parse::<LayerId>().unwrap().memory_image_id();
            let extents = host.root.join(format!("layers/{copy}/extents"));
            wait_until("the plain copy", || extents.exists());
            assert!(runs_on_plain_copy());
        }
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_failed_suspend_costs_nothing_and_a_vm_that_cannot_resume_says_why() {
    with_firecracker(|new_host| {
        let host = new_host();
        let script =
            "seq 1 30000; read -r word; echo $word >/dev/shm/word; echo ready; read -r _; exit 4";
        let (mut run, mut lines) =
            guest::start(&host, "box --from base --suspendable --memory 192M", script);
        // In the middle of its output, of which no line is lost.
        assert_eq!(lines.next().unwrap().unwrap(), "1");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(
                    lines
                        .by_ref()
                        .take(29999)
                        .map(|line| line.unwrap().parse::<u32>().unwrap())
                        .eq(2..=30000)
                )
            });
            host.ok("suspend box first --keep-running");
        });
        run.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"between\n")
            .unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        host.fails("suspend box first", EXISTS, "taken");
        // This one fails last of all, when Firecracker has long forgotten which pages had changed.
        sql(
            &host,
            "CREATE TRIGGER refuse BEFORE INSERT ON names BEGIN SELECT RAISE(ABORT, 'injected'); END",
        );
        host.fails("suspend box failed", (1, "failed"), "injected");
        sql(&host, "DROP TRIGGER refuse");
        host.ok("resize box 3G");
        let taken = host.ok("suspend box second");
        assert_eq!(list(&taken["vm"]["memory"]["layers"]).len(), 1);
        assert!(
            run.wait().success()
                && fs::read_to_string(host.path("run.log"))
                    .unwrap()
                    .ends_with("suspended as second\n")
        );

        let grown =
            "cat /dev/shm/word; until [ $(cat /sys/block/vda/size) = 8388608 ]; do sleep 0.1; done";
        host.ok("create fork --from second --size 4G");
        assert_eq!(guest::run(&host, "fork", grown), "between\n");
        assert_eq!(
            host.command("run box").output().unwrap().status.code(),
            Some(1),
            "its read meets the end of our input"
        );

        host.ok("create other --from second");
        let id = text(&host.ok("inspect other")["id"]).to_owned();
        let refusal = |arguments: &str| {
            String::from_utf8(host.command(arguments).output().unwrap().stderr).unwrap()
        };
        for (field, value, cause) in [
            ("vmm", "Firecracker 0.1", "Firecracker 0.1 suspended it"),
            ("cpu", "Z80", "on the CPU Z80"),
        ] {
            let vm = format!("json_set(vm, '$.{field}', '{value}', '$.vm_state.size_bytes', 99)");
            sql(
                &host,
                &format!("UPDATE records SET vm = {vm} WHERE id = x'{id}'"),
            );
            let said = refusal("run other");
            assert!(
                said.contains(cause) && said.contains("add --boot"),
                "{said}"
            );
        }
        assert_eq!(
            guest::run(
                &host,
                "other --boot --memory 192M",
                "ls /dev/shm; echo booted"
            ),
            "booted\n"
        );
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_fork_reaches_its_own_tap_device_in_its_own_network_namespace() {
    // The guest remembers the device's MAC address, so each has the same.
    const WITH_TAP: &str = r#"busybox tunctl -t "$0" >/dev/null; busybox ip addr add 10.0.0.1/24 dev "$0"
        busybox ip link set "$0" address 02:00:00:00:00:01 up; exec "$@""#;
    const PING: &str = "ping -c 1 -W 60 10.0.0.1 >/dev/null && echo reached";
    with_firecracker(|new_host| {
        let host = new_host();
        let run = |tap: &str, arguments: &str| {
            let config =
                json!({ "network-interfaces": [{ "iface_id": "eth0", "host_dev_name": tap }] });
            fs::write(host.path("vm.json"), config.to_string()).unwrap();
            let wrapper = ["unshare", "--net", "sh", "-ec", WITH_TAP, tap];
            host.wrapped(&wrapper, &format!("run --vm-config vm.json {arguments}"))
        };
        host.ok("pull base");
        tool(&mut run(
            "first",
            "box --from base --suspendable --memory 192M -d",
        ));
        let join = "ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up";
        assert_eq!(
            ask(&host, "box", &format!("{join}; {PING} || echo lost")).trim(),
            "reached"
        );
        // The trial that records these cannot have had the tap device, which the VM still had then.
        let template = host.ok("suspend box template");
        assert!(memory_hints(&host, &template).exists());
        assert_eq!(
            tool(run("second", "fork --from template -- sh -ec").arg(PING)),
            "reached\n"
        );
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn an_orchestrator_moves_its_own_vm_with_the_documented_commands() {
    const RESUME_AND_SUSPEND: &str = r#"snapblk=$0 from=$1 to=$2
        api() { curl -fsS --retry 99 --retry-all-errors --retry-delay 1 --unix-socket api -X "$1" "http://localhost$2" -d "$3"; }
        mounted() { mkfifo "$2.said"; $snapblk mount "$@" --until-unused >"$2.said" & read -r _ <"$2.said"; }
        $snapblk create web --from "$from"
        mounted web disk
        mounted "$from" pages --read-only --part memory
        $snapblk export "$from" state --part vm-state
        $FIRECRACKER --api-sock api <. >console & firecracker=$!
        trap 'kill $firecracker; wait' EXIT
        api PUT /snapshot/load '{"snapshot_path": "state", "resume_vm": true, "vsock_override": {"uds_path": "vsock"},
            "mem_backend": {"backend_type": "File", "backend_path": "pages"}}'
        while $snapblk stats web --json | grep -q '"flush":{"requests":[0-5],'; do sleep 1; done
        api PATCH /vm '{"state": "Paused"}'
        api PUT /snapshot/create '{"snapshot_path": "state", "mem_file_path": "memory"}'
        $snapblk snapshot web "$to" --memory memory --vm-state state --push"#;
    with_firecracker(|new_host| {
        let host = new_host();
        let ticks =
            "while :; do echo $((tick += 1)) >>/root/ticks; sync; echo $tick; sleep 1; done";
        guest::run(
            &host,
            "box --from base --suspendable --memory 192M -d",
            ticks,
        );
        ask(&host, "box", "");
        host.ok("suspend box step-0 --push");
        let counts = [("step-0", "step-1"), ("step-1", "step-2")].map(|(from, to)| {
            let next = new_host();
            tool(
                next.wrapped(&["sh", "-ec", RESUME_AND_SUSPEND], "")
                    .args([from, to]),
            );
            let ticks = guest::run(
                &host,
                &format!("{to}-disk --from {to} --boot --memory 192M"),
                "cat /root/ticks",
            );
            assert!(
                ticks
                    .lines()
                    .zip(1..)
                    .all(|(line, tick)| line == tick.to_string()),
                "{ticks}"
            );
            ticks.lines().count()
        });
        assert!(counts[0] < counts[1], "{counts:?}");
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_new_template_has_hints_and_its_forks_see_only_pauses_while_their_workers_are_killed() {
    /// Checks data that the template has only in memory, and writes and checks data on the disk.
    const CHECK: &str = "check() { md5sum -cs /dev/shm/sum && head -c 262144 /dev/urandom | tee /root/new | \
        md5sum >/dev/shm/new && sync && echo 1 >/proc/sys/vm/drop_caches && md5sum </root/new | cmp - /dev/shm/new; }";
    const ROUNDS: usize = 10;
    with_firecracker(|new_host| {
        let host = new_host();
        host.ok("run maker --from base --suspendable --memory 192M -d");
        let fill =
            "head -c 8388608 /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/dev/shm/sum";
        ask(&host, "maker", &format!("{fill}; {CHECK}; echo ready"));
        let template = host.ok("suspend maker template --push");
        assert_eq!(host.names(""), ["base@1", "maker", "template"]);

        // These forks read their memory through a mount, since it is still in the store.
        let other = new_host();
        other.ok("create one --from template");
        assert!(memory_hints(&other, &template).exists());
        other.ok("run one --prefetch hints -d");
        other.ok("run two --from template --prefetch hints -d");
        let forks = ["one", "two"];
        for fork in forks {
            let background = "(until [ -e /dev/shm/stop ]; do check || echo bad; echo checked; done \
                >/dev/shm/log 2>&1) & echo started";
            ask(&other, fork, background);
        }

        for _ in 0..ROUNDS {
            let reloaded = other.ok("reload");
            assert_eq!(
                list(&reloaded["reloaded"]).len(),
                3,
                "two disks and a memory"
            );
            std::thread::sleep(Duration::from_millis(500));
            for server in list(&reloaded["reloaded"]) {
                let worker = number(&server["server"]["worker_pid"]);
                signal(worker.try_into().unwrap(), Signal::KILL);
            }
            std::thread::sleep(Duration::from_secs(1));
        }

        for fork in forks {
            let verdict = "touch /dev/shm/stop; wait; echo $(sort -u /dev/shm/log) $(dmesg | grep -ci 'i/o error')";
            assert_eq!(ask(&other, fork, verdict), "checked 0");
            assert!(number(&other.status(fork)["worker_restarts"]) >= 2 * ROUNDS);
            other.ok(&format!("stop {fork}"));
        }
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_trial_that_fails_costs_only_the_hints_and_is_not_repeated() {
    with_firecracker(|new_host| {
        let mut host = new_host();
        let real = std::env::var("SNAPBLK_TEST_FIRECRACKER").unwrap();
        let trials = host.path("trials");
        let script = format!(
            "case \"$*\" in *self/fd/0*) echo >>{}; exit 1;; esac; exec {real} \"$@\"",
            trials.display()
        );
        replace_firecracker(&mut host, &script);
        host.ok("run box --from base --suspendable --memory 192M -d");
        for name in ["first", "second"] {
            let snapshot = host.ok(&format!("suspend box {name} --keep-running"));
            assert!(!memory_hints(&host, &snapshot).exists());
            assert_eq!(ask(&host, "box", "echo alive"), "alive");
        }
        assert_eq!(fs::read_to_string(trials).unwrap(), "\n");
        host.ok("stop box");
    });
}
