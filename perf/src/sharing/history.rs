//! What a fork pays for the history behind it.

use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, noise};

use super::space::Space;
use crate::report::Report;

const DISK_BYTES: usize = 256 * MIB;
const CHECKPOINT_BYTES: usize = 256 << 10;

pub fn measure(report: &mut Report) {
    let rows = [40, 1000].map(|checkpoints| {
        let host = with_checkpoints(checkpoints);
        let history = Space::of(&host);
        let added = Space::added_by(&host, || {
            host.ok(&format!("create fork --from step-{checkpoints}"));
            let server = host.serve("fork");
            server.connect().write(0, &noise(0, 3 * BLOCK));
            server.stop();
            host.ok("snapshot fork forked --push");
        });
        let figures = vec![history.store, added.store * 1024.0, added.host * 1024.0];
        (format!("{checkpoints} checkpoints"), figures)
    });
    report.table(
        "A fork that changes 12 KiB, and pushes a snapshot",
        &[
            "the history in the store, MiB",
            "added to the store, KiB",
            "added to the host, KiB",
        ],
        &rows,
    );
}

/// Only the last one is pushed.
fn with_checkpoints(count: usize) -> Host {
    let host = Host::with_outside_store();
    host.ok(&format!("create disk --size {DISK_BYTES}"));
    let server = host.serve("disk");
    let mut client = server.connect();
    for step in 1..=count {
        client.write(
            step * CHECKPOINT_BYTES,
            &noise(step as u64, CHECKPOINT_BYTES),
        );
        host.ok(&format!("snapshot disk step-{step}"));
    }
    drop(client);
    server.stop();
    host.ok(&format!("push step-{count}"));
    host
}
