//! A catalog that is lost, damaged or out of date costs no layer, and `recover` brings it back.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use snapblk_tests::host::{Host, files_in, list, text};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::checkpoints::kill_at_every_step;
use crate::exit::*;
use crate::watching;

const CATALOG: [&str; 2] = ["catalog.db", "catalog.db-wal"];

/// A host with one of each kind of record. `old` is its catalog from before the last few commands.
fn busy_host() -> Host {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    host.ok("push base");
    host.ok("create box --size 1M --persist --keep 3");
    for name in CATALOG {
        fs::copy(host.root.join(name), host.path(format!("old-{name}"))).unwrap();
    }
    host.write_block("box", 0, 1);
    host.write_block("disk", 0, 2);
    host.ok("snapshot disk later --label tier=gold");
    // Until it has been hashed, a layer may be locked for a moment, and recover then leaves it alone.
    let sealed = host.layers("later").remove(1);
    wait_until("the hash", || sealed.join("hash").exists());
    host.write_block("disk", 1, 3);
    host.ok("cache pin base");
    host.ok("limit disk --requests-per-second 900000");
    host
}

fn put_old_catalog_back(host: &Host) {
    for name in CATALOG {
        fs::copy(host.path(format!("old-{name}")), host.root.join(name)).unwrap();
    }
}

fn data_files(host: &Host) -> Vec<PathBuf> {
    files_in(host.root.join("layers"))
        .into_iter()
        .filter(|file| file.ends_with("data"))
        .collect()
}

fn all_that_is_known(host: &Host) -> [Value; 2] {
    [host.ok("ls"), host.ok("limit disk")]
}

fn assert_contents(host: &Host) {
    let mut image = noise(1, MIB);
    image[..BLOCK].fill(2);
    assert_same(&host.export("later"), &image);
    image[BLOCK..2 * BLOCK].fill(3);
    assert_same(&host.serve("disk").connect().read_all(), &image);
}

#[test]
fn nothing_is_deleted_while_the_catalog_is_lost_and_recover_brings_all_of_it_back() {
    let harms: [fn(&Host); 6] = [
        |host| fs::remove_file(host.root.join("catalog.db")).unwrap(),
        |host| fs::write(host.root.join("catalog.db"), []).unwrap(),
        |host| {
            CATALOG
                .iter()
                .for_each(|name| fs::write(host.root.join(name), noise(2, MIB)).unwrap())
        },
        |host| fs::remove_file(host.root.join("catalog.db-wal")).unwrap(),
        |host| fs::write(host.root.join("catalog.db-wal"), noise(3, MIB)).unwrap(),
        put_old_catalog_back,
    ];
    for harm in harms {
        let host = busy_host();
        let (known, files) = (all_that_is_known(&host), data_files(&host));
        fs::remove_file(host.root.join("catalog.db-shm")).unwrap();
        harm(&host);

        for line in ["gc", "cache prune --max-bytes 0", "rm base", "serve disk"] {
            host.fails(line, CORRUPT, "snapblk recover");
        }
        let (status, verdict, detail) = watching::check(&host, "catalog");
        assert_eq!(
            (status, verdict.as_str(), detail.contains("recover")),
            (1, "failed", true)
        );
        assert_eq!(host.ok("recover --dry-run")["disks"], 2);
        host.fails("ls", CORRUPT, "snapblk recover");
        assert_eq!(data_files(&host), files);

        let recovered = host.ok("recover");
        assert_eq!(
            (&recovered["rebuilt"], list(&recovered["uncertain"])),
            (&true.into(), &[][..])
        );
        assert_eq!(all_that_is_known(&host), known);
        assert_eq!(watching::check(&host, "catalog").1, "ok");
        assert_contents(&host);
    }
}

