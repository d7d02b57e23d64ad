//! Persistent disks follow their names from host to host, and no version of one is ever lost.

use std::fs;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::Value;
use snapblk_cache::host::root::Root;
use snapblk_tests::host::{Host, files_in, list, number, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;
use crate::s3::behind;

/// One life of the disk `box`: checks its first block, perhaps fills that, and returns how `serve --once` ended.
#[track_caller]
fn live(host: &Host, expected: u8, fill: Option<u8>) -> (i32, Value) {
    let mut server = host.serve("box --once");
    let mut client = server.connect();
    assert_eq!(client.read(0, BLOCK), [expected; BLOCK]);
    fill.inspect(|&fill| client.write(0, &[fill; BLOCK]));
    drop(client);
    let status = server.process.wait().code().unwrap();
    let line = BufReader::new(server.process.0.stdout.take().unwrap())
        .lines()
        .last()
        .unwrap()
        .unwrap();
    (status, serde_json::from_str(&line).unwrap())
}

fn pair() -> [Host; 2] {
    let first = Host::default();
    first.ok("create box --size 1M --persist");
    let second = first.neighbour();
    [first, second]
}

fn state(host: &Host) -> Value {
    host.ok("inspect box")["persistence"]["state"].take()
}

#[test]
fn a_sandbox_follows_its_name_and_a_stop_without_writes_pushes_nothing() {
    let [first, second] = pair();
    let (status, pushed) = live(&first, 0, Some(1));
    assert_eq!(
        (status, &pushed["event"], &pushed["generation"]),
        (0, &"pushed".into(), &1.into())
    );
    second.ok("create box --persist --from no-such-template --size 512K");
    assert_eq!(live(&second, 1, Some(2)).1["generation"], 2);

    // The first host's copy is stale and clean, so it catches up.
    let (_, pushed) = live(&first, 2, None);
    assert_eq!(
        (&pushed["generation"], &pushed["uploaded_bytes"]),
        (&2.into(), &0.into())
    );
    assert_eq!(
        (first.names("--remote").len(), state(&first)),
        (2, "clean".into())
    );
    second.fails("create nope --persist", NOT_FOUND, "--from or --size");
    second.fails("create other --size 1M --keep 2", USAGE, "--persist");
}

#[test]
fn a_clean_disk_can_be_evicted_and_one_that_is_owed_a_push_cannot() {
    let [host, _] = pair();
    live(&host, 0, Some(1));
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
    let server = host.serve("box --prefetch none");
    let mut client = server.connect();
    assert_eq!(client.read(0, BLOCK), [1; BLOCK]);
    client.write(BLOCK, &[2; BLOCK]);
    drop(server);
    host.wait_until_sealed("box@1");
    assert_eq!(host.ok("inspect box")["stored"], "nowhere");
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 0);
    assert_eq!(host.ok("push --owed")["pushes"][0]["generation"], 2);
    assert_eq!(host.ok("inspect box")["stored"], "in_root");
    assert!(list(&host.ok("push --owed")["pushes"]).is_empty());
}

#[test]
fn a_disk_outlives_the_records_of_its_generations() {
    let [first, second] = pair();
    live(&first, 0, Some(1));
    second.ok("create box --persist");
    live(&second, 1, Some(2));
    first.ok("rm box@1");
    live(&first, 2, Some(3));

    // Once its name has left the store, this is the only copy.
    first.wait_until_sealed("box@3");
    first.ok("rm box --remote");
    assert_eq!(
        (
            first.names("--unpushed"),
            &first.ok("cache prune --max-bytes 0")["evicted_layers"]
        ),
        (vec!["box".into()], &0.into())
    );
    assert_eq!(live(&first, 3, None).1["generation"], 4);
}

#[test]
fn an_evicted_disk_holds_its_layers_when_this_host_removes_its_name() {
    let [host, other] = pair();
    live(&host, 0, Some(1));
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
    host.ok("rm box --remote");
    assert_eq!(other.ok("gc --remote --grace 0")["deleted_layers"], 0);
    assert_eq!(live(&host, 1, None).1["generation"], 2);
}

#[test]
fn a_disk_without_changes_is_pushed_again_if_another_host_has_removed_its_name() {
    let [host, other] = pair();
    live(&host, 0, Some(1));
    other.ok("rm box --remote");
    other.ok("gc --remote --grace 0");
    assert_eq!(
        (
            host.ok("push box")["generation"].take(),
            other.export("box")[0]
        ),
        (2.into(), 1)
    );
}

