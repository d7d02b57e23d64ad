//! Names, output and exit codes.

use std::process::Command;

use snapblk_tests::host::{Host, files_in, number, text};
use snapblk_tests::process::{tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::*;

#[test]
fn a_taken_name_is_never_overwritten_and_the_error_carries_its_record() {
    let host = Host::with_disk(&noise(1, MIB));
    let base = host.ok("inspect base");
    for line in [
        "import import.img base",
        "create base --size 1M",
        "snapshot disk base",
    ] {
        assert_eq!(
            host.fails(line, EXISTS, "\"base\" is taken")["existing"]["id"],
            base["id"]
        );
    }
    assert_eq!(
        host.fails("create disk --from base", EXISTS, "disk")["existing"]["kind"],
        "disk"
    );
    assert_eq!(
        std::fs::read_dir(host.root.join("layers")).unwrap().count(),
        2
    );
}

#[test]
fn of_many_commands_that_want_one_name_one_gets_it() {
    let host = Host::default();
    let statuses: Vec<i32> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..8)
            .map(|_| scope.spawn(|| host.attempt("create disk --size 1G").0))
            .collect();
        racers
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .collect()
    });
    assert_eq!(
        (
            statuses.iter().filter(|&&status| status == 0).count(),
            statuses.iter().sum::<i32>()
        ),
        (1, 7 * 4)
    );
    assert_eq!(
        std::fs::read_dir(host.root.join("layers")).unwrap().count(),
        1
    );
}

#[test]
fn each_mistake_gets_its_exit_code_and_names_its_cause() {
    let host = Host::with_disk(&noise(1, MIB));
    for line in [
        "inspect nope",
        "rm disk nope",
        "serve nope",
        "snapshot nope s",
        "push nope",
        "pull nope",
        "export nope x",
        "create d --from nope",
    ] {
        host.fails(line, NOT_FOUND, "\"nope\"");
    }
    host.fails("import nope.img s", NOT_FOUND, "nope.img");
    host.fails("export base nope/x", NOT_FOUND, "folder does not exist");
    host.fails("frobnicate", USAGE, "frobnicate");
    host.fails("create d", USAGE, "--from");
    host.fails("create ../d --size 1G", USAGE, "start with '.'");
    host.fails("create d --size 1000", USAGE, "use 1024");
    host.fails("create d --size 9T", USAGE, "8 TiB");
    host.fails("create d --from base --size 512K", USAGE, "cut off");
    host.fails("create d --from disk", USAGE, "is a disk, not a snapshot");
    host.fails("serve base", USAGE, "is a snapshot, not a disk");
    host.fails(
        "pull base --store https://example.invalid/x",
        USAGE,
        "AWS_ENDPOINT_URL",
    );
    host.fails("stats --prometheus", USAGE, "choose one");
    host.fails(
        "pull base --store unmounted",
        UNAVAILABLE,
        "unmounted is not a directory",
    );
    assert_eq!(host.names(""), ["base", "disk"]);
}

