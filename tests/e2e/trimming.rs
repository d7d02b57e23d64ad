//! `--trim` leaves out what ext4 has freed, and nothing else.

use std::fs;
use std::process::Command;

use serde_json::Value;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, number, text};
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::containers::debugfs;
use crate::exit::*;
use crate::memory;

const DISK_BYTES: usize = 48 * MIB;
const DELETED_BYTES: usize = 12 * MIB;

/// A filesystem that has the file `kept`, and the blocks of a deleted one. `requests` are for debugfs.
fn filesystem(host: &Host, options: &str, requests: &[&str]) -> Vec<u8> {
    fs::write(host.path("kept"), noise(1, MIB + 1500)).unwrap();
    fs::write(host.path("deleted"), noise(2, DELETED_BYTES)).unwrap();
    host.shell(&format!("rm -f fs.img; mke2fs -q -F {options} fs.img 40M"));
    for request in ["write deleted deleted", "write kept kept", "rm deleted"]
        .iter()
        .chain(requests)
    {
        host.shell(&format!("debugfs -w -R '{request}' fs.img"));
    }
    fs::read(host.path("fs.img")).unwrap()
}

/// Writes an image to a disk as its guest would.
fn write(host: &Host, disk: &str, image: &[u8]) {
    let server = host.serve(disk);
    let mut client = server.connect();
    for (index, part) in image.chunks(MIB).enumerate() {
        client.write(index * MIB, part);
    }
    drop(client);
    server.stop();
}

fn with_image(image: impl FnOnce(&Host) -> Vec<u8>) -> (Host, Vec<u8>) {
    let host = Host::with_outside_store();
    let mut image = image(&host);
    image.resize(DISK_BYTES, 0);
    host.ok(&format!("create disk --size {DISK_BYTES}"));
    write(&host, "disk", &image);
    (host, image)
}

#[track_caller]
fn assert_trimmed(result: &Value) {
    assert_eq!(result["trim"]["skipped"], Value::Null);
    assert!(
        number(&result["trim"]["trimmed_bytes"]) > DELETED_BYTES - MIB / 8,
        "{result}"
    );
}

/// Checks the filesystem that lies in these bytes, and its one file.
#[track_caller]
fn assert_sound(host: &Host, bytes: &[u8]) {
    let image = host.path("check.img");
    fs::write(&image, bytes).unwrap();
    tool(Command::new("e2fsck").arg("-fn").arg(&image));
    debugfs(
        &image,
        &format!("dump kept {}", host.path("dumped").display()),
    );
    assert_same(
        &fs::read(host.path("dumped")).unwrap(),
        &noise(1, MIB + 1500),
    );
}

#[test]
fn freed_blocks_are_left_out_whatever_the_layout_of_the_filesystem() {
    for options in [
        "-t ext4 -b 4096",
        "-t ext4 -b 1024",
        "-t ext4 -b 1024 -g 1024 -O meta_bg,^resize_inode",
        "-t ext4 -b 2048 -g 2048 -O ^64bit,^flex_bg,^has_journal",
        "-t ext2",
    ] {
        let (host, _) = with_image(|host| filesystem(host, options, &[]));
        let taken = host.ok("snapshot disk trimmed --trim --push");
        assert_trimmed(&taken);
        assert!(
            number(&taken["push"]["uploaded_bytes"]) < 2 * MIB,
            "{options}"
        );
        assert!(number(&host.ok("du")["total_bytes"]) < 3 * MIB, "{options}");

        let trimmed = host.neighbour().export("trimmed");
        assert_sound(&host, &trimmed);
        assert!(host.serve("disk").connect().holds(&trimmed));
    }
}

#[test]
fn nothing_outside_the_filesystem_is_touched() {
    for label in ["dos", "gpt"] {
        // It starts in the middle of a block, and ends before its partition does.
        let start = 2049 * 512;
        let (host, image) = with_image(|host| {
            let mut image = noise(3, DISK_BYTES);
            image[..2 * BLOCK].fill(0);
            fs::write(host.path("disk.img"), &image).unwrap();
            host.shell(&format!(
                    "printf 'label: {label}\\n2049,84000\\n87000,4000\\n' | sfdisk -q --wipe always disk.img"
                ),
            );
            let mut image = fs::read(host.path("disk.img")).unwrap();
            image[start..][..40 * MIB].copy_from_slice(&filesystem(host, "-t ext4 -b 4096", &[]));
            image
        });
        assert_trimmed(&host.ok("snapshot disk trimmed --trim"));

        let trimmed = host.export("trimmed");
        let end = start + 40 * MIB;
        assert!(trimmed[..start] == image[..start] && trimmed[end..] == image[end..]);
        assert_sound(&host, &trimmed[start..end]);
    }
}

#[test]
fn a_filesystem_that_is_not_safe_to_trim_is_kept_as_it_is_and_the_result_says_why() {
    let ext4 = "-t ext4 -b 4096";
    let cases: [(&str, &[&str], &str); 8] = [
        (ext4, &["feature needs_recovery"], "mounted"),
        ("-t ext2", &["ssv state 0"], "mounted"),
        (ext4, &["ssv state 3"], "errors"),
        (ext4, &["freeb 5000 20", "setb 9000 30"], "disagree"),
        (ext4, &["ssv blocks_count 99999"], "do not fit"),
        (ext4, &["ssv blocks_per_group 8"], "do not fit"),
        ("-t ext4 -O bigalloc", &[], "bigalloc"),
        (ext4, &["zap_block -o 1080 -l 2 0"], "no ext4"),
    ];
    for (options, requests, reason) in cases {
        let (host, image) = with_image(|host| filesystem(host, options, requests));
        let trim = host.ok("snapshot disk untrimmed --trim")["trim"].take();
        assert!(
            trim["skipped"].to_string().contains(reason),
            "{requests:?}: {trim}"
        );
        assert_eq!(trim["trimmed_bytes"], 0);
        assert_same(&host.export("untrimmed"), &image);
    }
}

