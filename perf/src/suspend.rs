//! Suspending and resuming a Debian VM, beside Firecracker's full snapshot with a compressed copy of its disk.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;

use snapblk_tests::host::{Host, files_in};
use snapblk_tests::minio::{PASSWORD, USER};
use snapblk_tests::process::{Process, tool, wait_until};
use snapblk_tests::{MIB, guest, nested};

use crate::Options;
use crate::bare::Bare;
use crate::distant::Distant;
use crate::report::{RESULTS, Report, Samples, in_turns, time_ms};

const WARM_UP: &str =
    "python3 -c 'import json, sqlite3, ssl, subprocess'; git --version >/dev/null; sync; echo warm";
const CHANGE: &str = "head -c 10M /dev/urandom >/root/changed; sync; echo changed";
const PING: &str = "echo up";
const FILES: &str = "disk memory state";

type Measure = fn(&Options, &Distant, &Host, &mut Report, &str);

/// Suspends a sandbox, and resumes it on a cold host.
pub fn measure(options: &Options, report: &mut Report) {
    with_template(options, report, "suspend", cold);
}

/// Forks a template that is cached.
pub fn measure_forks(options: &Options, report: &mut Report) {
    with_template(
        options,
        report,
        "forks",
        |options, _, host, report, caveat| cached(options, host, report, caveat),
    );
}

fn with_template(options: &Options, report: &mut Report, suite: &str, measure: Measure) {
    if std::env::var_os("SNAPBLK_TEST_FIRECRACKER").is_none_or(|path| path.is_empty()) {
        return println!(
            "\n{suite}: skipped, since Firecracker is neither on PATH nor named by FIRECRACKER"
        );
    }
    if nested::is_needed() {
        return measure_nested(options, report, suite);
    }
    let caveat = if nested::is_nested() {
        " (nested in an emulator, on one CPU)"
    } else {
        ""
    };
    let distant = Distant::new();
    tool(
        distant
            .source
            .command("import")
            .arg(options.debian())
            .arg("debian"),
    );
    distant.source.ok("push debian");
    let mut host = equipped(distant.minio.host());
    host.root.clone_from(&distant.source.root);
    guest::share_kernel(&host);
    let booted = Console::start(&host, "maker --from debian --suspendable").ask(WARM_UP);
    host.ok("suspend maker template --push");
    drop(booted);
    for (part, file) in [
        ("disk", "disk"),
        ("memory", "memory"),
        ("vm-state", "state"),
    ] {
        host.ok(&format!("export template {file} --part {part}"));
    }
    measure(options, &distant, &host, report, caveat);
    if nested::is_nested() {
        report.hand_out();
    }
}

/// Runs the whole suite, with its store and its link, in a guest that can run Firecracker.
fn measure_nested(options: &Options, report: &mut Report, suite: &str) {
    let (host, rounds) = (Host::default(), options.rounds.to_string());
    tool(host.command("import").arg(options.debian()).arg("debian"));
    host.ok("export debian debian.vhs");
    let arguments = [
        suite,
        "--debian",
        "/debian.vhs",
        "--out",
        "/tmp",
        "--rounds",
        &rounds,
    ];
    let mut command = nested::again(
        &host,
        &["curl", "zstd"],
        &[host.path("debian.vhs")],
        &arguments,
    );
    relay_nested(&mut command, report);
}

/// Prints the tables of a nested run, and makes its results ours.
pub fn relay_nested(command: &mut Command, report: &Report) {
    let mut outer = Process::spawn(command.stdout(Stdio::piped()));
    for line in BufReader::new(outer.0.stdout.take().expect("it is piped"))
        .lines()
        .map_while(Result::ok)
    {
        line.strip_prefix(RESULTS)
            .map_or_else(|| println!("{line}"), |json| report.adopt(json));
    }
    assert!(outer.wait().success(), "the nested run failed");
}

