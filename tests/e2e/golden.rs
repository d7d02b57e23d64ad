//! What a release has stored opens whole in every later one. `tests/golden` has a root for each format version.

use std::fs;
use std::process::Command;

use serde_json::json;
use snapblk_tests::host::{Host, files_in, list};
use snapblk_tests::process::{tool, wait_until};
use snapblk_tests::{BLOCK, assert_same};

use crate::containers::images;
use crate::memory;

/// Where a golden root takes itself to be.
const USUAL_ROOT: &str = "/var/lib/snapblk";

/// Those of the snapshots `base`, `team/later` and `far`, and of the disk `disk`.
fn contents() -> [Vec<u8>; 4] {
    let mut base: Vec<u8> = (0..=250).cycle().take(70 * BLOCK + 512).collect();
    base[2 * BLOCK..4 * BLOCK].fill(0);
    let mut later = base.clone();
    later[512..1024].fill(7);
    later[8 * BLOCK..10 * BLOCK].fill(0);
    let mut disk = later.clone();
    disk[20 * BLOCK..21 * BLOCK].fill(8);
    disk[30 * BLOCK..31 * BLOCK].fill(0);
    [
        base,
        later,
        (1..=251).cycle().take(1024 * BLOCK).collect(),
        disk,
    ]
}

/// Stores one of everything: each table has rows, each file of a layer exists, and each optional field is set somewhere.
pub fn make(host: &Host) {
    let [base, later, far, disk] = contents();
    let write = |image: &[u8], blocks: &[usize]| {
        let server = host.serve("disk");
        let mut client = server.connect();
        blocks
            .iter()
            .for_each(|block| client.write(block * BLOCK, &image[block * BLOCK..][..BLOCK]));
        (0..10).for_each(|n| _ = client.read((n * 7 % 16) * 4 * BLOCK, BLOCK));
        drop(client);
        server.stop();
    };
    host.add_disk(&base);
    write(&later, &[0, 8, 9]);
    host.ok("snapshot disk team/later --label tier=gold --ttl 36500d --push");
    write(&disk, &[20, 30]);
    let hints = || files_in(host.root.join("store/hints"));
    wait_until("the hints to be shared", || {
        hints()
            .iter()
            .any(|file| !file.to_str().unwrap().contains("/.upload"))
    });
    host.import("gone", &[9; BLOCK]);
    for line in [
        "push base",
        "cache pin team/later",
        "limit disk --max-overlay-bytes 1G --requests-per-second 900000 --bytes-per-second 9G",
        "create box --from base --persist --keep 3 --persist-every 1h --ttl 36500d",
        "push box",
        "push gone",
        "rm gone",
        "rm gone --remote",
        "gc --remote",
        "create machine --from base",
        "export team/later later.vhs",
    ] {
        host.ok(line);
    }
    memory::attach(host, "machine early", &base[..70 * BLOCK]);
    memory::attach(host, "machine vm --push", &later[..70 * BLOCK]);
    host.ok("rm machine early");
    images::greeter(host, "greeter", &["--config.env", "A=b"]);
    host.ok("import oci:layout:greeter image --size 16M");

    let other = host.neighbour();
    other.import("far", &far);
    other.ok("push far");
    host.ok("create thin --from far");
    let server = host.serve("thin --prefetch none");
    server.connect().read(0, BLOCK);
    server.stop();
    wait_until("the layer to be hashed", || {
        host.layers("team/later")[1].join("hash").exists()
    });
}

