//! Flushes, with `strace` to slow down, fail and count the server's system calls.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::client::{Client, IO_ERROR, Manner, OK};
use snapblk_tests::host::{Host, KEEP_OVERLAYS, Server};
use snapblk_tests::process::{signal, stat_fields, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::*;

/// Serves `disk` with a fault in the syncs of its overlay's data, which are logged to the file `trace`.
pub fn serve_with(host: &Host, fault: &str) -> Server {
    let (data, inject) = (
        host.layers("disk")[1].join("data"),
        format!("inject=fdatasync:{fault}"),
    );
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-e",
        "fdatasync,linkat",
        "-P",
        data.to_str().unwrap(),
        "-e",
        &inject,
    ];
    host.serve_wrapped(&[&strace[..], &KEEP_OVERLAYS].concat(), "disk")
}

fn count(host: &Host, call: &str) -> usize {
    fs::read_to_string(host.path("trace"))
        .unwrap()
        .matches(call)
        .count()
}

#[test]
fn a_slow_flush_holds_up_no_other_request_and_waiting_flushes_share_a_sync() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = serve_with(&host, "delay_enter=2s");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    client.offer(1, VIRTIO_BLK_T_FLUSH, 0, 0);
    client.publish();
    wait_until("the sync to start", || count(&host, "fdatasync(") == 1);
    // Each of these would fail if the flush were answered first.
    for slot in 2..12 {
        client.write(usize::from(slot) * BLOCK, &[2; BLOCK]);
        client.offer(slot, VIRTIO_BLK_T_FLUSH, 0, 0);
        client.read(0, MIB);
    }
    assert!((1..12).all(|slot| (client.reap(), client.status(slot)) == (slot, OK)));
    assert_eq!(count(&host, "fdatasync("), 2);
}

#[test]
fn a_failed_sync_is_never_reported_as_success_by_a_later_worker_or_server() {
    let base = noise(1, MIB);
    let host = Host::with_disk(&base);
    let server = serve_with(&host, "error=EIO:when=1");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    assert_eq!([client.try_flush(), client.try_flush()], [IO_ERROR; 2]);
    signal(host.worker("disk"), Signal::KILL);
    assert_eq!(client.try_flush(), IO_ERROR);
    signal(server.keeper, Signal::KILL);
    drop(server);

    assert_eq!(host.serve("disk").connect().try_flush(), IO_ERROR);
    host.fails("snapshot disk later", (1, "failed"), "a sync failed");
    host.ok("revert disk base");
    host.serve("disk").connect().flush();
}

#[test]
fn warm_reads_and_overwrites_make_no_system_call_on_the_disk() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve_wrapped(
        &[
            "strace",
            "-fo",
            "trace",
            "-e",
            "preadv2,pwritev2,pwrite64,io_uring_enter",
        ],
        // `strace` can make a write so slow that the kernel seems to hold it up.
        "disk --without write-thread",
    );
    let mut client = server.connect();
    let mut pass = || {
        for offset in (0..MIB / 2).step_by(BLOCK) {
            client.write(offset, &[1; BLOCK]);
            client.read(MIB / 2 + offset, BLOCK);
        }
        count(&host, "(")
    };
    let calls = pass();
    assert!(calls > 256);
    assert_eq!(pass(), calls);
}

/// The CPU ticks of a process, and how often each of its threads has left the CPU.
fn activity(pid: u32) -> Vec<String> {
    let mut counts = stat_fields(pid).unwrap()[11..13].to_vec();
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
        counts.extend(
            status
                .lines()
                .filter(|line| line.contains("ctxt_switches"))
                .map(String::from),
        );
    }
    counts
}

/// Lets the flush that nobody asked for fall due, and then waits for a second in which the process never runs.
fn assert_falls_idle(pid: u32) {
    std::thread::sleep(Duration::from_secs(3));
    wait_until("the process to fall idle", || {
        let before = activity(pid);
        std::thread::sleep(Duration::from_secs(1));
        activity(pid) == before
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn an_idle_mount_uses_no_cpu_after_its_first_fsync() {
    let host = Host::with_disk(&noise(1, MIB));
    let mount = host.mount("disk file");
    let file = File::options().write(true).open(host.path("file")).unwrap();
    for block in 0..100 {
        file.write_all_at(&[1; BLOCK], block * BLOCK as u64)
            .unwrap();
    }
    file.sync_data().unwrap();
    assert_falls_idle(mount.keeper);
}

#[test]
fn an_idle_worker_uses_no_cpu_after_its_guest_has_learnt_to_flush() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    // Firmware that cannot flush writes to the disk, and then the kernel's driver takes over.
    let mut client = Client::connect_with(
        &server.socket,
        Manner {
            without_flush: true,
            ..Manner::default()
        },
    );
    client.write(0, &[1; BLOCK]);
    client.read(0, BLOCK);
    client.frontend.set_features(client.offered).unwrap();
    assert_falls_idle(host.worker("disk"));
    assert_falls_idle(server.keeper);
}
