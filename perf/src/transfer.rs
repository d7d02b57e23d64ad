//! Push and pull, against a real MinIO.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use snapblk_tests::host::Host;
use snapblk_tests::link::Link;
use snapblk_tests::minio::{BUCKET, Minio, curl, host_at};
use snapblk_tests::process::{Process, descendants, tool};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::Options;
use crate::contender::{proc_mib, write_image};
use crate::report::{Report, in_turns, time_ms};

pub fn pull(options: &Options, report: &mut Report) {
    let (minio, debian) = (Minio::start(), options.debian.as_ref().expect("--debian names an image"));
    let (link, source) = (Link::like_s3(minio.address), minio.host());
    let imported = serde_json::from_str::<serde_json::Value>(&tool(
        source.command("import --json").arg(debian).arg("debian"),
    ))
    .expect("it is JSON");
    let stored = source.ok("push debian")["uploaded_bytes"].as_f64().expect("it is a number");
    tool(Command::new("zstd").args(["-q", "-T0", "-o"]).arg(source.path("debian.zst")).arg(debian));
    curl(&source, &["--upload-file", "debian.zst", &format!("http://{}/{BUCKET}/debian.zst", minio.address)]);

    let [whole, ours] = in_turns(options.rounds, |_| {
        rustix::fs::sync();
        let host = host_at(link.address);
        let whole = time_ms(|| {
            curl(&host, &["--output", "debian.zst", &format!("http://{}/{BUCKET}/debian.zst", link.address)]);
            tool(Command::new("zstd").args(["-dq", "debian.zst"]).current_dir(host.path("")))
        });
        drop(host);
        rustix::fs::sync();
        let host = host_at(link.address);
        let ours = time_ms(|| host.ok("pull debian"));
        host.wait_until_sealed("debian");
        [whole, ours]
    });
    let zstd_bytes = fs::metadata(source.path("debian.zst")).expect("it was just made").len() as f64;
    let data_mib = imported["data_bytes"].as_f64().expect("it is a number") / MIB as f64;
    report.table(
        &format!("Restoring Debian ({data_mib:.0} MiB of data) over 30 ms and 90 MB/s a connection"),
        &["ms", "spread %", "MB stored", "÷ pull"],
        &[
            ("snapblk pull".into(), vec![ours.median(), ours.spread(), stored / 1e6, 1.0]),
            (
                "one download, then zstd -d".into(),
                vec![whole.median(), whole.spread(), zstd_bytes / 1e6, whole.median() / ours.median()],
            ),
        ],
    );
}

/// The most memory that the command and its snapshotter hold, added up.
fn peak_mib(host: &Host, line: &str) -> f64 {
    let (mut command, mut peak) = (Process::spawn(host.command(line).stdout(Stdio::null())), 0.0f64);
    loop {
        if let Some(status) = command.0.try_wait().expect("it is our child") {
            assert!(status.success(), "{line}");
            return peak;
        }
        let processes = descendants(command.id()).into_iter().chain([command.id()]);
        peak = peak.max(processes.filter_map(|pid| proc_mib(pid, "status", "VmHWM:")).sum());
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
        let (changed, sent) = ((count * length) as f64, (link.up.load(Relaxed) - before) as f64);
        (name.to_owned(), vec![(sent - changed) / 1024.0, (changed * 0.02 + 65536.0) / 1024.0])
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
