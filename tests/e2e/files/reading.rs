//! Paths, names, the journal's rules, and what a read fetches.

use std::fs;

use serde_json::json;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use super::{cat, changes, edit_image};
use crate::containers::debugfs;
use crate::exit::*;

/// The first block of a file in `fs.img`.
fn block_of(host: &Host, path: &str) -> usize {
    let block = debugfs(&host.path("fs.img"), &format!("bmap {path} 0"));
    block.trim().parse().unwrap()
}

#[test]
fn links_lead_where_they_would_in_the_guest_and_never_out_of_it() {
    let host = Host::default();
    host.shell(
        "mkdir -p tree/etc tree/usr/lib; cd tree; echo inside > etc/passwd; ln -s usr/lib lib; \
         ln -s /etc/passwd usr/lib/absolute; ln -s ../../../../etc usr/lib/up; ln -s loop loop",
    );
    host.ok("import tree base");
    for path in [
        "etc/passwd",
        "/lib/absolute",
        "/lib/up/./passwd",
        "/lib/../../etc//passwd",
    ] {
        assert_eq!(cat(&host, "base", path), b"inside\n");
    }
    assert_eq!(
        host.ok("files ls base /lib")["entries"][0]["path"],
        "/usr/lib/absolute"
    );
    assert_eq!(
        host.ok("files ls base /loop")["entries"][0]["target"],
        "loop"
    );
    host.fails(
        "files ls base /loop/file",
        NOT_FOUND,
        "more than 40 symbolic links",
    );
    host.fails("files ls base /etc/shadow", NOT_FOUND, "does not exist");
    host.fails("files ls base /etc/passwd/", NOT_FOUND, "is no folder");
    let folder = host.command("files cat base /etc").output().unwrap();
    assert_eq!(
        (folder.status.code(), folder.stdout.len()),
        (Some(USAGE.0), 0)
    );
}

#[test]
fn any_name_stays_text() {
    let host = Host::default();
    host.shell(r#"mkdir tree; touch -d '1960-02-29 12:00 UTC' "tree/$(printf 'a\033[2J\n\377é')""#);
    host.ok("import tree base");
    let listing = tool(&mut host.command("files ls base"));
    assert!(
        listing.contains(r"1960-02-29T12:00:00Z a\u{1b}[2J\n\xffé"),
        "{listing}"
    );
    let entry = &host.ok("files ls base")["entries"][0];
    assert_eq!(entry["path"], "/a\u{1b}[2J\n\u{fffd}é");
    assert_eq!(entry["path_hex"], "2f611b5b324a0affc3a9");
}

#[test]
fn an_overwrite_is_found_under_every_name_though_the_inode_is_as_it_was() {
    let host = Host::default();
    host.shell(
        "mkdir -p tree/a/deep tree/z; head -c 4096 /dev/zero | tr '\\0' a > tree/same; cp tree/same tree/a/deep/file; \
         ln tree/a/deep/file tree/z/link; mke2fs -q -t ext4 -b 4096 -d tree fs.img 16M",
    );
    host.ok("import fs.img base");
    host.ok("create disk --from base");
    host.write_block("disk", block_of(&host, "same"), b'a');
    host.ok("snapshot disk rewritten");
    assert!(changes(&host, "base", "rewritten").is_empty());

    host.write_block("disk", block_of(&host, "z/link"), b'b');
    host.ok("snapshot disk changed");
    host.ok("flatten changed flat");
    for snapshot in ["changed", "flat"] {
        assert_eq!(
            changes(&host, "base", snapshot),
            ["modified /a/deep/file", "modified /z/link"]
        );
    }
}

#[test]
fn only_blocks_that_are_committed_and_not_revoked_are_replayed() {
    for (features, journal) in [
        ("^metadata_csum", "jo"),
        ("^64bit", "jo -c -v 2"),
        ("64bit", "jo -c -v 3"),
    ] {
        let host = Host::default();
        let old = noise(1, BLOCK);
        let mut new = noise(2, BLOCK);
        // The log cannot hold its own magic number at the start of a block.
        new[..4].copy_from_slice(&[0xc0, 0x3b, 0x39, 0x98]);
        fs::write(host.path("old"), &old).unwrap();
        fs::write(host.path("new"), &new).unwrap();
        host.shell(&format!(
            "mke2fs -q -t ext4 -b 4096 -O {features} fs.img 16M"
        ));
        edit_image(
            &host,
            "write old committed; write old revoked; write old open",
        );
        host.ok("import fs.img base");

        let [committed, revoked, open] =
            ["committed", "revoked", "open"].map(|path| block_of(&host, path));
        edit_image(
            &host,
            &format!(
                "{journal}; jw -b {committed} new; jw -b {revoked} new; jw -r {revoked}; jw -b {open} -c new; jc"
            ),
        );
        host.ok("import fs.img live");
        assert_same(&cat(&host, "live", "committed"), &new);
        assert_eq!(changes(&host, "base", "live"), ["modified /committed"]);
    }
}

#[test]
fn a_cold_host_fetches_only_the_frames_that_it_reads() {
    let host = Host::with_outside_store();
    fs::create_dir(host.path("tree")).unwrap();
    for number in 0..32 {
        fs::write(host.path(format!("tree/{number}")), noise(number, MIB)).unwrap();
    }
    host.shell("mke2fs -q -t ext4 -b 4096 -d tree fs.img 64M");
    host.ok("import fs.img base");
    host.ok("create disk --from base");
    host.write_block("disk", block_of(&host, "7"), 1);
    host.ok("snapshot disk next --push");
    host.ok("push base");

    let cold = host.neighbour();
    let changed = json!([{"path": "/7", "path_hex": null, "change": "modified", "type": "file"}]);
    assert_eq!(cold.ok("files diff base next")["changes"], changed);
    assert_same(&cat(&cold, "next", "20"), &noise(20, MIB));
    let fetched_kib: usize = cold
        .shell("du -sk root/layers | cut -f1")
        .trim()
        .parse()
        .unwrap();
    assert!(fetched_kib < 5 << 10, "{fetched_kib}");
}
