//! A leased name has one writer, and a host that comes back from the dead takes no name from a live one.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::BLOCK;
use snapblk_tests::client::{Client, IO_ERROR, OK};
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, Server, files_in, list, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::process::{signal, tool, wait_for, wait_until};
use snapblk_tests::proxy::Message;

use crate::events::{await_event, codes};
use crate::exit::*;
use crate::released::{release, running};
use crate::s3::behind;

/// A lease that no test could wait out, and one that each can.
const LONG: &str = "1h";
const SHORT: &str = "3s";
const SHORT_TIME: Duration = Duration::from_secs(3);

/// Two hosts that have `box`, whose first block is filled with 1. Only the first was told of the lease.
fn pair(lease: &str) -> [Host; 2] {
    // Its root has the store, in which a beat that was slow to sync would look like a dead host.
    let first = Host::in_memory();
    let second = first.neighbour();
    share([first, second], lease)
}

fn share([first, second]: [Host; 2], lease: &str) -> [Host; 2] {
    first.ok(&format!("create box --size 1M --persist --lease {lease}"));
    first.write_block("box", 0, 1);
    second.ok("create box --persist");
    assert!(second.ok("inspect box")["persistence"]["lease_ms"].is_u64());
    [first, second]
}

/// Serves `box`, checks its first block, and fills that.
#[track_caller]
fn serve_and_write(host: &Host, flags: &str, expected: u8, fill: u8) -> (Server, Client) {
    let server = host.serve(&format!("box {flags}"));
    let mut client = server.connect();
    assert_eq!(client.read(0, BLOCK), [expected; BLOCK]);
    client.write(0, &[fill; BLOCK]);
    (server, client)
}

/// Offers a write, and checks that it waits.
#[track_caller]
fn assert_write_waits(client: &mut Client, fill: u8) {
    client.offer_write(1, 0, &[fill; BLOCK]);
    client.publish();
    assert_eq!(client.reap_within(Duration::from_millis(300)), None);
}

fn first_byte(host: &Host, name: &str) -> u8 {
    host.export(&format!("{name}@latest"))[0]
}

#[track_caller]
fn assert_saved(host: &Host, error: &Value, fill: u8) {
    let name = text(&error["saved"]["name"]);
    assert!(name.starts_with("box.diverged-"), "{error}");
    assert_eq!(first_byte(host, name), fill);
}

/// The process that renews a root's leases.
pub fn heartbeat(host: &Host) -> Option<u32> {
    let has = |pid: u32, file: &str, part: &str| {
        let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).contains(part)
    };
    let root = host.root.to_str().unwrap();
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .find(|&pid| has(pid, "cmdline", "snapblk-heartbeat") && has(pid, "environ", root))
}

/// A beat that was under way when its server died or froze would show a watcher a sign of life.
pub fn await_last_beat(host: &Host) {
    wait_until("the heartbeat to end", || heartbeat(host).is_none());
}

#[test]
fn a_second_host_is_told_who_runs_the_sandbox() {
    let [first, second] = pair(SHORT);
    let (_server, _client) = serve_and_write(&first, "", 1, 2);
    let holder = first.root.to_str().unwrap();
    second.fails("serve box", BUSY, holder);
    second.fails("mount box box.img", BUSY, holder);
    second.import("other", &[9; BLOCK]);
    second.fails("push other --as box", BUSY, holder);
    first.fails("serve box", BUSY, "already serves it");

    let reader = second.serve("box --read-only");
    assert_eq!(reader.connect().read(0, BLOCK), [1; BLOCK]);
}

#[test]
fn a_planned_move_does_not_wait_and_leaves_no_gap() {
    let hosts = pair(LONG);
    for fill in 1..5 {
        let (server, client) = serve_and_write(&hosts[usize::from(fill % 2)], "", fill, fill + 1);
        drop(client);
        server.stop();
    }
    let expected = ["box@1", "box@2", "box@3", "box@4", "box@5"];
    assert_eq!(hosts[0].names("--remote"), expected);

    hosts[0].import("other", &[9; BLOCK]);
    assert_eq!(hosts[0].ok("push other --as box")["generation"], 6);
    assert_eq!(hosts[1].serve("box").connect().read(0, BLOCK), [9; BLOCK]);
}

