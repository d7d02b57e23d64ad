//! Snapshots, pushes, pulls and cold starts, with the user's bucket or else with MinIO.

use snapblk_tests::host::Host;
use snapblk_tests::minio::Minio;
use snapblk_tests::{MIB, noise};

use super::bucket::Prefix;
use crate::Options;
use crate::contender::write_image;
use crate::distant::{finish, start};
use crate::report::{Report, in_turns, time_ms};

const BASE_MIB: usize = 512;
const CHANGED_MIB: usize = 10;

/// Returns what the store was.
pub fn measure(options: &Options, report: &mut Report) -> String {
    let Some(url) = &options.store else {
        let minio = Minio::start();
        time_commands(options, report, &|| minio.host());
        return "MinIO on this machine, since no --store was given".into();
    };

    let prefix = Prefix::below(url);
    println!(
        "\nUsing {}. If this run is killed, delete what lies there.",
        prefix.url()
    );
    time_commands(options, report, &|| prefix.host());
    url.clone()
}

fn time_commands(options: &Options, report: &mut Report, new_host: &dyn Fn() -> Host) {
    let source = new_host();
    write_image(&source.path("image"), 4 * BASE_MIB * MIB, BASE_MIB * MIB);
    source.ok("import image base");
    let base_push_ms = time_ms(|| source.ok("push base"));
    source.ok("create disk --from base");
    let server = source.serve("disk");
    let mut client = server.connect();

    let times = in_turns(options.rounds, |round| {
        client.write(0, &noise(round as u64, CHANGED_MIB * MIB));
        client.flush();
        let snapshot_ms = time_ms(|| source.ok(&format!("snapshot disk step-{round}")));
        let push_ms = time_ms(|| source.ok(&format!("push step-{round}")));

        let (cold, mut started) = (new_host(), None);
        let from = format!("--from step-{round}");
        let start_ms = time_ms(|| started = Some(start(&cold, &from, "--prefetch none")));
        finish(cold, started.expect("it was started").1);

        let puller = new_host();
        let pull_ms = time_ms(|| puller.ok(&format!("pull step-{round}")));
        [snapshot_ms, push_ms, start_ms, pull_ms]
    });

    let titles = [
        format!("A snapshot of {CHANGED_MIB} MiB of flushed changes"),
        "Its push".into(),
        "From create in an empty root to the first block".into(),
        format!("A pull of all {BASE_MIB} MiB, which do not compress"),
    ];
    let mut rows = vec![(
        format!("The first push, of {BASE_MIB} MiB"),
        vec![base_push_ms, f64::NAN],
    )];
    for (title, ms) in titles.into_iter().zip(times) {
        rows.push((title, vec![ms.median(), ms.spread()]));
    }
    report.table("Snapshots and the store", &["ms", "spread %"], &rows);
}