#[test]
fn a_sandbox_that_keeps_one_generation_and_keeps_moving_leaves_no_others_on_its_hosts() {
    for gc in ["gc --remote", "gc --remote --grace 0 --prune-tombstones"] {
        let first = Host::default();
        first.ok("create box --size 1M --persist --keep 1");
        live(&first, 0, Some(1));
        let second = first.neighbour();
        second.ok("create box --persist --keep 1");

        for life in 2..=20 {
            let host = [&second, &first][usize::from(life % 2)];
            live(host, life - 1, Some(life));
            assert_eq!(
                host.names(""),
                ["box".into(), format!("box@{life}")],
                "{gc}"
            );
            host.ok(gc);
        }
    }
}

#[test]
fn a_revert_to_a_generation_is_not_undone_by_a_newer_one() {
    let [first, second] = pair();
    live(&first, 0, Some(1));
    first.ok("revert box box@1");
    assert_eq!(state(&first), "clean");
    second.ok("create box --persist");
    live(&second, 1, Some(2));
    first.ok("revert box box@1");
    assert_eq!(live(&first, 1, None).1["error"]["code"], "diverged");

    // A host that knows of the newer one turns the name back.
    second.ok("revert box box@1");
    assert_eq!(live(&second, 1, None).1["generation"], 3);
}

#[test]
fn a_second_divergence_does_not_prune_the_first() {
    let [first, second] = pair();
    live(&first, 0, Some(1));
    second.ok("create box --persist --keep 1");
    let saved = [(1, 2), (2, 3)].map(|(old, new)| {
        let server = second.serve("box");
        let mut client = server.connect();
        client.write(0, &[10 + new; BLOCK]);
        drop(server);
        live(&first, old, Some(new));
        let name = second.fails("push box", (4, "diverged"), "saved as")["saved"]["name"].take();
        second.ok("revert box box@latest");
        name
    });
    assert_eq!(saved.map(|name| first.export(text(&name))[0]), [12, 13]);
}

#[test]
fn a_store_that_is_away_is_not_made_anew_and_gets_its_hold_when_it_is_back() {
    let [first, second] = pair();
    let server = first.serve("box");
    server.connect().write(0, &noise(1, MIB));
    server.stop();
    second.ok("create box --persist");
    let (store, away) = (first.root.join("store"), first.path("away"));
    second.ok("gc --remote");
    assert!(
        files_in(store.join("holds")).is_empty(),
        "a clean disk is only a copy"
    );

    fs::rename(&store, &away).unwrap();
    let _server = second.serve("box --prefetch none");
    assert!(!store.exists());
    fs::rename(&away, &store).unwrap();
    wait_until("the hold", || files_in(store.join("holds")).len() == 1);
}

#[test]
fn a_push_that_fails_stays_owed_and_is_finished_later() {
    let [first, second] = pair();
    live(&first, 0, Some(1));
    second.ok("create box --persist");
    second.ok("pull box@1");
    second.wait_until_sealed("box@1");
    let (store, away) = (first.root.join("store"), first.path("away"));
    fs::rename(&store, &away).unwrap();
    let (status, said) = live(&second, 1, Some(2));
    assert_eq!(
        (status, &said["error"]["code"], state(&second)),
        (6, &"unavailable".into(), "owed".into())
    );

    // A server that goes on tries again by itself.
    let server = second.serve("box");
    drop(server.connect());
    wait_until("a push to fail", || server.log().contains("ERROR"));
    fs::rename(&away, &store).unwrap();
    wait_until("the push", || first.names("--remote").len() == 2);
    server.stop();
    assert_eq!(state(&second), "clean");
    live(&first, 2, None);
}

pub fn two_writers_lose_nothing(new_host: impl Fn() -> Host) {
    let hosts = [new_host(), new_host()];
    hosts[0].ok("create box --size 1M --persist");
    live(&hosts[0], 0, Some(1));
    hosts[1].ok("create box --persist");
    let servers = hosts.each_ref().map(|host| host.serve("box"));
    let mut clients = servers.each_ref().map(|server| server.connect());
    (2..)
        .zip(&mut clients)
        .for_each(|(fill, client)| client.write(0, &[fill; BLOCK]));
    drop(servers);

    let results = std::thread::scope(|scope| {
        hosts
            .each_ref()
            .map(|host| scope.spawn(|| host.attempt("push box")))
            .map(|push| push.join().unwrap())
    });
    let lost = results.iter().position(|result| result.0 == 4).unwrap();
    let (loser, error, [mine, theirs]) = (
        &hosts[lost],
        &results[lost].1["error"],
        if lost == 0 { [2, 3] } else { [3, 2] },
    );
    assert_eq!(
        (results[1 - lost].0, &error["code"], state(loser)),
        (0, &"diverged".into(), "diverged".into())
    );
    let saved = format!(
        "{}@{}",
        text(&error["saved"]["name"]),
        error["saved"]["generation"]
    );
    let third = new_host();
    assert_eq!(
        [third.export("box")[0], third.export(&saved)[0]],
        [theirs, mine]
    );

    // It keeps its own contents, and is saved only once, until it is reverted.
    assert_eq!(live(loser, mine, None).1["error"]["saved"], error["saved"]);
    loser.ok("revert box box@latest");
    assert_eq!(
        (
            state(loser),
            live(loser, theirs, Some(4)).1["generation"].take()
        ),
        ("clean".into(), 3.into())
    );
}