pub fn check(host: &Host) {
    let [base, later, far, disk] = contents();
    assert_eq!(
        host.names(""),
        [
            "base",
            "box",
            "box@1",
            "disk",
            "far@1",
            "image",
            "team/later",
            "thin",
            "vm"
        ]
    );
    assert_eq!(
        host.ok("verify team/later")["stack"][1]["verdict"],
        "matches"
    );
    assert_same(&host.serve("disk").connect().read_all(), &disk);
    for reader in [&host.neighbour(), host] {
        assert_same(&reader.export("base"), &base);
        assert_same(&reader.export("team/later"), &later);
        memory::assert_has(reader, "vm", &later[..70 * BLOCK]);
        assert_eq!(reader.names("--remote --label tier=gold"), ["team/later@1"]);
    }
    host.ok("import later.vhs imported");
    assert_same(&host.export("imported"), &later);
    for (line, field, expected) in [
        ("inspect team/later", "/pinned", json!(true)),
        ("inspect box", "/persistence/state", json!("clean")),
        ("inspect box", "/persistence/keep", json!(3)),
        ("inspect box", "/persistence/every_ms", json!(3_600_000)),
        (
            "inspect box",
            "/persistence/ttl_ms",
            json!(36_500 * 86_400_000_u64),
        ),
        ("inspect image", "/image/env", json!(["A=b"])),
        ("inspect thin", "/stack/0/state", json!("filling")),
        ("limit disk", "/limits/max_overlay_bytes", json!(1 << 30)),
        ("limit disk", "/limits/requests_per_second", json!(900_000)),
        ("limit disk", "/limits/bytes_per_second", json!(9_u64 << 30)),
        ("stats", "/host/holds", json!(1)),
        // Its fingerprint still says that it has not changed.
        ("push box", "/generation", json!(1)),
    ] {
        assert_eq!(
            host.ok(line).pointer(field),
            Some(&expected),
            "{line}: {field}"
        );
    }
    assert!(host.ok("inspect team/later")["expires"].is_string());
    host.ok("create fork --from vm");
    assert_eq!(
        list(&host.ok("inspect fork")["vm"]["memory"]["layers"]).len(),
        2
    );

    let collected = host.ok("gc --remote --grace 0s");
    assert_eq!(
        (
            &collected["deleted_layers"],
            &collected["holds"][0]["layers"][0]
        ),
        (&1.into(), &host.ok("inspect thin")["layers"][0])
    );
    assert_same(&host.serve("thin").connect().read_all(), &far);
    assert_eq!(host.ok("push base --as gone")["generation"], 2);

    let cold = host.neighbour();
    cold.ok("create disk --from team/later");
    assert_eq!(fs::read_dir(cold.root.join("hints")).unwrap().count(), 1);
    cold.ok("create box --persist");
    assert_same(&cold.serve("box").connect().read_all(), &base);
}

/// A root knows its default store by path.
fn relocate(host: &Host, from: &str, to: &str) {
    let mut columns =
        String::from("names.store origins.store origins.origin persistent.standing holds.store");
    if let Ok(journal) = fs::read_to_string(host.root.join("journal")) {
        columns.push_str(" stores.url attempts.store changes.subjects");
        let relocated = journal.lines().map(|line| {
            let json = line.split_once(' ').unwrap().1.replace(from, to);
            format!("{} {json}\n", &blake3::hash(json.as_bytes()).to_hex()[..16])
        });
        fs::write(host.root.join("journal"), String::from_iter(relocated)).unwrap();
    }
    let update = |(table, column)| {
        format!("UPDATE {table} SET {column} = replace({column}, '{from}', '{to}');")
    };
    let updates: String = columns
        .split(' ')
        .filter_map(|column| column.split_once('.'))
        .map(update)
        .collect();
    let script = format!("{updates} VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
    tool(
        Command::new("sqlite3")
            .arg(host.root.join("catalog.db"))
            .arg(script),
    );
}

/// Takes the traces of this machine out of a root, and returns the path of its archive. `variable` can choose that.
pub fn pack(host: &Host, variable: &str, members: &[&str]) -> String {
    relocate(host, host.root.to_str().unwrap(), USUAL_ROOT);
    for hold in files_in(host.root.join("store/holds")) {
        let mut object: serde_json::Value =
            serde_json::from_slice(&fs::read(&hold).unwrap()).unwrap();
        (object["host"], object["root"]) = ("host".into(), USUAL_ROOT.into());
        fs::write(hold, object.to_string()).unwrap();
    }
    let scratch = host.path("golden.tar.zst").display().to_string();
    let archive = std::env::var(variable).unwrap_or(scratch);
    let options =
        "--sparse --zstd --exclude root/run --exclude root/reserve --exclude catalog.db-* -cf";
    let mut pack = Command::new("tar");
    tool(
        pack.args(options.split(' '))
            .arg(&archive)
            .args(members)
            .current_dir(host.path("")),
    );
    archive
}

fn unpack(archive: &str) -> Host {
    let host = Host::default();
    tool(
        Command::new("tar")
            .args(["-xf", archive])
            .current_dir(host.path("")),
    );
    relocate(&host, USUAL_ROOT, host.root.to_str().unwrap());
    host
}

#[test]
fn a_root_and_a_store_of_format_1_open_whole() {
    check(&unpack(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/golden/format-1.tar.zst"
    )));
}

pub fn check_with_and_without_its_catalog(archive: &str, check: fn(&Host)) {
    check(&unpack(archive));

    let from_journal = unpack(archive);
    fs::remove_file(from_journal.root.join("catalog.db")).unwrap();
    from_journal.ok("recover");
    check(&from_journal);
}

#[test]
fn a_root_with_a_journal_and_a_store_with_an_id_open_whole() {
    check_with_and_without_its_catalog(
        concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/golden/format-1-journal.tar.zst"
        ),
        check,
    );
}

#[test]
fn what_this_release_stores_would_make_a_golden_root() {
    let host = Host::default();
    make(&host);
    let archive = pack(&host, "SNAPBLK_TEST_GOLDEN", &["root", "later.vhs"]);
    check_with_and_without_its_catalog(&archive, check);
}
