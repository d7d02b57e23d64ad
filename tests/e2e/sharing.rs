//! A fork does not copy its history, a sandbox does not keep its dead data, and nobody fetches hidden frames.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::exit::*;
use snapblk_tests::filesystem::Filesystem;
use snapblk_tests::host::{Host, files_in, list, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

/// Serves a disk, writes to it, and stops in order.
fn write(host: &Host, disk: &str, offset: usize, bytes: &[u8]) {
    let server = host.serve(disk);
    let mut client = server.connect();
    for (index, part) in bytes.chunks(MIB).enumerate() {
        client.write(offset + index * MIB, part);
    }
    drop(client);
    server.stop();
}

fn downloaded_bytes(host: &Host) -> usize {
    number(&host.ok("cache ls")["downloaded_bytes"])
}

/// Pushes `old` with 8 MiB, and `new`, which has overwritten the first 6 of them. Returns the bytes of both.
fn push_overwritten(host: &Host) -> [Vec<u8>; 2] {
    let old = noise(1, 8 * MIB);
    let new = [&noise(2, 6 * MIB), &old[6 * MIB..]].concat();
    host.add_disk(&old);
    write(host, "disk", 0, &new[..6 * MIB]);
    host.ok("snapshot disk new --push");
    host.ok("push base --as old");
    [old, new]
}

#[test]
fn a_fork_of_a_long_history_stores_only_what_it_has_changed() {
    let host = Host::with_outside_store();
    host.add_disk(&noise(0, 4 * MIB));
    for step in 0..40 {
        write(
            &host,
            "disk",
            step * 16 * BLOCK,
            &noise(step as u64, 16 * BLOCK),
        );
        host.ok(&format!("snapshot disk step-{step}"));
    }
    host.ok("push step-39");

    host.ok("create fork --from step-39 --persist");
    for life in 0..3 {
        write(&host, "fork", life * BLOCK, &noise(99, BLOCK));
    }
    for place in ["", "--remote"] {
        let own_bytes = number(&host.ok(&format!("du fork {place}"))["exclusive_bytes"]);
        assert!(
            (3 * BLOCK..16 * BLOCK).contains(&own_bytes),
            "{place}: {own_bytes}"
        );
    }
}

#[test]
fn a_sandbox_that_keeps_one_generation_holds_at_most_three_times_its_data_on_each_host() {
    let first = Host::with_outside_store();
    fs::create_dir(first.path("store")).unwrap();
    let hosts = [first.neighbour(), first];
    let mut data = Vec::new();
    for life in 0..12 {
        let host = &hosts[life / 2 % 2];
        if life == 0 || life == 2 {
            host.ok("create box --size 8M --persist --keep 1");
        }
        data = noise(life as u64, 2 * MIB);
        write(host, "box", 0, &data);

        for place in ["", "--remote"] {
            let bytes = number(&host.ok(&format!("du {place}"))["total_bytes"]);
            assert!(bytes <= 3 * data.len(), "life {life} {place}: {bytes}");
        }
    }
    assert_same(&hosts[0].neighbour().export("box")[..2 * MIB], &data);
}

#[test]
fn a_pull_leaves_hidden_frames_in_the_store_and_then_needs_no_store() {
    let source = Host::with_outside_store();
    let [old, new] = push_overwritten(&source);
    let host = source.neighbour();
    let pulled_bytes = number(&host.ok("pull new")["downloaded_bytes"]);
    assert!((8 * MIB..9 * MIB).contains(&pulled_bytes), "{pulled_bytes}");
    assert_eq!(host.ok("pull new")["downloaded_bytes"], 0);
    assert_eq!(host.ok("inspect new")["missing_bytes"], 0);

    fs::rename(source.path("store"), source.path("away")).unwrap();
    assert_same(&host.export("new"), &new);
    host.ok("create disk --from new");
    assert!(host.serve("disk").connect().holds(&new));
    host.ok("flatten new flat");

    fs::rename(source.path("away"), source.path("store")).unwrap();
    assert_same(&host.export("old"), &old);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting a loop device takes root")]
fn what_a_pull_has_left_partly_filled_survives_a_power_cut() {
    let source = Host::with_outside_store();
    let [_, mut newer] = push_overwritten(&source);
    // This hides all of the layer in the middle.
    newer[..6 * MIB].copy_from_slice(&noise(3, 6 * MIB));
    write(&source, "disk", 0, &newer[..6 * MIB]);
    source.ok("snapshot disk newer --push");

    for has_read_on_demand in [false, true] {
        let filesystem = Filesystem::new("ext4", 256);
        let mut host = filesystem.host();
        host.environment
            .push(("SNAPBLK_STORE", source.path("store").into()));
        if has_read_on_demand {
            host.ok("create disk --from newer");
            let server = host.serve("disk --prefetch none");
            assert!(server.connect().holds(&newer));
            server.stop();
            host.ok("rm disk");
        }
        host.ok("pull newer");
        // The layers are locked until the pull has synced them.
        wait_until("the pull to end", || {
            host.ok("cache prune --max-bytes 0 --dry-run")["evicted_layers"] == 3
        });
        filesystem.cut_power();
        filesystem.restore_power();

        fs::rename(source.path("store"), source.path("away")).unwrap();
        assert_same(&host.export("newer"), &newer);
        fs::rename(source.path("away"), source.path("store")).unwrap();
    }
}

#[test]
fn the_fill_leaves_hidden_frames_in_the_store_until_a_revert_shows_them() {
    let source = Host::with_outside_store();
    let [old, new] = push_overwritten(&source);
    let host = source.neighbour();
    host.ok("create disk --from new");
    let server = host.serve("disk");
    let wait_for_fill = || wait_until("the fill", || host.ok("inspect disk")["missing_bytes"] == 0);
    wait_for_fill();
    assert!(server.connect().holds(&new));
    assert!(downloaded_bytes(&host) < 9 * MIB);

    wait_until("the revert", || host.attempt("revert disk old").0 == 0);
    wait_for_fill();
    assert!(server.connect().holds(&old));
}

#[test]
fn a_disk_on_a_partly_filled_layer_can_be_pushed_after_its_generation_has_gone() {
    let source = Host::with_outside_store();
    let [_, new] = push_overwritten(&source);
    let host = source.neighbour();
    host.ok("pull new");
    host.ok("create disk --from new");
    source.ok("rm old new --remote");
    source.ok("gc --remote --grace 0s");

    host.ok("push disk");
    assert_same(&source.neighbour().export("disk"), &new);
}

#[test]
fn a_disk_on_a_pulled_snapshot_can_be_pushed_though_the_hidden_frames_are_lost() {
    for persist in ["", "--persist"] {
        let source = Host::with_outside_store();
        let [_, mut new] = push_overwritten(&source);
        let host = source.neighbour();
        host.ok("pull new");
        source.ok("rm old new --remote");
        source.ok("gc --remote --grace 0s");

        host.fails("push new --as again", CORRUPT, "snapblk flatten");
        host.ok(&format!("create box --from new {persist}"));
        assert!(files_in(source.path("store/holds")).is_empty());
        host.write_block("box", 1, 7);
        new[BLOCK..2 * BLOCK].fill(7);
        host.ok("push box");
        assert_same(&source.neighbour().export("box"), &new);
        assert_same(&host.serve("box").connect().read_all(), &new);
    }
}

#[test]
fn a_merge_for_lost_frames_neither_hides_damage_nor_counts_as_a_write() {
    let source = Host::with_outside_store();
    push_overwritten(&source);
    let host = source.neighbour();
    host.ok("pull new");
    source.ok("rm old new --remote");
    source.ok("gc --remote --grace 0s");

    let layers = host.ok("create unwritten --from new --persist")["layers"].take();
    host.fails("push unwritten --as backup", CORRUPT, "snapblk flatten");
    assert_eq!(host.ok("inspect unwritten")["layers"][0], layers[0]);

    host.ok("create box --from new");
    host.write_block("box", 0, 7);
    host.ok("snapshot box written");
    let written = host.layers("written").pop().unwrap();
    wait_until("the hash", || written.join("hash").exists());
    let data = fs::File::options().write(true).open(written.join("data"));
    data.unwrap().write_all_at(b"rot", 0).unwrap();
    host.fails("push box", CORRUPT, "has changed");
}

#[test]
fn a_diff_fetches_only_the_frames_that_it_compares() {
    let source = Host::with_outside_store();
    source.add_disk(&noise(1, 16 * MIB));
    write(&source, "disk", 5 * MIB, &noise(2, BLOCK));
    source.ok("snapshot disk next --push");
    source.ok("push base");

    let host = source.neighbour();
    assert_eq!(
        host.ok("diff base next")["extents"],
        source.ok("diff base next")["extents"]
    );
    assert_eq!(list(&host.ok("diff next base")["extents"]).len(), 1);
    assert!(downloaded_bytes(&host) < MIB);
    wait_until("the holds to go", || {
        files_in(source.path("store/holds")).is_empty()
    });
}
