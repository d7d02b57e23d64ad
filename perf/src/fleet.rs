//! Moving a sandbox between hosts, a shared range cache, and a store with many names.

use std::fs;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use snapblk_tests::host::files_in;
use snapblk_tests::minio::curl;
use snapblk_tests::nginx::Nginx;
use snapblk_tests::process::tool;
use snapblk_tests::{MIB, noise};

use crate::Options;
use crate::distant::{Distant, finish, start};
use crate::report::{Report, Samples, in_turns, time_ms};

pub fn measure(options: &Options, report: &mut Report) {
    let (distant, stored) = Distant::with_debian(options);
    handover(options, report, &distant);

    let (nginx, before) = (
        Nginx::start(distant.link.address),
        distant.link.down.load(Relaxed),
    );
    std::thread::scope(|scope| {
        for mirror in nginx.mirrors.iter().cycle().take(8) {
            let host = distant.cold();
            scope.spawn(move || {
                let (_client, server) =
                    start(&host, &format!("--from debian --mirror {mirror}"), "");
                host.wait_until_sealed("debian");
                finish(host, server);
            });
        }
    });
    let served = (distant.link.down.load(Relaxed) - before) as f64;
    report.figures(
        "Eight cold hosts that restore Debian together through nginx",
        &[("served by the origin ÷ stored", served / stored)],
    );
    lookups(report, &distant);
}

fn handover(options: &Options, report: &mut Report, distant: &Distant) {
    let zstd = |host: &snapblk_tests::host::Host, arguments: &[&str]| {
        tool(
            Command::new("zstd")
                .args(arguments)
                .current_dir(host.path("")),
        )
    };
    let [ours, whole] = in_turns(options.rounds, |_| {
        let (first, second) = (distant.cold(), distant.cold());
        first.ok("pull debian");
        first.wait_until_sealed("debian");
        let (mut client, mut server) = start(&first, "--from debian --persist", "--once");
        client.write(1536 * MIB, &noise(1, 100 * MIB));
        let mut resumed = None;
        let ours = time_ms(|| {
            drop(client);
            assert!(server.process.wait().success());
            resumed = Some(start(&second, "--persist", "").1);
        });
        finish(second, resumed.expect("it was started"));
        first.ok("export disk@latest image");
        first.ok("rm disk --remote");
        let second = distant.cold();
        let whole = time_ms(|| {
            zstd(&first, &["-q", "-T0", "image"]);
            curl(
                &first,
                &["--upload-file", "image.zst", &distant.url("image.zst")],
            );
            curl(
                &second,
                &["--output", "image.zst", &distant.url("image.zst")],
            );
            zstd(&second, &["-dq", "image.zst"])
        });
        [ours, whole]
    });
    let row = |name: &str, ms: &Samples| {
        (
            name.to_owned(),
            vec![ms.median(), ms.spread(), ms.median() / whole.median()],
        )
    };
    report.table(
        "From a sandbox's stop, with 100 MiB of changes, to its first block on a cold host",
        &["ms", "spread %", "÷ the whole image"],
        &[
            row("snapblk", &ours),
            row("zstd, upload, download, zstd -d", &whole),
        ],
    );
}

fn lookups(report: &mut Report, distant: &Distant) {
    let (crowded, names) = (Distant::new(), "data/snapshots/team/names");
    for store in [distant, &crowded] {
        store.source.import("small", &noise(1, MIB));
        store.source.ok("push small");
    }
    // Uploading them would take minutes. MinIO keeps each small object as one file, whatever its key.
    let folder = crowded.minio.folder.path().join(names);
    let object = fs::read(files_in(&folder).remove(0)).expect("the manifest is there");
    for n in 0..100_000 {
        let key = folder.join(format!("sandbox-{n}@/9999999998.json"));
        fs::create_dir_all(&key)
            .and_then(|()| fs::write(key.join("xl.meta"), &object))
            .expect("there is room");
    }
    let hosts = [distant.cold(), crowded.cold()];
    let [few, many] = in_turns(40, |round| {
        hosts
            .each_ref()
            .map(|host| time_ms(|| host.ok(&format!("create disk-{round} --from small@latest"))))
    });
    let figures = [
        ("ms among a few", few.median()),
        ("ms among 100,000", many.median()),
        ("ratio", many.median() / few.median()),
    ];
    report.figures("Creating a disk from a name's newest generation", &figures);
}
