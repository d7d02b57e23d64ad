//! `run --volume`, and a VM's volumes through a suspend, a push and a fork.

use std::fs;
use std::io::Write;

use serde_json::Value;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, files_in, list, text};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{CORRUPT, USAGE};
use crate::memory;
use crate::suspending::{ask, host_with_version, sql, with_firecracker};

/// `run` exits with 125 for any error of its own.
const RUN_USAGE: (i32, &str) = (125, "usage");

/// Adds a disk with an ext4 filesystem, whose file `name` has the disk's name.
fn add_filesystem(host: &Host, disk: &str) {
    fs::create_dir(host.path(disk)).unwrap();
    fs::write(host.path(disk).join("name"), format!("{disk}\n")).unwrap();
    host.ok(&format!("import {disk} {disk}-image --size 16M"));
    host.ok(&format!("create {disk} --from {disk}-image"));
}

/// Gives a host that has `disk` on `base` the snapshot `vm`, whose VM has the volumes `data` and `logs`.
/// Returns what `data` holds. It shares its bottom layer with the VM's disk.
pub fn add_vm_with_volumes(host: &Host) -> Vec<u8> {
    host.ok("create data --from base");
    host.ok("create logs --size 1M");
    for (disk, fill) in [("disk", 1), ("data", 2), ("logs", 3)] {
        host.write_block(disk, 0, fill);
    }
    let with = "disk vm --with data=data-1 --with logs=logs-1";
    memory::attach(host, with, &noise(2, MIB));
    host.export("data-1")
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_guest_mounts_its_volumes_sees_one_grow_and_leaves_them_clean() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    for disk in ["outer", "inner", "fixed"] {
        add_filesystem(&host, disk);
    }

    let flags = "disk --volume inner:/a/b --volume fixed:/fixed:ro --volume outer:/a";
    let script = "echo $(cat /a/name /a/b/name /fixed/name /sys/block/vdc/ro); ! touch /fixed/new
        echo new >/a/b/file; read -r _
        until [ $(cat /sys/block/vdd/size) = 65536 ]; do sleep 0.1; done";
    let (mut run, mut lines) = guest::start(&host, flags, script);
    assert_eq!(lines.next().unwrap().unwrap(), "outer inner fixed 1");
    host.fails("stop inner", USAGE, "a volume of the VM on \"disk\"");
    host.ok("resize outer 32M");
    host.ok("snapshot disk live --no-sync --with inner=inner-live --with outer=outer-live");
    run.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(run.wait().success());

    let taken = host.ok("snapshot fixed fixed-1 --with inner=inner-1 --with outer=outer-1");
    assert_eq!(taken["changed_bytes"], 0);
    guest::check_filesystem(&host, "outer-1", false);
    guest::check_filesystem(&host, "inner-1", false);
    let said = guest::run(&host, "disk --volume inner:/mnt:ro", "cat /mnt/file");
    assert_eq!(said, "new\n");

    host.ok("create dirty --from inner-live");
    host.ok("create blank --size 16M");
    for (volume, cause) in [("dirty:/v:ro", "once without :ro"), ("blank:/v", "no ext4")] {
        let output = guest::attempt(&host, &format!("disk --volume {volume}"), "true");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(125) && errors.contains(cause),
            "{errors}"
        );
    }
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_volume_that_cannot_be_attached_stops_the_run_and_leaves_no_disk_served() {
    let host = Host::with_disk(&noise(1, MIB));
    guest::share_kernel(&host);
    host.ok("create free --size 1M");
    host.ok("create taken --size 1M");
    let _server = host.serve("taken");

    let nine = String::from_iter((0..9).map(|n| format!(" --volume free:/{n}")));
    for (flags, code, cause) in [
        ("--volume absent:/v", "not_found", "\"absent\""),
        ("--volume disk:/v", "usage", "\"disk\" twice"),
        (
            "--volume free:/v --volume free:/w",
            "usage",
            "\"free\" twice",
        ),
        (
            "--volume free:/v --volume taken:/v/",
            "usage",
            "two volumes",
        ),
        (&nine, "usage", "at most 8"),
        (
            "--volume taken:/v --volume free:/w",
            "busy",
            "already serves",
        ),
    ] {
        host.fails(&format!("run disk -d {flags}"), (125, code), cause);
        assert!(host.status("disk").is_null() && host.status("free").is_null());
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_vm_keeps_its_volumes_when_their_disks_and_snapshots_and_the_catalog_are_gone() {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    let data = add_vm_with_volumes(&host);
    host.ok("rm base disk data data-1 logs logs-1");
    let saved = host.ok("inspect vm")["vm"].take();
    fs::remove_file(host.root.join("catalog.db")).unwrap();
    host.ok("recover");
    host.ok("gc");

    // The disk's two layers, one more for each volume, the memory and the state.
    assert_eq!(host.ok("push vm")["uploaded_layers"], 6);
    for _ in 0..2 {
        assert_eq!(host.ok("gc --remote --grace 0s")["deleted_layers"], 0);
    }
    host.ok("verify vm --remote");
    host.ok("cache prune --max-bytes 0");
    host.ok("flatten vm flat");
    assert_eq!(host.ok("inspect flat")["vm"]["volumes"], saved["volumes"]);
    host.ok("verify flat");

    let mut other = host_with_version("1.16.1");
    other.environment.extend(host.environment.clone());
    other.ok("create fork --from vm --label owner=ann");
    assert_eq!(other.ok("inspect fork")["vm"], saved);

    // This gets as far as the check of the second volume, which is an unrelated disk.
    let as_if_from_run = "json_set(vm, '$.vm.guest_protocol', 1, '$.vm.volumes[1].path', '/logs')";
    sql(
        &other,
        &format!("UPDATE records SET vm = {as_if_from_run} WHERE vm != 'null' AND kind = 'disk'"),
    );
    let run = "run fork --vmm firecracker -d --volume";
    other.fails(&format!("{run} new:/other"), RUN_USAGE, "cannot add one");
    other.fails(
        &format!("{run} disk:/logs"),
        RUN_USAGE,
        "\"disk\" has changed",
    );
    assert_eq!(other.names("--label owner=ann"), ["fork", "fork.volume-1"]);
    assert_same(&other.serve("fork.volume-1").connect().read_all(), &data);

    // A disk that drops its VM lets go of the volumes too.
    other.write_block("fork", 0, 9);
    other.ok("rm vm fork.volume-1 disk base");
    wait_until("only the disk's layers to stay", || {
        other.ok("gc");
        fs::read_dir(other.root.join("layers")).unwrap().count() == other.layers("fork").len()
    });
}

#[test]
fn a_manifest_with_impossible_volumes_is_damaged() {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    add_vm_with_volumes(&host);
    host.ok("push vm");
    let path = files_in(host.path("store/names")).remove(0);
    let sound: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let parts = &sound["parts"];
    let volume = &parts["volumes"][0];

    for (pointer, value) in [
        ("/requires", Value::Array(Vec::new())),
        ("/parts/volumes", vec![volume.clone(); 9].into()),
        ("/parts/volumes/0/size_bytes", 1.into()),
        ("/parts/volumes/0/disk", "../escape".into()),
        ("/parts/volumes/0/layers/0/data_bytes", BLOCK.into()),
        ("/parts/volumes/0/layers/1", volume["layers"][0].clone()),
        (
            "/parts/volumes/0/layers/1",
            parts["memory"]["layers"][0].clone(),
        ),
    ] {
        let mut manifest = sound.clone();
        *manifest.pointer_mut(pointer).unwrap() = value;
        fs::write(&path, manifest.to_string()).unwrap();
        host.neighbour().fails("pull vm", CORRUPT, "damaged");
    }
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn volumes_follow_a_vm_through_a_suspend_and_each_fork_on_another_host_has_its_own() {
    with_firecracker(|new_host| {
        let host = new_host();
        add_filesystem(&host, "data");
        add_filesystem(&host, "fixed");
        let flags = "box --from base --memory 192M --volume data:/data --volume fixed:/fixed:ro";

        let over_vhost = "cat /fixed/name /sys/block/vdc/ro; printf a >/data/log";
        assert_eq!(guest::run(&host, flags, over_vhost), "fixed\n1\n");

        // What the guest writes here stays in its page cache.
        host.ok(&format!("run {flags} --suspendable -d"));
        ask(&host, "box", "exec 3>>/data/log; printf b >&3; echo");
        let taken = host.ok("suspend box template --with data=data-1 --push");
        assert_eq!(taken["with"][0]["push"]["generation"], 1);

        let other = new_host();
        let started = other.ok("run one --from template -d");
        let disks = list(&started["volumes"])
            .iter()
            .map(|volume| text(&volume["disk"]));
        assert_eq!(Vec::from_iter(disks), ["one.volume-1", "one.volume-2"]);
        other.ok("create mine --from data-1");
        other.ok("run two --from template --volume mine:/data -d");
        for fork in ["one", "two"] {
            ask(&other, fork, &format!("printf {fork} >&3; sync; echo"));
        }
        let reread = "echo 3 >/proc/sys/vm/drop_caches; echo $(cat /data/log /fixed/name)";
        assert_eq!(ask(&other, "one", reread), "abonefixed");
        assert_eq!(ask(&other, "two", reread), "abtwofixed");
        other.ok("stop one");

        other.ok("resize mine 32M");
        let grown = "until [ $(cat /sys/block/vdb/size) = 65536 ]; do sleep 0.1; done; echo";
        ask(&other, "two", grown);
        other.ok("suspend two again");
        assert_eq!(other.ok("run two -d")["volumes"][0]["disk"], "mine");
        assert_eq!(ask(&other, "two", reread), "abtwofixed");
        other.ok("stop two");

        host.write_block("data", 4000, 1);
        host.fails("run box -d", RUN_USAGE, "\"data\" has changed");
        host.ok("revert data data-1");
        assert_eq!(host.ok(&format!("run {flags} -d"))["resumed"], true);
        assert_eq!(ask(&host, "box", "cat /data/log; echo"), "ab");
        host.ok("stop box");
    });
}

#[test]
fn the_volumes_of_a_fork_expire_with_it_unless_its_pushes_keep_it_alive() {
    let host = host_with_version("1.16.1");
    host.ok("rm base disk");
    host.add_disk(&noise(1, MIB));
    add_vm_with_volumes(&host);
    let as_if_from_run = "json_set(vm, '$.vm.guest_protocol', 1, '$.vm.volumes[1].path', '/logs')";

    for (fork, flags, expires) in [("brief", "", true), ("lasting", "--persist", false)] {
        host.ok(&format!("create {fork} --from vm --ttl 1h {flags}"));
        sql(
            &host,
            &format!(
                "UPDATE records SET vm = {as_if_from_run} WHERE vm != 'null' AND kind = 'disk'"
            ),
        );
        // This makes the first volume, and then stops at the second, which is the VM's own disk.
        let run = format!("run {fork} --vmm firecracker -d --volume {fork}:/logs");
        host.fails(&run, RUN_USAGE, "twice");
        let volume = host.ok(&format!("inspect {fork}.volume-1"));
        assert_eq!(volume["expires"].is_string(), expires, "{volume}");
    }
}
