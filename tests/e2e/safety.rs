//! Every report and every deletion has the same answer to where the data is safe.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_tests::host::{Host, files_in, list, number, text};
use snapblk_tests::process::Process;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::checkpoints::kill_at_every_step;
use crate::exit::*;

/// What `ls --unpushed`, `inspect` and `stats` say of the snapshot `base`.
fn reports(host: &Host) -> (bool, String, usize) {
    let inspected = host.ok("inspect base");
    let is_at_risk = host.names("--unpushed") == ["base"];
    assert_eq!(inspected["pushed"], !is_at_risk);
    (
        is_at_risk,
        text(&inspected["stored"]).into(),
        number(&host.ok("stats")["host"]["unpushed_bytes"]) / MIB,
    )
}

/// Leaves the persistent disk `box` with a write that was never pushed.
fn write_and_crash(host: &Host, fill: u8) {
    let server = host.serve("box");
    let mut client = server.connect();
    client.write(0, &[fill; BLOCK]);
    drop(server);
}

#[test]
fn a_store_inside_the_root_is_not_safe_from_the_loss_of_the_host() {
    let host = Host::default();
    host.import("base", &noise(1, MIB));
    host.ok("push base");
    assert_eq!(reports(&host), (true, "in_root".into(), 1));
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
    assert_eq!(reports(&host), (true, "in_root".into(), 1));
    host.ok("push base --store outside");
    assert_eq!(reports(&host), (false, "outside".into(), 0));
    host.ok("rm base --remote --store outside");
    assert_eq!(reports(&host), (true, "in_root".into(), 1));
    host.ok("rm base --remote");
    assert_eq!(reports(&host), (true, "nowhere".into(), 1));
}

#[test]
fn a_damaged_layer_stays_until_a_sound_copy_has_arrived() {
    let host = Host::with_outside_store();
    host.import("base", &noise(1, MIB));
    host.ok("push base");
    let data = host.layers("base")[0].join("data");
    let truncate = || {
        File::options()
            .write(true)
            .open(&data)
            .unwrap()
            .set_len((MIB - BLOCK) as u64)
            .unwrap()
    };
    truncate();
    assert_same(&host.export("base"), &noise(1, MIB));

    host.ok("rm base --remote");
    host.ok("gc --remote --grace 0s");
    truncate();
    for line in [
        "export base file",
        "verify base",
        "create disk --from base",
        "push base",
        "flatten base flat",
    ] {
        // A disk can be made on it, but never served.
        if host.attempt(line).0 == 0 {
            host.fails("serve disk", CORRUPT, "stays as it is");
        } else {
            host.fails(line, CORRUPT, "stays as it is");
        }
        assert_same(&fs::read(&data).unwrap(), &noise(1, MIB)[..MIB - BLOCK]);
    }
}

#[test]
fn eviction_reads_the_stores_copy_back_and_keeps_a_layer_whose_copy_is_damaged_or_gone() {
    let harms: [fn(&Host); 3] = [
        |host| {
            let object = File::options()
                .write(true)
                .open(&files_in(host.path("store/layers"))[0]);
            object.unwrap().write_all_at(b"damage", 9000).unwrap();
        },
        |host| fs::remove_dir_all(host.path("store/layers")).unwrap(),
        |host| fs::remove_dir_all(host.path("store/names")).unwrap(),
    ];
    for harm in harms {
        let host = Host::with_outside_store();
        host.import("base", &noise(1, MIB));
        host.ok("push base");
        harm(&host);
        let pruned = host.ok("cache prune --max-bytes 0");
        assert_eq!(
            (
                &pruned["evicted_layers"],
                list(&pruned["unconfirmed"]).len()
            ),
            (&0.into(), 1)
        );
        assert!(reports(&host).0);
        host.ok("push base");
        assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
        assert_same(&host.export("base"), &noise(1, MIB));
    }
}

#[test]
fn a_disk_that_was_never_written_owes_nothing_and_takes_no_name() {
    let first = Host::with_outside_store();
    fs::create_dir(first.path("store")).unwrap();
    let second = first.neighbour();
    for host in [&first, &second] {
        host.ok("create box --size 1M --persist");
    }
    assert!(list(&first.ok("push --owed")["pushes"]).is_empty());
    first.serve("box").stop();
    drop(first.serve("box"));
    assert!(list(&first.ok("push --owed")["pushes"]).is_empty());
    assert!(first.names("--remote").is_empty());

    second.write_block("box", 0, 1);
    assert_eq!(first.serve("box").connect().read(0, BLOCK), [1; BLOCK]);
    assert_eq!(first.names("--remote"), ["box@1"]);
}

