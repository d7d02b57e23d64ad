//! Pruned tombstones: no push is acknowledged under their numbers, and no host takes their generations for lost.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use snapblk_tests::host::{Host, files_in};
use snapblk_tests::minio::Minio;
use snapblk_tests::population::{Population, slot};
use snapblk_tests::proxy::Message;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;
use crate::s3::behind;

const PRUNE: &str = "gc --remote --grace 0 --prune-tombstones";

/// A host whose first manifest is held up until another host has pushed `box` twice, and has removed and pruned both.
/// `loses_list` makes the store refuse the list that follows.
fn overtaken(minio: &Minio, loses_list: bool) -> Host {
    let other = minio.host();
    other.import("theirs-1", &noise(1, MIB));
    other.import("theirs-2", &noise(2, MIB));
    let is_first = AtomicBool::new(true);
    let refuses_list = AtomicBool::new(false);
    behind(minio, move |request, forward| {
        if request.is("PUT", "/names/") && is_first.swap(false, SeqCst) {
            other.ok("push theirs-1 --as box");
            other.ok("push theirs-2 --as box");
            other.ok("rm box --remote");
            assert_eq!(other.ok(PRUNE)["pruned_tombstones"], 1);
            refuses_list.store(loses_list, SeqCst);
        } else if request.is("GET", "prefix=team%2Fnames") && refuses_list.swap(false, SeqCst) {
            return Some(Message::error(403, "AccessDenied"));
        }
        Some(forward(request))
    })
}

/// Gives a host the persistent disk `box`, with a write that it has not pushed.
fn add_written_disk(host: &Host) {
    host.ok("create box --size 1M --persist");
    let server = host.serve("box");
    server.connect().write(0, &[7; BLOCK]);
}

#[test]
fn all_but_the_highest_of_the_tombstones_older_than_the_grace_period_are_pruned() {
    let host = Host::with_outside_store();
    let store = host.path("store");
    let population = Population::new(&store);
    population.add_generation("box", 1);
    population.add_tombstones("box", 2..1202);
    population.add_generation("box", 1202);
    population.add_tombstones("box/gone", 1..4);

    assert_eq!(host.ok("gc --remote --grace 0")["pruned_tombstones"], 0);
    assert_eq!(
        host.ok(&format!("{PRUNE} --dry-run"))["pruned_tombstones"],
        1201
    );
    let long_ago = SystemTime::now() - Duration::from_secs(25 * 3600);
    for generation in 2..5 {
        let tombstone = File::open(store.join(slot("box", generation))).unwrap();
        tombstone.set_modified(long_ago).unwrap();
    }
    assert_eq!(
        host.ok("gc --remote --prune-tombstones")["pruned_tombstones"],
        2
    );
    assert_eq!(host.ok(PRUNE)["pruned_tombstones"], 1199);

    let left = [("box/gone", 3), ("box", 1202), ("box", 1201), ("box", 1)];
    let left = left.map(|(name, generation)| store.join(slot(name, generation)));
    assert_eq!(files_in(store.join("names")), left);
    assert_eq!(
        fs::read_to_string(store.join("pruned/box@.json")).unwrap(),
        r#"{"version":1,"requires":[],"generations":[{"start":2,"end":1201}]}"#
    );
    host.import("new", &noise(1, MIB));
    assert_eq!(host.ok("push new --as box/gone")["generation"], 4);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_snapshot_that_lands_under_a_pruned_number_moves_to_the_next_new_one() {
    let minio = Minio::start();
    let host = overtaken(&minio, false);
    let image = noise(3, MIB);
    host.import("ours", &image);
    assert_eq!(host.ok("push ours --as box")["generation"], 3);
    assert_eq!(host.names("--remote"), ["box@3"]);
    assert!(minio.host().export("box") == image);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_persistent_disk_that_lands_under_a_pruned_number_has_diverged() {
    let minio = Minio::start();
    let host = overtaken(&minio, false);
    add_written_disk(&host);
    host.fails("push box", DIVERGED, "box@2");
    let [saved] = host.names("--remote").try_into().unwrap();
    assert!(saved.starts_with("box.diverged"));
    assert_eq!(minio.host().export(&saved)[0], 7);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_push_that_failed_before_it_could_check_its_number_does_not_trust_it_the_next_time() {
    let minio = Minio::start();
    let host = overtaken(&minio, true);
    add_written_disk(&host);
    host.fails("push box", UNAVAILABLE, "cannot list");
    assert_eq!(host.names("--remote"), ["box@1"]);
    // This puts the generation into the catalog, as a push that had succeeded would have.
    host.ok("pull box@1");
    host.fails("push box", DIVERGED, "box@2");
}

#[test]
fn a_pruned_generation_counts_as_removed_and_one_that_is_merely_missing_as_lost() {
    let host = Host::with_outside_store();
    host.ok("create disk --size 1M");
    for fill in 1..=3 {
        host.write_block("disk", 0, fill);
        host.ok("push disk --as box");
    }
    let mut other = Host::default();
    other.environment = host.environment.clone();
    other.ok("rm box@2 box@3 --remote");
    assert_eq!(other.ok(PRUNE)["pruned_tombstones"], 1);
    fs::remove_file(host.path("store").join(slot("box", 1))).unwrap();

    host.ok("rm disk");
    host.ok("cache prune --max-bytes 0");
    let [kept] = host.names("").try_into().unwrap();
    assert_eq!(host.export(&kept)[0], 1);
}
