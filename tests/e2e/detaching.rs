//! `run --detach`, `attach` and `stop`, on whichever VMM this machine has.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, number, text};
use snapblk_tests::process::{Process, descendants, is_alive, tool, wait_until};

use crate::exit::{NOT_FOUND, USAGE};

/// Starts `attach`, types a line, and returns it with this many lines of its output.
pub fn visit(host: &Host, disk: &str, typed: &str, lines: usize) -> (Process, String) {
    let mut attach = Process::spawn(
        host.command(&format!("attach {disk}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(
                fs::File::options()
                    .create(true)
                    .append(true)
                    .open(host.path("attach.log"))
                    .unwrap(),
            ),
    );
    writeln!(attach.0.stdin.take().unwrap(), "{typed}").unwrap();
    let said = BufReader::new(attach.0.stdout.as_mut().unwrap())
        .lines()
        .take(lines);
    let said = said.collect::<Result<Vec<_>, _>>().unwrap().join("\n");
    (attach, said)
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_detached_vm_outlives_its_consoles_and_keeps_its_output_for_the_next() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    let start = |script| {
        serde_json::from_str::<Value>(&guest::run(&host, "disk --detach --json", script)).unwrap()
    };
    let started = start("echo early; exec sh");
    let pid = number(&started["pid"]).try_into().unwrap();
    assert_eq!(
        (&started["name"], &started["resumed"]),
        (&"disk".into(), &false.into())
    );

    let (mut first, said) = visit(&host, "disk", "kept=yes; echo one", 2);
    assert_eq!(said, "early\none");
    first.signal(Signal::INT);
    assert!(first.wait().success());
    let (mut second, said) = visit(&host, "disk", "echo $kept", 1);
    assert_eq!(said, "yes");
    host.fails("suspend disk s", USAGE, "vhost-user drive");
    let (mut third, _) = visit(&host, "disk", "exit 7", 0);
    assert_eq!(
        (second.wait().code(), third.wait().code()),
        (Some(0), Some(7))
    );
    let notes = fs::read_to_string(host.path("attach.log")).unwrap();
    assert_eq!(notes.matches("has taken over").count(), 1, "{notes}");
    wait_until("the supervisor to exit", || !is_alive(pid));

    let started = start("echo unsynced >/root/file; echo unheard; exec sleep 999");
    let helpers = descendants(number(&started["pid"]).try_into().unwrap());
    let second = guest::attempt(&host, "disk -d", "true");
    assert!(
        second.status.code() == Some(125)
            && String::from_utf8_lossy(&second.stderr).contains("already serves")
    );
    let (_, said) = visit(&host, "disk", "", 1);
    assert_eq!(said, "unheard");
    assert!([129, 143].contains(&number(&host.ok("stop disk")["exit_code"])));
    assert!(helpers.len() == 3 && !helpers.iter().any(|&pid| is_alive(pid)));
    host.ok("snapshot disk stopped");
    let image = guest::check_filesystem(&host, "stopped", false);
    assert_eq!(
        tool(
            Command::new("debugfs")
                .args(["-R", "cat /root/file"])
                .arg(image)
        ),
        "unsynced\n"
    );

    start("echo last words; exit 3");
    let log = || fs::read_to_string(text(&started["log"])).unwrap();
    wait_until("the end to be logged", || {
        log().ends_with("last words\nsnapblk: the command exited with 3\n")
    });
    host.fails("stop disk", NOT_FOUND, "no VM");
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_disk_whose_vm_cannot_resume_here_boots_alone_when_told_to() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    crate::memory::attach(&host, "disk vm", &[1; 8192]);
    let refused =
        String::from_utf8(guest::attempt(&host, "fork --from vm --vmm qemu", "true").stderr)
            .unwrap();
    assert!(
        refused.contains("is for Firecracker") && refused.contains("add --boot"),
        "{refused}"
    );
    assert_eq!(
        guest::run(&host, "fork --vmm qemu --boot", "echo booted"),
        "booted\n"
    );
    assert!(host.ok("inspect fork")["vm"].is_null() && host.ok("inspect vm")["vm"].is_object());
}

#[test]
fn a_vm_on_a_socket_cannot_be_suspended_and_is_told_what_can() {
    let host = Host::with_disk(&[1; 512]);
    host.fails("suspend disk s", NOT_FOUND, "no VM");
    let server = host.serve("disk");
    let _vmm = server.connect();
    host.fails(
        "suspend disk s",
        USAGE,
        "stock Firecracker refuses to snapshot",
    );
    host.fails("suspend disk s", USAGE, "run --suspendable");
}
