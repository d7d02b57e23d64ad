//! Promise 3: a power cut loses no flushed write, and no snapshot whose command returned.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use snapblk_tests::client::{Client, IO_ERROR, Manner};
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::Host;
use snapblk_tests::process::{is_alive, wait_until};
use snapblk_tests::stamps::{SPAN_BYTES, Stamper, assert_has_all_up_to, instant_of};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::kills::rounds;

fn cut_under_load(kind: &str) {
    let filesystem = Filesystem::new(kind, 400);
    let host = filesystem.host();
    host.import("base", &vec![0; SPAN_BYTES]);
    for round in 0..rounds(4) {
        host.ok("create disk --from base");
        let (server, stamper, mut taken) = (host.serve("disk"), Stamper::default(), Vec::new());
        let cut_at = 30 + fastrand::Rng::with_seed(round as u64).usize(..900);
        // Shutting a filesystem down takes a while, and a sync that returns meanwhile proves nothing.
        // So only what had returned before it began counts.
        let flushed = std::sync::OnceLock::new();
        stamper.beside(&mut server.connect(), 23, || {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    wait_until("enough writes", || stamper.completed.load(SeqCst) > cut_at);
                    flushed.set(stamper.flushed.load(SeqCst)).unwrap();
                    filesystem.cut_power();
                });
                // On odd rounds, the cut also lands in the middle of a snapshot.
                for n in (0..).take_while(|_| round % 2 == 1) {
                    let before = stamper.completed.load(SeqCst);
                    // The cut can kill it, by SIGBUS in the catalog's mapped index.
                    let status = host
                        .command(&format!("snapshot disk s{n}"))
                        .output()
                        .unwrap()
                        .status;
                    if !status.success() || flushed.get().is_some() {
                        break;
                    }
                    taken.push((format!("s{n}"), before));
                }
            });
        });
        drop(server);
        filesystem.restore_power();
        assert_has_all_up_to(&host.serve("disk").connect().read_all(), *flushed.wait());
        taken.iter().for_each(|(name, before)| {
            assert!(instant_of(&host.export(name)) >= *before, "{name}")
        });
        host.ok(&format!("rm disk {}", host.names("s").join(" ")));
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn flushed_writes_and_snapshots_survive_on_ext4() {
    cut_under_load("ext4");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn flushed_writes_and_snapshots_survive_on_xfs() {
    cut_under_load("xfs");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_live_map_that_outran_its_data_is_not_trusted_and_a_failed_flush_stays_failed() {
    let (filesystem, base) = (Filesystem::new("ext4", 64), noise(1, MIB));
    let host = filesystem.host();
    host.add_disk(&base);
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    // The kernel may write any dirty page back at any time.
    File::open(host.layers("disk")[1].join("live"))
        .unwrap()
        .sync_all()
        .unwrap();
    filesystem.cut_power();
    assert_eq!([client.try_flush(), client.try_flush()], [IO_ERROR; 2]);
    assert_eq!(
        client.request(VIRTIO_BLK_T_IN, 0, BLOCK),
        IO_ERROR,
        "the block may be gone"
    );
    drop(server);
    filesystem.restore_power();
    assert_same(&host.serve("disk").connect().read_all(), &base);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_guest_that_cannot_flush_is_synced_after_a_few_seconds_and_when_it_leaves() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    for (block, leaves) in [(0, false), (1, true)] {
        let mut server = host.serve("disk --once");
        let mut client = Client::connect_with(
            &server.socket,
            Manner {
                without_flush: true,
                ..Manner::default()
            },
        );
        client.write(block * BLOCK, &[7; BLOCK]);
        if leaves {
            drop(client);
            assert!(server.process.wait().success());
        } else {
            let map = host.layers("disk")[1].join("map");
            wait_until("a flush", || std::fs::read(&map).unwrap()[BLOCK] != 0);
            std::thread::sleep(Duration::from_secs(1));
        }
        filesystem.cut_power();
        drop(server);
        filesystem.restore_power();
        assert_eq!(
            host.serve("disk").connect().read(block * BLOCK, BLOCK),
            [7; BLOCK]
        );
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_pull_that_was_not_synced_is_fetched_again_and_not_read_as_zeroes() {
    let (filesystem, source, image) = (
        Filesystem::new("ext4", 400),
        Host::default(),
        noise(1, 200 * MIB),
    );
    source.import("base", &image);
    source.ok("push base");
    let host = filesystem.host();
    let layer = host
        .root
        .join("layers")
        .join(source.layers("base")[0].file_name().unwrap());
    host.ok(&format!(
        "pull base --store {}",
        source.root.join("store").display()
    ));
    filesystem.cut_power();
    filesystem.restore_power();
    println!(
        "the cut came before the seal: {}",
        !layer.join("extents").exists()
    );
    host.ok("create disk --from base");
    assert!(host.serve("disk").connect().holds(&image));
}

/// Leaves what a kill of keeper and worker leaves in the middle of a mapped write of threes over twos, in block 0.
/// Returns the overlay's folder.
fn kill_in_a_mapped_write(host: &Host) -> PathBuf {
    let server = host.serve("disk");
    let overlay = host.layers("disk").pop().unwrap();
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    client.flush();
    client.write(0, &[2; BLOCK]);
    client.write(0, &[3; BLOCK]);
    let worker = host.worker("disk");
    drop(server);
    wait_until("the worker to die", || !is_alive(worker));
    // No signal can be aimed at a copy, so its end is undone: the slot is in use, and the second sector is torn.
    patch(&overlay.join("live"), 192, &1u32.to_le_bytes());
    patch(&overlay.join("data"), 700, &[2; BLOCK - 700]);
    overlay
}

fn patch(file: &Path, offset: u64, bytes: &[u8]) {
    File::options()
        .write(true)
        .open(file)
        .unwrap()
        .write_all_at(bytes, offset)
        .unwrap();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_mapped_write_that_was_killed_is_finished_after_a_clean_reboot() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    kill_in_a_mapped_write(&host);
    filesystem.restore_power();
    assert_same(&host.serve("disk").connect().read(0, BLOCK), &[3; BLOCK]);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_redo_slot_that_reached_the_device_undoes_no_later_flushed_write() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    let live = kill_in_a_mapped_write(&host).join("live");
    // The kernel may write any dirty page back at any time.
    File::open(live).unwrap().sync_all().unwrap();
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[4; BLOCK]);
    client.flush();
    filesystem.cut_power();
    drop(server);
    filesystem.restore_power();
    assert_same(&host.serve("disk").connect().read(0, BLOCK), &[4; BLOCK]);
}