#[test]
fn two_writers_lose_nothing_in_a_directory() {
    let first = Host::default();
    fs::create_dir_all(first.root.join("store")).unwrap();
    two_writers_lose_nothing(|| first.neighbour());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn two_writers_lose_nothing_in_minio() {
    let minio = Minio::start();
    two_writers_lose_nothing(|| minio.host());
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_disk_that_never_heard_of_its_own_push_has_not_diverged() {
    let (minio, is_cut) = (Minio::start(), Arc::new(AtomicBool::new(true)));
    let switch = Arc::clone(&is_cut);
    let host = behind(&minio, move |request, forward| {
        (!request.is("PUT", "/ids/") || !is_cut.load(SeqCst)).then(|| forward(request))
    });
    host.ok("create box --size 1M --persist");
    assert_eq!(live(&host, 0, Some(1)).0, 6);
    switch.store(false, SeqCst);
    assert_eq!(live(&host, 1, Some(2)).1["generation"], 2);
}

#[test]
fn only_the_newest_generations_are_kept_and_a_stale_host_cannot_take_a_removed_number() {
    let [first, stale] = pair();
    live(&first, 0, Some(1));
    stale.ok("create box --persist");
    let server = stale.serve("box");
    let mut client = server.connect();
    client.write(0, &[9; BLOCK]);
    drop(server);

    first.ok("rm box");
    first.ok("create box --persist --keep 2");
    (1..8).for_each(|fill| _ = live(&first, fill, Some(fill + 1)));
    assert_eq!(
        (first.names("--remote"), first.names("box")),
        (
            vec!["box@7".into(), "box@8".into()],
            ["box", "box@7", "box@8"].map(String::from).into()
        )
    );
    first.ok("rm box --remote");
    stale.fails("push box", (4, "diverged"), "box@8");

    // A new sandbox of that name starts afresh, and after the numbers of the old one.
    let third = first.neighbour();
    third.ok("create box --size 1M --persist");
    assert_eq!(live(&third, 0, Some(1)).1["generation"], 9);
}

#[test]
fn a_running_disk_is_pushed_every_so_often_and_by_hand() {
    let [host, other] = pair();
    let server = host.serve("box --persist-every 100ms --keep 1");
    let mut client = server.connect();
    for fill in 1..=2 {
        client.write(0, &[fill; BLOCK]);
        wait_until("a push", || {
            other.attempt("export box@latest image").0 == 0
                && fs::read(other.path("image")).unwrap()[0] == fill
        });
    }
    assert_eq!(
        (host.ok("push box")["uploaded_layers"].take(), state(&host)),
        (0.into(), "owed".into())
    );

    // A disk that is not persistent can be pushed too, but takes no name from another.
    other.ok("create box --size 1M");
    other.fails("push box", EXISTS, "--as");
    other.ok("create plain --size 1M");
    other.fails("serve plain --keep 1", USAGE, "--persist");
    other.ok("push plain");
    other.serve("plain").connect().write(0, &[5; BLOCK]);
    assert_eq!(
        (
            other.ok("push plain")["generation"].take(),
            host.export("plain")[0]
        ),
        (2.into(), 5)
    );
}

#[test]
fn a_sandbox_that_runs_again_and_again_keeps_a_short_stack() {
    let [host, other] = pair();
    (0..40).for_each(|fill| _ = live(&host, fill, Some(fill + 1)));
    assert!(host.layers("box").len() <= 34);
    assert_eq!(other.export("box")[0], 40);
}

#[test]
fn labels_and_a_time_to_live_travel_with_a_snapshot_and_gc_acts_on_the_time() {
    let host = Host::default();
    host.import("a/base", &noise(1, MIB));
    host.ok("create a/disk --from a/base --label user=ann --ttl 1ms");
    host.ok("create b/box --from a/base --persist --label user=é'%=\" --ttl 1ms");
    host.ok("snapshot a/disk a/kept --push --label user=bob --label tier= --ttl 1h");
    host.ok("snapshot a/disk a/brief --push --ttl 1ms");
    assert_eq!(host.names("--label user"), ["a/disk", "a/kept", "b/box"]);
    assert_eq!(host.names("--label user=é'%=\""), ["b/box"]);
    assert_eq!(
        host.neighbour()
            .names("--remote --label user=bob --label tier="),
        ["a/kept@1"]
    );
    host.fails("create other --size 1M --label user", USAGE, "KEY=VALUE");

    // A served disk, and one that is owed a push, outlive their time.
    host.ok("resize b/box 2M");
    let server = host.serve("a/disk");
    assert_eq!(host.ok("gc --dry-run")["expired"][0]["name"], "a/brief");
    host.ok("gc");
    assert_eq!(host.names(""), ["a/base", "a/disk", "a/kept", "b/box"]);
    server.stop();
    host.ok("push b/box");
    host.ok("gc");
    assert_eq!(host.names(""), ["a/base", "a/kept"]);
    assert_eq!(
        (
            list(&host.ok("gc --remote")["expired"]).len(),
            host.names("--remote")
        ),
        (2, vec!["a/kept@1".into()])
    );
}

#[test]
fn a_prefix_shows_what_only_it_holds_and_is_removed_as_one() {
    let host = Host::with_outside_store();
    for (seed, name) in (1..).zip(["ann/one", "ann/two", "anna/one"]) {
        host.import(name, &noise(seed, MIB));
        host.ok(&format!("push {name}"));
    }
    host.ok("create ann/disk --from ann/one");
    host.ok("create bob/disk --from ann/two");
    let only = host.ok("ls ann/")["exclusive_bytes"].take();
    assert_eq!(
        (number(&only) / MIB, host.names("--unpushed")),
        (1, vec!["ann/disk".into(), "bob/disk".into()])
    );
    assert_eq!(host.ok("rm --prefix ann/")["freed_bytes"], only);
    assert_eq!(
        list(&host.ok("rm --prefix ann/ --remote")["removed"]).len(),
        2
    );
    assert_eq!(
        (host.names(""), host.names("--remote")),
        (
            vec!["anna/one".into(), "bob/disk".into()],
            vec!["anna/one@1".into()]
        )
    );
    host.fails("rm --prefix=", USAGE, "--prefix");
    assert_eq!(
        files_in(host.path("store/names")).len(),
        3,
        "two are tombstones"
    );
}

#[test]
fn gc_writes_the_hold_of_a_disk_that_was_written_and_stopped_while_its_store_was_away() {
    let [first, second] = pair();
    live(&first, 0, Some(1));
    second.ok("create box --persist");
    second.ok("gc --remote");
    let (store, away) = (first.root.join("store"), first.path("away"));
    assert!(files_in(store.join("holds")).is_empty());

    fs::rename(&store, &away).unwrap();
    let server = second.serve("box --prefetch none");
    server.connect().write(BLOCK, &[2; BLOCK]);
    // The fill daemon writes holds only for disks that are being served.
    let daemon_socket = Root::open(&second.root).unwrap().daemon_socket();
    wait_until("the daemon", || daemon_socket.exists());
    drop(server);
    fs::remove_file(daemon_socket).unwrap();
    fs::rename(&away, &store).unwrap();

    // An object that is gone gets no hold.
    let (layers, hidden) = (store.join("layers"), first.path("hidden"));
    fs::rename(&layers, &hidden).unwrap();
    second.ok("gc --remote");
    assert!(files_in(store.join("holds")).is_empty());
    fs::rename(&hidden, &layers).unwrap();

    second.ok("gc");
    wait_until("the hold", || !files_in(store.join("holds")).is_empty());
    first.ok("rm box --remote");
    for _ in 0..2 {
        first.ok("gc --remote --grace 0s");
    }
    second.ok("snapshot box kept");
    assert_eq!(
        second.export("kept")[..2 * BLOCK],
        [[1; BLOCK], [2; BLOCK]].concat()
    );
}

#[test]
fn gc_writes_the_hold_of_a_disk_that_was_partly_evicted_when_it_found_an_object_lost() {
    let [host, other] = pair();
    for block in 0..2 {
        host.write_block("box", block, 1);
    }
    let store = host.root.join("store");
    let [lower, upper] = host.layers("box@2").try_into().unwrap();
    // The lower layer goes first, as the one that was used longest ago.
    let lower = fs::File::open(lower).unwrap();
    lower.set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::remove_dir_all(store.join("layers").join(upper.file_name().unwrap())).unwrap();
    assert_eq!(host.ok("cache prune --max-bytes 0")["evicted_layers"], 1);
    assert_eq!(state(&host), "owed");

    host.ok("gc");
    wait_until("the hold", || !files_in(store.join("holds")).is_empty());
    other.ok("rm box --remote");
    other.ok("gc --remote --grace 0s");
    host.ok("snapshot box kept");
    assert_eq!(host.export("kept")[..2 * BLOCK], [1; 2 * BLOCK]);
}
