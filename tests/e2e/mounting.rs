//! `mount`: a disk or a snapshot as one FUSE file.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use rustix::fs::FallocateFlags;
use rustix::process::Signal;
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, files_in};
use snapblk_tests::process::{tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{BUSY, NOT_FOUND, USAGE};
use crate::lazy::{cold, resident};

pub const CACHE_MODES: [&str; 3] = ["none", "read", "writeback"];

pub fn open(host: &Host) -> File {
    File::options()
        .read(true)
        .write(true)
        .open(host.path("file"))
        .unwrap()
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn any_bytes_can_be_written_and_each_snapshot_has_those_before_it_without_a_sync() {
    for cache in CACHE_MODES {
        write_any_bytes_and_snapshot(cache);
    }
}

fn write_any_bytes_and_snapshot(cache: &str) {
    let (mut model, mut rng) = (noise(1, 4 * MIB + 512), fastrand::Rng::with_seed(1));
    let host = Host::with_disk(&model);
    let mount = host.mount(&format!("disk file --cache {cache}"));
    let file = open(&host);
    assert_eq!(host.status("disk")["cache"], cache);
    // Enough snapshots for a merge.
    for round in 0..36 {
        for _ in 0..20 {
            let offset = rng.usize(..model.len());
            let length =
                rng.usize(1..=(model.len() - offset).min([100, 3 * BLOCK, 2 * MIB][round % 3]));
            let bytes = &mut model[offset..][..length];
            match rng.u8(..3) {
                0 => {
                    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    rustix::fs::fallocate(&file, punch, offset as u64, length as u64).unwrap();
                    bytes.fill(0);
                }
                _ => {
                    bytes.copy_from_slice(&noise(rng.u64(..), length));
                    file.write_all_at(bytes, offset as u64).unwrap();
                }
            }
        }
        host.ok(&format!("snapshot disk s{round}"));
        if round % 12 == 0 {
            assert_same(&host.export(&format!("s{round}")), &model);
        }
    }
    wait_until("a merge", || host.layers("disk").len() <= 32);
    assert_same(&fs::read(host.path("file")).unwrap(), &model);

    if cache != "writeback" {
        assert_eq!(
            file.write_at(&[1; 1024], model.len() as u64 - 512).unwrap(),
            512
        );
        assert_eq!(
            file.write_at(&[1], model.len() as u64).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
    }
    assert_eq!(
        file.set_len(0).unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
    host.ok("resize disk 8M");
    assert_eq!(file.metadata().unwrap().len(), 8 << 20);
    file.write_all_at(&[1], (8 << 20) - 1).unwrap();
    assert_eq!(host.ok("stats disk")["disks"][0]["counters"]["errors"], 0);
    drop(file);
    mount.stop();
    assert!(!host.path("file").exists());
}

#[test]
#[cfg_attr(
    not(all(has_mounts, has_guest)),
    ignore = "mounting takes root, and the tree busybox-static"
)]
fn the_kernels_ext4_runs_on_it_and_a_live_snapshot_is_sound() {
    let (host, data) = (Host::default(), noise(1, 8 * MIB));
    Tree::new(&host).install(&host);
    let mount = host.mount("disk file");
    let shell = |script: &str| {
        tool(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(host.path("")),
        )
    };
    fs::write(host.path("data"), &data).unwrap();
    shell(
        "mkdir top; mount -o loop file top; cp data top/root/kept; cp data top/root/gone; sync -f top",
    );
    let taken = host.attempt("snapshot disk live");
    shell("trap 'umount top' EXIT; rm top/root/gone; sync -f top; fstrim top");
    assert_eq!(taken.0, 0, "{taken:?}");
    mount.stop();
    host.ok("snapshot disk stopped");
    guest::check_filesystem(&host, "live", true);
    guest::check_filesystem(&host, "stopped", false);
    let changes = host.ok("diff live stopped");
    assert!(
        changes["extents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|extent| extent["zero"] == true),
        "{changes}"
    );

    host.ok("push live");
    let other = host.neighbour();
    let _mount = other.mount("--read-only live file");
    tool(
        Command::new("debugfs")
            .args(["-R", "dump /root/gone copy", "file"])
            .current_dir(other.path("")),
    );
    assert_same(&fs::read(other.path("copy")).unwrap(), &data);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_kill_loses_no_write_fails_those_after_it_and_leaves_a_path_that_mounts_again() {
    let host = Host::with_disk(&vec![1; MIB]);
    fs::write(host.path("file"), "covered").unwrap();
    let (mount, file) = (host.mount("disk file"), open(&host));
    file.write_all_at(b"unsynced", 5).unwrap();
    drop(mount);
    assert!(file.write_all_at(b"too late", 5).is_err());

    let mut mount = host.mount("disk file");
    let file = open(&host);
    assert_eq!(fs::read(host.path("file")).unwrap()[5..13], *b"unsynced");
    mount.process.signal(Signal::TERM);
    wait_until("the mount to go", || {
        fs::metadata(host.path("file")).unwrap().len() == 7
    });
    file.write_all_at(b"still open", 5).unwrap();
    mount.process.signal(Signal::TERM);
    assert!(mount.process.wait().success() && file.write_all_at(b"too late", 5).is_err());
    assert_eq!(
        host.serve("disk").connect().read(0, 512)[5..15],
        *b"still open"
    );
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_full_disk_holds_writes_and_not_reads_and_a_power_cut_keeps_what_was_synced() {
    let (filesystem, data) = (Filesystem::new("ext4", 64), noise(2, MIB));
    let host = filesystem.host();
    host.add_disk(&noise(1, 4 * MIB));
    let (mount, file) = (host.mount("disk file"), open(&host));
    filesystem.fill();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| file.write_all_at(&data, 0));
        wait_until("the stall", || host.status("disk")["stalled"].is_string());
        file.read_exact_at(&mut [0; BLOCK], 2 << 20).unwrap();
        assert!(!writer.is_finished());
        filesystem.make_room();
        writer.join().unwrap().unwrap();
    });
    file.sync_data().unwrap();
    filesystem.cut_power();
    drop((mount, file));
    filesystem.restore_power();
    let mount = host.mount("disk file");
    assert_same(&fs::read(host.path("file")).unwrap()[..MIB], &data);
    mount.stop();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_disk_and_a_snapshot_that_are_only_in_the_store_fetch_what_is_read() {
    let (image, mut block) = (noise(1, 16 * MIB), [0; BLOCK]);
    let (source, host) = cold(&image);
    for arguments in ["disk file --prefetch none", "base file --read-only"] {
        let mount = host.mount(arguments);
        let offset = MIB * arguments.len() / 4;
        File::open(host.path("file"))
            .unwrap()
            .read_exact_at(&mut block, offset as u64)
            .unwrap();
        assert_same(&block, &image[offset..][..BLOCK]);
        mount.stop();
    }
    assert!(resident(&host, "base") <= MIB);

    // Its hold keeps what it lacks, although the name goes, here and there.
    host.ok("rm disk");
    let mount = host.mount("base file --read-only --until-unused");
    source.ok("rm base --remote");
    (0..2).for_each(|_| drop(source.ok("gc --remote --grace 0s")));
    assert_eq!(
        File::options()
            .write(true)
            .open(host.path("file"))
            .unwrap_err()
            .kind(),
        ErrorKind::ReadOnlyFilesystem
    );
    assert_same(&fs::read(host.path("file")).unwrap(), &image);
    assert!({ mount }.process.wait().success());
    wait_until("the hold to go", || {
        files_in(source.root.join("store/holds")).is_empty()
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_mount_ends_when_unused_however_often_it_is_asked_for_its_status() {
    let host = Host::with_disk(&noise(1, MIB));
    let mut mount = host.mount("disk file --until-unused");
    drop(open(&host));
    wait_until("the mount to end", || host.status("disk").is_null());
    assert!(mount.process.wait().success());
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn what_cannot_be_mounted_says_why() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("create other --from base");
    host.fails("mount base file", USAGE, "add --read-only");
    host.fails("mount nope file", NOT_FOUND, "no disk or snapshot");
    host.fails(
        "mount base file --read-only --part memory",
        NOT_FOUND,
        "has no suspended VM",
    );
    host.fails("mount disk root", USAGE, "not a regular file");
    host.fails("mount disk no/file", NOT_FOUND, "no/file");
    let mount = host.mount("disk file --owner 12:34");
    assert_eq!(
        fs::metadata(host.path("file"))
            .map(|file| (file.uid(), file.gid()))
            .unwrap(),
        (12, 34)
    );
    host.fails("mount other file", BUSY, "something is mounted there");
    host.fails("mount disk second", BUSY, "already serves it");
    host.fails("revert disk base", BUSY, "it is mounted on");
    host.fails("suspend disk s", USAGE, "--firecracker-api");
    // A jail's copy does not keep it from ending.
    let (bound, _) = (host.mount("other third"), File::create(host.path("jailed")));
    tool(
        Command::new("mount")
            .arg("--bind")
            .args([host.path("third"), host.path("jailed")]),
    );
    bound.stop();
    host.mount("other jailed").stop();
    tool(Command::new("umount").arg(host.path("file")));
    assert!({ mount }.process.wait().success() && !host.path("second").exists());
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_mount_that_ends_leaves_the_one_that_has_taken_its_place() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let mut first = host.mount("disk file");
    let file = open(&host);
    tool(Command::new("umount").arg("-l").arg(host.path("file")));
    let _second = host.mount("base file --read-only");

    first.process.signal(Signal::TERM);
    // A keeper takes its signals before its commands.
    host.status("disk");
    drop(file);
    assert!(first.process.wait().success());
    assert_same(&fs::read(host.path("file")).unwrap(), &image);
}
