//! What data costs once it has been overwritten or deleted.

use std::fs;
use std::sync::atomic::Ordering;

use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, noise};

use super::space::{Space, mib};
use crate::distant::{Distant, finish, start};
use crate::report::Report;

const LIVES: usize = 40;
const LIVE_MIB: usize = 32;
const DELETED_MIB: usize = 300;

pub fn measure(report: &mut Report) {
    rewritten(report);
    hidden(report);
    deleted(report);
}

/// Serves a disk, overwrites its start with data that depends on `seed`, and stops in order.
fn overwrite(host: &Host, disk: &str, mib_count: usize, seed: usize) {
    let server = host.serve(disk);
    let mut client = server.connect();
    for index in 0..mib_count {
        client.write(index * MIB, &noise((seed * MIB + index) as u64, MIB));
    }
    drop(client);
    server.stop();
}

fn rewritten(report: &mut Report) {
    let host = Host::with_outside_store();
    fs::create_dir(host.path("store")).expect("there is room");
    host.ok("create box --size 1G --persist --keep 1");
    let mut most_in_store: f64 = 0.0;
    let mut most_on_host: f64 = 0.0;
    for life in 0..LIVES {
        overwrite(&host, "box", LIVE_MIB, life);
        host.ok("gc --remote --grace 0s");
        let space = Space::of(&host);
        most_in_store = most_in_store.max(space.store);
        most_on_host = most_on_host.max(space.host);
    }
    report.figures(
        &format!("A sandbox with --keep 1 that rewrites {LIVE_MIB} MiB in each of {LIVES} lives"),
        &[
            (
                "the most in the store ÷ its live data",
                most_in_store / LIVE_MIB as f64,
            ),
            (
                "the most on the host ÷ its live data",
                most_on_host / LIVE_MIB as f64,
            ),
        ],
    );
}

fn hidden(report: &mut Report) {
    let distant = Distant::new();
    let source = &distant.source;
    source.ok("create disk --size 1G");
    overwrite(source, "disk", 256, 1);
    source.ok("snapshot disk old --push");
    overwrite(source, "disk", 192, 2);
    source.ok("snapshot disk new --push");
    source.write_block("disk", 200 * MIB / BLOCK, 1);
    source.ok("snapshot disk next --push");

    let downloaded_by = |work: &dyn Fn(Host)| {
        let before = distant.link.down.load(Ordering::Relaxed);
        work(distant.cold());
        mib((distant.link.down.load(Ordering::Relaxed) - before) as u64)
    };
    let pull = downloaded_by(&|host| {
        host.ok("pull new");
    });
    let fill = downloaded_by(&|host| {
        let (_client, server) = start(&host, "--from new", "");
        distant.wait_until_quiet();
        assert_eq!(host.ok("inspect disk")["missing_bytes"], 0);
        finish(host, server);
    });
    let diff = downloaded_by(&|host| {
        host.ok("diff new next");
    });
    report.figures(
        "MiB downloaded of a snapshot that shows 256 MiB, and hides 192 more",
        &[
            ("pull", pull),
            ("the fill", fill),
            ("diff with a child that changes one block", diff),
        ],
    );
}

fn deleted(report: &mut Report) {
    let host = Host::with_outside_store();
    Tree::new(&host);
    host.ok("import tree base --size 1G");
    host.ok("push base");
    let script = format!("head -c {DELETED_MIB}m /dev/urandom >/large; sync; rm /large");
    let rows = [("plain", ""), ("trimmed", "--trim")].map(|(disk, flag)| {
        guest::run(&host, &format!("{disk} --from base"), &script);
        let snapshot = format!("{disk}-1");
        let added = Space::added_by(&host, || {
            host.ok(&format!("snapshot {disk} {snapshot} {flag} --push"));
        });
        guest::check_filesystem(&host, &snapshot, false);
        (
            disk.to_owned(),
            vec![added.store, added.store / DELETED_MIB as f64 * 100.0],
        )
    });
    report.table(
        &format!("A snapshot after a guest has written and deleted {DELETED_MIB} MiB"),
        &["MiB pushed", "% of the deleted file"],
        &rows,
    );
}
