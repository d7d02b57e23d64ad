//! Moving a VM through a distant store, beside Firecracker's full snapshot with a compressed copy of its disk.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use snapblk_tests::MIB;
use snapblk_tests::minio::{PASSWORD, USER};
use snapblk_tests::process::tool;

use crate::Options;
use crate::bare::Bare;
use crate::distant::Distant;
use crate::report::{Report, in_turns, time_ms};
use crate::template::{Console, PING, Template, caveat, equipped};

const CHANGE: &str = "head -c 10M /dev/urandom >/root/changed; sync; echo changed";
const UPLOAD: &str = "zstd -q -T0 $file; $curl -T $file.zst $url$file";
const DOWNLOAD: &str = "$curl $url$file | zstd -qd -o $file";

/// What it took to move a VM one way.
#[derive(Clone, Copy)]
struct Cost {
    mib: f64,
    seconds: f64,
}

/// Suspends and pushes a sandbox.
pub fn measure(options: &Options, report: &mut Report) {
    Template::with(options, report, "suspend", |template, report| {
        let distant = &template.distant;
        let mut far = equipped(distant.cold());
        far.root.clone_from(&template.host.root);
        let sandbox = Console::start(&far, "sandbox --from template").ask(CHANGE);
        let (ours, _) = Cost::of(&distant.link.up, || far.ok("suspend sandbox paused --push"));
        drop(sandbox);

        let folder = template.real_copy("copied");
        let mut bare = Bare::load(&folder, &template.host.path("memory"));
        bare.ask(CHANGE);
        let (theirs, ()) = Cost::of(&distant.link.up, || {
            bare.save();
            for_each_file(distant, &folder, UPLOAD);
        });

        let title = "Suspending and pushing a sandbox that changed 10 MiB";
        compare(report, title, theirs, &[("snapblk", ours)]);
    });
}

/// Resumes a template that nobody has resumed yet, on a host that has nothing.
pub fn measure_resume(options: &Options, report: &mut Report) {
    Template::with(options, report, "resume", |template, report| {
        let distant = &template.distant;
        for_each_file(distant, &template.host.path(""), UPLOAD);
        // The store's first large answers are slow, and that must count against neither side.
        download_and_load(distant);

        // This comes before any other resume, since one may leave better hints in the store.
        let first = resume(distant, "");
        let on_demand = resume(distant, "--prefetch none");
        let [full_mib, full_seconds, later_mib, later_seconds] =
            in_turns(options.rounds.div_ceil(5), |_| {
                let full = download_and_load(distant);
                let later = resume(distant, "");
                [full.mib, full.seconds, later.mib, later.seconds]
            })
            .map(|samples| samples.median());

        let full = Cost {
            mib: full_mib,
            seconds: full_seconds,
        };
        let later = Cost {
            mib: later_mib,
            seconds: later_seconds,
        };
        let ours = [
            ("snapblk, the first resume of the template", first),
            ("snapblk, a later one", later),
            ("snapblk --prefetch none", on_demand),
        ];
        let title = "From an empty root to the guest's first answer";
        compare(report, title, full, &ours);
    });
}

fn resume(distant: &Distant, flags: &str) -> Cost {
    let host = equipped(distant.cold());
    let (cost, console) = Cost::of(&distant.link.down, || {
        Console::start(&host, &format!("resumed --from template {flags}")).ask(PING)
    });
    drop(console);
    // The fill daemon would go on into the next turn.
    host.ok("rm resumed template");
    distant.wait_until_quiet();
    cost
}

fn download_and_load(distant: &Distant) -> Cost {
    let host = distant.cold();
    let (cost, _bare) = Cost::of(&distant.link.down, || {
        for_each_file(distant, &host.path(""), DOWNLOAD);
        let mut bare = Bare::load(&host.path(""), &host.path("memory"));
        bare.ask(PING);
        bare
    });
    cost
}

impl Cost {
    /// `carried` counts the link's bytes in one direction.
    fn of<T>(carried: &AtomicUsize, work: impl FnOnce() -> T) -> (Self, T) {
        // What an earlier turn has written would otherwise be written back during this one.
        rustix::fs::sync();
        let before = carried.load(Ordering::Relaxed);
        let mut result = None;
        let ms = time_ms(|| result = Some(work()));
        let cost = Self {
            mib: (carried.load(Ordering::Relaxed) - before) as f64 / MIB as f64,
            seconds: ms / 1e3,
        };
        (cost, result.expect("the work has run"))
    }
}

fn compare(report: &mut Report, title: &str, full: Cost, ours: &[(&str, Cost)]) {
    let mut rows = Vec::new();
    for (way, cost) in [("Firecracker's full snapshot", full)].iter().chain(ours) {
        let shares = [cost.mib / full.mib, cost.seconds / full.seconds];
        let figures = [[cost.mib, cost.seconds], shares].concat();
        rows.push(((*way).to_owned(), figures));
    }
    report.table(
        &format!("{title}{}", caveat()),
        &["MiB", "s", "share of the bytes", "share of the time"],
        &rows,
    );
}

/// Runs a script for the three files of a VM at once, with a signed `$curl` and the `$url` that they lie at.
fn for_each_file(distant: &Distant, folder: &Path, script: &str) {
    let curl = format!(
        "curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 -H x-amz-content-sha256:UNSIGNED-PAYLOAD --user {USER}:{PASSWORD}"
    );
    let script = format!(
        "for file in disk memory state; do ({script}) & jobs=\"$jobs $!\"; done; for job in $jobs; do wait $job; done"
    );
    let mut shell = Command::new("sh");
    tool(
        shell
            .args(["-ec", &script])
            .env("curl", curl)
            .env("url", distant.url("plain/"))
            .env("no_proxy", "*")
            .current_dir(folder),
    );
}
