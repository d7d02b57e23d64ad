//! `du` says where the space goes, and `rm` frees what it says.

use serde_json::Value;
use snapblk_tests::host::{Host, files_in, list, number};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;

/// `base` has a MiB, and each of three snapshots on it has one block more. All are pushed.
fn with_family() -> Host {
    let host = Host::with_outside_store();
    host.import("base", &noise(1, MIB));
    host.ok("push base");
    for (name, label) in [
        ("job/1", "team=a"),
        ("job/2", "team=b"),
        ("other", "team=a"),
    ] {
        host.ok("create disk --from base");
        host.write_block("disk", 0, 7);
        host.ok(&format!("snapshot disk {name} --label {label} --push"));
        host.ok("rm disk");
    }
    host
}

fn space(value: &Value) -> [usize; 3] {
    ["total_bytes", "exclusive_bytes", "shared_bytes"].map(|field| number(&value[field]))
}

#[test]
fn du_counts_a_shared_layer_once_and_only_frees_it_with_its_last_name() {
    let host = with_family();
    assert_eq!(space(&host.ok("du")), [MIB + 3 * BLOCK, MIB + 3 * BLOCK, 0]);
    assert_eq!(
        space(&host.ok("du job/")),
        [MIB + 2 * BLOCK, 2 * BLOCK, MIB]
    );
    assert_eq!(space(&host.ok("du nothing")), [0; 3]);

    let labelled = host.ok("du job/ --label team=a");
    assert_eq!(list(&labelled["entries"]).len(), 1);
    assert_eq!(space(&labelled["entries"][0]), [MIB + BLOCK, BLOCK, MIB]);
}

#[test]
fn rm_by_label_frees_what_du_and_the_dry_run_have_said() {
    let host = with_family();
    let said = host.ok("du --label team=a")["exclusive_bytes"].take();
    assert_eq!(host.ok("rm --label team=a --dry-run")["freed_bytes"], said);
    assert_eq!(host.ok("rm --label team=a")["freed_bytes"], said);
    assert_eq!(host.names(""), ["base", "job/2"]);
    assert!(list(&host.ok("rm --prefix base --label team")["removed"]).is_empty());
    host.fails("rm base --label team=a", USAGE, "cannot be used with");

    let said = host.ok("du --remote --label team=a")["exclusive_bytes"].take();
    assert!((1..BLOCK).contains(&number(&said)));
    assert_eq!(
        host.ok("rm --remote --label team=a --dry-run")["freed_bytes"],
        said
    );
    host.ok("rm --remote --label team=a");
    assert_eq!(host.ok("gc --remote --grace 0s")["freed_bytes"], said);
    assert_eq!(host.names("--remote"), ["base@1", "job/2@1"]);
}

#[test]
fn what_a_hold_keeps_does_not_count_as_freed() {
    let host = with_family();
    assert!(number(&host.ok("du --remote")["exclusive_bytes"]) > MIB);
    let other = host.neighbour();
    other.ok("create disk --from base");
    assert!(number(&host.ok("du --remote")["exclusive_bytes"]) < BLOCK);
}

#[test]
fn rm_by_label_leaves_the_generations_of_the_same_name_that_lack_it() {
    let host = with_family();
    host.ok("push job/1 --as ab");
    host.ok("create ab --from base --label scratch=yes");
    let removed = host.ok("rm --prefix a --prefix ab --label scratch");
    assert_eq!(list(&removed["removed"]).len(), 1);
    assert_eq!(host.names("a"), ["ab@1"]);
}

#[test]
fn a_dry_run_in_the_store_is_not_stopped_by_a_foreign_key_of_another_name() {
    let host = with_family();
    let manifest = files_in(host.path("store/names")).remove(0);
    std::fs::write(manifest.with_file_name("notes.json"), "{}").unwrap();
    assert_eq!(
        list(&host.ok("rm other --remote --dry-run")["removed"]).len(),
        1
    );
}
