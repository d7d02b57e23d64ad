//! Two copies of a root, as a machine image makes them, behave as two hosts.

use std::fs;

use snapblk_tests::host::{Host, files_in, text};
use snapblk_tests::process::{Process, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;

fn with_first_block(fill: u8) -> Vec<u8> {
    let mut image = noise(1, MIB);
    image[..BLOCK].fill(fill);
    image
}

fn assert_everywhere(hosts: [&Host; 2], expected: [(&str, u8); 2]) {
    for reader in [hosts[0], hosts[1], &hosts[0].neighbour()] {
        for (name, fill) in expected {
            assert_same(&reader.export(name), &with_first_block(fill));
        }
    }
}

#[test]
fn snapshots_of_both_copies_of_a_disk_read_right_everywhere() {
    let first = Host::with_outside_store();
    first.add_disk(&noise(1, MIB));
    let second = first.copy();
    for (host, name, fill) in [(&first, "one", 1), (&second, "two", 2)] {
        host.write_block("disk", 0, fill);
        host.ok(&format!("snapshot disk {name} --push"));
    }
    assert_everywhere([&first, &second], [("one", 1), ("two", 2)]);
}

#[test]
fn a_copy_that_was_taken_under_a_guest_shares_no_layer_with_what_that_guest_writes_later() {
    let first = Host::with_outside_store();
    first.add_disk(&noise(1, MIB));
    let server = first.serve("disk");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    let second = first.copy();
    client.write(0, &[2; BLOCK]);
    first.ok("snapshot disk late --push");
    second.ok("snapshot disk early --push");
    assert_everywhere([&first, &second], [("early", 1), ("late", 2)]);
}

#[test]
fn a_copy_can_pull_the_layer_that_its_own_disk_still_has_as_its_overlay() {
    let first = Host::with_outside_store();
    first.add_disk(&noise(1, MIB));
    first.write_block("disk", 0, 1);
    let second = first.copy();
    first.ok("snapshot disk one --push");
    assert_same(&second.export("one"), &with_first_block(1));
    second.write_block("disk", 0, 2);
    second.ok("snapshot disk two --push");
    assert_everywhere([&first, &second], [("one", 1), ("two", 2)]);
}

#[test]
fn copies_of_a_persistent_disk_diverge_and_each_version_keeps_a_name_of_its_own() {
    let first = Host::with_outside_store();
    first.import("base", &noise(1, MIB));
    first.ok("push base");
    first.ok("create box --from base --persist");
    first.write_block("box", 0, 1);
    let copies = [first.copy(), first.copy()];
    for (host, fill) in [&first].into_iter().chain(&copies).zip(2..) {
        // It is killed before its VMM leaves, so it pushes nothing that the next could catch up with.
        let server = host.serve("box");
        let mut client = server.connect();
        client.write(0, &[fill; BLOCK]);
        drop(server);
    }
    first.ok("push box");
    let saved = copies.map(|copy| {
        text(&copy.fails("push box", DIVERGED, "saved as")["saved"]["name"]).to_owned()
    });
    let reader = first.neighbour();
    for (name, fill) in ["box", &saved[0], &saved[1]].into_iter().zip(2..) {
        assert_same(
            &reader.export(&format!("{name}@latest")),
            &with_first_block(fill),
        );
    }
}

#[test]
fn a_cached_layer_with_other_blocks_never_stands_in_for_the_stored_one() {
    let first = Host::with_outside_store();
    first.import("mine", &noise(1, MIB));
    let second = first.copy();
    // As two copies of a root of the first release could leave it.
    let layer = second.layers("mine").remove(0);
    fs::write(layer.join("data"), noise(2, MIB)).unwrap();
    let _ = fs::remove_file(layer.join("hash"));
    first.ok("create disk --from mine");
    first.ok("snapshot disk theirs --push");
    for line in [
        "export theirs file",
        "pull theirs",
        "create disk --from theirs",
    ] {
        second.fails(line, CORRUPT, "under that ID");
    }
    assert_same(&second.export("mine"), &noise(2, MIB));
}

#[test]
fn a_hold_that_one_copy_drops_is_written_again_by_the_one_that_needs_it() {
    let source = Host::with_outside_store();
    source.import("base", &noise(1, MIB));
    source.ok("push base");
    let first = source.neighbour();
    first.ok("create disk --from base");
    let second = first.copy();
    second.ok("rm disk");
    second.ok("gc --remote");
    let holds = || files_in(source.path("store/holds")).len();
    assert_eq!(holds(), 0);
    first.ok("gc --remote");
    assert_eq!(holds(), 1);
    source.ok("rm base --remote");
    source.ok("gc --remote --grace 0s");
    assert!(first.serve("disk").connect().holds(&noise(1, MIB)));
}

#[test]
fn an_overlay_that_cannot_get_a_new_id_leaves_no_second_name_for_its_space() {
    let host = Host::with_disk(&noise(1, MIB));
    let layers = || fs::read_dir(host.root.join("layers")).unwrap().count();
    let strace = [
        "strace",
        "-o",
        "/dev/null",
        "-e",
        "inject=linkat:error=ENOSPC:when=3",
    ];
    let server = host.serve_wrapped(&strace, "disk");
    assert!(server.log().contains("keeps its ID"));
    assert_eq!(layers(), 2);
}

#[test]
fn a_server_that_starts_does_not_make_verify_miss_the_overlay() {
    let host = Host::with_disk(&noise(1, MIB));
    // It has read the record by the time that it starts the snapshotter.
    let strace = [
        "strace",
        "-o",
        "trace",
        "-e",
        "socketpair",
        "-e",
        "inject=socketpair:delay_enter=1s",
    ];
    let mut verify = Process::spawn(&mut host.wrapped(&strace, "verify disk -q"));
    wait_until("verify to wait", || {
        fs::read_to_string(host.path("trace")).is_ok_and(|it| it.contains("socketpair"))
    });
    let _server = host.serve("disk");
    assert!(verify.wait().success());
}
