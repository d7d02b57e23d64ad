//! No request waits for another's long write, for a write that the kernel holds up, or for a hole.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::Signal;
use snapblk_tests::client::{Client, OK};
use snapblk_tests::host::{Host, KEEP_OVERLAYS, Server};
use snapblk_tests::process::{signal, wait_until};
use snapblk_tests::stamps::{SPAN_BYTES, Stamper, assert_has_all_up_to};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::*;

/// Serves `disk` with each such call on its overlay's data delayed, and logged to the file `trace`.
fn serve_delayed(host: &Host, call: &str, delay: &str) -> Server {
    let data = host.layers("disk")[1].join("data");
    let calls = format!("{call},linkat");
    let inject = format!("inject={call}:delay_enter={delay}");
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-e",
        &calls,
        "-P",
        data.to_str().unwrap(),
        "-e",
        &inject,
    ];
    host.serve_wrapped(&[&strace[..], &KEEP_OVERLAYS].concat(), "disk")
}

fn wait_for_calls(host: &Host, call: &str, count: usize) {
    wait_until("the call to start", || {
        let trace = fs::read_to_string(host.path("trace")).unwrap();
        trace.matches(&format!("{call}(")).count() >= count
    });
}

fn overlay_bytes(host: &Host) -> usize {
    let data = host.layers("disk").pop().unwrap().join("data");
    usize::try_from(data.metadata().unwrap().blocks() * 512).unwrap()
}

/// Overwrites every other block of the first MiB with zeroes.
fn zero_scattered(client: &mut Client) {
    for offset in (0..MIB).step_by(2 * BLOCK) {
        client.write(offset, &[0; BLOCK]);
    }
}

#[test]
fn a_read_overtakes_a_long_first_write() {
    let host = Host::with_disk(&noise(1, 2 * MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(MIB, &[1; BLOCK]);

    client.offer_write(1, 0, &noise(2, MIB));
    client.offer(2, VIRTIO_BLK_T_IN, MIB, BLOCK);
    client.publish();
    assert_eq!([client.reap(), client.reap()], [2, 1]);
    assert_same(&client.read(0, MIB), &noise(2, MIB));
}

#[test]
fn once_the_kernel_holds_writes_up_only_requests_for_their_blocks_wait() {
    let base = noise(1, MIB);
    let host = Host::with_disk(&base);
    let server = serve_delayed(&host, "pwritev2", "1s");
    let mut client = server.connect();
    client.read(0, MIB);
    client.write(0, &[1; BLOCK]);

    client.offer_write(1, BLOCK, &[2; BLOCK]);
    client.offer(2, VIRTIO_BLK_T_IN, BLOCK, BLOCK);
    client.publish();
    wait_for_calls(&host, "pwritev2", 2);
    // This would fail if either of those were answered first.
    assert_same(&client.read(2 * BLOCK, BLOCK), &base[2 * BLOCK..3 * BLOCK]);

    // The snapshot swaps while the write is under way, and must not change afterwards.
    host.ok("snapshot disk meanwhile");
    let taken = host.export("meanwhile");
    for _ in 0..2 {
        let slot = client.reap();
        assert_eq!(client.status(slot), OK);
    }
    assert_eq!(client.read(BLOCK, BLOCK), [2; BLOCK]);
    assert_same(&host.export("meanwhile"), &taken);
    host.ok("verify meanwhile");
}

#[test]
fn killing_a_worker_whose_writes_are_held_up_loses_no_completed_write() {
    let (host, stamper) = (Host::with_disk(&vec![0; SPAN_BYTES]), Stamper::default());
    let server = serve_delayed(&host, "pwritev2", "3ms");
    let mut client = server.connect();
    stamper.beside(&mut client, usize::MAX, || {
        for _ in 0..crate::kills::rounds(10) {
            let before = stamper.completed.load(SeqCst);
            // Fewer writes than these are enough for the write thread to take over.
            wait_until("enough writes", || {
                stamper.completed.load(SeqCst) > before + 20
            });
            signal(host.worker("disk"), Signal::KILL);
        }
    });
    assert_has_all_up_to(&client.read_all(), stamper.completed.load(SeqCst));
}

#[test]
fn no_request_waits_for_holes_unless_it_is_for_their_blocks() {
    let host = Host::with_disk(&noise(1, 2 * MIB));
    let server = serve_delayed(&host, "fallocate", "2s");
    let mut client = server.connect();
    client.write(0, &[1; 2 * BLOCK]);
    client.write(0, &[0; BLOCK]);
    client.flush();
    wait_for_calls(&host, "fallocate", 1);

    client.offer_write(1, 0, &[2; BLOCK]);
    // This would fail if the write were answered first.
    assert_eq!(client.read(BLOCK, BLOCK), [1; BLOCK]);
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    assert_eq!(client.read(0, BLOCK), [2; BLOCK]);
}

#[test]
fn zeroed_blocks_are_freed_after_a_flush_a_snapshot_a_stop_or_a_kill() {
    for end in ["flush", "snapshot", "stop", "kill"] {
        let host = Host::with_disk(&noise(1, MIB));
        let mut server = host.serve("disk");
        let mut client = server.connect();
        client.write(0, &noise(2, MIB));
        client.flush();
        zero_scattered(&mut client);
        match end {
            "flush" => client.flush(),
            "snapshot" => {
                host.ok("snapshot disk taken");
                let data = host.layers("taken")[1].join("data");
                wait_until(end, || {
                    data.metadata().unwrap().blocks() * 512 < MIB as u64 * 3 / 4
                });
            }
            "stop" => {
                drop(client);
                server.stop();
            }
            _ => {
                drop(server);
                server = host.serve("disk");
                client = server.connect();
                client.flush();
            }
        }
        wait_until(end, || overlay_bytes(&host) < MIB * 3 / 4);
    }
}

#[test]
fn a_disk_at_its_cap_takes_writes_again_once_blocks_have_been_zeroed() {
    let host = Host::with_disk(&noise(1, 2 * MIB));
    host.ok("limit disk --max-overlay-bytes 1M");
    let server = host.serve("disk --io-deadline 30s");
    let mut client = server.connect();
    client.write(0, &noise(2, MIB));
    zero_scattered(&mut client);
    client.write(MIB, &noise(3, MIB / 4));
    assert_same(&client.read(MIB, MIB / 4), &noise(3, MIB / 4));
}