fn cached(options: &Options, host: &Host, report: &mut Report, caveat: &str) {
    // The same VM, with its memory in two layers.
    let resumed = Console::start(host, "deeper --from template").ask(PING);
    host.ok("suspend deeper layered");
    drop(resumed);
    let mut forks = 0..;
    let mut turn = |count| {
        let names = Vec::from_iter(
            forks
                .by_ref()
                .take(count)
                .map(|number| format!("fork-{number}")),
        );
        names.iter().for_each(|name| drop(plain_copy(host, name)));
        let bare = together(&names, |name| {
            let mut bare = Bare::load(&host.path(name), &host.path("memory"));
            bare.ask(PING);
            bare
        });
        let [one, two] = ["template", "layered"].map(|from| {
            together(&names, |name| {
                Console::start(host, &format!("{name}-{from} --from {from}")).ask(PING)
            })
        });
        [bare, one, two]
    };
    let row = |name: &str, [bare, one, two]: [f64; 3]| {
        (name.into(), vec![bare, one, one / bare, two, two / bare])
    };
    // A first turn fills the caches, and the second has the two layers copied into one.
    turn(1);
    let mut rows = vec![row("the second resume, once", turn(1))];
    wait_until("the plain copy", || {
        host.ok("gc --dry-run")["deleted_layers"] == 1
    });
    for count in [1, 10] {
        // Each turn of ten gives ten times.
        let medians = in_turns(options.rounds.div_ceil(count), |_| turn(count))
            .map(|samples| samples.median());
        rows.push(row(&format!("{count} at once"), medians));
    }
    report.table(
        &format!("From process start to the first answer, on a cached template{caveat}"),
        &[
            "Firecracker alone, ms",
            "snapblk, ms",
            "ratio",
            "with two layers of memory, ms",
            "its ratio",
        ],
        &rows,
    );
}

fn cold(options: &Options, distant: &Distant, near: &Host, report: &mut Report, caveat: &str) {
    let (link, mib) = (&distant.link, |bytes: usize| bytes as f64 / MIB as f64);
    let measured = |count: &std::sync::atomic::AtomicUsize, work: &mut dyn FnMut()| {
        let before = count.load(Relaxed);
        let ms = time_ms(work);
        [mib(count.load(Relaxed) - before), ms / 1e3]
    };
    let (mut far, folder) = (equipped(distant.cold()), plain_copy(near, "copied"));
    far.root.clone_from(&near.root);
    fs::remove_file(folder.join("disk")).expect("it was linked");
    near.ok("export template copied/disk");
    let sandbox = Console::start(&far, "sandbox --from template").ask(CHANGE);
    let ours = measured(&link.up, &mut || {
        drop(far.ok("suspend sandbox paused --push"))
    });
    drop(sandbox);
    let mut bare = Some(Bare::load(&folder, &near.path("memory")));
    bare.iter_mut().for_each(|bare| bare.ask(CHANGE));
    let theirs = measured(&link.up, &mut || {
        bare.take().expect("it is measured once").save();
        for_each_file(
            distant,
            &folder,
            "zstd -q -T0 $file; $curl -T $file.zst $url$file",
        );
    });
    let rows = [
        ("snapblk", ours),
        ("Firecracker's full snapshot, compressed", theirs),
    ];
    let title = format!("Suspending and pushing a sandbox that changed 10 MiB{caveat}");
    report.table(
        &title,
        &["MiB up", "s", "share of the bytes"],
        &rows.map(|(way, [bytes, time])| (way.into(), vec![bytes, time, bytes / theirs[0]])),
    );

    let hints = distant.minio.folder.path().join("data");
    let has_hints = || {
        files_in(&hints)
            .iter()
            .any(|file| file.to_string_lossy().contains(".memory"))
    };
    let resume = |flags: &str| {
        let (host, mut console) = (equipped(distant.cold()), None);
        let figures = measured(&link.down, &mut || {
            console =
                Some(Console::start(&host, &format!("resumed --from paused {flags}")).ask(PING));
        });
        host.ok("stop resumed");
        wait_until("its hints to be shared", has_hints);
        // The fill daemon would go on into the next turn.
        host.ok("rm resumed paused");
        figures
    };
    // The first leaves the hints.
    let (first, on_demand) = (resume(""), resume("--prefetch none"));
    let [copied_mib, copied_s, all_mib, all_s, hints_mib, hints_s] =
        in_turns(options.rounds.div_ceil(5), |_| {
            let (host, mut bare) = (distant.cold(), None);
            let copied = measured(&link.down, &mut || {
                for_each_file(
                    distant,
                    &host.path(""),
                    "$curl $url$file | zstd -qd -o $file",
                );
                bare.insert(Bare::load(&host.path(""), &host.path("memory")))
                    .ask(PING);
            });
            drop((bare, host));
            let (all, hints) = (resume(""), resume("--prefetch hints"));
            [copied[0], copied[1], all[0], all[1], hints[0], hints[1]]
        })
        .map(|samples| samples.median());
    let rows = [
        ("download, decompress and load", [copied_mib, copied_s]),
        ("snapblk, on demand alone", on_demand),
        ("snapblk, on demand with the rest behind it", first),
        ("snapblk, with hints", [hints_mib, hints_s]),
        (
            "snapblk, with hints and the rest behind them",
            [all_mib, all_s],
        ),
    ];
    let row = |(way, [bytes, time]): (&str, [f64; 2])| {
        (
            way.into(),
            vec![bytes, time, bytes / copied_mib, time / copied_s],
        )
    };
    let title = format!("From an empty root to that sandbox's first answer{caveat}");
    report.table(
        &title,
        &["MiB down", "s", "share of the bytes", "share of the time"],
        &rows.map(row),
    );
}

