//! The keeper's part in the promises: what it does about deadly requests, and which locks it holds.

use std::fs::{self, File};

use rustix::process::Signal;
use snapblk_tests::client::IO_ERROR;
use snapblk_tests::host::{Host, text};
use snapblk_tests::process::{Process, is_alive, signal, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

fn writer_lock(host: &Host) -> File {
    File::create(host.root.join(format!(
        "run/{}.writer",
        text(&host.ok("inspect disk")["id"])
    )))
    .unwrap()
}

#[test]
fn a_request_that_has_killed_three_workers_fails_and_the_disk_goes_on() {
    let image = noise(1, MIB);
    let host = Host::with_disk(&image);
    let strace = [
        "strace",
        "-fo",
        "trace",
        "-e",
        "pwritev2",
        "-e",
        "inject=pwritev2:signal=KILL:when=1",
    ];
    let server = host.serve_wrapped(&strace, "disk");
    let mut client = server.connect();
    client.offer_write(1, 0, &[1; BLOCK]);
    client.publish();
    let restarts = || host.status("disk")["worker_restarts"].as_u64().unwrap();
    wait_until("an answer, or a fourth death", || {
        client.ring.used_index() == 1 || restarts() > 3
    });
    assert_eq!((restarts(), client.status(1)), (3, IO_ERROR));
    client.reap();
    assert_same(&client.read_all(), &image);
}

#[test]
fn a_command_waits_for_a_lock_that_outlives_its_process() {
    let host = Host::with_disk(&noise(1, MIB));
    let lingering = writer_lock(&host);
    lingering.lock().unwrap();
    let strace = ["strace", "-o", "trace", "-e", "flock"];
    let mut command = Process::spawn(&mut host.wrapped(&strace, "--quiet snapshot disk later"));
    wait_until("the lock to be tried again", || {
        assert!(is_alive(command.id()), "it gave up at once");
        fs::read_to_string(host.path("trace"))
            .is_ok_and(|trace| trace.matches("EAGAIN").count() > 1)
    });
    drop(lingering);
    assert!(command.wait().success());
}

#[test]
fn the_keeper_holds_the_disk_and_its_layers_while_there_is_no_worker() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let (mut client, worker) = (server.connect(), host.worker("disk"));
    let folders = host
        .layers("disk")
        .into_iter()
        .map(|layer| File::open(layer).unwrap());
    let locks: Vec<_> = folders.chain([writer_lock(&host)]).collect();
    signal(server.keeper, Signal::STOP);
    signal(worker, Signal::KILL);
    wait_until("the worker to die", || !is_alive(worker));
    assert!(locks.iter().all(|lock| lock.try_lock().is_err()));
    signal(server.keeper, Signal::CONT);
    client.write(0, &[1; BLOCK]);
}
