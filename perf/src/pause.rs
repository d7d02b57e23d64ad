//! How long a suspend pauses its guest, under `run` and under a jailed Firecracker of the user's own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::json;
use snapblk_tests::host::{Host, files_in, number};
use snapblk_tests::own::{self, Site};
use snapblk_tests::process::{Process, tool};
use snapblk_tests::{MIB, guest, nested, packaged};

use crate::Options;
use crate::report::{Report, in_turns};
use crate::template::{caveat, equipped, relay_nested};

const DIRTY_MIB: [usize; 3] = [0, 16, 64];
/// Makes `/pages`, which lies in memory, and a file of 1 MiB that has no zeroes.
const SET_UP: &str = "mkdir /pages; mount -t tmpfs pages /pages; head -c 1048576 /bin/busybox | tr '\\0' x >/pages/one";

pub fn measure(options: &Options, report: &mut Report) {
    if nested::is_nested() {
        compare(options, report, Path::new("/"));
        return report.hand_out();
    }
    let has_jailer = std::env::var_os("SNAPBLK_TEST_JAILER").is_some_and(|path| !path.is_empty());
    if !has_jailer || !rustix::process::geteuid().is_root() {
        return println!("\npause: skipped, since it needs root, Firecracker and its jailer");
    }

    let is_nesting_needed = nested::is_needed();
    let maker = Host::default();
    let files = own::make_guest(&maker);
    if !is_nesting_needed {
        return compare(options, report, &maker.path(""));
    }
    let outer = Host::default();
    nested::tree_for_again(&outer, &["curl"], &files);
    let rounds = options.rounds.to_string();
    let arguments = ["pause", "--out", "/tmp", "--rounds", &rounds];
    relay_nested(&mut nested::run_again(&outer, &arguments), report);
}

/// A VM that is suspended again and again.
struct Contender<'a> {
    host: &'a Host,
    /// What `suspend` needs to find it.
    flags: String,
    /// Its Firecracker's log.
    log: PathBuf,
    /// Runs a line in its shell.
    shell: Box<dyn FnMut(&str) + 'a>,
    suspends: usize,
}

impl Contender<'_> {
    /// Dirties some memory and suspends. Returns the pause in ms, and the MiB that were stored.
    fn turn(&mut self, dirty_mib: usize) -> [f64; 2] {
        (self.shell)(&format!(
            "for n in $(seq {dirty_mib}); do cat /pages/one; done >/pages/all"
        ));
        self.suspends += 1;
        let line = format!(
            "suspend box s{} --keep-running {}",
            self.suspends, self.flags
        );
        let taken = self.host.ok(&line);
        // This waits for the hashing in the background, which would slow the next turn.
        self.host.ok(&format!("verify s{}", self.suspends));

        let log = fs::read_to_string(&self.log).expect("the log is text");
        let pause_s = last_request_s(&log, "Resumed") - last_request_s(&log, "Paused");
        let stored_mib = number(&taken["memory_bytes"]) as f64 / MIB as f64;
        [pause_s * 1e3, stored_mib]
    }
}

/// When Firecracker last got a request for this state, in seconds since midnight.
fn last_request_s(log: &str, state: &str) -> f64 {
    let is_request = |line: &&str| line.contains("received a Patch") && line.contains(state);
    let line = log
        .lines()
        .rfind(is_request)
        .expect("it has logged the request");
    let (_date, rest) = line.split_once('T').expect("a line starts with its time");
    let time = rest.split(' ').next().unwrap_or_default();
    let parts = time
        .split(':')
        .map(|part| part.parse::<f64>().expect("it is a number"));
    parts.fold(0.0, |seconds, part| seconds * 60.0 + part)
}

fn compare(options: &Options, report: &mut Report, guest_files: &Path) {
    let (plain_host, packaged_host) = (equipped(Host::default()), packaged::host());
    for host in [&plain_host, &packaged_host] {
        let image = File::open(guest_files.join("base.vhs")).expect("it was made");
        tool(host.command("import - base").stdin(image));
        host.ok("create box --from base");
    }

    let mut under_run = start_run(&plain_host);
    let site = Site::jail(&packaged_host, 61000);
    let _mount = site.mount(&packaged_host, "box", "disk");
    let mut jailed = start_jailed(&packaged_host, &site, guest_files);

    let mut row = |label: String, rounds: usize, dirty_mib: usize| {
        let [run_ms, run_mib, own_ms, own_mib] = in_turns(rounds, |_| {
            let ([run_ms, run_mib], [own_ms, own_mib]) =
                (under_run.turn(dirty_mib), jailed.turn(dirty_mib));
            [run_ms, run_mib, own_ms, own_mib]
        })
        .map(|samples| samples.median());
        (
            label,
            vec![run_mib, run_ms, own_mib, own_ms, own_ms / run_ms],
        )
    };
    let mut rows = vec![row("the first after the boot, once".into(), 1, 0)];
    for dirty_mib in DIRTY_MIB {
        rows.push(row(
            format!("after writing {dirty_mib} MiB"),
            options.rounds,
            dirty_mib,
        ));
    }

    report.table(
        &format!("The pause of suspend --keep-running{}", caveat()),
        &[
            "run: MiB stored",
            "run: ms",
            "jailed: MiB stored",
            "jailed: ms",
            "ratio",
        ],
        &rows,
    );
}

fn start_run(host: &Host) -> Contender<'_> {
    guest::share_kernel(host);
    let mut command = host.command(&format!(
        "-q run box --suspendable --memory {}M",
        own::MEMORY_MIB
    ));
    let mut run = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut answers = BufReader::new(run.0.stdout.take().expect("it is piped")).lines();
    let mut shell = move |line: &str| {
        let input = run.0.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}; echo done").expect("it reads");
        assert!(answers.next().is_some(), "the VM did not answer");
    };
    shell(SET_UP);

    let mut files = files_in(host.root.join("run")).into_iter();
    Contender {
        host,
        flags: String::new(),
        log: files
            .find(|file| file.ends_with("console"))
            .expect("run keeps a log"),
        shell: Box::new(shell),
        suspends: 0,
    }
}

fn start_jailed<'a>(host: &'a Host, site: &Site, guest_files: &Path) -> Contender<'a> {
    let mut vm = site.start(host);
    vm.add_drive("disk");
    let log = site.folder.join("log");
    fs::write(&log, "").expect("there is room");
    std::os::unix::fs::chown(&log, Some(61000), None).expect("we are root");
    vm.api(
        "PUT",
        "/logger",
        json!({ "log_path": "log", "level": "Info" }),
    );
    vm.boot(guest_files);
    vm.shell(SET_UP);
    Contender {
        host,
        flags: vm.flags.clone(),
        log,
        shell: Box::new(move |line| drop(vm.shell(line))),
        suspends: 0,
    }
}