#[test]
fn a_superblock_that_is_left_under_a_partition_table_is_not_believed() {
    let (host, image) = with_image(|host| {
        filesystem(host, "-t ext4 -b 4096", &[]);
        host.shell("echo 2048, | sfdisk -q --force --wipe never fs.img 2>&1");
        fs::read(host.path("fs.img")).unwrap()
    });
    assert!(
        text(&host.ok("snapshot disk untrimmed --trim")["trim"]["skipped"]).contains("overlap")
    );
    assert_same(&host.export("untrimmed"), &image);
}

#[test]
fn a_superblock_that_is_left_under_other_partitions_is_not_believed() {
    let start = 2048 * 512;
    let with_logical = "printf '2048,,5\\n4096,,83\\n' | sfdisk -q --wipe never --wipe-partitions never disk.img 2>&1";
    // Linux cuts such a partition short, and uses it.
    let past_the_end =
        "truncate -s 1G disk.img; echo 2048, | sfdisk -q --force --wipe never disk.img 2>&1";
    for (offset, script) in [(start, with_logical), (0, past_the_end)] {
        let (host, image) = with_image(|host| {
            let mut image = vec![0; DISK_BYTES];
            image[offset..][..40 * MIB].copy_from_slice(&filesystem(host, "-t ext4 -b 4096", &[]));
            fs::write(host.path("disk.img"), image).unwrap();
            host.shell(&format!("{script}; truncate -s {DISK_BYTES} disk.img"));
            fs::read(host.path("disk.img")).unwrap()
        });
        assert_eq!(
            host.ok("snapshot disk untrimmed --trim")["trim"]["trimmed_bytes"],
            0
        );
        assert_same(&host.export("untrimmed"), &image);
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_writeback_mount_is_not_trimmed_since_its_writes_come_in_any_order() {
    let (host, _) = with_image(|host| filesystem(host, "-t ext4 -b 4096", &[]));
    let mount = host.mount("disk disk.file --cache writeback");
    assert!(
        text(&host.ok("snapshot disk mounted --trim")["trim"]["skipped"]).contains("writeback")
    );
    mount.stop();
    assert_trimmed(&host.ok("snapshot disk stopped --trim"));
}

#[test]
fn the_volume_of_a_suspended_vm_is_not_trimmed_since_it_would_count_as_changed() {
    let (host, _) = with_image(|host| filesystem(host, "-t ext4 -b 4096", &[]));
    host.ok("create machine --size 1M");
    memory::attach(&host, "machine vm --with disk=volume", &noise(1, MIB));
    assert!(text(&host.ok("push disk --trim")["trim"]["skipped"]).contains("\"machine\""));
    host.ok("rm machine");
    assert_trimmed(&host.ok("push disk --trim"));
}

#[test]
fn an_earlier_snapshot_keeps_its_bytes_and_a_served_disk_goes_on() {
    let (host, image) = with_image(|host| filesystem(host, "-t ext4 -b 4096", &[]));
    host.ok("snapshot disk before");
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(DISK_BYTES - BLOCK, &[1; BLOCK]);

    let pushed = host.ok("push disk --trim");
    assert_trimmed(&pushed);
    assert!(number(&pushed["uploaded_bytes"]) < 2 * MIB);
    let mut trimmed = host.neighbour().export("disk");
    client.write(DISK_BYTES - BLOCK, &[2; BLOCK]);
    trimmed[DISK_BYTES - BLOCK..].fill(2);
    assert!(client.holds(&trimmed));
    assert_same(&host.export("before"), &image);
    host.fails("push before --trim", USAGE, "only for a disk");
}

#[test]
fn what_the_store_has_already_is_hidden_and_only_the_bitmaps_are_fetched() {
    let (source, _) = with_image(|host| filesystem(host, "-t ext4 -b 4096", &[]));
    source.ok("push disk --as untrimmed");
    let host = source.neighbour();
    host.ok("create fork --from untrimmed");
    let pushed = host.ok("push fork --trim");
    assert_trimmed(&pushed);
    assert!(number(&pushed["uploaded_bytes"]) < BLOCK);
    assert!(number(&host.ok("cache ls")["downloaded_bytes"]) < MIB);
    assert!(number(&source.neighbour().ok("pull fork")["downloaded_bytes"]) < 2 * MIB);
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_persistent_disk_is_trimmed_once_its_guest_has_ended_but_not_while_that_runs() {
    let host = Host::with_outside_store();
    Tree::new(&host).install(&host);
    host.ok("push base");
    host.fails("create plain --from base --trim", USAGE, "--persist");
    host.ok("create box --from base --persist --trim");
    assert_eq!(host.ok("inspect box")["persistence"]["trim"], true);

    let script = "head -c 12m /dev/urandom >/large; echo kept >/kept; sync; rm /large; sync; echo ready; read line || true";
    let (mut run, mut lines) = guest::start(&host, "box", script);
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    assert!(
        text(&host.ok("snapshot box running --no-sync --trim")["trim"]["skipped"])
            .contains("mounted")
    );
    drop(run.0.stdin.take());
    assert!(run.wait().success());

    assert!(number(&host.ok("du box --remote")["exclusive_bytes"]) < MIB);
    let other = host.neighbour();
    let image = guest::check_filesystem(&other, "box", false);
    assert_eq!(debugfs(&image, "cat /kept"), "kept\n");
}
