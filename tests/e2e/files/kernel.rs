//! What snapblk reads from a snapshot is what the kernel shows after it has replayed the journal.

use std::fs;

use rustix::fs::XattrFlags;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, number, text};

use super::trees::{self, Files, Mounted, assert_same_files, random_work};
use super::{cat, changes};
use crate::containers::debugfs;
use crate::exit::*;

/// Compares a snapshot's tar, its top folder and its changes with the kernel's view, and returns that.
#[track_caller]
fn check(host: &Host, snapshot: &str, offset: usize, earlier: &[(String, Files)]) -> Files {
    let expected = trees::in_kernel(host, snapshot, offset);
    host.ok(&format!("export {snapshot} all.tar"));
    host.shell("rm -rf all; mkdir all; tar -C all --numeric-owner --xattrs --xattrs-include='*' -xpf all.tar");
    assert_same_files(&trees::read(&host.path("all")), &expected);

    let listing = host.ok(&format!("files ls {snapshot}"));
    let listed = listing["entries"].as_array().unwrap().iter();
    let listed = listed.map(|entry| (text(&entry["path"]), number(&entry["mode"])));
    let top = expected.iter().filter(|(path, _)| path.iter().count() == 2);
    let top = top.map(|(path, facts)| (path.to_str().unwrap(), facts.mode as usize & 0o7777));
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(top));

    for (other, files) in earlier {
        assert_eq!(
            changes(host, other, snapshot),
            trees::differences(files, &expected)
        );
        assert_eq!(
            changes(host, snapshot, other),
            trees::differences(&expected, files)
        );
    }
    expected
}

/// Makes a filesystem, and has this host's kernel work on it between snapshots.
fn check_under_work(seed: u64, options: &str, label: Option<&str>) {
    let host = Host::default();
    host.shell("truncate -s 48M fs.img");
    let mut offset = 0;
    if let Some(label) = label {
        // It starts in the middle of a block, and comes after a smaller partition.
        offset = 4097 * 512;
        host.shell(&format!(
            "printf 'label: {label}\\n2048,2000\\n4097,84000\\n' | sfdisk -q fs.img"
        ));
        host.shell("mke2fs -q -F -E offset=1048576 fs.img 1000k");
    }
    host.shell(&format!(
        "mke2fs -q -F {options} -E offset={offset} fs.img 40M"
    ));
    host.ok("import fs.img base --format raw");
    host.ok("create disk --from base");
    let _server = host.mount("disk disk.img");
    let mounted = Mounted::new(&host, "disk.img", offset);

    let mut earlier = Vec::new();
    for round in 0..3 {
        let file = mounted.0.join("attributes");
        fs::File::options()
            .append(true)
            .create(true)
            .open(&file)
            .unwrap();
        for (name, length) in [("user.short", 9), ("trusted.long", 600)] {
            rustix::fs::setxattr(&file, name, &vec![round; length], XattrFlags::empty()).unwrap();
        }
        host.shell(&format!(
            "cd disk.img.top; {}",
            random_work(seed * 10 + u64::from(round), 60)
        ));
        if options.contains("ext2") {
            host.shell("sync -f disk.img.top");
        }

        let name = format!("round-{round}");
        host.ok(&format!("snapshot disk {name}"));
        let files = check(&host, &name, offset, &earlier);
        earlier.push((name, files));
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_live_filesystem_reads_as_in_the_kernel_whatever_its_layout() {
    for (seed, options) in (1..).zip([
        "-t ext4 -b 4096",
        "-t ext4 -b 1024 -g 2048 -N 3000 -O meta_bg,^resize_inode,^flex_bg,^64bit,^metadata_csum",
        "-t ext4 -b 2048 -O inline_data,orphan_file",
        "-t ext3 -b 1024 -I 128",
        "-t ext2",
    ]) {
        check_under_work(seed, options, None);
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_live_filesystem_in_the_largest_partition_reads_as_in_the_kernel() {
    check_under_work(6, "-t ext4 -b 4096", Some("gpt"));
    check_under_work(7, "-t ext4 -b 1024", Some("dos"));
}

#[test]
#[cfg_attr(
    not(all(has_mounts, has_guest)),
    ignore = "it takes root, QEMU and busybox-static"
)]
fn an_imported_image_reads_as_in_the_kernel_after_its_guest_has_lost_power() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    let mut earlier = vec![("base".to_owned(), check(&host, "base", 0, &[]))];
    for seed in [8, 9] {
        let script = format!("cd /; {} poweroff -nf", random_work(seed, 60));
        guest::attempt(&host, "disk", &script);
        let name = format!("after-{seed}");
        host.ok(&format!("snapshot disk {name}"));

        // The last file is only in the journal.
        let last = format!("/last-{seed}");
        host.ok(&format!("export {name} raw.img"));
        assert_eq!(debugfs(&host.path("raw.img"), &format!("cat {last}")), "");
        assert_eq!(cat(&host, &name, &last), format!("{seed}\n").as_bytes());

        let files = check(&host, &name, 0, &earlier);
        earlier.push((name, files));
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn a_journal_that_ends_with_a_fast_commit_is_refused_and_not_misread() {
    let host = Host::default();
    host.shell("mke2fs -q -t ext4 -b 4096 -O fast_commit fs.img 64M");
    let _mounted = Mounted::new(&host, "fs.img", 0);
    host.shell(
        "for n in 1 2 3; do echo $n | dd of=fs.img.top/$n conv=fsync; done; cp fs.img fast.img",
    );
    host.ok("import fast.img fast");
    host.fails("files ls fast", UNSUPPORTED, "fast commit");

    host.shell("fsfreeze -f fs.img.top; cp fs.img frozen.img; fsfreeze -u fs.img.top");
    host.ok("import frozen.img frozen");
    assert_eq!(cat(&host, "frozen", "3"), b"3\n");
}