#[test]
fn a_dead_host_is_replaced_after_the_whole_length_and_its_writes_are_kept() {
    let [first, second] = pair(SHORT);
    drop(serve_and_write(&first, "", 1, 2));
    await_last_beat(&first);

    let start = Instant::now();
    let (server, client) = serve_and_write(&second, "", 1, 3);
    assert!(start.elapsed() >= SHORT_TIME);
    let error = first.fails("push --owed", DIVERGED, "saved as");
    assert_saved(&second, &error, 2);

    drop(client);
    server.stop();
    assert_eq!(first_byte(&first, "box"), 3);
}

#[test]
fn a_taker_that_has_pushed_nothing_and_gone_still_fences_the_old_holder() {
    let [first, second] = pair(LONG);
    drop(serve_and_write(&first, "", 1, 2));
    second.serve("box --take-over").stop();
    assert_saved(&second, &first.fails("push box", DIVERGED, "saved as"), 2);
    assert_eq!(first_byte(&second, "box"), 1);

    first.ok("revert box box@latest");
    first.write_block("box", 0, 3);
    assert_eq!(first_byte(&second, "box"), 3);
}

#[test]
fn a_sandbox_that_fails_back_never_goes_on_from_the_dead_hosts_fork() {
    let [first, second] = pair(LONG);
    drop(serve_and_write(&first, "", 1, 2));
    let (server, mut client) = serve_and_write(&second, "--take-over", 1, 3);
    first.fails("serve box --take-over", DIVERGED, "saved as");
    client.write(0, &[4; BLOCK]);
    drop(client);
    server.stop();

    assert_saved(&second, &first.fails("serve box", DIVERGED, "saved as"), 2);
    second.write_block("box", 0, 5);
    first.ok("revert box box@latest");
    serve_and_write(&first, "", 5, 6);
}

#[test]
fn a_fork_does_not_take_the_lease_of_a_host_that_is_only_silent() {
    let [first, second] = pair(SHORT);
    drop(serve_and_write(&first, "", 1, 2));
    let (silent, mut client) = serve_and_write(&second, "--take-over", 1, 3);
    signal(silent.keeper, Signal::STOP);
    await_last_beat(&second);
    first.fails("serve box", DIVERGED, "saved as");
    signal(silent.keeper, Signal::CONT);
    await_event(&second, "box", "lease_regained");
    client.write(0, &[4; BLOCK]);
}

#[test]
fn a_host_whose_server_died_needs_no_wait_to_go_on_or_to_push() {
    let [first, second] = pair(LONG);
    drop(serve_and_write(&first, "", 1, 2));
    drop(serve_and_write(&first, "", 2, 3));
    assert_eq!(first.ok("push --owed")["pushes"][0]["generation"], 2);
    serve_and_write(&second, "", 3, 4);
}

#[test]
fn a_copy_of_a_root_must_watch_the_lease_as_a_rebooted_host_must() {
    let [first, _] = pair(SHORT);
    let (server, client) = serve_and_write(&first, "", 1, 2);
    drop((server, client));
    await_last_beat(&first);
    let copy = first.copy();

    let (server, client) = serve_and_write(&first, "", 2, 2);
    copy.fails("serve box", BUSY, "is renewing it");
    copy.fails("push --owed", BUSY, "holds the lease");
    drop((server, client));
    await_last_beat(&first);
    copy.ok("push --owed");
    assert_eq!(first_byte(&first, "box"), 2);
}

