//! A golden root with what sharing stores: listings, references, and a layer with a checkpoint.

use std::fs;

use snapblk_tests::host::{Host, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, guest};

use crate::containers::debugfs;
use crate::containers::images::{Layer, build};
use crate::golden::{check_with_and_without_its_catalog, pack};

/// No two blocks are the same, and yet it compresses well.
fn numbered(first: u8, bytes: usize) -> Vec<u8> {
    let block = |number: usize| {
        format!("{first} {number:13}\n")
            .into_bytes()
            .repeat(BLOCK / 16)
    };
    (0..bytes / BLOCK).flat_map(block).collect()
}

/// Builds an image whose lower layer has one large file with this time.
fn build_image(host: &Host, tag: &str, time: u64) {
    let mut base = Layer::new();
    base.entry(
        tar::EntryType::Regular,
        "large",
        &numbered(1, MIB),
        |header| header.set_mtime(time),
    );
    build(
        host,
        tag,
        &[base.bytes(), Layer::new().file("tag", tag).bytes()],
        &[],
    );
}

fn overwritten() -> Vec<u8> {
    [&numbered(3, MIB), &numbered(2, 2 * MIB)[MIB..]].concat()
}

fn make(host: &Host) {
    for (tag, time) in [("first", 1), ("rebuilt", 2)] {
        build_image(host, tag, time);
        host.ok(&format!("import oci:layout:{tag} {tag} --size 128M"));
    }
    host.ok("push rebuilt");
    host.ok("rm first");
    host.ok("create fork --from rebuilt --persist --trim");

    let other = host.neighbour();
    other.add_disk(&numbered(2, 2 * MIB));
    let server = other.serve("disk");
    server.connect().write(0, &numbered(3, MIB));
    server.stop();
    other.ok("snapshot disk partial --push");
    host.ok("pull partial");
    let layers = host.layers("partial");
    wait_until("the pull to sync", || {
        layers[1].join("extents").exists()
            && fs::metadata(layers[0].join("filled")).unwrap().len() > MIB as u64
    });
}

fn check(host: &Host) {
    let assert_files = |host: &Host, name: &str| {
        let image = guest::check_filesystem(host, name, false);
        assert_same(debugfs(&image, "cat /large").as_bytes(), &numbered(1, MIB));
        assert_eq!(debugfs(&image, "cat /tag"), name);
    };
    host.ok("verify rebuilt");
    assert_files(host, "rebuilt");
    assert_files(&host.neighbour(), "rebuilt");
    assert_eq!(host.ok("inspect fork")["persistence"]["trim"], true);

    // The listings still serve, both here and in the store.
    for importer in [host, &host.neighbour()] {
        build_image(importer, "sibling", 2);
        let imported = importer.ok("import oci:layout:sibling sibling");
        assert!(number(&imported["shared_bytes"]) >= MIB);
        assert_files(importer, "sibling");
    }

    fs::rename(host.root.join("store"), host.path("away")).unwrap();
    assert_same(&host.export("partial"), &overwritten());
}

#[test]
fn a_root_and_a_store_with_references_open_whole() {
    let archive = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/golden/format-1-references.tar.zst"
    );
    check_with_and_without_its_catalog(archive, check);
}

#[test]
fn what_sharing_stores_would_make_a_golden_root() {
    let host = Host::default();
    make(&host);
    check_with_and_without_its_catalog(
        &pack(&host, "SNAPBLK_TEST_GOLDEN_SHARING", &["root"]),
        check,
    );
}
