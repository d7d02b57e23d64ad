//! Many commands at once, and the background work that they leave.

use std::fs::{self, File};
use std::process::Stdio;

use rustix::process::Signal;
use snapblk_tests::host::{Host, files_in, list};
use snapblk_tests::process::{Process, signal, wait_for, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;

/// Runs a command for each number, all at once. Each must succeed.
fn at_once(host: &Host, count: usize, line: impl Fn(usize) -> String) {
    let start = |number| Process::spawn(host.command(&line(number)).stdout(Stdio::null()));
    for mut command in Vec::from_iter((0..count).map(start)) {
        assert!(command.wait().success());
    }
}

#[test]
fn a_hundred_creates_snapshots_and_removals_at_once_all_finish() {
    let host = Host::with_disk(&noise(1, MIB));
    at_once(&host, 100, |n| format!("create many/disk-{n} --from base"));
    at_once(&host, 100, |n| format!("snapshot many/disk-{n} many/{n}"));
    assert_eq!(host.names("many/").len(), 200);
    at_once(&host, 100, |n| format!("rm many/disk-{n} many/{n}"));
    assert_eq!(host.names(""), ["base", "disk"]);
}

#[test]
fn a_long_removal_is_refused_whole_and_frees_what_its_dry_run_says() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("push base");
    at_once(&host, 70, |n| format!("create many/disk-{n} --from base"));
    host.ok("create many/last --from base");
    host.write_block("many/last", 0, 1);

    host.fails("rm --prefix many/ --if-pushed", UNPUSHED, "many/last");
    let rehearsed = host.ok("rm --prefix many/ --dry-run");
    assert_eq!(host.names("many/").len(), 71);

    let removed = host.ok("rm --prefix many/");
    assert_eq!(list(&removed["removed"]).len(), 71);
    assert_eq!(removed["lost_bytes"], BLOCK);
    for field in ["removed", "freed_bytes", "lost_bytes"] {
        assert_eq!(removed[field], rehearsed[field], "{field}");
    }
    assert_eq!(host.names(""), ["base", "disk"]);
}

#[test]
fn a_create_that_a_removal_of_its_snapshot_overtakes_finds_nothing() {
    let host = Host::default();
    host.import("base", &noise(1, MIB));
    let layer = host.layers("base").remove(0);
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-P",
        layer.to_str().unwrap(),
        "-e",
        "inject=flock:delay_enter=2s:when=1",
    ];
    let mut create = Process::spawn(&mut host.wrapped(&strace, "-q create disk --from base"));
    wait_until("the create to lock the layer", || {
        fs::read_to_string(host.path("trace")).is_ok_and(|trace| trace.contains("flock("))
    });
    host.ok("rm base");
    assert_eq!(create.wait().code(), Some(NOT_FOUND.0));
}

#[test]
fn no_command_waits_for_a_gc_that_compacts_the_journal_and_none_is_left_out_of_it() {
    let host = Host::with_disk(&noise(1, MIB));
    let journal = host.root.join("journal");
    let lines = fs::read(&journal).unwrap();
    fs::write(&journal, lines.repeat(2 * MIB / lines.len())).unwrap();

    // The gc stops as it writes the new journal.
    let [pending, compacted] = ["pending", "compacted"].map(|end| journal.with_extension(end));
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-P",
        pending.to_str().unwrap(),
        "-P",
        compacted.to_str().unwrap(),
        "-e",
        "inject=pwrite64:delay_enter=3s:when=1",
    ];
    let mut gc = Process::spawn(&mut host.wrapped(&strace, "-q gc"));
    let trace = || fs::read_to_string(host.path("trace")).unwrap_or_default();
    wait_until("the compaction", || trace().contains("pwrite64("));
    host.ok("create meanwhile --from base");
    assert!(!trace().contains("DELAYED"), "the create has waited");
    assert!(gc.wait().success());

    assert!(fs::read(&journal).unwrap().len() < MIB);
    for file in ["catalog.db", "catalog.db-wal", "catalog.db-shm"] {
        // The last two exist only while a process has the catalog open.
        let _ = fs::remove_file(host.root.join(file));
    }
    host.ok("recover");
    assert_eq!(host.names(""), ["base", "disk", "meanwhile"]);
}

#[test]
fn a_gc_with_lines_to_add_compacts_the_journal_before_another_command_would_have_to() {
    let host = Host::with_disk(&noise(1, MIB));
    host.ok("rm disk");
    let journal = host.root.join("journal");
    let lines = fs::read(&journal).unwrap();
    fs::write(&journal, lines.repeat(MIB * 3 / 4 / lines.len())).unwrap();

    host.ok("create other --from base");
    assert!(fs::read(&journal).unwrap().len() > MIB / 2);
    host.ok("gc");
    assert!(fs::read(&journal).unwrap().len() < MIB / 2);
}

#[test]
fn hashes_wait_for_one_runner_and_outlive_its_death() {
    let host = Host::with_disk(&noise(1, MIB));
    let queue = host.root.join("run/long-jobs");
    fs::create_dir_all(&queue).unwrap();
    let earlier_runner = File::open(&queue).unwrap();
    earlier_runner.lock().unwrap();

    for step in 0..3 {
        host.write_block("disk", step, 1);
        host.ok(&format!("snapshot disk step-{step}"));
    }
    let layers = host.layers("step-2");
    let hashed = || {
        layers[1..]
            .iter()
            .filter(|layer| layer.join("hash").exists())
    };
    assert_eq!((files_in(&queue).len(), hashed().count()), (3, 0));
    earlier_runner.unlock().unwrap();

    // This runner is killed as it opens the first layer.
    let data = layers[1].join("data");
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-P",
        data.to_str().unwrap(),
        "-e",
        "inject=openat:delay_enter=30s",
    ];
    let tracer = Process::spawn(host.wrapped(&strace, "-q gc").stdout(Stdio::null()));
    let runner = wait_for("the first job to start", || {
        let trace = fs::read_to_string(host.path("trace")).ok()?;
        let line = trace.lines().find(|line| line.contains("openat("))?;
        line.split(' ').next()?.parse().ok()
    });
    signal(runner, Signal::KILL);
    drop(tracer);
    assert_eq!(hashed().count(), 0);

    wait_until("another runner to do all the jobs", || {
        host.ok("gc");
        files_in(&queue).is_empty()
    });
    assert_eq!(hashed().count(), 3);
}
