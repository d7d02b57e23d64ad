//! Promise 2 for commands: killed at any step, each leaves its whole result or none, and can be run again.
//!
//! `checkpoints` does the same for `snapshot`, `revert` and merges.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use snapblk_tests::client::OK;
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::stamps::{SPAN_BYTES, Stamper, instant_of};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

/// Runs a command again and again, with it or its snapshotter killed one step later each time, until
/// nothing is. `prepare` and `check` hear a new name each time. `check` also hears the command, and
/// whether it succeeded.
pub fn kill_everywhere(
    host: &Host,
    mut prepare: impl FnMut(&str) -> String,
    mut check: impl FnMut(&str, &str, bool),
) {
    let mut kills = 0;
    for call in [
        "fsync",
        "fdatasync",
        "rename",
        "link",
        "unlink",
        "mkdir",
        "sendmsg",
        "pwrite64",
    ] {
        // Writes are many, and alike.
        for step in (0..).map(|n| {
            if call == "pwrite64" {
                3usize.pow(n)
            } else {
                n as usize + 1
            }
        }) {
            let (name, calls) = (format!("{call}-{step}"), format!("/^{call}(at2?)?$"));
            let (line, inject) = (
                prepare(&name),
                format!("inject={calls}:signal=KILL:when={step}"),
            );
            let strace = ["strace", "-fo", "trace", "-e", &calls, "-e", &inject];
            let output = host.wrapped(&strace, &line).output().unwrap();
            let killed = fs::read_to_string(host.path("trace"))
                .unwrap()
                .contains("killed by SIGKILL");
            assert!(killed || output.status.success(), "{name}: {output:?}");
            check(&name, &line, output.status.success());
            if !killed {
                break;
            }
            kills += 1;
        }
    }
    assert!(kills >= 3, "only {kills} kills");
}

/// Runs `commands` on a host whose disk is being written, and that has the two-layer snapshot `source`
/// with the bytes that it is given. Afterwards no write is lost, and `gc` leaves only what has a name.
fn under_load(commands: impl FnOnce(&Host, &[u8])) {
    let (host, stamper, mut image) = (
        Host::with_disk(&vec![0; SPAN_BYTES]),
        Stamper::default(),
        noise(1, MIB / 2),
    );
    host.import("lower", &image);
    host.ok("create upper --from lower");
    image[..BLOCK].fill(7);
    host.serve("upper").connect().write(0, &image[..BLOCK]);
    host.ok("snapshot upper source");
    let server = host.serve("disk");
    assert_eq!(
        stamper
            .beside(&mut server.connect(), 2, || commands(&host, &image))
            .1,
        OK
    );
    server.stop();
    assert_eq!(
        instant_of(&host.serve("disk").connect().read(0, SPAN_BYTES)),
        stamper.completed.load(SeqCst)
    );
    assert_same(&host.export("source"), &image);
    assert_only_named_layers_stay(&host);
}

pub fn assert_only_named_layers_stay(host: &Host) {
    let named: std::collections::BTreeSet<_> = host
        .names("")
        .iter()
        .flat_map(|name| host.layers(name))
        .collect();
    wait_until("the litter to be gone", || {
        host.ok("gc");
        let left = ["layers", "trash"].map(|folder| fs::read_dir(host.root.join(folder)).unwrap());
        named
            == left
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().path())
                .collect()
    });
}

/// Runs the command again, unless it has already made its name.
fn repeat_if_missing(host: &Host, name: &str, line: &str, succeeded: bool) {
    if !host.names(name).iter().any(|found| found == name) {
        assert!(!succeeded, "{line} left no name");
        host.ok(line);
    }
}

#[test]
fn import_and_flatten_leave_a_whole_snapshot_or_none() {
    under_load(|host, image| {
        fs::write(host.path("source.img"), image).unwrap();
        for command in ["import source.img", "flatten source"] {
            kill_everywhere(
                host,
                |name| format!("{command} {name}"),
                |name, line, succeeded| {
                    repeat_if_missing(host, name, line, succeeded);
                    assert_same(&host.export(name), image);
                    host.ok(&format!("rm {name}"));
                },
            );
        }
    });
}

