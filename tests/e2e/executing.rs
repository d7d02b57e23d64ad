//! `exec`, `cp`, freezing and `run --rm`, in real guests.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, number, text};
use snapblk_tests::process::{Process, descendants, signal, tool, wait_until};
use snapblk_tests::{MIB, assert_same, noise};

use crate::exit::{NOT_FOUND, USAGE};

/// `exec` with these arguments and a shell script.
pub fn exec(host: &Host, arguments: &str, script: &str) -> Command {
    let mut command = host.command(&format!("exec {arguments} -- sh -ec"));
    command.arg(script);
    command
}

/// Runs a script that must succeed in the VM on `disk`, and returns its output.
#[track_caller]
pub fn said(host: &Host, arguments: &str, script: &str) -> String {
    tool(&mut exec(host, arguments, script))
}

/// Starts a script with pipes for its input and output, and waits for its first line.
pub fn start(host: &Host, arguments: &str, script: &str) -> Process {
    let mut command = exec(host, arguments, script);
    let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut byte = [0];
    while byte != *b"\n" {
        process
            .0
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut byte)
            .unwrap();
    }
    process
}

#[track_caller]
pub fn assert_fails(output: &Output, status: i32, cause: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && errors.contains(cause),
        "{output:?}"
    );
}

/// Stops the VM on a disk when dropped, so that a failed test leaves none behind.
struct Detached<'a> {
    host: &'a Host,
    pid: u32,
}

impl<'a> Detached<'a> {
    fn start(host: &'a Host, flags: &str, script: &str) -> Self {
        let started = guest::run(host, &format!("disk --detach --json {flags}"), script);
        let started: Value = serde_json::from_str(&started).unwrap();
        let pid = number(&started["pid"]).try_into().unwrap();
        Self { host, pid }
    }
}

impl Drop for Detached<'_> {
    fn drop(&mut self) {
        self.host.attempt("stop disk");
    }
}

fn host_with_users() -> Host {
    let host = Host::default();
    let tree = Tree::new(&host);
    host.shell(
        "mkdir tree/etc; echo app:x:1000:100::/home/app: >tree/etc/passwd
         echo staff:x:50:app >tree/etc/group",
    );
    tree.install(&host);
    host
}