#[test]
fn recover_changes_nothing_on_a_healthy_root_even_under_a_guest() {
    let host = busy_host();
    let server = host.serve("disk");
    let mut client = server.connect();
    let known = all_that_is_known(&host);
    let recovered = host.ok("recover");
    for field in ["restored", "salvaged", "set_aside", "uncertain", "warnings"] {
        assert!(list(&recovered[field]).is_empty(), "{recovered}");
    }
    assert_eq!(
        (&recovered["rebuilt"], all_that_is_known(&host)),
        (&false.into(), known)
    );

    // A server outlives the loss, and turns to the new catalog.
    fs::remove_file(host.root.join("catalog.db")).unwrap();
    client.write(0, &[9; BLOCK]);
    assert_eq!(host.ok("recover")["rebuilt"], true);
    host.ok("snapshot disk since");
    assert_eq!(host.export("since")[0], 9);
}

#[test]
fn a_recovery_that_is_killed_at_any_step_can_be_run_again() {
    let host = busy_host();
    let known = all_that_is_known(&host);
    let lose = |_: &str| {
        put_old_catalog_back(&host);
        "recover".into()
    };
    kill_at_every_step(&host, lose, |label, _| {
        host.attempt("gc");
        host.ok("recover");
        assert_eq!(all_that_is_known(&host), known, "{label}");
    });
    assert_contents(&host);
}

#[test]
fn a_layer_that_nothing_explains_is_kept_and_reported_until_it_has_a_record() {
    let (host, other) = (
        Host::with_disk(&noise(1, MIB)),
        Host::with_disk(&noise(2, MIB)),
    );
    let stray = other.layers("base").remove(0);
    let id = stray.file_name().unwrap().to_str().unwrap();
    fs::rename(&stray, host.root.join("layers").join(id)).unwrap();

    assert_eq!(host.ok("gc")["unknown_layers"][0], id);
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 0);
    assert_eq!(watching::check(&host, "catalog").1, "failed");
    let name = format!("recovered/{id}");
    assert_eq!(host.ok("recover")["salvaged"][0]["name"], name);
    assert_same(&host.export(&name), &noise(2, MIB));
    assert!(host.ok(&format!("rm {name}"))["freed_bytes"].as_u64() >= Some(MIB as u64));

    let reason = other.ok("recover")["uncertain"][0]["reason"].take();
    assert!(text(&reason).contains(id), "{reason}");
}

#[test]
fn without_a_journal_every_layer_is_saved_and_the_store_gives_back_what_was_pushed() {
    let host = busy_host();
    for name in ["catalog.db", "journal"] {
        fs::remove_file(host.root.join(name)).unwrap();
    }
    host.fails("gc", CORRUPT, "snapblk recover");
    let recovered = host.ok("recover");
    assert!(text(&recovered["warnings"][0]).contains("no journal"));
    assert_eq!(host.names("b"), ["base@1", "box@1"]);
    let salvaged = |kind: &str| {
        let entry = list(&recovered["salvaged"])
            .iter()
            .find(|entry| entry["kind"] == kind)
            .unwrap_or_else(|| panic!("no {kind} was saved: {recovered}"));
        text(&entry["name"]).to_owned()
    };
    assert_eq!(host.export(&salvaged("snapshot"))[..BLOCK], [2; BLOCK]);
    assert_eq!(
        host.serve(&salvaged("disk")).connect().read(BLOCK, BLOCK),
        [3; BLOCK]
    );
}

#[test]
fn a_catalog_that_is_rolled_back_with_no_journal_to_show_it_is_found_out_by_its_overlays() {
    let host = busy_host();
    let mut written = data_files(&host);
    written.retain(|file| fs::read(file).unwrap().iter().any(|&byte| byte != 0));
    fs::remove_file(host.root.join("journal")).unwrap();
    fs::remove_file(host.root.join("catalog.db-shm")).unwrap();
    put_old_catalog_back(&host);
    host.fails("gc", CORRUPT, "snapblk recover");
    let recovered = host.ok("recover");
    let uncertain = Vec::from_iter(
        list(&recovered["uncertain"])
            .iter()
            .map(|doubt| text(&doubt["name"])),
    );
    assert_eq!(uncertain, ["box", "disk"]);
    host.ok("gc");
    assert!(written.iter().all(|file| file.exists()));
    assert_same(&host.serve("disk").connect().read_all(), &noise(1, MIB));
}