#[test]
fn create_leaves_a_whole_disk_or_none_and_resize_the_old_size_or_the_new() {
    under_load(|host, image| {
        kill_everywhere(
            host,
            |name| format!("create {name} --from source"),
            |name, line, succeeded| {
                repeat_if_missing(host, name, line, succeeded);
                assert!(host.serve(name).connect().holds(image), "{name}");
                host.ok(&format!("rm {name}"));
            },
        );
        let size = || number(&host.ok("inspect disk")["size_bytes"]);
        let old = std::cell::Cell::new(0);
        kill_everywhere(
            host,
            |_| {
                (
                    old.set(size()),
                    format!("resize disk {}", old.get() + BLOCK),
                )
                    .1
            },
            |name, line, succeeded| {
                assert!(
                    size() == old.get() + BLOCK || !succeeded && size() == old.get(),
                    "{name}"
                );
                assert_eq!(host.ok(line)["size_bytes"], old.get() + BLOCK);
            },
        );
    });
}

#[test]
fn push_publishes_a_whole_generation_or_none() {
    under_load(|host, image| {
        kill_everywhere(
            host,
            |name| format!("push source --store {}", host.path(name).display()),
            |name, line, succeeded| {
                let mut other = Host::default();
                other
                    .environment
                    .push(("SNAPBLK_STORE", host.path(name).into()));
                let (status, said) = other.attempt("pull source");
                // A store that was never made is unavailable, and an empty one has no such name.
                assert!(
                    status == 0 || !succeeded && [3, 6].contains(&status),
                    "{name}: {said}"
                );
                host.ok(line);
                assert_same(&other.export("source"), image);
            },
        );
    });
}

#[test]
fn pull_is_resumed_and_export_leaves_a_whole_file_or_none() {
    under_load(|host, image| {
        let other = host.neighbour();
        other.import("remote", image);
        other.ok("push remote");
        kill_everywhere(
            host,
            |_| "pull remote".into(),
            |_, _, _| {
                assert_same(&host.export("remote"), image);
                host.ok("rm remote");
                assert_only_named_layers_stay(host);
            },
        );
        kill_everywhere(
            host,
            |name| format!("export source {name}.img"),
            |name, _, succeeded| match fs::read(host.path(format!("{name}.img"))) {
                Ok(exported) => assert_same(&exported, image),
                Err(_) => assert!(!succeeded, "{name}"),
            },
        );
    });
}

#[test]
fn rm_and_gc_leave_a_whole_snapshot_or_none() {
    under_load(|host, image| {
        let check = |name: &str, _: &str, succeeded: bool| {
            if host.names(name).iter().any(|found| found == name) {
                assert!(!succeeded, "{name} is still there");
                assert_same(&host.export(name), image);
                host.ok(&format!("rm {name}"));
            }
        };
        kill_everywhere(
            host,
            |name| (host.import(name, image), format!("rm {name}")).1,
            check,
        );
        assert_only_named_layers_stay(host);
        let litter = |name: &str| {
            host.import(name, image);
            // Killed as it starts to delete, `rm` has removed the name and left the layer.
            let strace = [
                "strace",
                "-o",
                "/dev/null",
                "-e",
                "inject=/^rename(at2?)?$:signal=KILL",
            ];
            host.wrapped(&strace, &format!("rm {name}"))
                .output()
                .unwrap();
            "gc".into()
        };
        kill_everywhere(host, litter, |name, line, succeeded| {
            check(name, line, succeeded);
            assert_only_named_layers_stay(host);
        });
    });
}

/// Has a command write its transaction to the catalog's log, and meet `fault` as it syncs that.
fn interrupt_commit(host: &Host, line: &str, fault: &str) {
    let (log, inject) = (
        host.root.join("catalog.db-wal"),
        format!("inject=fsync:{fault}:when=1"),
    );
    let strace = [
        "strace",
        "-o",
        "/dev/null",
        "-P",
        log.to_str().unwrap(),
        "-e",
        &inject,
    ];
    assert!(
        !host
            .wrapped(&strace, line)
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn an_interrupted_commit_does_not_come_back_to_name_a_layer_that_was_deleted() {
    let image = noise(1, MIB);
    for (is_served, fault) in [(true, "signal=KILL"), (false, "error=EIO")] {
        let host = Host::with_disk(&image);
        let server = is_served.then(|| host.serve("disk"));
        interrupt_commit(&host, "snapshot disk later", fault);
        host.ok("gc");
        drop(server);
        assert!(host.serve("disk").connect().holds(&image), "{fault}");
    }
}

#[test]
fn an_interrupted_revert_does_not_come_back_to_undo_later_writes() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    interrupt_commit(&host, "revert disk base", "signal=KILL");
    server.connect().write(0, &[1; BLOCK]);
    server.stop();
    assert_same(&host.serve("disk").connect().read(0, BLOCK), &[1; BLOCK]);
}
