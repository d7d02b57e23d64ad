//! Promise 4: a snapshot is one instant, however many are taken, and whatever is killed meanwhile.

use std::process::Output;
use std::sync::atomic::Ordering::SeqCst;

use snapblk_tests::client::OK;
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::stamps::{SPAN_BYTES, Stamper, instant_of};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

#[test]
fn concurrent_snapshots_under_load_are_each_one_instant() {
    let (host, stamper) = (Host::with_disk(&vec![0; SPAN_BYTES]), Stamper::default());
    let server = host.serve("disk");
    let take = |name: String| {
        let before = stamper.completed.load(SeqCst);
        host.ok(&format!("snapshot disk {name}"));
        (name, before, stamper.completed.load(SeqCst) + 1)
    };
    let (taken, status) = stamper.beside(&mut server.connect(), 97, || {
        std::thread::scope(|scope| {
            let takers = ["a", "b", "c"].map(|taker| {
                scope.spawn(move || {
                    (0..15)
                        .map(|n| take(format!("{taker}{n}")))
                        .collect::<Vec<_>>()
                })
            });
            takers.map(|taker| taker.join().unwrap()).concat()
        })
    });
    assert_eq!(status, OK);
    for (name, before, after) in taken {
        let instant = instant_of(&host.export(&name));
        assert!(
            (before..=after).contains(&instant),
            "{name} is at {instant}, outside {before}..={after}"
        );
    }
    assert_eq!(
        instant_of(&server.connect().read_all()),
        stamper.completed.load(SeqCst)
    );
}

/// Writes the next block, zeroes an earlier one, and takes a snapshot. The blocks of successive layers touch.
fn checkpoint(host: &Host, client: &mut snapblk_tests::client::Client, model: &mut [u8], n: usize) {
    model[n * BLOCK..][..BLOCK].copy_from_slice(&noise(n as u64, BLOCK));
    model[MIB + n * BLOCK..][..BLOCK].fill(0);
    [n * BLOCK, MIB + n * BLOCK]
        .into_iter()
        .for_each(|at| client.write(at, &model[at..][..BLOCK]));
    host.ok(&format!("snapshot disk s{n}"));
}

#[test]
fn a_served_disk_is_merged_in_the_background_and_every_block_keeps_its_source() {
    let mut model = noise(999, 2 * MIB);
    let host = Host::with_disk(&model);
    let server = host.serve("disk");
    let (mut client, mut kept) = (server.connect(), Vec::new());
    for n in 0..80 {
        checkpoint(&host, &mut client, &mut model, n);
        kept.extend((n % 13 == 1).then(|| (n, model.clone())));
    }
    wait_until("a merge", || host.layers("disk").len() <= 32);
    assert_same(&client.read_all(), &model);
    assert_eq!(
        host.layers("disk")[0],
        host.layers("base")[0],
        "the shared base is never merged"
    );
    for (n, bytes) in kept {
        assert_same(&host.export(&format!("s{n}")), &bytes);
    }
    assert_eq!(
        host.ok("flatten s79 flat")["data_bytes"],
        2 * MIB - 80 * BLOCK
    );
    assert_eq!(host.layers("flat").len(), 1);
    assert_same(&host.export("flat"), &model);
    assert_eq!(host.ok("diff s79 flat")["changed_bytes"], 0);
}

#[test]
fn a_snapshot_of_a_stopped_disk_never_fails_for_depth() {
    let mut model = noise(999, 2 * MIB);
    let host = Host::with_disk(&model);
    let mut deepest = 0;
    for n in 0..132 {
        model[n * BLOCK..][..BLOCK].fill(1);
        host.serve("disk").connect().write(n * BLOCK, &[1; BLOCK]);
        deepest = deepest.max(
            host.ok(&format!("snapshot disk s{n}"))["layers"]
                .as_array()
                .unwrap()
                .len(),
        );
    }
    assert_eq!(deepest, 95, "its forks must have room");
    host.ok("push s125");
    let other = host.neighbour();
    other.ok("create deep --from s125");
    assert_eq!(
        other.serve("deep").connect().read(125 * BLOCK, 2 * BLOCK),
        [&[1; BLOCK], &noise(999, MIB)[126 * BLOCK..][..BLOCK]].concat()
    );
    assert_same(&host.export("s131"), &model);
}

/// Runs a command again and again, killed one step later each time, until it gets through. A step is a
/// call that syncs, renames, deletes, or talks to another process. `check` hears whether it got through.
pub fn kill_at_every_step(
    host: &Host,
    prepare: impl FnMut(&str) -> String,
    check: impl FnMut(&str, bool),
) {
    kill_traced(host, &["strace"], prepare, check);
}

/// Like [`kill_at_every_step`], for a command whose steps are its snapshotter's.
pub fn kill_any_process_at_every_step(
    host: &Host,
    prepare: impl FnMut(&str) -> String,
    check: impl FnMut(&str, bool),
) {
    kill_traced(host, &["strace", "-f"], prepare, check);
}

