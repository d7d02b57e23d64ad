//! Hundreds of commands at once, and single ones beside long ones.

use std::process::Stdio;
use std::thread;

use snapblk_tests::host::Host;
use snapblk_tests::process::{Process, stat_fields};
use snapblk_tests::{MIB, noise};

use crate::Options;
use crate::report::{Report, Samples, in_turns, time_ms};

const FEW: usize = 25;
const MANY: usize = 500;
/// How many disks the long commands go through.
const POPULATION: usize = 5000;

/// The command line for a number.
type NumberedLine = fn(usize) -> String;

pub fn measure(options: &Options, report: &mut Report) {
    let host = Host::with_disk(&noise(1, MIB));
    at_once(options, report, &host);
    beside_long_commands(report, &host);
}

fn at_once(options: &Options, report: &mut Report, host: &Host) {
    let commands: [(&str, NumberedLine); 3] = [
        ("create", |n| format!("create disk-{n} --from base")),
        ("snapshot", |n| format!("snapshot disk-{n} snapshot-{n}")),
        ("rm", |n| format!("rm disk-{n} snapshot-{n}")),
    ];
    let cpu_ms = in_turns(options.rounds, |_| {
        let [few, many] = [FEW, MANY].map(|crowd| {
            // The same number of commands either way, since CPU time is counted in coarse ticks.
            commands.map(|(_, line)| cpu_ms_of(|| run_in_crowds(host, MANY, crowd, line)))
        });
        std::array::from_fn::<_, 6, _>(|at| [few, many][at % 2][at / 2] / MANY as f64)
    });

    let mut rows = Vec::new();
    for ((name, _), [few, many]) in commands.iter().zip(cpu_ms.as_chunks().0) {
        let figures = vec![few.median(), many.median(), many.median() / few.median()];
        rows.push((name.to_string(), figures));
    }
    report.table(
        "Milliseconds of CPU for each command",
        &[
            &format!("{FEW} at once"),
            &format!("{MANY} at once"),
            "ratio",
        ],
        &rows,
    );
}

fn beside_long_commands(report: &mut Report, host: &Host) {
    host.ok("create team/disk --from base");
    let list = || Samples::from_iter((0..50).map(|_| time_ms(|| host.ok("ls team/")))).median();
    let among_few = list();
    run_in_crowds(host, POPULATION, FEW, |n| {
        format!("create crowd/{n} --from base")
    });
    rustix::fs::sync();
    report.figures(
        "ls PREFIX for one name, ms",
        &[
            ("among a few", among_few),
            (&format!("among {POPULATION}"), list()),
        ],
    );

    let mut rows = Vec::new();
    for line in ["ls crowd/", "gc", "rm --prefix crowd/", "gc"] {
        let mut waits = Samples::default();
        let ms = thread::scope(|scope| {
            let long = scope.spawn(|| time_ms(|| host.ok(line)));
            while !long.is_finished() {
                waits
                    .0
                    .push(time_ms(|| host.ok("limit disk --requests-per-second 1000")));
            }
            long.join().expect("it succeeds")
        });
        let title = format!("{}. {line}", rows.len() + 1);
        rows.push((title, vec![ms, waits.median(), waits.quantile(1.0)]));
    }
    report.table(
        &format!("One short transaction after another, beside commands on {POPULATION} disks"),
        &["that command, ms", "median ms", "longest ms"],
        &rows,
    );
}

/// Runs a command for each number below `count`, this many at once.
fn run_in_crowds(host: &Host, count: usize, crowd: usize, line: NumberedLine) {
    for first in (0..count).step_by(crowd) {
        // Each waits for its input to end, so that the first have not finished before the last has started.
        let start = |number| {
            let mut command =
                host.wrapped(&["sh", "-c", "read _; exec \"$0\" \"$@\""], &line(number));
            Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null()))
        };
        let mut commands = Vec::from_iter((first..first + crowd).map(start));
        for command in &mut commands {
            drop(command.0.stdin.take());
        }
        for mut command in commands {
            assert!(command.0.wait().expect("it is our child").success());
        }
    }
}

/// The CPU time of the children that `work` has waited for.
fn cpu_ms_of(work: impl FnOnce()) -> f64 {
    let ticks = || -> f64 {
        let fields = stat_fields(std::process::id()).expect("this process exists");
        let user_and_system = fields[13..15].iter();
        user_and_system.flat_map(|field| field.parse::<f64>()).sum()
    };
    let before = ticks();
    work();
    (ticks() - before) * 1e3 / rustix::param::clock_ticks_per_second() as f64
}
