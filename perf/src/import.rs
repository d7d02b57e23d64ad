//! Importing Debian as a tar and as a container image, beside `tar -x` and `mkfs.ext4 -d`.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use snapblk_tests::MIB;
use snapblk_tests::host::Host;
use snapblk_tests::process::{Process, descendants, tool};

use crate::Options;
use crate::contender::proc_mib;
use crate::report::{Report, in_turns, time_ms};

const FOLDER_FILES: usize = 50_000;

pub fn measure(options: &Options, report: &mut Report) {
    let (host, debian) = (Host::default(), options.debian());
    fs::create_dir(host.path("debian")).expect("there is room");
    tool(
        Command::new("debugfs")
            .args(["-R", &format!("rdump / {}", host.path("debian").display())])
            .arg(debian),
    );
    host.shell("tar -C debian -cf debian.tar .");
    against_mkfs(&host, options, report);
    scaling(&host, options, report);
}

fn against_mkfs(host: &Host, options: &Options, report: &mut Report) {
    host.shell("umoci init --layout oci; umoci new --image oci:d; umoci raw add-layer --image oci:d debian.tar",
    );
    // The layer is the largest blob.
    host.shell("ln oci/blobs/sha256/$(ls -S oci/blobs/sha256 | head -n 1) debian.tar.gz");
    let sources = [
        ("a tar", "debian.tar", "debian.tar"),
        ("a gzip tar", "debian.tar.gz", "debian.tar.gz"),
        ("an OCI image, gzip", "oci:oci", "debian.tar.gz"),
    ];
    let rows = sources.map(|(label, source, tar)| {
        let [theirs, ours] = in_turns(options.rounds, |_| {
            rustix::fs::sync();
            let script =
                format!("mkdir tree; tar -C tree -xf {tar}; mkfs.ext4 -q -d tree image 4G");
            let theirs = time_ms(|| host.shell(&script));
            host.shell("rm -rf tree image");
            rustix::fs::sync();
            let ours = time_ms(|| host.ok(&format!("import {source} base --size 4G")));
            host.ok("rm base");
            [theirs, ours]
        });
        let ratio = ours.median() / theirs.median();
        (
            label.to_owned(),
            vec![
                ours.median(),
                ours.spread(),
                theirs.median(),
                theirs.spread(),
                ratio,
            ],
        )
    });
    let tar_mib = fs::metadata(host.path("debian.tar"))
        .expect("it was just made")
        .len() as usize
        / MIB;
    report.table(
        &format!(
            "Importing Debian ({tar_mib} MiB), synced and hashed, beside tar -x and mkfs.ext4 -d, unsynced"
        ),
        &["import ms", "spread %", "tar and mkfs ms", "their spread %", "÷ tar and mkfs"],
        &rows,
    );
}

fn scaling(host: &Host, options: &Options, report: &mut Report) {
    host.shell(&format!(
        "mkdir folder; cd folder; seq -f file-%g {FOLDER_FILES} | xargs touch"
    ));
    // Each copy gets a prefix of its own: a folder for Debian, and a part of the name for the one folder.
    let shapes = [
        ("Debian".into(), "debian", "/"),
        (format!("{FOLDER_FILES} files in one folder"), "folder", "-"),
    ];
    let rows = shapes.map(|(label, tree, separator): (String, _, _)| {
        for copies in [1, 10] {
            let rename = format!("--transform \"s,^\\./,$n{separator},S\"");
            host.shell(&format!(
                "for n in $(seq {copies}); do tar -C {tree} {rename} -rf {copies}.tar .; done"
            ));
        }
        let [ms, mib, tenfold_ms, tenfold_mib] = in_turns(options.rounds, |_| {
            let [(ms, mib), (tenfold_ms, tenfold_mib)] = [1, 10].map(|copies| {
                rustix::fs::sync();
                import_cost(host, &format!("{copies}.tar"))
            });
            [ms, mib, tenfold_ms, tenfold_mib]
        })
        .map(|samples| samples.median());
        host.shell("rm 1.tar 10.tar");
        (
            label,
            vec![
                ms,
                tenfold_ms,
                tenfold_ms / ms,
                mib,
                tenfold_mib,
                tenfold_mib / mib,
            ],
        )
    });
    report.table(
        "Importing a tar, and one of ten times as much",
        &[
            "ms",
            "ms at 10×",
            "time ratio",
            "peak MiB",
            "peak MiB at 10×",
            "memory ratio",
        ],
        &rows,
    );
}

/// Milliseconds, and the most MiB that the snapshotter holds.
fn import_cost(host: &Host, source: &str) -> (f64, f64) {
    let (mut mib, mut snapshotter) = (0.0, None);
    let ms = time_ms(|| {
        let mut import = Process::spawn(
            host.command(&format!("import {source} base"))
                .stdout(Stdio::null()),
        );
        while import.0.try_wait().expect("it is our child").is_none() {
            snapshotter = snapshotter.or_else(|| descendants(import.id()).pop());
            mib = snapshotter
                .and_then(|pid| proc_mib(pid, "status", "VmHWM:"))
                .unwrap_or(mib);
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    // This fails if the import did.
    host.ok("rm base");
    (ms, mib)
}
