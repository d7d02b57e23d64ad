//! Promise 7: a full host disk holds the affected requests, loudly, until the deadline. Others go on.

use std::fs::File;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::number;
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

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
        host.fails(line, (7, "no_space"), "free some space");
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
