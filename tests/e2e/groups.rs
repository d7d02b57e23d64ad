//! `snapshot --with`: several disks at one instant, all or none.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use rustix::process::Signal;
use snapblk_tests::BLOCK;
use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, Server, list};
use snapblk_tests::process::{Process, descendants, signal, wait_for, wait_until};

use crate::exit::{EXISTS, NOT_FOUND, USAGE};
use crate::killed_commands::{assert_only_named_layers_stay, kill_everywhere};

/// A guest's way to one disk.
enum Drive {
    Socket(Box<Client>),
    File(File),
}

impl Drive {
    fn write(&mut self, stamp: u64) {
        let block = stamp.to_le_bytes().repeat(BLOCK / 8);
        match self {
            Self::Socket(client) => client.write(0, &block),
            Self::File(file) => file.write_all_at(&block, 0).unwrap(),
        }
    }
}

fn served(host: &Host, disk: &str) -> (Server, Drive) {
    host.ok(&format!("create {disk} --size 64K"));
    let server = host.serve(disk);
    let drive = Drive::Socket(Box::new(server.connect()));
    (server, drive)
}

fn mounted(host: &Host, disk: &str) -> (Server, Drive) {
    host.ok(&format!("create {disk} --size 64K"));
    let server = host.mount(&format!("{disk} {disk}.img"));
    let path = host.path(format!("{disk}.img"));
    let file = File::options().write(true).open(path).unwrap();
    (server, Drive::File(file))
}

/// A guest that writes 1 to each of its drives in turn, then 2, and so on. It issues each write only
/// once the one before has completed.
#[derive(Default)]
struct Chain {
    /// The last stamp that all the drives have.
    completed: AtomicU64,
    stop: AtomicBool,
}

struct StopOnDrop<'a>(&'a Chain);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop.store(true, SeqCst);
    }
}

impl Chain {
    fn beside(mut drives: Vec<Drive>, meanwhile: impl FnOnce(&Self)) {
        let chain = Self::default();
        thread::scope(|scope| {
            scope.spawn(|| {
                for stamp in (1..).take_while(|_| !chain.stop.load(SeqCst)) {
                    for drive in &mut drives {
                        drive.write(stamp);
                    }
                    chain.completed.store(stamp, SeqCst);
                }
            });
            let _stop = StopOnDrop(&chain);
            chain.wait_for_progress();
            meanwhile(&chain);
        });
    }

    #[track_caller]
    fn wait_for_progress(&self) {
        let before = self.completed.load(SeqCst);
        wait_until("writes to go on", || {
            self.completed.load(SeqCst) > before + 1
        });
    }
}

/// Checks that these snapshots of a chain's drives are of one instant, and returns the stamp that all
/// of them have.
#[track_caller]
fn instant_of(host: &Host, snapshots: &[impl AsRef<str>]) -> u64 {
    let mut stamps = Vec::new();
    for snapshot in snapshots {
        let image = host.export(snapshot.as_ref());
        stamps.push(u64::from_le_bytes(image[..8].try_into().unwrap()));
    }
    let first = stamps[0];
    let last = stamps[stamps.len() - 1];
    assert!(
        stamps.is_sorted_by(|earlier, later| earlier >= later) && first - last <= 1,
        "no instant had the writes {stamps:?}"
    );
    last
}

/// A `snapshot a a1 --with b=b1` that has stopped while the writes of both disks wait.
struct HungCommand {
    strace: Process,
    pid: u32,
}

