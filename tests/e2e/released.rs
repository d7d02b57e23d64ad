//! The first release, built from this repository's history, beside today's binaries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use snapblk_tests::host::{Host, binaries, list, text};
use snapblk_tests::process::{signal, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::containers::siblings;
use crate::exit::*;
use crate::golden;
use crate::volumes::add_vm_with_volumes;

pub fn release() -> PathBuf {
    std::env::var_os("SNAPBLK_TEST_RELEASE")
        .expect("tests/run.sh builds the release")
        .into()
}

pub fn running(binaries: PathBuf, mut host: Host) -> Host {
    host.binaries = binaries;
    host
}

/// Puts binaries where the host runs them from, as a package manager does.
pub fn install(host: &Host, from: &Path) {
    for name in ["snapblk", "snapblk-backend", "snapblk-snapshotter"] {
        tool(
            Command::new("install")
                .arg("-D")
                .arg(from.join(name))
                .arg(host.binaries.join(name)),
        );
    }
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn its_root_and_its_store_open_whole() {
    let host = running(release(), Host::default());
    golden::make(&host);
    let host = running(binaries(), host);
    assert!(list(&host.ok("gc")["unknown_layers"]).is_empty());
    assert!(list(&host.ok("recover")["uncertain"]).is_empty());
    golden::check(&host);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn its_running_keeper_takes_todays_worker_and_still_merges_and_pushes() {
    let host = Host::with_outside_store();
    let host = running(host.path("bin"), host);
    install(&host, &release());
    fs::create_dir(host.path("store")).unwrap();
    host.ok("create box --size 1M --persist");
    host.write_block("box", 0, 1);
    let mut server = host.serve("box --once");
    let mut client = server.connect();
    let mut model = client.read_all();
    let old_worker = host.worker("box");

    install(&host, &binaries());
    signal(server.keeper, Signal::HUP);
    wait_until("today's worker", || host.worker("box") != old_worker);
    let program = fs::read_link(format!("/proc/{}/exe", host.worker("box"))).unwrap();
    assert_eq!(
        program,
        host.binaries.join("snapblk-backend"),
        "a replaced file would be marked as deleted"
    );
    let doubt = host.ok("recover")["uncertain"][0].take();
    assert!(
        doubt["name"] == "box" && text(&doubt["reason"]).contains("first release"),
        "{doubt}"
    );

    for (block, fill) in (1..40).zip(2..) {
        client.write(block * BLOCK, &[fill; BLOCK]);
        model[block * BLOCK..][..BLOCK].fill(fill);
        host.ok(&format!("snapshot box s{block}"));
    }
    wait_until("a merge", || host.layers("box").len() <= 32);
    assert!(list(&host.ok("gc")["unknown_layers"]).is_empty());
    assert_same(&client.read_all(), &model);
    drop(client);
    assert!(server.process.wait().success(), "{}", server.log());
    assert_eq!(host.ok("inspect box")["persistence"]["state"], "clean");
    assert_same(&host.neighbour().export("box@2"), &model);

    // What it changed without a journal is in that after the next gc.
    host.ok("gc");
    let known = host.ok("ls");
    fs::remove_file(host.root.join("catalog.db")).unwrap();
    host.ok("recover");
    assert_eq!(host.ok("ls"), known);
    assert_eq!(host.ok("push box")["generation"], 2);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn its_gc_deletes_nothing_that_today_needs_and_it_reads_what_today_pushes() {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    host.import("held", &noise(2, MIB));
    host.ok("push held");
    host.ok("create box --from base --persist");
    host.write_block("box", 0, 1);
    let lazy = host.neighbour();
    lazy.ok("create disk --from held");

    let old = running(release(), host.neighbour());
    old.ok("rm held --remote");
    for _ in 0..2 {
        assert_eq!(old.ok("gc --remote --grace 0s")["deleted_layers"], 0);
    }
    assert!(lazy.serve("disk").connect().holds(&noise(2, MIB)));
    old.ok("create box --persist");
    old.write_block("box", 1, 2);
    host.write_block("box", 2, 3);
    assert_same(
        &old.export("box@3")[..3 * BLOCK],
        &[[1; BLOCK], [2; BLOCK], [3; BLOCK]].concat(),
    );
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn its_store_is_known_by_what_this_host_pushed_there_until_it_has_an_id() {
    let host = running(release(), Host::with_outside_store());
    host.add_disk(&noise(1, MIB));
    host.ok("push base");
    let host = running(binaries(), host);
    fs::rename(host.path("store"), host.path("away")).unwrap();
    fs::create_dir(host.path("store")).unwrap();
    host.fails(
        "push disk",
        UNAVAILABLE,
        "nothing that this host has pushed",
    );
    fs::rename(host.path("away"), host.path("store")).unwrap();
    host.ok("push disk");
    assert!(host.path("store/store.json").exists());
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn recover_saves_the_layers_of_its_root_and_says_what_it_could_not() {
    let host = running(release(), Host::default());
    host.add_disk(&noise(1, MIB));
    host.write_block("disk", 0, 1);
    fs::remove_file(host.root.join("catalog.db")).unwrap();
    let host = running(binaries(), host);
    host.fails("gc", CORRUPT, "snapblk recover");
    let recovered = host.ok("recover");
    assert!(text(&recovered["warnings"][0]).contains("no journal"));
    for entry in list(&recovered["salvaged"]) {
        match (text(&entry["kind"]), text(&entry["name"])) {
            ("snapshot", name) => assert_same(&host.export(name), &noise(1, MIB)),
            (_, name) => assert_eq!(host.serve(name).connect().read(0, BLOCK), [1; BLOCK]),
        }
    }
    assert_eq!(
        (&recovered["disks"], &recovered["snapshots"]),
        (&1.into(), &1.into())
    );
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn a_disk_that_is_recovered_from_its_old_catalog_replaces_no_later_generation() {
    let host = running(release(), Host::default());
    host.ok("create box --size 1M --persist --keep 1");
    host.write_block("box", 0, 1);
    let copy = |from: &Path, to: &Path| {
        for name in ["catalog.db", "catalog.db-wal"] {
            fs::copy(from.join(name), to.join(name)).unwrap();
        }
    };
    copy(&host.root, &host.path(""));
    host.write_block("box", 1, 2);
    host.write_block("box", 2, 3);
    copy(&host.path(""), &host.root);
    let host = running(binaries(), host);
    host.ok("recover");
    host.fails("push --owed", DIVERGED, "saved as");
    assert_eq!(host.neighbour().export("box")[2 * BLOCK], 3);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn a_push_does_not_take_the_layer_that_it_gave_one_id_in_two_roots_for_its_own() {
    let first = running(release(), Host::with_outside_store());
    first.ok("create disk --size 1M");
    let second = running(release(), first.copy());
    first.write_block("disk", 0, 1);
    second.write_block("disk", 0, 2);
    let [first, second] = [first, second].map(|host| running(binaries(), host));
    first.ok("push disk");
    second.fails("push disk", EXISTS, "is taken");
    second.ok("push disk --as other");
    assert_eq!(first.neighbour().export("other")[0], 2);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn its_store_is_also_known_by_the_generation_of_a_persistent_disk() {
    let host = running(release(), Host::default());
    host.ok("create box --size 1M --persist");
    host.write_block("box", 0, 1);
    host.ok("rm box@1");
    let host = running(binaries(), host);
    host.write_block("box", 0, 2);
    assert_eq!(host.names("--remote"), ["box@1", "box@2"]);
}

#[test]
#[cfg_attr(
    not(all(has_release, has_mounts)),
    ignore = "this needs the first release, and root to mount"
)]
fn its_keeper_its_mount_and_its_worker_are_refused_for_a_snapshot_of_several_disks() {
    let host = Host::default();
    let host = running(host.path("bin"), host);
    install(&host, &release());
    for disk in ["old-keeper", "old-mount", "old-worker", "new"] {
        host.ok(&format!("create {disk} --size 1M"));
    }
    let _old_keeper = host.serve("old-keeper");
    let _old_mount = host.mount("old-mount file");
    install(&host, &binaries());
    let _new = host.serve("new");
    let server = host.serve("old-worker");
    install(&host, &release());
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    install(&host, &binaries());

    for disk in ["old-keeper", "old-mount", "old-worker"] {
        let cause = format!("disk \"{disk}\": a process of the first release");
        host.fails(&format!("snapshot new a --with {disk}=b"), BUSY, &cause);
        assert_eq!(host.layers(disk).len(), 1);
    }

    let old_worker = host.worker("old-worker");
    signal(server.keeper, Signal::HUP);
    wait_until("today's worker", || host.worker("old-worker") != old_worker);
    host.ok("snapshot new a --with old-worker=b");
    assert_eq!(host.export("b")[0], 1);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn it_refuses_a_vm_with_volumes_by_name_and_deletes_none_of_its_layers() {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    let data = add_vm_with_volumes(&host);
    host.ok("push vm");
    host.ok("push data-1");

    let elsewhere = running(release(), host.neighbour());
    elsewhere.fails("create fork --from vm", UNSUPPORTED, "\"volumes\"");
    assert_same(&elsewhere.export("data-1"), &data);
    elsewhere.ok("rm data-1 --remote");
    for _ in 0..2 {
        elsewhere.attempt("gc --remote --grace 0s");
    }
    host.ok("verify vm --remote");

    host.ok("rm vm@1 --remote");
    host.ok("rm data data-1 logs logs-1");
    let host = running(release(), host);
    for line in [
        "create fork --from vm",
        "push vm",
        "push disk",
        "export vm file --part memory",
    ] {
        host.fails(line, CORRUPT, "requires the feature 'volumes'");
    }
    host.attempt("gc");
    host.attempt("cache prune --max-bytes 0");

    // Its server of another disk goes on, but must not be given such a VM.
    host.ok("create box --size 1M --persist");
    let server = host.serve("box");
    let host = running(binaries(), host);
    host.fails("revert box vm", BUSY, "first release");
    server.connect().write(0, &[7; BLOCK]);
    server.stop();
    assert_eq!(host.neighbour().export("box")[0], 7);
    host.ok("push vm");
    host.neighbour().ok("pull vm");
}

#[test]
#[cfg_attr(
    not(all(has_release, has_mounts)),
    ignore = "this needs the first release, and root to mount"
)]
fn its_running_daemon_fills_a_disk_whose_vm_has_volumes() {
    let origin = Host::with_outside_store();
    origin.add_disk(&noise(1, MIB));
    add_vm_with_volumes(&origin);
    origin.import("other", &noise(3, MIB));
    origin.ok("push vm");
    origin.ok("push other");

    // A server that still lacks blocks keeps its daemon running.
    let host = running(release(), origin.neighbour());
    host.ok("create old --from other");
    let old = host.serve("old --prefetch none");
    let mut client = old.connect();
    client.read(0, BLOCK);

    let host = running(binaries(), host);
    host.ok("create fork --from vm");
    let _mount = host.mount("fork file --io-deadline 30s");
    assert_same(&fs::read(host.path("file")).unwrap(), &origin.export("vm"));
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn it_reads_a_layered_image_and_refuses_one_with_references_by_name() {
    let host = Host::with_outside_store();
    siblings::build_all(&host);
    for tag in ["a", "rebuilt"] {
        host.ok(&format!("import oci:layout:{tag} {tag} --size 128M"));
        host.ok(&format!("push {tag}"));
    }
    let elsewhere = running(release(), host.neighbour());
    siblings::assert_exact(&elsewhere, "a", &host, "a");
    elsewhere.fails("create disk --from rebuilt", UNSUPPORTED, "\"references\"");
    elsewhere.ok("rm a --remote");
    for _ in 0..2 {
        elsewhere.attempt("gc --remote --grace 0s");
    }
    host.ok("verify rebuilt --remote");

    // On the same root, it must not get the chance to merge a donor away.
    host.ok("create disk --from rebuilt");
    host.ok("create other --size 1M");
    let host = running(release(), host);
    for line in ["create fork --from rebuilt", "snapshot disk next"] {
        host.fails(line, CORRUPT, "requires the feature 'references'");
    }
    host.attempt("gc");
    let _server = host.serve("other");
    let host = running(binaries(), host);
    host.fails("revert other rebuilt", BUSY, "first release");
    siblings::assert_exact(&host, "rebuilt", &host, "rebuilt");
}