#[test]
fn the_worker_of_a_frozen_server_stops_writing_by_itself() {
    let [first, second] = pair(SHORT);
    let (mut frozen, mut client) = serve_and_write(&first, "", 1, 2);
    signal(frozen.keeper, Signal::STOP);
    await_last_beat(&first);
    let (_server, _client) = serve_and_write(&second, "", 1, 3);
    assert_write_waits(&mut client, 4);
    assert_eq!(client.read(0, BLOCK), [2; BLOCK]);

    signal(frozen.keeper, Signal::CONT);
    await_event(&first, "box", "lease_lost");
    let diverged = await_event(&first, "box", "diverged");
    assert_eq!(first_byte(&second, text(&diverged["snapshot"])), 2);
    drop(client);
    signal(frozen.keeper, Signal::TERM);
    assert_eq!(frozen.process.wait().code(), Some(DIVERGED.0));
    first.fails("serve box", BUSY, "is renewing it");
}

#[test]
fn a_live_host_that_is_taken_over_soon_stops_and_its_writes_then_fail() {
    let [first, second] = pair(SHORT);
    let (_old, mut client) = serve_and_write(&first, "--io-deadline 200ms", 1, 2);
    let (_new, _client) = serve_and_write(&second, "--take-over", 1, 3);
    await_event(&first, "box", "lease_lost");
    assert_eq!(client.try_write(0, &[4; BLOCK]), IO_ERROR);
    assert_eq!(client.try_flush(), IO_ERROR);
    let diverged = await_event(&first, "box", "diverged");
    assert_eq!(first_byte(&second, text(&diverged["snapshot"])), 2);
}

#[test]
fn a_mount_obeys_a_lease_unless_the_kernel_would_complete_its_writes() {
    let [first, second] = pair(SHORT);
    first.fails("mount box box.img --cache writeback", USAGE, "--cache read");
    let _mount = first.mount("box box.img --io-deadline 200ms");
    let file = fs::File::options().write(true).open(first.path("box.img"));
    let file = file.unwrap();
    file.write_all_at(&[2; BLOCK], 0).unwrap();
    second.fails("serve box", BUSY, "is renewing it");

    let _taker = second.mount("box box.img --take-over");
    await_event(&first, "box", "lease_lost");
    assert!(file.write_all_at(&[3; BLOCK], 0).is_err());
}

#[test]
fn a_lease_outlasts_its_heartbeat_and_its_worker() {
    let [first, second] = pair(SHORT);
    let (server, mut client) = serve_and_write(&first, "", 1, 2);
    let killed = wait_for("a heartbeat", || heartbeat(&first));
    signal(killed, Signal::KILL);
    signal(first.worker("box"), Signal::KILL);
    thread::sleep(SHORT_TIME);
    client.write(0, &[3; BLOCK]);
    second.fails("serve box", BUSY, "is renewing it");

    drop(client);
    server.stop();
    await_last_beat(&first);
    assert_eq!(first_byte(&second, "box"), 3);
    assert_eq!(files_in(first.root.join("store/leases/names")).len(), 1);
}