#[test]
fn rm_says_what_it_loses_and_can_be_told_to_lose_nothing() {
    let host = Host::default();
    host.ok("create box --size 1M --persist");
    write_and_crash(&host, 1);
    host.import("local", &noise(1, MIB));
    host.ok("create blank --from local");
    host.fails(
        "rm --if-pushed blank box",
        UNPUSHED,
        "\"box\" has data that no store has",
    );
    host.fails("rm --if-pushed blank local", UNPUSHED, "push it first");
    assert_eq!(host.ok("rm --if-pushed blank")["lost_bytes"], 0);
    assert_eq!(host.ok("rm --dry-run box local")["lost_bytes"], MIB + BLOCK);
    host.ok("push --owed");
    assert_eq!(host.ok("rm --if-pushed box")["lost_bytes"], 0);

    host.ok("create box --persist");
    write_and_crash(&host, 2);
    let output = host.command("--json --quiet rm box").output().unwrap();
    assert!(output.status.success());
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("still owed a push")
    );
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["lost_bytes"],
        BLOCK
    );
}

#[test]
fn an_export_keeps_the_mode_of_the_file_that_it_replaces() {
    let host = Host::with_disk(&noise(1, MIB));
    for (file, mode) in [("secret.img", 0o600), ("shared.vhs", 0o664)] {
        fs::write(host.path(file), "old").unwrap();
        fs::set_permissions(host.path(file), fs::Permissions::from_mode(mode)).unwrap();
        host.ok(&format!("export base {file}"));
        assert_eq!(
            fs::metadata(host.path(file)).unwrap().permissions().mode() & 0o777,
            mode
        );
    }
}

#[test]
fn a_killed_snapshot_does_not_make_a_disk_that_was_never_written_look_changed() {
    let host = Host::default();
    host.ok("create box --size 1M --persist");
    let prepare = |label: &str| format!("snapshot box {label}");
    kill_at_every_step(&host, prepare, |label, _| {
        host.serve("box").stop();
        assert!(host.names("--remote").is_empty(), "{label}");
    });
}

#[test]
fn a_disk_that_has_the_last_copy_of_what_it_was_made_from_is_pushed_and_never_replaced() {
    let first = Host::with_outside_store();
    fs::create_dir(first.path("store")).unwrap();
    first.import("precious", &noise(1, MIB));
    first.ok("create box --persist --from precious");
    assert!(list(&first.ok("push --owed")["pushes"]).is_empty());
    first.ok("rm precious");
    let second = first.neighbour();
    second.ok("create box --persist --size 1M");
    second.write_block("box", 0, 1);

    let saved = first.copy().fails("push --owed", DIVERGED, "saved as")["saved"]["name"].take();
    assert_same(&second.export(text(&saved)), &noise(1, MIB));
    assert!(first.serve("box").connect().holds(&noise(1, MIB)));
}

#[test]
fn a_clean_disk_whose_stored_copy_is_found_to_be_lost_owes_a_push() {
    for lost in ["layers", "names"] {
        let host = Host::default();
        host.ok("create box --size 1M --persist");
        host.write_block("box", 0, 1);
        fs::remove_dir_all(host.root.join("store").join(lost)).unwrap();
        assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 0);
        assert_eq!(list(&host.ok("push --owed")["pushes"]).len(), 1, "{lost}");
        assert_eq!(host.neighbour().export("box")[0], 1);
    }
}

#[test]
fn if_pushed_notices_a_generation_that_goes_while_it_waits_for_the_catalog() {
    let host = Host::with_outside_store();
    host.import("base", &noise(1, MIB));
    let store = text(&host.ok("push base")["store"]).to_owned();

    let catalog = Catalog::open(&Root::open(&host.root).unwrap()).unwrap();
    let removal = catalog.edit(|edit| {
        let removal = Process::spawn(&mut host.command("--quiet rm base --if-pushed"));
        std::thread::sleep(std::time::Duration::from_millis(500));
        edit.forget_generation(&store, &"base".parse()?, 1)?;
        Ok(removal)
    });
    assert_eq!(removal.unwrap().wait().code(), Some(UNPUSHED.0));
}