fn has_process(host: &Host, pattern: &str) -> bool {
    said(host, "disk", "ps -o args")
        .lines()
        .any(|line| line == pattern)
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn each_exec_has_its_own_streams_settings_and_end() {
    let host = host_with_users();
    assert_fails(&exec(&host, "disk", "true").output().unwrap(), 125, "no VM");
    // Nobody reads the output of the VM's own command.
    let (mut run, mut lines) = guest::start(
        &host,
        "disk --env A=run --env B=run --workdir /new",
        "echo ready; exec cat /dev/zero",
    );
    lines.next().unwrap().unwrap();
    let mut unread = start(
        &host,
        "disk",
        "echo; head -c 3000000 /dev/zero; touch /tmp/written",
    );
    let mut waiting = start(&host, "disk", "echo; read status; exit $status");

    let input = noise(1, MIB);
    fs::write(host.path("input"), &input).unwrap();
    let mut command = exec(&host, "disk", "cat; echo -n error >&2; sleep 901 & exit 42");
    let output = command
        .stdin(fs::File::open(host.path("input")).unwrap())
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), &output.stderr[..]),
        (Some(42), &b"error"[..])
    );
    assert_same(&output.stdout, &input);

    let script = "echo $A $B $PWD $HOME $HOSTNAME $(id -u) $(id -G) >/dev/stdout";
    assert_eq!(said(&host, "disk", script), "run run /new /root disk 0 0\n");
    assert_eq!(
        said(&host, "disk --env B=a=b --workdir /tmp --user app", script),
        "run a=b /tmp /home/app disk 1000 100 50\n"
    );
    for (arguments, status, cause) in [
        (
            "--user nobody -- true",
            125,
            "/etc/passwd has no user nobody",
        ),
        ("--user image -- true", 125, "container image"),
        ("--workdir /none -- true", 125, "no folder /none"),
        ("--env A -- true", 125, "KEY=VALUE"),
        ("-- no-such-program", 127, "cannot run"),
        ("-- /etc/passwd", 126, "cannot run"),
    ] {
        assert_fails(
            &host
                .command(&format!("exec disk {arguments}"))
                .output()
                .unwrap(),
            status,
            cause,
        );
    }

    let on_terminal = [
        "sh",
        "-c",
        "exec script -qec \"stty rows 33 cols 111; $0 $*\" /dev/null",
    ];
    let mut command = host.wrapped(&on_terminal, "exec disk -- stty size");
    let mut terminal = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let size = BufReader::new(terminal.0.stdout.take().unwrap())
        .lines()
        .next();
    assert_eq!(size.unwrap().unwrap().trim(), "33 111");

    let output = exec(&host, "disk --timeout 2s", "sleep 902 & echo begun; wait")
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(124), &b"begun\n"[..])
    );
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let mut signalled = start(&host, "disk", "sleep 902 & echo; wait");
        signalled.signal(signal);
        assert_eq!(signalled.wait().code(), status);
    }
    wait_until("the groups to be killed", || {
        !has_process(&host, "sleep 902")
    });
    assert!(has_process(&host, "sleep 901"));

    assert_eq!(
        said(&host, "disk", "ls /tmp"),
        "",
        "the unread output was buffered"
    );
    let read = std::io::copy(unread.0.stdout.as_mut().unwrap(), &mut std::io::sink());
    assert_eq!((read.unwrap(), unread.wait().code()), (3_000_000, Some(0)));
    writeln!(waiting.0.stdin.take().unwrap(), "7").unwrap();
    assert_eq!(waiting.wait().code(), Some(7));

    let mut outlived = start(&host, "disk", "echo; sleep 999");
    drop(lines);
    assert_eq!(
        (run.wait().code(), outlived.wait().code()),
        (Some(141), Some(125))
    );
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn cp_keeps_modes_and_times_both_ways_and_follows_no_link_of_the_guests() {
    const LISTING: &str = "find . -printf '%p %y %m %T@ %l\\n' | sort; cksum ./large";
    let host = host_with_users();
    let _vm = Detached::start(&host, "", "exec sleep 999");
    fs::create_dir(host.path("files")).unwrap();
    fs::write(host.path("files/large"), noise(1, MIB + 1)).unwrap();
    host.shell(
        "cd files; mkdir -p sealed/empty; echo a >sealed/$(printf '%0200d' 0)
         printf b >\"$(printf 'odd\\n\\377')\"; ln -s /etc//passwd link; chmod 751 large
         touch -d '1960-01-01 00:00:00.5' large; chmod 555 sealed",
    );

    let copied = host.ok("cp files disk:/tmp");
    assert_eq!(
        copied,
        json!({ "files": 7, "data_bytes": MIB + 4, "skipped_files": 0 })
    );
    assert_eq!(host.ok("cp disk:/tmp/files back"), copied);
    assert_eq!(host.ok("cp disk:/tmp/files/. back"), copied);
    host.shell("touch -r files back");
    assert_eq!(
        host.shell(&format!("cd back; {LISTING}")),
        host.shell(&format!("cd files; {LISTING}"))
    );
    host.shell("chmod u+w files/sealed back/sealed");
    host.ok("cp files/large disk:/root/renamed");
    assert_eq!(
        said(&host, "disk", "stat -c '%a %u' /root/renamed"),
        "751 0\n"
    );

    let outside = host.path("outside");
    fs::create_dir(&outside).unwrap();
    let script = format!(
        "mkdir /out; cd /out; ln -s {} sub; touch tool; chmod 6755 tool; mknod device b 7 0",
        outside.display()
    );
    said(&host, "disk", &script);
    assert_eq!(host.ok("cp disk:/out .")["skipped_files"], 1);
    assert_eq!(
        fs::metadata(host.path("out/tool")).unwrap().mode() & 0o7777,
        0o755
    );
    said(
        &host,
        "disk",
        "rm /out/sub; mkdir /out/sub; touch /out/sub/file",
    );
    host.fails("cp disk:/out .", crate::exit::FAILED, "./sub");
    host.fails("cp disk:/out/sub out/sub", USAGE, "symbolic link");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);

    host.fails("cp disk:/none .", NOT_FOUND, "does not exist");
    host.fails("cp none disk:/", NOT_FOUND, "does not exist");
    host.fails("cp files disk:/no/such", NOT_FOUND, "no folder");
    host.fails("cp files/large disk:/new/", NOT_FOUND, "no folder");
    host.fails("cp disk:/dev/zero .", USAGE, "neither a file nor a folder");
    host.fails("cp files back", USAGE, "exactly one");
    host.fails("cp files disk:tmp", USAGE, "absolute");

    if rustix::process::geteuid().is_root() {
        // The superuser opens the root as its owner, and still copies as itself.
        host.shell(&format!(
            "chmod 755 .; chown -R 12345 {}",
            host.root.display()
        ));
        host.ok("cp disk:/root/renamed mine");
        assert_eq!(fs::metadata(host.path("mine")).unwrap().uid(), 0);
        host.fails("cp none:/a .", NOT_FOUND, "none");
    }
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_snapshot_or_a_push_freezes_the_guest_and_never_leaves_it_frozen() {
    let host = host_with_users();
    host.ok("create data --from base");
    let vm = Detached::start(&host, "--volume data:/a\\b", "exec sleep 999");
    let frozen = json!({ "frozen": true, "skipped": null });
    let read = |snapshot| {
        let image = guest::check_filesystem(&host, snapshot, false);
        tool(Command::new("debugfs").args(["-R", "cat /file"]).arg(image))
    };

    said(
        &host,
        "disk",
        "head -c 4m /dev/zero | tr '\\0' x >/large; sync; rm /large; echo one >/file; echo two >/a\\\\b/file",
    );
    let unsynced = host.ok("snapshot disk unsynced --no-sync");
    assert!(unsynced["freeze"].is_null());
    let taken = host.ok("snapshot disk one --with data=two --trim");
    assert_eq!(
        (&taken["freeze"], &taken["with"][0]["freeze"]),
        (&frozen, &frozen)
    );
    assert!(
        number(&taken["trim"]["trimmed_bytes"]) >= 4 * MIB,
        "{taken}"
    );
    assert_eq!([read("one"), read("two")], ["one\n", "two\n"]);

    said(&host, "disk", "echo three >/a\\\\b/file");
    assert_eq!(host.ok("push data")["freeze"], frozen);
    assert_eq!(read("data@latest"), "three\n");

    said(&host, "disk", "mount -t tmpfs cover /a\\\\b");
    let covered = host.ok("snapshot data covered");
    assert!(text(&covered["freeze"]["skipped"]).contains("another mount covers it"));
    said(&host, "disk", "umount /a\\\\b");

    // A disk whose worker is stopped holds up the command while the guest is frozen.
    host.ok("create slow --size 1M");
    let server = host.serve("slow");
    let mut client = server.connect();
    client.flush();
    let script = "echo $$ >/dev/shm/writer; echo
        until [ -e /dev/shm/end ]; do echo four >/file; sleep 0.1; done";
    let mut writer = start(&host, "disk", script);
    let worker = host.worker("slow");
    signal(worker, Signal::STOP);
    let snapshot = Process::spawn(&mut host.command("snapshot disk killed --with slow=never"));
    let script =
        "until grep -q percpu_rwsem /proc/$(cat /dev/shm/writer)/wchan; do sleep 0.1; done";
    let saw_freeze = exec(&host, "disk --timeout 30s", script).status().unwrap();
    drop(snapshot);
    signal(worker, Signal::CONT);
    assert!(saw_freeze.success());
    said(&host, "disk", "touch /dev/shm/end");
    let started = Instant::now();
    assert!(writer.wait().success() && started.elapsed() < Duration::from_secs(30));

    let is_vmm = |pid: &u32| {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        name.starts_with("qemu") || name.starts_with("firecracker")
    };
    let vmm = descendants(vm.pid).into_iter().find(is_vmm).unwrap();
    signal(vmm, Signal::STOP);
    let started = Instant::now();
    let (_, silent) = host.attempt("snapshot disk silent --with data=silent-data");
    signal(vmm, Signal::CONT);
    assert!(started.elapsed() < Duration::from_secs(19));
    assert_eq!(silent["freeze"]["frozen"], false, "{silent}");
    assert!(text(&silent["with"][0]["freeze"]["skipped"]).contains("within 10s"));
    said(
        &host,
        "disk --timeout 30s",
        "sleep 1; echo five >/file; sync",
    );
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn run_times_out_and_removes_its_disk_unless_it_failed_on_one_that_it_did_not_make() {
    let host = host_with_users();
    let output = guest::attempt(&host, "disk --from base --rm", "true");
    assert_fails(&output, 125, "--rm would remove it");
    let output = guest::attempt(&host, "disk --from base --volume none:/a", "true");
    assert_fails(&output, 125, "--from is ignored");

    let output = guest::attempt(
        &host,
        "disk --rm --user app:staff --timeout 2s",
        "id -G; sleep 999",
    );
    assert_eq!(output.status.code(), Some(124), "{output:?}");
    assert_eq!(
        (&output.stdout[..], host.names("")),
        (&b"50\n"[..], vec!["base".into()])
    );

    host.ok("create kept --from base");
    for disk in ["kept", "new --from base"] {
        let output = guest::attempt(&host, &format!("{disk} --rm --volume none:/a"), "true");
        assert_fails(&output, 125, "none");
    }
    assert_eq!(host.names(""), ["base", "kept"]);
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn run_removes_a_persistent_disk_from_this_host_once_the_store_has_it() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    let arguments = "box --persist --from base --rm";
    guest::run(&host, arguments, "echo kept >/file");
    assert_eq!(host.names("box"), ["box@1"]);
    assert_eq!(guest::run(&host, arguments, "cat /file"), "kept\n");
}
