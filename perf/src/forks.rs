//! Resuming a template that is cached, beside Firecracker alone on plain files.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use snapblk_tests::process::wait_until;

use crate::Options;
use crate::bare::Bare;
use crate::report::{Report, Samples, in_turns, time_ms};
use crate::template::{Console, PING, Template, caveat};

/// The layers of memory in a deep template.
const DEPTH: usize = 16;

struct Forks<'a> {
    template: &'a Template,
    names_taken: Cell<usize>,
}

pub fn measure(options: &Options, report: &mut Report) {
    Template::with(options, report, "forks", |template, report| {
        let forks = Forks {
            template,
            names_taken: Cell::new(0),
        };
        forks.compare(options, report);
    });
}

impl Forks<'_> {
    fn compare(&self, options: &Options, report: &mut Report) {
        let deep = self.deepen("template", DEPTH - 1);
        let copied = self.deepen(&deep, 1);
        self.make_plain_copy(&copied);

        let mut rows = Vec::new();
        for count in [1, 10] {
            // Each turn of ten gives ten times.
            let samples = in_turns(options.rounds.div_ceil(count), |_| {
                let new = self.deepen(&deep, 1);
                [
                    self.bare(count, Template::linked_copy),
                    self.bare(count, Template::real_copy),
                    self.ours(count, "template"),
                    self.ours(count, &copied),
                    self.ours(count, &new),
                ]
            });

            let times = samples.map(|one| one.median());
            let [bare, with_copy, ..] = times;
            let ways = [
                "Firecracker alone",
                "Firecracker and a copy of the disk",
                "snapblk, one layer of memory",
                "snapblk, many layers, from their plain copy",
                "snapblk, many layers, the first resume",
            ];
            for (way, ms) in ways.into_iter().zip(times) {
                let label = format!("{count} at once: {way}");
                rows.push((label, vec![ms, ms / bare, ms / with_copy]));
            }
        }
        report.table(
            &format!(
                "From process start to the first answer, on a cached template{}",
                caveat()
            ),
            &["ms", "÷ Firecracker alone", "÷ it with a copy"],
            &rows,
        );
    }

    fn new_name(&self) -> String {
        let number = self.names_taken.get();
        self.names_taken.set(number + 1);
        format!("fork-{number}")
    }

    /// Returns a snapshot of the same VM that has so many more layers of memory.
    fn deepen(&self, from: &str, layers: usize) -> String {
        let host = &self.template.host;
        let disk = self.new_name();
        let mut console = Console::start(host, &format!("{disk} --from {from}")).ask(PING);
        let mut snapshot = String::new();
        for _ in 0..layers {
            snapshot = self.new_name();
            host.ok(&format!("suspend {disk} {snapshot} --keep-running"));
            console = console.ask(PING);
        }
        drop(console);
        self.wait_for_background_jobs();
        snapshot
    }

    fn make_plain_copy(&self, snapshot: &str) {
        let host = &self.template.host;
        for _ in 0..2 {
            self.ours(1, snapshot);
        }
        let copies = host.ok("gc --dry-run")["deleted_layers"].take();
        assert_eq!(copies, 1, "the second resume makes a copy");
    }

    /// Hashes, copies and mounts that outlast their command would slow the next turn.
    fn wait_for_background_jobs(&self) {
        let binaries = &self.template.host.binaries;
        wait_until("the background jobs to end", || {
            let processes = fs::read_dir("/proc").expect("it is mounted").flatten();
            let mut programs = processes.flat_map(|one| fs::read_link(one.path().join("exe")));
            !programs.any(|program| {
                program == binaries.join("snapblk-snapshotter")
                    || program == binaries.join("snapblk-backend")
            })
        });
    }

    fn ours(&self, count: usize, from: &str) -> f64 {
        let host = &self.template.host;
        let names = Vec::from_iter((0..count).map(|_| self.new_name()));
        let ms = together(&names, |name| {
            Console::start(host, &format!("{name} --from {from}")).ask(PING)
        });
        self.wait_for_background_jobs();
        ms
    }

    fn bare(&self, count: usize, copy: fn(&Template, &str) -> PathBuf) -> f64 {
        let template = self.template;
        let names = Vec::from_iter((0..count).map(|_| self.new_name()));
        let ms = together(&names, |name| {
            let mut bare = Bare::load(&copy(template, name), &template.host.path("memory"));
            bare.ask(PING);
            bare
        });
        for name in names {
            fs::remove_dir_all(template.host.path(name)).expect("it is ours");
        }
        ms
    }
}

/// Starts a VM for each name at once, and returns the median of their times. They end only when all
/// have answered.
fn together<T: Send>(names: &[String], start: impl Fn(&str) -> T + Sync) -> f64 {
    rustix::fs::sync();
    let timed = |name| {
        let mut vm = None;
        (time_ms(|| vm = Some(start(name))), vm)
    };
    let vms = std::thread::scope(|scope| {
        let threads = Vec::from_iter(names.iter().map(|name| scope.spawn(|| timed(name))));
        let results = threads.into_iter().map(|thread| thread.join());
        Vec::from_iter(results.map(|result| result.expect("the VM answers")))
    });
    Samples::from_iter(vms.iter().map(|(ms, _)| *ms)).median()
}
