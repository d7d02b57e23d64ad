//! Limits on a disk's speed and on its overlay, set while it is served.

use std::time::Duration;

use serde_json::json;
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::{stat_fields, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

#[test]
fn a_request_over_a_limit_waits_without_spinning_until_the_limit_is_lifted() {
    let host = Host::with_disk(&noise(1, MIB));
    let limits =
        json!({ "requests_per_second": 1000, "bytes_per_second": 1024, "max_overlay_bytes": null });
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
