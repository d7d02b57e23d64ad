//! Limits on a disk's speed and on its space, set while it is served.

use std::time::Duration;

use serde_json::json;
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::host::{Host, number, text};
use snapblk_tests::process::{stat_fields, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

#[test]
fn a_request_over_a_limit_waits_without_spinning_until_the_limit_is_lifted() {
    let host = Host::with_disk(&noise(1, MIB));
    let limits = json!({ "requests_per_second": 1000, "bytes_per_second": 1024, "max_overlay_bytes": null, "max_bytes": null });
    host.ok("limit disk --requests-per-second 1000");
    assert_eq!(
        host.ok("limit disk --bytes-per-second 1K")["limits"],
        limits
    );
    let server = host.serve("disk");
    let mut client = server.connect();
    // That is a debt of a quarter of an hour.
    client.read(0, MIB);
    client.offer(1, VIRTIO_BLK_T_IN, 0, BLOCK);
    client.publish();
    let worker = host.worker("disk");
    let ticks = || {
        stat_fields(worker).unwrap()[11..13]
            .iter()
            .map(|field| field.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = ticks();
    host.ok("snapshot disk meanwhile");
    assert_eq!(client.reap_within(Duration::from_millis(500)), None);
    assert!(ticks() - before < 10);

    host.ok("limit disk --bytes-per-second 0");
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    // Each of these waits for the timer.
    (0..50).for_each(|_| _ = client.read(0, BLOCK));
    assert!(number(&host.ok("stats disk")["disks"][0]["counters"]["limit_waits"]) > 0);
}

#[test]
fn a_write_past_the_overlays_cap_waits_for_a_snapshot_or_a_higher_cap() {
    let host = Host::with_disk(&noise(1, 8 * MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    host.ok("limit disk --max-overlay-bytes 1536K");
    for (round, remedy) in (0..).zip(["snapshot disk full", "limit disk --max-overlay-bytes 2560K"])
    {
        client.write(round * MIB, &noise(2, MIB));
        client.offer_write(1, (round + 1) * MIB, &noise(3, MIB));
        client.publish();
        wait_until("the stall", || {
            host.status("disk")["stalled"]
                .as_str()
                .is_some_and(|why| why.contains("its cap"))
        });
        client.write(round * MIB, &noise(4, MIB));
        assert!(number(&host.ok("stats disk")["disks"][0]["overlay_bytes"]) <= 1536 << 10);
        host.ok(remedy);
        assert_eq!((client.reap(), client.status(1)), (1, OK));
        wait_until("the stall to end", || {
            host.status("disk")["stalled"].is_null()
        });
    }
    drop(client);
    server.stop();

    // Blocks that are zeroed and flushed give their room back.
    let server = host.serve("disk --io-deadline 50ms");
    let mut client = server.connect();
    assert_eq!(client.try_write(5 * MIB, &noise(5, MIB)), IO_ERROR);
    client.write(2 * MIB, &vec![0; MIB]);
    client.flush();
    client.write(5 * MIB, &noise(5, MIB));
    assert_same(&client.read(5 * MIB, MIB), &noise(5, MIB));
}

#[test]
fn the_cap_on_a_whole_disk_outlasts_snapshots_and_pushes_and_leaves_out_its_template() {
    let host = Host::default();
    host.import("base", &noise(1, 8 * MIB));
    host.ok("create box --from base --persist");
    host.ok("limit box --max-bytes 2560K");
    let server = host.serve("box");
    let mut client = server.connect();
    for (round, command) in (0..).zip(["snapshot box first", "push box"]) {
        client.write(round * MIB, &noise(2, MIB));
        host.ok(command);
    }

    client.offer_write(1, 2 * MIB, &noise(3, MIB));
    client.publish();
    wait_until("the stall", || host.status("box")["stalled"].is_string());
    assert!(text(&host.status("box")["stalled"]).contains("--max-bytes"));
    host.ok("push box");
    assert_eq!(client.reap_within(Duration::from_millis(300)), None);
    assert_same(&client.read(MIB, MIB), &noise(2, MIB));

    host.ok("limit box --max-bytes 4M");
    assert_eq!((client.reap(), client.status(1)), (1, OK));
}

#[test]
fn limits_follow_a_persistent_disk_and_count_what_only_the_store_has() {
    let first = Host::default();
    let second = first.neighbour();
    let created = first.ok("create box --size 8M --persist");
    assert_eq!(created["resumed"], false);
    let limits = first.ok("limit box --max-bytes 1536K --bytes-per-second 1G")["limits"].take();
    let server = first.serve("box");
    server.connect().write(0, &noise(1, MIB));
    server.stop();

    let created = second.ok("create box --size 8M --persist");
    assert_eq!(created["resumed"], true);
    assert_eq!(created["resumed_generation"], 1);
    assert_eq!(second.ok("limit box")["limits"], limits);
    let server = second.serve("box --prefetch none --io-deadline 50ms");
    assert_eq!(server.connect().try_write(MIB, &noise(2, MIB)), IO_ERROR);
    server.stop();

    // A change of the limits alone is pushed too, and reaches a host that has an older copy.
    let limits = second.ok("limit box --max-bytes 0")["limits"].take();
    assert_eq!(
        second.ok("push --owed")["pushes"].as_array().unwrap().len(),
        1
    );
    first.serve("box").stop();
    assert_eq!(first.ok("limit box")["limits"], limits);

    // A host's own change is not undone when it catches up, and makes no divergence.
    second.write_block("box", 0, 7);
    let limits = first.ok("limit box --requests-per-second 5000")["limits"].take();
    first.ok("push --owed");
    first.serve("box").stop();
    let third = first.neighbour();
    third.ok("create box --persist");
    assert_eq!(third.ok("limit box")["limits"], limits);
    assert_eq!(third.export("box@latest")[0], 7);
}
