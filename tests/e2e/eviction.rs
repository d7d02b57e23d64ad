//! Promise 6, on a host: eviction takes only what a store has too, and nothing that a disk needs.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use snapblk_tests::host::{Host, files_in, list, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::checkpoints::kill_any_process_at_every_step;
use crate::exit::*;
use crate::lazy::{cold, resident};

/// A host that has pushed `a`, `b` and `c`, of 4 MiB each.
fn with_three() -> Host {
    let host = Host::default();
    for (seed, name) in (1..).zip(["a", "b", "c"]) {
        host.import(name, &noise(seed, 4 * MIB));
        host.ok(&format!("push {name}"));
    }
    host
}

fn cached(host: &Host) -> Vec<String> {
    let listing = host.ok("ls");
    let whole = list(&listing["entries"])
        .iter()
        .filter(|entry| entry["resident_share"] == 1.0 && entry["kind"] == "snapshot");
    whole
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn the_least_recently_used_layer_goes_as_another_arrives() {
    let source = with_three();
    let host = &source.neighbour();
    fs::create_dir_all(&host.root).unwrap();
    fs::write(
        host.root.join("snapblk.toml"),
        "[cache]\nmax_bytes = \"10M\"",
    )
    .unwrap();
    for name in ["a", "b"] {
        host.ok(&format!("pull {name}"));
        host.wait_until_sealed(name);
    }
    host.ok("create disk --from a");
    host.ok("rm disk");
    host.ok("pull c");
    assert_eq!(cached(host), ["a", "c"]);

    // The same for a lazy restore, which brings the evicted snapshot back.
    host.wait_until_sealed("c");
    host.ok("create disk --from b");
    let server = host.serve("disk");
    host.wait_until_sealed("b");
    assert_eq!(cached(host), ["b", "c"]);
    assert_same(&server.connect().read_all(), &noise(2, 4 * MIB));
    let summary = host.ok("cache ls");
    assert_eq!(
        (
            &summary["hit_rate"],
            number(&summary["evicted_bytes"]) / MIB
        ),
        (&0.5.into(), 8)
    );
}

#[test]
fn a_layer_that_does_not_fit_the_budget_is_fetched_only_on_demand() {
    let image = noise(1, 8 * MIB);
    let (_source, host) = cold(&image);
    fs::write(
        host.root.join("snapblk.toml"),
        "[cache]\nmax_bytes = \"4M\"",
    )
    .unwrap();
    let server = host.serve("disk");
    assert_same(&server.connect().read(MIB, BLOCK), &image[MIB..][..BLOCK]);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(resident(&host, "base") < MIB);
}

#[test]
fn pruning_spares_pins_and_what_was_not_pushed_and_holds_what_is_needed() {
    let host = with_three();
    let holds = || files_in(host.root.join("store/holds")).len();
    host.import("unpushed", &noise(9, MIB));
    host.ok("create disk --from a");
    assert_eq!(host.ok("cache pin b")["pinned"], true);
    let rehearsed = host.ok("cache prune --max-bytes 0 --dry-run");
    assert_eq!(
        (cached(&host).len(), &rehearsed["freed_bytes"]),
        (4, &host.ok("cache ls")["evictable_bytes"])
    );

    // A layer that nothing uses goes before any frame of one that a disk has.
    assert_eq!(host.ok("cache prune --max-bytes 10M")["evicted_layers"], 1);
    assert_eq!(cached(&host), ["a", "b", "unpushed"]);
    assert_eq!(host.ok("cache prune --max-bytes 0%")["evicted_frames"], 16);
    assert_eq!(cached(&host), ["b", "unpushed"]);

    // A snapshot that was not pushed keeps the hold on the layers below it.
    host.ok("snapshot disk child");
    host.ok("rm disk");
    host.ok("cache unpin b");
    host.ok("cache prune --max-bytes 0");
    host.ok("gc");
    assert_eq!((cached(&host), holds()), (vec!["unpushed".into()], 1));
    host.ok("cache pin c");
    assert_eq!(cached(&host), ["c", "unpushed"]);
    assert_same(&host.export("b"), &noise(2, 4 * MIB));
    assert_same(&host.export("child"), &noise(1, 4 * MIB));
}

#[test]
fn a_snapshot_that_left_the_store_is_kept_if_it_is_whole_here_and_is_not_found_otherwise() {
    let host = with_three();
    host.ok("rm a --remote");
    host.ok("cache prune --max-bytes 0");
    assert_eq!(cached(&host), ["a"]);
    assert_eq!(
        ["a", "b"].map(|name| host.ok(&format!("inspect {name}"))["stored"].take()),
        ["nowhere", "in_root"]
    );
    host.ok("rm b --remote");
    host.neighbour().ok("rm c --remote");
    assert_eq!(host.names(""), ["a", "c"]);
    host.fails("create disk --from c", NOT_FOUND, "has been removed from");
    assert!(files_in(host.root.join("store/holds")).is_empty());
}

#[test]
fn an_eviction_that_is_killed_at_any_step_leaves_each_layer_whole_or_gone() {
    let host = with_three();
    let prepare = |_: &str| {
        host.ok("pull a");
        host.wait_until_sealed("a");
        "cache prune --max-bytes 0".into()
    };
    kill_any_process_at_every_step(&host, prepare, |label, _| {
        let verdict = host.ok("verify a")["stack"][0]["verdict"].take();
        assert!(
            verdict == "matches" || verdict == "not_cached",
            "{label}: {verdict}"
        );
    });
}

#[test]
fn eviction_races_with_pulls_exports_and_new_disks_and_takes_nothing_from_them() {
    let (host, image, done) = (with_three(), noise(1, 4 * MIB), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                host.ok("cache prune --max-bytes 0");
            }
        });
        let users = scope.spawn(|| {
            for round in 0..12 {
                if round % 2 == 0 {
                    assert_same(&host.export("a"), &image);
                }
                host.ok("create disk --from a");
                // Either the layer is here for good, or a hold keeps it in the store.
                let is_held = !files_in(host.root.join("store/holds")).is_empty();
                assert!(is_held || resident(&host, "disk") >= 4 * MIB);
                assert!(host.serve("disk").connect().holds(&image));
                host.ok("rm disk");
            }
        });
        let result = users.join();
        done.store(true, SeqCst);
        result.unwrap();
    });
    wait_until("the layer to be evictable", || {
        host.ok("cache prune --max-bytes 0")["cached_bytes"] == 0
    });
}