#[test]
fn results_go_to_stdout_and_quiet_silences_all_but_answers_and_json() {
    let host = Host::default();
    let said = |line| {
        let output = host.command(line).output().unwrap();
        (
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    assert_eq!(
        said("create a --size 10G"),
        ("created a: 10.00 GiB\n".into(), String::new())
    );
    assert_eq!(
        said("--quiet create b --size 10G"),
        (String::new(), String::new())
    );
    assert!(
        said("create c --size 10GiB --quiet --json")
            .0
            .contains("\"size_bytes\":10737418240")
    );
    assert_eq!(said("ls --quiet").0.lines().count(), 4);
    let (stdout, stderr) = said("--quiet inspect d");
    assert!(
        stdout.is_empty() && stderr.starts_with("snapblk: no disk or snapshot \"d\""),
        "{stderr}"
    );
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let host = Host::default();
    std::fs::write(host.path("image"), noise(1, 64 * MIB)).unwrap();
    let on_terminal = [
        "sh",
        "-c",
        "TERM=xterm exec script -qec \"$0 $*\" /dev/null",
    ];
    assert!(tool(&mut host.wrapped(&on_terminal, "import image shown")).contains("of 64.00 MiB"));
    assert_eq!(
        tool(&mut host.wrapped(&on_terminal, "import image hidden --quiet")),
        ""
    );
}

#[test]
fn progress_bars_and_lists_fit_a_terminal_of_80_columns() {
    let host = Host::default();
    std::fs::write(host.path("image"), noise(1, 64 * MIB)).unwrap();
    let name = "team/project/task-1234/checkpoint-56";
    let on_terminal = [
        "sh",
        "-c",
        "TERM=xterm exec script -qec \"stty cols 80 rows 24; $0 $*\" /dev/null",
    ];
    let show = |line: &str| tool(&mut host.wrapped(&on_terminal, line));

    let progress = show(&format!("import image {name}"));
    let bar = progress
        .split(['\r', '\x1b'])
        .find(|part| part.contains("of 64.00 MiB"));
    assert!(bar.unwrap().chars().count() <= 80, "{progress}");
    for line in ["ls", "cache ls"] {
        let shown = show(line);
        let mut rows = shown.lines().filter(|row| row.contains("  "));
        assert!(rows.all(|row| row.chars().count() <= 80), "{shown}");
    }
    assert!(show("ls").contains(name) && !show("ls").contains("CREATED"));
    assert!(tool(&mut host.command("ls")).contains("CREATED"));
}

#[test]
fn a_flag_beats_the_environment() {
    let host = Host::default();
    host.ok("create here --size 1M --root other");
    assert_eq!(
        (host.names("--root other"), host.names("")),
        (vec!["here".into()], vec![])
    );
}

#[test]
fn a_prefix_is_text_and_an_id_works_wherever_a_name_does() {
    let host = Host::default();
    let id = text(&host.import("team/a_1", &noise(1, MIB))["id"]).to_owned();
    host.ok(&format!("create team/ab1 --from {id}"));
    assert_eq!(host.names("team/"), ["team/a_1", "team/ab1"]);
    assert_eq!(host.names("team/a_"), ["team/a_1"]);
    assert!(
        host.names("%").is_empty()
            && host.names("'").is_empty()
            && host.names("../ --remote").is_empty()
    );
    host.ok(&format!("push {id}"));
    assert_eq!(
        host.neighbour().ok(&format!("pull {id}"))["name"],
        "team/a_1"
    );
    host.ok(&format!("rm {id}"));
    assert_eq!(host.names(""), ["team/ab1"]);
}

#[test]
fn removing_a_name_frees_what_inspect_said_and_spares_what_was_made_from_it() {
    let mut model = noise(1, MIB);
    let host = Host::with_disk(&model);
    let server = host.serve("disk");
    server.connect().write(0, &[9; BLOCK]);
    model[..BLOCK].fill(9);
    server.stop();
    host.ok("snapshot disk later");
    assert_eq!(host.ok("rm base disk disk")["freed_bytes"], 0);
    assert_same(&host.export("later"), &model);
    // Until it has been hashed, a layer may be locked for a moment, and is then left for gc.
    wait_until("the hash", || host.layers("later")[1].join("hash").exists());
    let promised = number(&host.ok("inspect later")["exclusive_bytes"]);
    assert!(promised >= MIB + BLOCK);
    assert_eq!(host.ok("rm later")["freed_bytes"], promised);
    assert!(
        files_in(host.root.join("layers")).is_empty()
            && files_in(host.root.join("trash")).is_empty()
    );
}

#[test]
fn the_helpers_refuse_to_be_run_by_hand() {
    for (program, argument) in [("snapblk-snapshotter", "gc"), ("snapblk-backend", "worker")] {
        let output = Command::new(snapblk_tests::host::binaries().join(program))
            .arg(argument)
            .output()
            .unwrap();
        assert!(
            !output.status.success()
                && String::from_utf8_lossy(&output.stderr).contains("not by hand")
        );
    }
}
