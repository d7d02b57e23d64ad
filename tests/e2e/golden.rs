//! What a release has stored opens whole in every later one. `tests/golden` has a root for each format version.

use std::process::Command;

use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, assert_same};

/// The snapshots `base` and `team/later`, which are pushed too, and the disk `disk`.
///
/// `team/later` has a label and hints, and is pinned. The disk has a limit. The name `gone` was removed, and its layer
/// is marked. The persistent disk `box` is clean, and the store has a hold of another root. The pushed snapshot
/// `vm` has a VM, whose memory is in two layers, and is the first 70 blocks of `team/later`.
fn contents() -> [Vec<u8>; 3] {
    let mut base: Vec<u8> = (0..=250).cycle().take(70 * BLOCK + 512).collect();
    base[2 * BLOCK..4 * BLOCK].fill(0);
    let mut later = base.clone();
    later[512..1024].fill(7);
    later[8 * BLOCK..10 * BLOCK].fill(0);
    let mut disk = later.clone();
    disk[20 * BLOCK..21 * BLOCK].fill(8);
    disk[30 * BLOCK..31 * BLOCK].fill(0);
    [base, later, disk]
}

#[test]
fn a_root_and_a_store_of_format_1_open_whole() {
    let ([base, later, disk], host) = (contents(), Host::default());
    tool(
        Command::new("tar")
            .args(["-xf", concat!(env!("CARGO_MANIFEST_DIR"), "/golden/format-1.tar.zst")])
            .current_dir(host.path("")),
    );
    assert_eq!(host.names(""), ["base", "box", "box@1", "disk", "team/later", "vm"]);
    assert_eq!(host.ok("verify team/later")["stack"][1]["verdict"], "matches");
    assert_same(&host.serve("disk").connect().read_all(), &disk);
    for reader in [&host.neighbour(), &host] {
        assert_same(&reader.export("base"), &base);
        assert_same(&reader.export("team/later"), &later);
        crate::memory::assert_has(reader, "vm", &later[..70 * BLOCK]);
        assert_eq!(reader.names("--remote --label tier=gold"), ["team/later@1"]);
    }
    assert_eq!(
        (
            host.ok("inspect team/later")["pinned"].take(),
            host.ok("inspect box")["persistence"]["state"].take()
        ),
        (true.into(), "clean".into())
    );
    assert_eq!(host.ok("limit disk")["limits"]["overlay_bytes"], 1 << 30);
    let collected = host.ok("gc --remote --grace 1s");
    assert_eq!(
        (&collected["deleted_layers"], &collected["holds"][0]["layers"][0]),
        (&1.into(), &host.ok("inspect base")["layers"][0])
    );
    assert_eq!(host.ok("push base --as gone")["generation"], 2);

    let cold = host.neighbour();
    cold.ok("create box --persist");
    cold.ok("create disk --from team/later");
    assert_eq!(std::fs::read_dir(cold.root.join("hints")).unwrap().count(), 2);
    assert_same(&cold.serve("box").connect().read_all(), &base);
}