#[test]
fn a_heartbeat_that_is_frozen_is_replaced() {
    let [first, _] = pair(SHORT);
    let (_server, mut client) = serve_and_write(&first, "", 1, 2);
    let frozen = wait_for("a heartbeat", || heartbeat(&first));
    signal(frozen, Signal::STOP);
    await_event(&first, "box", "lease_expired");
    let written = client.try_write(0, &[3; BLOCK]);
    signal(frozen, Signal::KILL);
    assert_eq!(written, OK);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_taker_survives_the_lost_replies_of_its_notice_and_its_own_fence() {
    let minio = Minio::start();
    let [refuses_notice, loses_fence] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let switches = (Arc::clone(&refuses_notice), Arc::clone(&loses_fence));
    let second = behind(&minio, move |request, forward| {
        if request.is("PUT", "/taken-") && switches.0.swap(false, SeqCst) {
            return Some(Message::error(403, "AccessDenied"));
        }
        let answer = forward(request);
        let is_fence = request.is("PUT", "/team/names/");
        (!(is_fence && switches.1.swap(false, SeqCst))).then_some(answer)
    });
    let [first, second] = share([minio.host(), second], SHORT);
    let (old, client) = serve_and_write(&first, "", 1, 2);
    refuses_notice.store(true, SeqCst);
    second.fails("serve box --take-over", UNAVAILABLE, "taken-");
    let taker = serve_and_write(&second, "--take-over", 1, 3);
    await_event(&first, "box", "lease_lost");
    drop((old, client, taker));

    // A root that has moved cannot tell that the lease is its own, just like one that has rebooted.
    await_last_beat(&second);
    let rebooted = second.copy();
    loses_fence.store(true, SeqCst);
    rebooted.ok("push --owed");
    assert!(!loses_fence.load(SeqCst));
    assert_eq!(first_byte(&first, "box"), 3);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn writes_wait_while_the_store_is_away_and_go_on_unless_another_host_has_come() {
    let minio = Minio::start();
    let is_cut_off = Arc::new(AtomicBool::new(false));
    let switch = Arc::clone(&is_cut_off);
    let first = behind(&minio, move |request, forward| {
        (!switch.load(SeqCst)).then(|| forward(request))
    });
    let [first, second] = share([first, minio.host()], SHORT);
    let (_server, mut client) = serve_and_write(&first, "", 1, 2);

    is_cut_off.store(true, SeqCst);
    await_event(&first, "box", "lease_expired");
    assert_write_waits(&mut client, 3);
    is_cut_off.store(false, SeqCst);
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    await_event(&first, "box", "lease_regained");

    is_cut_off.store(true, SeqCst);
    wait_until("it to run out again", || {
        let mut of_lease = codes(&first, "box").into_iter();
        of_lease.rfind(|code| code.starts_with("lease")).unwrap() == "lease_expired"
    });
    let (_taker, _client) = serve_and_write(&second, "", 1, 4);
    assert_write_waits(&mut client, 5);
    is_cut_off.store(false, SeqCst);
    await_event(&first, "box", "lease_lost");
    let diverged = await_event(&first, "box", "diverged");
    assert_eq!(first_byte(&second, text(&diverged["snapshot"])), 3);
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_beat_takes_as_many_requests_for_several_disks_as_for_one() {
    let minio = Minio::start();
    let counts = Arc::new([(); 2].map(|()| AtomicUsize::new(0)));
    let counters = Arc::clone(&counts);
    let host = behind(&minio, move |request, forward| {
        let [beats, all] = &*counters;
        beats.fetch_add(request.is("PUT", "/leases/hosts/").into(), SeqCst);
        all.fetch_add(1, SeqCst);
        Some(forward(request))
    });
    let serve = |number| {
        host.ok(&format!(
            "create box{number} --size 1M --persist --lease 20s"
        ));
        host.serve(&format!("box{number}"))
    };
    let _servers: Vec<Server> = (0..8).map(serve).collect();

    let [beats, all] = &*counts;
    beats.store(0, SeqCst);
    all.store(0, SeqCst);
    let start = Instant::now();
    wait_until("three beats", || beats.load(SeqCst) >= 3);
    assert!(start.elapsed() > Duration::from_secs(6), "each has its own");
    // The first and the last beat are counted only in part.
    assert!(all.load(SeqCst) <= 5 * (beats.load(SeqCst) + 1));
}

#[test]
fn a_name_that_is_in_use_can_be_given_a_lease() {
    let first = Host::default();
    first.ok("create box --size 1M --persist");
    first.write_block("box", 0, 1);
    let (_unaware, _client) = serve_and_write(&first, "", 1, 2);

    let second = first.neighbour();
    second.ok("create box --persist --lease 1h");
    second.write_block("box", 0, 3);
    assert_saved(&second, &first.fails("push box", DIVERGED, "saved as"), 2);

    first.fails("create other --size 1M --lease 1m", USAGE, "--persist");
    first.fails("create other --size 1M --persist --lease 10ms", USAGE, "1s");
}

#[test]
fn a_dead_servers_push_does_not_take_a_name_without_a_lease_from_a_host_that_has_resumed_it() {
    for is_resumed in [false, true] {
        let first = Host::default();
        first.ok("create box --size 1M --persist");
        first.write_block("box", 0, 1);
        drop(serve_and_write(&first, "", 1, 2));
        let second = first.neighbour();
        second.ok("create box --persist");
        if !is_resumed {
            // Whoever only creates the disk, or reads it, does not run the sandbox.
            second.serve("box --read-only").stop();
            assert_eq!(first.ok("push --owed")["pushes"][0]["generation"], 2);
            continue;
        }

        let (server, client) = serve_and_write(&second, "", 1, 3);
        let error = first.fails("push --owed", DIVERGED, "has resumed");
        assert_saved(&second, &error, 2);
        assert!(list(&first.ok("push --owed")["pushes"]).is_empty());
        drop(client);
        server.stop();
        assert_eq!(first_byte(&first, "box"), 3);
    }
}

#[test]
fn a_look_at_a_dead_servers_disk_takes_no_name_and_an_old_marker_costs_none() {
    let first = Host::with_outside_store();
    fs::create_dir(first.path("store")).unwrap();
    first.ok("create box --size 1M --persist");
    first.write_block("box", 0, 1);
    let second = first.neighbour();
    second.ok("create box --persist");
    second.serve("box").stop();

    // The first host resumes last, but cannot say so.
    fs::rename(first.path("store"), first.path("away")).unwrap();
    drop(serve_and_write(&first, "", 1, 2));
    fs::rename(first.path("away"), first.path("store")).unwrap();
    first.ok("push --owed");

    // This time a push makes up for that.
    fs::rename(first.path("store"), first.path("away")).unwrap();
    let (server, mut client) = serve_and_write(&first, "", 2, 2);
    fs::rename(first.path("away"), first.path("store")).unwrap();
    first.ok("push box");
    client.write(0, &[3; BLOCK]);
    drop(server);
    let _live = serve_and_write(&second, "", 2, 4);
    let mut reader = first.serve("box --read-only");
    signal(reader.keeper, Signal::TERM);
    assert_eq!(reader.process.wait().code(), Some(DIVERGED.0));
    assert_eq!(first_byte(&second, "box"), 2);
}

#[test]
#[cfg_attr(
    not(has_release),
    ignore = "this checkout's history lacks the first release"
)]
fn the_first_release_cannot_push_under_a_leased_name_and_leaves_markers_alone() {
    let old = running(release(), Host::default());
    old.ok("create box --size 1M --persist");
    old.write_block("box", 0, 1);
    let new = old.neighbour();
    new.ok("create other --size 1M --persist");
    new.serve("other").stop();
    let markers = files_in(old.root.join("store/resumes"));
    assert_eq!(markers.len(), 1);
    old.ok("gc --remote --grace 0s");
    assert!(markers[0].exists());

    let (_server, _client) = serve_and_write(&old, "", 1, 2);
    new.ok("create box --persist --lease 1h");
    old.import("image", &[9; BLOCK]);
    for line in ["push box", "push image --as box"] {
        let (status, error) = old.attempt(line);
        assert!(
            status != 0 && error.to_string().contains("leases"),
            "{error}"
        );
    }
    new.write_block("box", 0, 3);
    assert_ne!(old.attempt("push box").0, 0);
    old.fails("gc --remote --grace 0s", UNSUPPORTED, "leases");
    assert_eq!(first_byte(&new.neighbour(), "box"), 3);
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn run_takes_a_lease_before_it_boots_and_releases_it_after_its_push() {
    let first = Host::default();
    Tree::new(&first).install(&first);
    let second = first.neighbour();
    guest::run(
        &first,
        "box --from base --persist --lease 20s",
        "echo one > /note",
    );

    second.ok("create box --persist");
    let holder = second.serve("box");
    let refused = guest::attempt(&first, "box", "true");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("is renewing it"));
    drop(holder);

    let script = "cat /note; echo two > /note";
    assert_eq!(guest::run(&first, "box --take-over", script).trim(), "one");
    let printed = tool(&mut guest::command(&second, "box", "cat /note"));
    assert_eq!(printed.trim(), "two");
}
