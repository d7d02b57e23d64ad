//! Promise 7: a full host disk holds the affected requests, loudly, until the deadline. Others go on.

use std::fs::{self, File};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::containers::images::{Layer, build};
use crate::exit::USAGE;

const NO_SPACE: (i32, &str) = (7, "no_space");

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_write_waits_for_room_while_reads_go_on() {
    let (filesystem, base) = (Filesystem::new("ext4", 64), noise(1, 4 * MIB));
    let host = filesystem.host();
    host.import("base", &base);
    host.ok("create disk --from base --size 1G");
    let server = host.serve("disk");
    let mut client = server.connect();
    filesystem.fill();
    // One needs room for its data, and the other, of zeroes, only for a page of the live map.
    client.offer_write(1, 512 * MIB, &noise(2, MIB));
    client.offer_write(2, 0, &[0; BLOCK]);
    client.publish();
    wait_until("the stall to be reported", || {
        host.status("disk")["stalled"]
            .as_str()
            .is_some_and(|why| why.contains("full"))
    });
    assert_eq!(client.reap_within(Duration::from_millis(100)), None);
    assert_same(&client.read(MIB, MIB), &base[MIB..2 * MIB]);
    assert!(server.log().contains("holding requests"));

    filesystem.make_room();
    assert_eq!(
        (
            client.reap() + client.reap(),
            client.status(1),
            client.status(2)
        ),
        (3, OK, OK)
    );
    client.flush();
    assert_same(&client.read(512 * MIB, MIB), &noise(2, MIB));
    wait_until("the stall to end", || {
        host.status("disk")["stalled"].is_null()
    });
    assert_eq!(host.status("disk")["worker_restarts"], 0);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_store_to_the_live_map_that_finds_no_room_waits_and_kills_no_worker() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[0; BLOCK]);
    // A filesystem that copies on write needs room for a page that it has already. A hole does that here.
    let live = File::options()
        .write(true)
        .open(host.layers("disk")[1].join("live"))
        .unwrap();
    live.sync_all().unwrap();
    fallocate(
        &live,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        65536,
        BLOCK as u64,
    )
    .unwrap();
    filesystem.fill();
    client.offer_write(1, BLOCK, &[0; BLOCK]);
    client.publish();
    wait_until("the stall to be reported", || {
        let status = host.status("disk");
        assert_eq!(status["worker_restarts"], 0);
        !status["stalled"].is_null()
    });
    filesystem.make_room();
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    drop(server);
    assert_eq!(
        host.serve("disk").connect().read(0, 2 * BLOCK),
        [0; 2 * BLOCK]
    );
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn past_the_deadline_the_write_fails_and_the_disk_goes_on() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    let server = host.serve("disk --io-deadline 200ms");
    let mut client = server.connect();
    filesystem.fill();
    assert_eq!(client.try_write(0, &noise(2, MIB)), IO_ERROR);
    filesystem.make_room();
    client.write(0, &noise(3, MIB));
    client.flush();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn commands_say_that_there_is_no_space_and_rm_and_gc_still_work() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, 8 * MIB));
    filesystem.fill();
    for line in [
        "import import.img other",
        "snapshot disk other",
        "create other --from base",
    ] {
        host.fails(line, NO_SPACE, "free some space");
    }
    filesystem.fill();
    host.ok("gc");
    assert!(number(&host.ok("rm base disk")["freed_bytes"]) >= 8 * MIB);
    host.ok("create other --size 1G");
    host.import("copy", &noise(2, MIB));
    host.ok("push copy --store elsewhere");
    filesystem.fill();
    // The push makes room after it has answered, so on a busy machine it may be the one that evicts the layer.
    wait_until("the eviction", || {
        host.ok("cache prune --max-bytes 0");
        host.ok("inspect copy")["resident_bytes"] == 0
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_gc_that_frees_nothing_leaves_the_reserve_for_rm() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    host.import("other", &noise(2, MIB));
    host.ok("rm disk");
    filesystem.fill();
    host.ok("gc");
    assert!(host.root.join("reserve").exists());
    host.ok("rm other");
}

/// Runs a command that must be refused for lack of space, without ever having found the disk full.
#[track_caller]
fn assert_never_fills_the_disk(host: &Host, line: &str) {
    let strace = ["strace", "-f", "--failed-only", "-o", "trace"];
    let output = host.wrapped(&strace, line).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(NO_SPACE.0), "{line}: {said}");
    assert!(said.contains("free some space"), "{line}: {said}");
    let trace = fs::read_to_string(host.path("trace")).unwrap();
    assert!(!trace.contains("ENOSPC"), "{line} has filled the disk");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_download_that_cannot_fit_is_refused_and_evicts_nothing() {
    let source = Host::default();
    for (name, mib) in [("huge", 80), ("large", 36), ("small", 24)] {
        source.import(name, &noise(mib as u64, mib * MIB));
        source.ok(&format!("push {name}"));
    }
    let filesystem = Filesystem::new("ext4", 64);
    let mut host = filesystem.host();
    host.environment = source.neighbour().environment;
    host.ok("pull small");
    host.wait_until_sealed("small");

    host.ok("create lazy --from huge");
    for line in ["pull huge", "export huge file", "cache pin lazy"] {
        assert_never_fills_the_disk(&host, line);
    }
    assert!(number(&host.ok("inspect small")["resident_bytes"]) >= 24 * MIB);

    // This fits only after an eviction, and never fits the budget.
    fs::write(host.root.join("snapblk.toml"), "cache.max_bytes = \"1M\"").unwrap();
    wait_until("the last job to let go of its layer", || {
        host.attempt("pull large").0 == 0
    });
    assert_same(&host.export("large"), &noise(36, 36 * MIB));
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn an_export_or_an_import_that_cannot_fit_leaves_the_disk_some_space() {
    let source = Host::default();
    source.import("huge", &noise(1, 80 * MIB));
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    for name in ["huge.img", "huge.vhs"] {
        let target = host.root.with_file_name(name);
        assert_never_fills_the_disk(&source, &format!("export huge {}", target.display()));
        assert!(!target.exists());
    }

    source.ok(&format!("export huge {}", host.path("huge.vhs").display()));
    host.shell("yes | head -c 80M >file; tar -czf files.tar.gz file");
    for line in ["import huge.vhs new", "import files.tar.gz new"] {
        assert_never_fills_the_disk(&host, line);
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn an_export_that_shares_its_blocks_with_the_root_needs_no_space() {
    let filesystem = Filesystem::new("xfs", 300);
    let host = filesystem.host();
    let image = noise(1, 160 * MIB);
    host.import("base", &image);
    let target = host.root.with_file_name("copy");
    host.ok(&format!("export base {}", target.display()));
    assert_same(&fs::read(target).unwrap(), &image);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn an_archive_that_expands_far_past_the_size_is_refused_before_it_fills_the_root() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.shell("yes | head -c 80M >file; tar -czf files.tar.gz file");
    let layer = Layer::new().file("file", "y".repeat(10 * MIB)).bytes();
    build(&host, "app", &vec![layer; 8], &[]);
    for source in ["files.tar.gz", "docker-archive:files.tar.gz", "oci:layout"] {
        host.fails(&format!("import {source} new --size 4M"), USAGE, "expands");
    }

    // Zeroes take no space, in the root or in the disk.
    host.shell("head -c 80M /dev/zero >file; tar -czf zeroes.tar.gz file");
    host.ok("import zeroes.tar.gz new --size 4M");
}
