//! How closely a busy disk keeps to its limits.

use std::time::Duration;

use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::load::{Load, Order, READ, WRITE};
use crate::report::{Report, in_turns};

pub fn measure(options: &Options, report: &mut Report) {
    const SPAN: usize = 64 * MIB;
    let host = Host::with_disk(&noise(1, SPAN));
    let server = host.serve("disk");
    let mut client = server.connect();
    let large = Load {
        order: Order::Sequential,
        bytes: MIB,
        depth: 8,
        ..WRITE
    };
    let cases = [
        (
            "100 requests, 4 KiB reads at depth 1",
            100,
            0,
            Load { depth: 1, ..READ },
        ),
        ("50,000 requests, 4 KiB reads at depth 64", 50_000, 0, READ),
        ("10 MiB, 4 KiB writes at depth 64", 0, 10 * MIB, WRITE),
        ("200 MiB, 1 MiB writes at depth 8", 0, 200 * MIB, large),
    ];
    let shares = in_turns(options.rounds, |_| {
        cases.map(|(_, requests, bytes, load)| {
            host.ok(&format!(
                "limit disk --requests-per-second {requests} --bytes-per-second {bytes}"
            ));
            let allowed = if bytes > 0 {
                bytes / load.bytes.max(BLOCK)
            } else {
                requests
            };
            load.run(&mut client, SPAN, Duration::from_secs(2), usize::MAX)
                .per_second
                / allowed as f64
                * 100.0
        })
    });
    let rows = cases.iter().zip(shares).map(|(case, share)| {
        (
            case.0.into(),
            vec![share.median(), share.quantile(0.0), share.quantile(1.0)],
        )
    });
    report.table(
        "Percent of each limit a second that a busy disk gets",
        &["median", "least", "most"],
        &Vec::from_iter(rows),
    );
}
