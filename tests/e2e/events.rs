//! `events` tells an orchestrator what has happened on a host, and `stats` how long a write has waited for its push.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::client::{IO_ERROR, OK};
use snapblk_tests::host::{Host, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::process::{Process, signal, tool, wait_for, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;
use crate::s3::behind;

/// What `events` prints, given these further arguments.
pub fn events(host: &Host, arguments: &str) -> Vec<Value> {
    let printed = tool(&mut host.command(&format!("events {arguments}")));
    let parse = |line| serde_json::from_str(line).unwrap();
    printed.lines().map(parse).collect()
}

pub fn codes(host: &Host, arguments: &str) -> Vec<String> {
    let code = |event: &Value| text(&event["code"]).to_owned();
    events(host, arguments).iter().map(code).collect()
}

/// Waits for a disk's first event with this code.
#[track_caller]
pub fn await_event(host: &Host, disk: &str, code: &str) -> Value {
    wait_for(code, || {
        let mut all = events(host, disk).into_iter();
        all.find(|event| event["code"] == code)
    })
}

fn unpushed_age(host: &Host) -> f64 {
    let stats = host.ok("stats box");
    stats["disks"][0]["unpushed_age_seconds"].as_f64().unwrap()
}

#[test]
fn the_life_of_a_disk_is_told_in_order_and_a_cursor_leads_to_the_rest() {
    let host = Host::default();
    host.ok("create box --size 8M --persist");
    host.ok("limit box --max-bytes 64K");
    let server = host.serve("box --once");
    let mut client = server.connect();
    await_event(&host, "box", "attached");

    client.offer_write(1, 0, &noise(1, MIB));
    client.publish();
    assert!(text(&await_event(&host, "box", "stalled")["message"]).contains("its cap"));
    host.ok("limit box --max-bytes 0");
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    await_event(&host, "box", "recovered");

    signal(host.worker("box"), Signal::KILL);
    await_event(&host, "box", "worker_replaced");
    assert_eq!(client.try_write(8 * MIB, &[1; BLOCK]), IO_ERROR);
    assert!(text(&await_event(&host, "box", "request_failed")["message"]).starts_with("1 failed"));
    host.ok("snapshot box first");
    host.ok("rm first");
    drop(client);
    let mut server = server;
    assert!(server.process.wait().success());
    host.ok("cache prune --max-bytes 0");
    host.ok("rm box");

    let expected = "attached stalled recovered worker_replaced request_failed snapshot_taken detached pushed evicted";
    assert_eq!(codes(&host, "box").join(" "), expected);
    let all = events(&host, "");
    assert_eq!(all[5]["snapshot"], "first");
    assert_eq!(all[7]["generation"], 1);
    for (index, event) in all.iter().enumerate() {
        assert!(text(&event["time"]).ends_with('Z'));
        let rest = events(&host, &format!("--since {}", text(&event["cursor"])));
        assert_eq!(rest, all[index + 1..]);
    }
    assert!(events(&host, "other").is_empty());
    assert_eq!(codes(&host, "other --since 1"), ["missed"]);
    host.fails("events --since yesterday", USAGE, "cursor");
}

#[test]
fn a_mount_tells_of_its_stalls_and_its_first_write_too() {
    let host = Host::default();
    host.ok("create box --size 1M");
    host.ok("limit box --max-bytes 4K");
    let mount = host.mount("box box.img --io-deadline 100ms");
    let file = fs::File::options().write(true).open(host.path("box.img"));
    let write = |block: u64| {
        let offset = block * BLOCK as u64;
        std::os::unix::fs::FileExt::write_all_at(file.as_ref().unwrap(), &[1; BLOCK], offset)
    };
    write(0).unwrap();
    wait_until("the write to be noted", || unpushed_age(&host) > 0.0);
    assert!(write(1).is_err());
    for code in ["attached", "stalled", "request_failed", "recovered"] {
        await_event(&host, "box", code);
    }
    drop(file);
    mount.stop();
    await_event(&host, "box", "detached");
}

#[test]
fn a_follower_gets_each_new_event_and_one_that_is_frozen_holds_nothing_up() {
    let host = Host::with_disk(&[1; BLOCK]);
    let follow = || Process::spawn(host.command("events --follow").stdout(Stdio::piped()));
    let (mut follower, frozen) = (follow(), follow());
    frozen.signal(Signal::STOP);
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    for number in 0..3 {
        host.ok(&format!("snapshot disk s{number}"));
        let event: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        assert_eq!(event["snapshot"], format!("s{number}"));
    }

    drop(lines);
    host.ok("snapshot disk last");
    assert!(follower.wait().success());
}

#[test]
#[cfg_attr(not(has_minio), ignore = "MinIO is not installed")]
fn a_store_that_is_frozen_makes_a_push_overdue_and_one_that_refuses_makes_it_fail() {
    let minio = Minio::start();
    let [is_frozen, refuses] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let switches = (Arc::clone(&is_frozen), Arc::clone(&refuses));
    let host = behind(&minio, move |request, forward| {
        while switches.0.load(SeqCst) {
            thread::sleep(Duration::from_millis(10));
        }
        (!switches.1.load(SeqCst)).then(|| forward(request))
    });
    host.ok("create box --size 1M --persist --persist-every 100ms");
    let server = host.serve("box");
    let mut client = server.connect();

    is_frozen.store(true, SeqCst);
    client.write(0, &[1; BLOCK]);
    await_event(&host, "box", "push_overdue");
    assert!(server.log().contains("has not ended"));
    assert!(unpushed_age(&host) >= 4.0);
    is_frozen.store(false, SeqCst);
    await_event(&host, "box", "pushed");
    assert_eq!(unpushed_age(&host), 0.0);

    refuses.store(true, SeqCst);
    client.write(0, &[2; BLOCK]);
    assert!(text(&await_event(&host, "box", "push_failed")["message"]).contains("store"));
    refuses.store(false, SeqCst);
    drop(client);
    server.stop();
    assert_eq!(minio.host().export("box")[0], 2);
}

#[test]
fn the_age_of_a_write_counts_from_the_write_and_outlasts_snapshots_merges_and_a_restart() {
    let host = Host::default();
    host.ok("create box --size 1M --persist");
    let server = host.serve("box");
    let mut client = server.connect();
    // This changes nothing, so it will never be pushed.
    client.write(0, &[0; BLOCK]);
    thread::sleep(Duration::from_millis(300));
    assert_eq!(unpushed_age(&host), 0.0);

    let before_write = Instant::now();
    client.write(0, &[1; BLOCK]);
    wait_until("the write to be noted", || unpushed_age(&host) > 0.0);
    let after_note = Instant::now();
    let assert_counts_from_write = || {
        let least = after_note.elapsed().as_secs_f64();
        let age = unpushed_age(&host);
        assert!(
            (least..before_write.elapsed().as_secs_f64()).contains(&age),
            "{age}"
        );
    };
    drop((server, client));
    let server = host.serve("box");
    let mut client = server.connect();
    assert_counts_from_write();

    let first_layer = host.layers("box").remove(0);
    for number in 0..34 {
        client.write(BLOCK, &[2; BLOCK]);
        host.ok(&format!("snapshot box s{number}"));
    }
    wait_until("a merge", || host.layers("box")[0] != first_layer);
    assert_counts_from_write();

    host.ok("push box");
    assert_eq!(unpushed_age(&host), 0.0);
    let metrics = tool(&mut host.command("stats --prometheus"));
    let rules = include_str!("../../docs/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for metric in words.filter(|word| word.starts_with("snapblk_")) {
        let has_sample = |line: &str| line.split([' ', '{']).next() == Some(metric);
        assert!(metrics.lines().any(has_sample), "{metric}");
    }
}

#[test]
fn a_disk_that_diverges_while_it_is_served_says_so_at_once() {
    let first = Host::default();
    first.ok("create box --size 1M --persist");
    first.write_block("box", 0, 1);
    let second = first.neighbour();
    second.ok("create box --persist --persist-every 100ms");
    let server = second.serve("box");
    let mut client = server.connect();
    first.write_block("box", 0, 2);

    client.write(0, &[3; BLOCK]);
    let event = await_event(&second, "box", "diverged");
    assert_eq!(first.export(text(&event["snapshot"]))[0], 3);
    let listed = second.ok("ls box")["entries"][0].take();
    assert_eq!(listed["persistence"]["state"], "diverged");
    assert!(tool(&mut second.command("ls box")).contains("diverged  "));
    let stats = second.ok("stats");
    assert_eq!(stats["disks"][0]["diverged"], true);
    assert_eq!(stats["host"]["diverged_disks"], 1);

    // Its later writes go on to the same name, and are not lost with a server that dies.
    client.write(0, &[4; BLOCK]);
    await_event(&second, "box", "pushed");
    client.write(0, &[5; BLOCK]);
    drop(server);
    second.fails("push --owed", DIVERGED, "saved as");
    let saved = format!("{}@latest", text(&event["snapshot"]));
    assert_eq!(first.export(&saved)[0], 5);
    let is_divergence = |code: &&String| *code == "diverged";
    assert_eq!(
        codes(&second, "box").iter().filter(is_divergence).count(),
        1
    );
}
