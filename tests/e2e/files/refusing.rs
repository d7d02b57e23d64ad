//! Filesystems that are damaged, or are not ext4, get an error that says so.

use std::fs;

use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, noise};

use super::edit_image;
use crate::containers::debugfs;
use crate::exit::*;

/// A host with the snapshot `sound`, whose image is also the file `sound.img`.
fn with_sound_filesystem() -> Host {
    let host = Host::default();
    host.shell(
        "mkdir -p tree/a/b; echo 1 > tree/a/first-name; echo 2 > tree/a/other-name; ln -s a tree/link; \
         mke2fs -q -t ext4 -b 4096 -O ^metadata_csum -d tree sound.img 16M",
    );
    host.ok("import sound.img sound");
    host
}

#[track_caller]
fn assert_refused(host: &Host, status: (i32, &str), cause: &str) {
    host.ok("import fs.img bad");
    host.fails("export bad bad.tar", status, cause);
    assert!(!host.path("bad.tar").exists());
    host.ok("rm bad");
}

#[test]
fn loops_and_impossible_numbers_are_errors() {
    let host = with_sound_filesystem();
    for (requests, cause) in [
        ("ln a a/b/again", "lies inside itself"),
        ("ln / a/top", "reserved inode"),
        (
            "sif a/first-name size 0x7fffffffffffffff",
            "impossible size",
        ),
        ("sif a/first-name block[5] 0xfffffff", "outside it"),
        ("sif a/first-name block[1] 0x90004", "extent tree"),
        ("copy_inode a/first-name a/other-name", "used twice"),
        ("sif a/first-name links_count 0", "not in use"),
        ("sif link size 100000", "symbolic link"),
        ("zap_block -f a -o 4 -l 2 0", "malformed entry"),
        ("ssv inodes_per_group 0", "inodes is impossible"),
        (
            "ssv inode_size 4096; ssv inodes_per_group 32768",
            "inodes is impossible",
        ),
    ] {
        host.shell("cp sound.img fs.img");
        edit_image(&host, requests);
        assert_refused(&host, CORRUPT, cause);
    }
}

#[test]
fn damage_behind_a_link_is_not_taken_for_a_link_to_nothing() {
    let host = with_sound_filesystem();
    host.shell("cp sound.img fs.img");
    edit_image(&host, "sif a links_count 0");
    host.ok("import fs.img bad");
    host.fails("files ls bad /link", CORRUPT, "not in use");
}

#[test]
fn a_damaged_transaction_that_was_committed_is_not_taken_for_the_journals_end() {
    let host = Host::default();
    host.shell("mke2fs -q -t ext4 -b 4096 fs.img 16M; head -c 4096 /dev/zero > block");
    edit_image(&host, "jo -c -v 3; jw -b 4000 block; jc");
    let sound = fs::read(host.path("fs.img")).unwrap();
    // These are the superblock's number of the first transaction, and the padding of that one's descriptor.
    for (position, offset) in [(0, 27), (1, 1000)] {
        let block = debugfs(&host.path("fs.img"), &format!("bmap <8> {position}"));
        let block: usize = block.trim().parse().unwrap();
        let mut image = sound.clone();
        image[block * BLOCK + offset] ^= 1;
        fs::write(host.path("fs.img"), image).unwrap();
        assert_refused(&host, CORRUPT, "fails its checksum");
    }
}

#[test]
fn a_name_that_would_lead_elsewhere_is_an_error() {
    let host = with_sound_filesystem();
    let sound = fs::read(host.path("sound.img")).unwrap();
    let at = sound
        .windows(10)
        .position(|bytes| bytes == b"other-name")
        .unwrap();
    for (name, cause) in [(b"../../evil", "slash"), (b"first-name", "same name twice")] {
        let mut image = sound.clone();
        image[at..][..10].copy_from_slice(name);
        fs::write(host.path("fs.img"), image).unwrap();
        assert_refused(&host, CORRUPT, cause);
    }
}

#[test]
fn a_huge_sparse_file_is_not_written_out_as_zeroes() {
    let host = with_sound_filesystem();
    host.shell("cp sound.img fs.img");
    edit_image(&host, "sif a/first-name size 0x10000000000");
    host.ok("import fs.img huge");
    let read = host
        .command("files cat huge a/first-name")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&read.stderr).contains("more than its filesystem"));

    host.ok("export huge huge.tar");
    assert!(fs::metadata(host.path("huge.tar")).unwrap().len() < MIB as u64);
    assert!(
        host.shell("tar -tvf huge.tar a/first-name")
            .contains(" 1099511627776 ")
    );
}

#[test]
fn another_filesystem_is_refused_by_name() {
    let host = Host::default();
    host.shell("truncate -s 300M fs.img; mkfs.xfs -q fs.img");
    assert_refused(&host, UNSUPPORTED, "holds XFS");
    host.shell("rm fs.img; mke2fs -q -t ext4 -O bigalloc fs.img 16M");
    assert_refused(&host, UNSUPPORTED, "bigalloc");
    host.import("noise", &noise(1, MIB));
    host.fails("files ls noise", UNSUPPORTED, "no filesystem");
}
