//! What failing over stores opens whole in every later release: leases, beats, fences, markers, limits and events.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::BLOCK;
use snapblk_tests::host::{Host, files_in};
use snapblk_tests::process::signal;

use crate::events::codes;
use crate::exit::*;
use crate::golden::{check_with_and_without_its_catalog, pack};
use crate::leases::{await_last_beat, heartbeat};

/// The root has the disks `leased` and `plain` with unpushed writes. Another host, which is dead, has since run both.
fn make(host: &Host) {
    host.ok("create leased --size 1M --persist --lease 1s");
    host.ok("limit leased --max-bytes 1G");
    host.ok("create plain --size 1M --persist");
    let other = host.neighbour();
    for disk in ["plain", "leased"] {
        host.write_block(disk, 0, 1);
        other.ok(&format!("create {disk} --persist"));
        host.serve(disk).connect().write(0, &[2; BLOCK]);
        await_last_beat(host);
        let server = other.serve(disk);
        // It would delete its beats once the server has gone.
        heartbeat(&other).inspect(|&pid| signal(pid, Signal::KILL));
        drop(server);
    }

    for folder in ["store/leases/names", "store/resumes"] {
        for file in files_in(host.root.join(folder)) {
            let mut object: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
            for field in ["/host", "/holder/host", "/holder/root"] {
                if let Some(text) = object.pointer_mut(field) {
                    *text = "other".into();
                }
            }
            fs::write(file, object.to_string()).unwrap();
        }
    }
}

fn check(host: &Host) {
    assert!(codes(host, "leased").contains(&"pushed".into()));
    assert!(!files_in(host.root.join("store/leases/hosts")).is_empty());
    let limits = host.ok("limit leased")["limits"].take();
    assert_eq!(limits["max_bytes"], 1 << 30);
    host.fails("push leased", DIVERGED, "with its lease");
    host.fails("push --owed", DIVERGED, r#"host "other" has resumed"#);

    let cold = host.neighbour();
    cold.ok("create leased --persist");
    assert_eq!(cold.ok("inspect leased")["persistence"]["lease_ms"], 1000);
    assert_eq!(cold.ok("limit leased")["limits"], limits);
    let server = cold.serve("leased");
    assert_eq!(server.connect().read(0, BLOCK), [1; BLOCK]);
    assert!(server.log().contains("waiting up to 1s"));
}

#[test]
fn a_root_and_a_store_with_leases_open_whole() {
    let archive = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/golden/format-1-leases.tar.zst"
    );
    check_with_and_without_its_catalog(archive, check);
}

#[test]
fn what_failing_over_stores_would_make_a_golden_root() {
    let host = Host::default();
    make(&host);
    let archive = pack(&host, "SNAPBLK_TEST_GOLDEN_LEASES", &["root"]);
    check_with_and_without_its_catalog(&archive, check);
}