/// Runs a script for the three files of a VM at once, with a signed `$curl` and the `$url` that they lie at.
fn for_each_file(distant: &Distant, folder: &Path, script: &str) {
    let curl = format!(
        "curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 -H x-amz-content-sha256:UNSIGNED-PAYLOAD --user {USER}:{PASSWORD}"
    );
    let script = format!(
        "for file in {FILES}; do ({script}) & jobs=\"$jobs $!\"; done; for job in $jobs; do wait $job; done"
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

/// A folder for a bare VM, with a link to the template's disk: one that only answers writes nothing.
fn plain_copy(host: &Host, name: &str) -> PathBuf {
    let folder = host.path(name);
    let copy = || fs::copy(host.path("state"), folder.join("state"));
    let link = |_| fs::hard_link(host.path("disk"), folder.join("disk"));
    fs::create_dir(&folder)
        .and_then(|()| copy())
        .and_then(link)
        .expect("there is room");
    folder
}

pub fn equipped(mut host: Host) -> Host {
    host.environment
        .extend(std::env::var_os("SNAPBLK_TEST_FIRECRACKER").map(|path| ("FIRECRACKER", path)));
    host
}

/// Starts a VM for each name at once, and returns the median of their times. They end only when all have answered.
fn together<T: Send>(names: &[String], start: impl Fn(&str) -> T + Sync) -> f64 {
    rustix::fs::sync();
    let timed = |name| {
        let mut vm = None;
        (time_ms(|| vm = Some(start(name))), vm)
    };
    let vms = std::thread::scope(|scope| {
        let threads = Vec::from_iter(names.iter().map(|name| scope.spawn(|| timed(name))));
        Vec::from_iter(
            threads
                .into_iter()
                .map(|thread| thread.join().expect("the VM answers")),
        )
    });
    Samples::from_iter(vms.iter().map(|vm| vm.0)).median()
}

/// A `run` whose command is a shell. Dropping it ends that in order.
struct Console(Process);

impl Console {
    fn start(host: &Host, arguments: &str) -> Self {
        Self(Process::spawn(
            host.command(&format!("-q run {arguments}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        ))
    }

    /// Types a line, and waits for one.
    fn ask(mut self, line: &str) -> Self {
        let (child, mut answer) = (&mut self.0.0, String::new());
        child
            .stdin
            .as_mut()
            .expect("it is piped")
            .write_all(format!("{line}\n").as_bytes())
            .expect("it reads");
        BufReader::new(child.stdout.as_mut().expect("it is piped"))
            .read_line(&mut answer)
            .expect("it prints text");
        assert!(!answer.is_empty(), "the VM did not answer");
        self
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = self.0.0.wait();
    }
}
