//! A seal that fails strands no disk, and none is made of an overlay that is still being written.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, KEEP_OVERLAYS};
use snapblk_tests::process::{Process, descendants, signal, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

const NO_SPACE: (i32, &str) = (7, "no_space");

/// Has every seal of the disk's overlay fail, and returns that overlay's folder.
fn block_seal(host: &Host) -> PathBuf {
    let overlay = host.layers("disk").pop().unwrap();
    fs::create_dir(overlay.join("extents.pending")).unwrap();
    overlay
}

/// A wrapper under which a server keeps the folder whose seal is blocked.
fn keeping_overlays() -> Vec<&'static str> {
    [
        &["strace", "-o", "/dev/null", "-e", "linkat"][..],
        &KEEP_OVERLAYS,
    ]
    .concat()
}

fn allow_seal(overlay: &Path) {
    fs::remove_dir(overlay.join("extents.pending")).unwrap();
}

fn is_sealed(layer: &Path) -> bool {
    layer.join("extents").exists()
}

fn fail_to_snapshot(host: &Host) {
    host.fails("snapshot disk never", (1, "failed"), "cannot seal");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_stop_syncs_every_overlay_although_a_seal_fails() {
    let filesystem = Filesystem::new("ext4", 64);
    let host = filesystem.host();
    host.add_disk(&noise(1, MIB));
    let mut server = host.serve("disk --once");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    let overlay = block_seal(&host);
    fail_to_snapshot(&host);
    client.write(BLOCK, &[2; BLOCK]);
    drop(client);
    let status = server.process.wait();
    filesystem.cut_power();
    filesystem.restore_power();
    if overlay.join("extents.pending").exists() {
        allow_seal(&overlay);
    }
    assert_same(
        &host.serve("disk").connect().read(0, 2 * BLOCK),
        &[[1; BLOCK], [2; BLOCK]].concat(),
    );
    assert!(status.success());
}

#[test]
fn a_disk_whose_seal_fails_is_served_and_sealed_later_with_or_without_a_vmm() {
    let host = Host::with_disk(&noise(1, MIB));
    for (fill, keeps_vmm) in [(1, true), (2, false)] {
        host.write_block("disk", 0, fill);
        let overlay = block_seal(&host);
        fail_to_snapshot(&host);

        let server = host.serve_wrapped(&keeping_overlays(), "disk");
        let mut client = server.connect();
        client.write(512, &[9; 512]);
        client.flush();
        let expected = [&[fill; 512][..], &[9; 512], &[fill; BLOCK - 1024]].concat();
        assert_same(&client.read(0, BLOCK), &expected);
        let client = keeps_vmm.then_some(client);
        wait_until("the VMM to be seen", || {
            host.status("disk")["attached"] == keeps_vmm
        });
        assert!(server.log().contains("cannot seal"));

        allow_seal(&overlay);
        wait_until("the seal", || is_sealed(&overlay));
        assert_same(
            &client.unwrap_or_else(|| server.connect()).read(0, BLOCK),
            &expected,
        );
        host.ok(&format!("snapshot disk s{fill}"));
        assert_same(&host.export(&format!("s{fill}"))[..BLOCK], &expected);
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_disk_whose_seal_fails_is_mounted_and_sealed_later() {
    let host = Host::with_disk(&noise(1, MIB));
    host.write_block("disk", 0, 1);
    let overlay = block_seal(&host);
    fail_to_snapshot(&host);
    host.mount_wrapped(&keeping_overlays(), "disk file").stop();

    let mount = host.mount_wrapped(&keeping_overlays(), "disk file");
    File::options()
        .write(true)
        .open(host.path("file"))
        .unwrap()
        .write_all_at(&[2; 512], 0)
        .unwrap();
    allow_seal(&overlay);
    wait_until("the seal", || is_sealed(&overlay));
    assert_same(
        &fs::read(host.path("file")).unwrap()[..1024],
        &[[2; 512], [1; 512]].concat(),
    );
    mount.stop();
}

#[test]
fn a_seal_that_finds_no_space_gives_back_what_it_took() {
    let host = Host::with_disk(&noise(1, MIB));
    let [live, pending] = ["live", "extents.pending"].map(|name| host.layers("disk")[1].join(name));
    let paths = [
        "-P",
        live.to_str().unwrap(),
        "-P",
        pending.to_str().unwrap(),
    ];
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-e",
        "inject=fdatasync:error=ENOSPC",
    ];
    let server = host.serve_wrapped(&[&strace[..], &paths, &KEEP_OVERLAYS].concat(), "disk");
    server.connect().write(0, &[1; BLOCK]);
    host.fails("snapshot disk never", NO_SPACE, "cannot seal");
    server.stop();
    assert!(!pending.exists());
    assert_eq!(host.serve("disk").connect().read(0, BLOCK), [1; BLOCK]);
}

#[test]
fn a_late_confirmation_seals_no_overlay_that_a_failed_reload_has_left_in_use() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("limit disk --requests-per-second 1000000");
    // A seal reads the overlay's map before it renames, so this leaves time for writes that it would miss.
    let slow_seals = [
        "strace",
        "-o",
        "renames",
        "-e",
        "/^rename",
        "-e",
        "inject=/^rename:delay_enter=500ms",
    ];
    let server = host.serve_wrapped(&slow_seals, "disk");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    let worker = host.worker("disk");

    // The worker does not confirm this snapshot's swap for now, and the command gives up.
    signal(worker, Signal::STOP);
    let strace = ["strace", "-o", "trace", "-e", "sendmsg"];
    let mut first = Process::spawn(&mut host.wrapped(&strace, "snapshot disk first"));
    wait_until("the reload to be asked for", || {
        let trace = fs::read_to_string(host.path("trace")).unwrap_or_default();
        trace
            .lines()
            .any(|line| line.contains("Reload") && line.contains(") = "))
    });
    // The keeper answers in turn, so it has reloaded by now.
    host.status("disk");
    for command in descendants(first.id()) {
        signal(command, Signal::KILL);
    }
    first.wait();

    let set_limits = |json: &str| {
        let update = format!("UPDATE limits SET limits = '{json}'");
        tool(
            Command::new("sqlite3")
                .arg(host.root.join("catalog.db"))
                .arg(update),
        );
    };
    set_limits("damaged");
    assert_ne!(host.attempt("snapshot disk second").0, 0);
    set_limits("{}");
    let layers = host.layers("disk");
    assert_eq!(layers.len(), 4);

    signal(worker, Signal::CONT);
    wait_until("the first overlay to be sealed", || is_sealed(&layers[1]));
    let mut model = client.read_all();
    std::thread::scope(|scope| {
        // The keeper answers once it has made all the seals that it means to.
        let answer = scope.spawn(|| host.status("disk"));
        for (offset, block) in (0..).step_by(BLOCK).zip(model.chunks_mut(BLOCK)) {
            block.fill(2);
            client.write(offset, block);
            if answer.is_finished() {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    drop(client);
    server.stop();
    assert_same(&host.serve("disk").connect().read_all(), &model);
}

#[test]
#[ignore = "it takes 3 GiB of memory, and minutes unless the binaries are optimised"]
fn an_overlay_with_more_extents_than_a_list_holds_is_sealed_and_can_be_flattened_and_pushed() {
    let host = Host::default();
    host.ok("create disk --size 513G");
    let server = host.serve("disk --once");
    server.connect().write(0, &[1; BLOCK]);
    assert!({ server }.process.wait().success());
    // This is the map of a guest that has also zeroed every second block of a full 512 GiB.
    let overlay = host.layers("disk").pop().unwrap();
    let map = File::options()
        .write(true)
        .open(overlay.join("map"))
        .unwrap();
    map.write_all_at(&vec![0b0010_0010; 32 * MIB], BLOCK as u64 + 1)
        .unwrap();
    fs::remove_file(overlay.join("live")).unwrap();

    assert_eq!(
        host.ok("snapshot disk scattered")["changed_bytes"],
        ((1 << 26) + 1) * BLOCK
    );
    assert_eq!(
        host.serve("disk").connect().read(0, 2 * BLOCK),
        [[1; BLOCK], [0; BLOCK]].concat()
    );
    host.fails("push scattered", (1, "failed"), "snapblk flatten");
    host.ok("flatten scattered flat");
    host.ok("push flat");
}

#[test]
fn a_disk_with_a_failed_sync_below_its_top_is_not_served() {
    let host = Host::with_disk(&noise(1, MIB));
    host.write_block("disk", 0, 1);
    let live = File::options()
        .write(true)
        .open(host.layers("disk")[1].join("live"))
        .unwrap();
    // The errno of a failed sync.
    live.write_all_at(&5u32.to_le_bytes(), 128).unwrap();
    host.fails("snapshot disk never", (1, "failed"), "a sync failed");
    let output = host
        .wrapped(&["timeout", "10"], "serve disk")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
}