impl HungCommand {
    fn start(host: &Host) -> Self {
        // A first run shows how many messages there are up to the last request for a pause.
        let tracing = ["strace", "-o", "trace", "-e", "sendmsg"];
        let mut rehearsal = host.wrapped(&tracing, "snapshot a a0 --with b=b0");
        assert!(rehearsal.output().unwrap().status.success());
        let trace = fs::read_to_string(host.path("trace")).unwrap();
        let messages: Vec<&str> = trace
            .lines()
            .filter(|line| line.contains("sendmsg"))
            .collect();
        let last_pause = messages
            .iter()
            .rposition(|line| line.contains(r#"\"Pause"#));

        let inject = format!(
            "inject=sendmsg:signal=STOP:when={}",
            last_pause.unwrap() + 1
        );
        let stopping = [&tracing[..], &["-e", &inject]].concat();
        let mut command = host.wrapped(&stopping, "snapshot a a1 --with b=b1");
        command.stderr(File::create(host.path("errors")).unwrap());
        let strace = Process::spawn(command.stdout(Stdio::null()));
        wait_until("the command to stop", || {
            let trace = fs::read_to_string(host.path("trace")).unwrap();
            trace.contains("stopped by SIGSTOP")
        });
        let trace = fs::read_to_string(host.path("trace")).unwrap();
        assert_eq!(
            trace.matches(r#"\"Pause"#).count(),
            2,
            "the command stopped at another message than in the first run:\n{trace}"
        );
        let pid = wait_for("the command", || descendants(strace.id()).pop());
        Self { strace, pid }
    }

    /// Lets it go on, and says whether it succeeds.
    fn finish(mut self) -> bool {
        signal(self.pid, Signal::CONT);
        self.strace.wait().success()
    }
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn no_snapshot_has_a_write_without_the_earlier_ones_to_other_disks() {
    let host = Host::default();
    let (_servers, drives): (Vec<_>, Vec<_>) = [
        served(&host, "a"),
        mounted(&host, "b"),
        served(&host, "c"),
        mounted(&host, "d"),
    ]
    .into_iter()
    .unzip();
    host.ok("create stopped --size 64K");
    host.write_block("stopped", 0, 7);

    Chain::beside(drives, |chain| {
        for round in 0..10 {
            let [a, b, c, d, s] = ["a", "b", "c", "d", "s"].map(|disk| format!("{disk}{round}"));
            let before = chain.completed.load(SeqCst);
            host.ok(&format!(
                "snapshot c {c} --with stopped={s} --with a={a} --with d={d} --with b={b}"
            ));
            assert!(instant_of(&host, &[a, b, c, d]) >= before);
            assert_eq!(host.export(&s)[0], 7);
        }
    });
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_command_that_is_killed_at_any_step_takes_all_or_none_and_writes_go_on() {
    let host = Host::default();
    let (_a, first) = served(&host, "a");
    let (_b, second) = mounted(&host, "b");
    host.ok("create c --size 64K");

    Chain::beside(vec![first, second], |chain| {
        kill_everywhere(
            &host,
            |name| format!("snapshot a {name}/a --with b={name}/b --with c={name}/c"),
            |name, _, succeeded| {
                chain.wait_for_progress();
                let prefix = format!("{name}/");
                let names = host.names(&prefix);
                if names.is_empty() && !succeeded {
                    return;
                }
                assert_eq!(names.len(), 3, "{names:?}");
                instant_of(&host, &names[..2]);
                host.ok(&format!("rm --prefix {prefix}"));
            },
        );
    });
    assert_only_named_layers_stay(&host);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn writes_go_on_if_the_command_hangs_and_it_then_takes_nothing() {
    let host = Host::default();
    let (a, first) = served(&host, "a");
    let (_b, second) = mounted(&host, "b");

    Chain::beside(vec![first, second], |chain| {
        let command = HungCommand::start(&host);
        wait_until("the pause to run out", || a.log().contains("let go on"));
        chain.wait_for_progress();

        assert!(!command.finish());
        let errors = fs::read_to_string(host.path("errors")).unwrap();
        assert!(errors.contains("before every disk was ready"), "{errors}");
        assert_eq!(host.names(""), ["a", "a0", "b", "b0"]);

        host.ok("snapshot a a1 --with b=b1");
        instant_of(&host, &["a1", "b1"]);
    });
}

#[test]
fn a_worker_that_is_replaced_during_the_pause_keeps_writes_waiting_and_serves_reads() {
    let host = Host::default();
    let (a, Drive::Socket(mut client)) = served(&host, "a") else {
        unreachable!()
    };
    let _b = served(&host, "b");
    client.write(0, &[1; BLOCK]);

    let command = HungCommand::start(&host);
    for (slot, is_upgrade) in [(1, false), (2, true)] {
        let old_worker = host.worker("a");
        if is_upgrade {
            signal(a.keeper, Signal::HUP);
        } else {
            signal(old_worker, Signal::KILL);
        }
        wait_until("a new worker", || host.worker("a") != old_worker);
        client.offer_write(slot, 0, &[2; BLOCK]);
        // The read is offered after the write, and is still the first to complete.
        assert_eq!(client.read(0, BLOCK), [1; BLOCK]);
    }

    assert!(command.finish());
    client.reap();
    client.reap();
    assert_eq!(client.read(0, BLOCK), [2; BLOCK]);
    assert_eq!(host.export("a1")[..BLOCK], [1; BLOCK]);
}

#[test]
fn commands_that_name_the_same_disks_in_opposite_orders_do_not_deadlock() {
    let host = Host::default();
    let (_a, first) = served(&host, "a");
    let (_b, second) = served(&host, "b");

    Chain::beside(vec![first, second], |_| {
        let mut commands = Vec::new();
        for round in 0..8 {
            let [one, other] = [["a", "b"], ["b", "a"]][round % 2];
            let line = format!("-q snapshot {one} {one}{round} --with {other}={other}{round}");
            commands.push(Process::spawn(&mut host.command(&line)));
        }
        for (round, command) in commands.iter_mut().enumerate() {
            assert!(command.wait().success());
            instant_of(&host, &[format!("a{round}"), format!("b{round}")]);
        }
    });
}

#[test]
fn each_snapshot_is_an_ordinary_one_and_a_mistake_takes_none() {
    let host = Host::with_outside_store();
    for (disk, fill) in [("a", 1), ("b", 2)] {
        host.ok(&format!("create {disk} --size 64K"));
        host.write_block(disk, 0, fill);
    }
    host.fails("snapshot a a1 --with b", USAGE, "data=data-1");
    host.fails("snapshot a a1 --with a=a2", USAGE, "given twice");
    host.fails("snapshot a a1 --with b=a1", USAGE, "its own name");
    host.fails("snapshot a a1 --with c=c1", NOT_FOUND, "\"c\"");
    host.fails("snapshot a a1 --with b=a", EXISTS, "\"a\"");
    assert_eq!(host.names(""), ["a", "b"]);

    let taken = host.ok("snapshot a a1 --with b=b1 --label step=1 --push");
    let [other] = list(&taken["with"]) else {
        panic!("{taken}")
    };
    assert_eq!(other["name"], "b1");
    assert_eq!(other["changed_bytes"], BLOCK);
    assert_eq!(other["labels"]["step"], "1");
    assert_eq!(host.ok("inspect b")["parent"], other["id"]);
    assert_eq!(host.neighbour().export("b1")[0], 2);
}
