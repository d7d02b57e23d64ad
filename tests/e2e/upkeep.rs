//! `revert`, `resize`, `diff`, `verify`, `gc`, and seeing what is where.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde_json::json;
use snapblk_tests::host::{Host, files_in, number};
use snapblk_tests::process::{tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;

#[test]
fn a_revert_is_refused_under_a_vmm_and_otherwise_seen_by_the_next_one() {
    let base = noise(1, MIB);
    let host = Host::with_disk(&base);
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    host.fails("revert disk base", BUSY, "a VMM is attached");
    assert_eq!(client.read(0, BLOCK), [1; BLOCK]);
    drop(client);
    let old_overlay = host.layers("disk").remove(1);
    host.ok("revert disk base");
    assert_same(&server.connect().read_all(), &base);
    assert!(!old_overlay.exists());
}

#[test]
fn a_disk_grows_under_its_vmm_with_zeroes_and_never_shrinks() {
    let mut model = noise(1, MIB + 512);
    let host = Host::with_disk(&model);
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(MIB, &[1; 512]);
    model[MIB..].fill(1);
    host.fails("resize disk 1M", USAGE, "can only grow");
    assert_eq!(host.ok("resize disk 2M")["size_bytes"], 2 * MIB);
    host.ok("resize disk 2M");
    assert_eq!(client.read_capacity(), 2 * MIB);
    client.write(2 * MIB - 512, &[2; 512]);
    model.resize(2 * MIB - 512, 0);
    model.resize(2 * MIB, 2);
    assert_same(&client.read_all(), &model);
    host.ok("snapshot disk grown --push");
    assert_same(&host.neighbour().export("grown"), &model);
}

#[test]
fn a_diff_lists_the_blocks_whose_contents_differ() {
    let base = noise(1, MIB + 512);
    let host = Host::with_disk(&base);
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(BLOCK + 512, &[1; BLOCK]);
    client.write(3 * BLOCK, &[0; BLOCK]);
    client.write(8 * BLOCK, &base[8 * BLOCK..][..BLOCK]);
    client.write(MIB, &[1; 512]);
    host.ok("snapshot disk later");
    let extent = |offset, length, zero| json!({ "offset_bytes": offset, "length_bytes": length, "zero": zero });
    let diff = host.ok("diff base later");
    assert_eq!(
        diff["extents"],
        json!([
            extent(BLOCK, 2 * BLOCK, false),
            extent(3 * BLOCK, BLOCK, true),
            extent(MIB, 512, false)
        ])
    );
    assert_eq!(
        (
            number(&diff["changed_bytes"]),
            number(&host.ok("diff later base")["changed_bytes"])
        ),
        (3 * BLOCK + 512, 3 * BLOCK + 512)
    );
    host.fails("diff base disk", USAGE, "take a snapshot of it");
}

#[test]
fn verify_catches_a_changed_byte_and_fetches_a_pushed_layer_again() {
    let mut model = noise(1, MIB);
    let host = Host::with_disk(&model);
    host.serve("disk").connect().write(0, &[1; BLOCK]);
    model[..BLOCK].fill(1);
    host.ok("snapshot disk later");
    let layers = host.layers("later");
    wait_until("the new layer to be hashed", || {
        layers[1].join("hash").exists()
    });
    let verdicts = |host: &Host, name| {
        host.ok(&format!("verify {name}"))["stack"]
            .as_array()
            .unwrap()
            .iter()
            .map(|layer| layer["verdict"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(verdicts(&host, "disk"), ["matches", "matches", "overlay"]);

    let poke = |layer: &std::path::Path, byte| {
        File::options()
            .write(true)
            .open(layer.join("data"))
            .unwrap()
            .write_all_at(&[byte], 77)
            .unwrap()
    };
    poke(&layers[1], 2);
    let id = layers[1].file_name().unwrap().to_str().unwrap();
    host.fails("verify later", CORRUPT, id);
    host.fails("push later", CORRUPT, id);
    assert!(host.names("--remote").is_empty());
    poke(&layers[1], 1);
    host.ok("push later");

    let other = host.neighbour();
    other.ok("pull later");
    other.wait_until_sealed("later");
    poke(&other.layers("later")[1], 2);
    other.fails("verify later", CORRUPT, "has been fetched again");
    assert_eq!(verdicts(&other, "later"), ["matches", "matches"]);
    assert_same(&other.export("later"), &model);

    // Once the store has lost its copy, the damaged one is all that there is.
    other.wait_until_sealed("later");
    other.ok("create fork --from later");
    host.ok("rm later --remote");
    wait_until("the objects to go", || {
        host.ok("gc --remote --grace 0");
        files_in(host.root.join("store/layers")).is_empty()
    });
    poke(&other.layers("later")[1], 2);
    other.fails("verify fork", CORRUPT, "stays as it is");
    model[77] = 2;
    assert_same(&other.serve("fork").connect().read_all(), &model);
}

#[test]
fn a_damaged_object_is_uploaded_again_but_never_by_turning_its_name_back() {
    let (host, image) = (Host::default(), noise(1, MIB));
    host.import("base", &image);
    host.ok("push base");
    let objects = || files_in(host.root.join("store/layers"));
    File::options()
        .write(true)
        .open(&objects()[0])
        .unwrap()
        .write_all_at(b"damage", 5000)
        .unwrap();
    host.fails("verify base --remote", CORRUPT, "store/layers");
    assert_eq!(host.ok("push base")["generation"], 2);
    assert_same(&host.neighbour().export("base"), &image);

    let old = objects();
    host.import("next", &noise(2, MIB));
    host.ok("push next --as base");
    assert_eq!(host.ok("push base")["generation"], 2);
    old.iter()
        .for_each(|object| std::fs::remove_file(object).unwrap());
    host.fails("push base", EXISTS, "--as base");
    assert_eq!(host.names("--remote").len(), 3);
}

#[test]
fn a_layer_is_fetched_from_the_store_that_still_has_it() {
    let (host, image) = (Host::default(), noise(1, MIB));
    host.import("base", &image);
    for line in [
        "push base",
        "push base --store ./other",
        "rm base --remote",
        "gc --remote --grace 0",
    ] {
        host.ok(line);
    }
    let evict = || {
        wait_until("the layer to go", || {
            host.ok("cache prune --max-bytes 0")["evicted_layers"] == 1
        })
    };
    evict();
    assert_same(&host.export("base"), &image);
    evict();
    host.ok("create disk --from base");
    assert_same(
        &host.serve("disk --io-deadline 5s").connect().read_all(),
        &image,
    );
}

#[test]
fn a_dry_run_says_what_several_names_free_together_and_changes_nothing() {
    let host = Host::with_disk(&noise(1, MIB));
    assert_eq!(host.ok("rm base --dry-run")["freed_bytes"], 0);
    let promised = number(&host.ok("rm base disk --dry-run")["freed_bytes"]);
    assert!(promised >= MIB);
    assert_eq!(host.names(""), ["base", "disk"]);
    assert_eq!(host.ok("rm base disk")["freed_bytes"], promised);
}

#[test]
fn gc_spares_a_layer_that_a_running_command_is_making() {
    let host = Host::default();
    let mut import = snapblk_tests::process::Process::spawn(
        host.command("import - base --quiet")
            .stdin(std::process::Stdio::piped()),
    );
    std::io::Write::write_all(import.0.stdin.as_mut().unwrap(), &noise(1, 4 * MIB)).unwrap();
    assert_eq!(host.ok("gc")["deleted_layers"], 0);
    drop(import.0.stdin.take());
    assert!(import.wait().success());
    assert_same(&host.export("base"), &noise(1, 4 * MIB));
}

#[test]
fn the_tree_shows_lineage_and_indents_only_at_a_fork() {
    let host = Host::default();
    host.import("debian", &noise(1, MIB));
    for line in [
        "create web --from debian",
        "snapshot web step-1",
        "snapshot web step-2",
        "create db --from debian",
        "create blank --size 1M",
    ] {
        host.ok(line);
    }
    let table = tool(&mut host.command("ls --tree"));
    let names: Vec<_> = table
        .lines()
        .map(|line| line.split("  ").next().unwrap())
        .collect();
    assert_eq!(
        names,
        [
            "NAME",
            "debian",
            "├ step-1",
            "│ └ step-2",
            "│ └ web",
            "└ db",
            "blank"
        ]
    );
}