fn kill_traced(
    host: &Host,
    strace: &[&str],
    mut prepare: impl FnMut(&str) -> String,
    mut check: impl FnMut(&str, bool),
) {
    let mut kills = 0;
    for call in ["fsync", "fdatasync", "rename", "unlink", "mkdir", "sendmsg"] {
        for step in 1.. {
            let (label, inject) = (
                format!("{call}-{step}"),
                format!("inject=/^{call}(at2?)?$:signal=KILL:when={step}"),
            );
            let wrapper = [strace, &["-o", "/dev/null", "-e", &inject]].concat();
            let Output { status, stderr, .. } =
                host.wrapped(&wrapper, &prepare(&label)).output().unwrap();
            let is_killed = status.code().is_none()
                || String::from_utf8_lossy(&stderr).contains("snapshotter died");
            assert!(status.success() || is_killed, "{label}: {status}");
            check(&label, status.success());
            if status.success() {
                break;
            }
            kills += 1;
        }
    }
    assert!(kills >= 5, "only {kills} kills");
}

/// After `gc`, the root has the layers that its names need, and no others.
fn assert_litter_is_collected(host: &Host) {
    let needed: std::collections::BTreeSet<_> = host
        .names("")
        .iter()
        .flat_map(|name| host.layers(name))
        .collect();
    wait_until("the litter to be gone", || {
        host.ok("gc");
        std::fs::read_dir(host.root.join("layers")).unwrap().count() == needed.len()
    });
    assert_eq!(number(&host.ok("gc --dry-run")["deleted_layers"]), 0);
}

#[test]
fn a_snapshot_killed_at_any_step_leaves_a_whole_one_or_none() {
    for is_served in [true, false] {
        let (host, stamper) = (Host::with_disk(&vec![0; SPAN_BYTES]), Stamper::default());
        let server = is_served.then(|| host.serve("disk"));
        let client = std::cell::RefCell::new(server.as_ref().map(|server| server.connect()));
        let with_client =
            |act: &mut dyn FnMut(&mut snapblk_tests::client::Client)| match &mut *client
                .borrow_mut()
            {
                Some(client) => act(client),
                None => act(&mut host.serve("disk").connect()),
            };
        let prepare = |label: &str| {
            let before = stamper.completed.load(SeqCst);
            with_client(&mut |client| {
                _ = stamper.beside(client, usize::MAX, || {
                    wait_until("a write", || stamper.completed.load(SeqCst) > before)
                })
            });
            format!("snapshot disk {label}")
        };
        kill_at_every_step(&host, prepare, |label, got_through| {
            let completed = stamper.completed.load(SeqCst);
            if got_through || host.names(label).iter().any(|name| name == label) {
                assert_eq!(instant_of(&host.export(label)), completed, "{label}");
            }
            with_client(&mut |client| {
                assert_eq!(instant_of(&client.read_all()), completed, "{label}")
            });
        });
        drop(server);
        assert_litter_is_collected(&host);
    }
}

#[test]
fn a_revert_killed_at_any_step_leaves_the_old_disk_or_the_new() {
    for is_served in [true, false] {
        let base = noise(1, MIB);
        let (host, changed) = (
            Host::with_disk(&base),
            [&[7; BLOCK], &base[BLOCK..]].concat(),
        );
        let server = is_served.then(|| host.serve("disk"));
        let visit = |act: &dyn Fn(&mut snapblk_tests::client::Client)| match &server {
            Some(server) => {
                act(&mut server.connect());
                wait_until("the VMM to have left", || {
                    host.status("disk")["attached"] == false
                });
            }
            None => act(&mut host.serve("disk").connect()),
        };
        let prepare = |_: &str| {
            visit(&|client| client.write(0, &[7; BLOCK]));
            "revert disk base".into()
        };
        kill_at_every_step(&host, prepare, |label, got_through| {
            visit(&|client| {
                let found = client.read_all();
                assert!(found == base || !got_through && found == changed, "{label}");
            });
        });
        drop(server);
        assert_litter_is_collected(&host);
    }
}

#[test]
fn a_merge_killed_at_any_step_loses_no_block() {
    let mut model = noise(999, 2 * MIB);
    let host = Host::with_disk(&model);
    // Each is a fork of the last, so that none has layers of its own to merge.
    for n in 0..126 {
        model[n * BLOCK..][..BLOCK].fill(1);
        host.serve("disk").connect().write(n * BLOCK, &[1; BLOCK]);
        host.ok(&format!("snapshot disk s{n}"));
        host.ok("rm disk");
        host.ok(&format!("create disk --from s{n}"));
    }
    // A disk on the deepest snapshot must merge before it can take another.
    let prepare = |label: &str| {
        host.ok(&format!("create disk-{label} --from s125"));
        format!("snapshot disk-{label} {label}")
    };
    kill_at_every_step(&host, prepare, |label, got_through| {
        assert_same(
            &host.serve(&format!("disk-{label}")).connect().read_all(),
            &model,
        );
        assert!(!got_through || host.layers(label).len() < 32);
        host.ok(&format!("rm disk-{label}"));
    });
    host.ok(&format!("rm {}", host.names("s1").join(" ")));
    assert_litter_is_collected(&host);
}

#[test]
fn a_stack_that_cannot_be_loaded_fails_the_snapshot_and_not_the_guest() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let (mut client, list) = (server.connect(), host.layers("base")[0].join("extents"));
    client.write(0, &[1; BLOCK]);
    let whole = std::fs::read(&list).unwrap();
    std::fs::write(&list, &whole[1..]).unwrap();
    host.fails(
        "snapshot disk later",
        crate::exit::CORRUPT,
        "cannot open layer",
    );
    client.write(BLOCK, &[1; BLOCK]);
    std::fs::write(&list, whole).unwrap();
    host.ok("snapshot disk later");
    assert_eq!(host.export("later")[..2 * BLOCK], [1; 2 * BLOCK]);
}
