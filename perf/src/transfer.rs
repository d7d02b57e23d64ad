//! Push and pull, against a real MinIO.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use snapblk_tests::host::Host;
use snapblk_tests::link::Link;
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::process::{Process, descendants};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::contender::{proc_mib, write_image};
use crate::report::Report;

/// The most memory that the command and its snapshotter hold, added up.
fn peak_mib(host: &Host, line: &str) -> f64 {
    let (mut command, mut peak) = (
        Process::spawn(host.command(line).stdout(Stdio::null())),
        0.0f64,
    );
    loop {
        if let Some(status) = command.0.try_wait().expect("it is our child") {
            assert!(status.success(), "{line}");
            return peak;
        }
        let processes = descendants(command.id()).into_iter().chain([command.id()]);
        peak = peak.max(
            processes
                .filter_map(|pid| proc_mib(pid, "status", "VmHWM:"))
                .sum(),
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn costs(report: &mut Report) {
    let minio = Minio::start();
    let link = Link::like_s3(minio.address);
    let host = host_at(link.address);
    host.ok("create disk --size 1T");
    let server = host.serve("disk");
    let mut client = server.connect();
    let shapes = [
        ("one block", 1, BLOCK),
        ("100 MiB in one piece", 100, MIB),
        ("100 MiB in scattered blocks", 25600, 9 * BLOCK),
    ];
    let rows = shapes.map(|(name, count, step)| {
        let length = if step == MIB { MIB } else { BLOCK };
        (0..count).for_each(|n| client.write(n * step, &noise(n as u64, length)));
        let before = link.up.load(Relaxed);
        host.ok(&format!("snapshot disk s{count} --push"));
        let (changed, sent) = (
            (count * length) as f64,
            (link.up.load(Relaxed) - before) as f64,
        );
        (
            name.to_owned(),
            vec![
                (sent - changed) / 1024.0,
                (changed * 0.02 + 65536.0) / 1024.0,
            ],
        )
    });
    report.table(
        "What a push of incompressible changes sends beyond them, HTTP included",
        &["KiB", "2% and 64 KiB"],
        &rows,
    );

    let rows = [1, 10].map(|gib| {
        let host = host_at(link.address);
        write_image(&host.path("image"), gib << 30, gib << 30);
        host.ok(&format!("import image g{gib}"));
        fs::remove_file(host.path("image")).expect("it was just made");
        let push = peak_mib(&host, &format!("push g{gib}"));
        drop(host);
        let other = host_at(link.address);
        let pull = peak_mib(&other, &format!("pull g{gib}"));
        other.wait_until_sealed(&format!("g{gib}"));
        (format!("{gib} GiB of data"), vec![push, pull])
    });
    report.table("Peak memory in MiB", &["push", "pull"], &rows);
}
