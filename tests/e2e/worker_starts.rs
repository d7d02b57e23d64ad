//! A worker that cannot start is tried again, and its guest sees at most a pause.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use snapblk_tests::client::{Client, OK};
use snapblk_tests::host::{Host, Server};
use snapblk_tests::process::{Process, is_alive, signal, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};

/// The calls of a starting worker that can fail for want of memory.
const WORKER_CALLS: [&str; 19] = [
    "accept4",
    "clone",
    "clone3",
    "epoll_create1",
    "epoll_ctl",
    "eventfd2",
    "fadvise64",
    "fcntl",
    "io_uring_setup",
    "landlock_restrict_self",
    "mmap",
    "prctl",
    "pread64",
    "recvfrom",
    "recvmsg",
    "seccomp",
    "sendmsg",
    "statx",
    "timerfd_create",
];

/// A served disk whose installed worker is a script, which can run the real one under `strace`.
///
/// `SNAPBLK_TEST_WORKER` names a `snapblk-backend` to be the real one, so that it can be of another release than the keeper.
struct Rig {
    server: Server,
    host: Host,
    real_worker: PathBuf,
}

impl Rig {
    fn new() -> Self {
        let mut host = Host::with_disk(&noise(1, MIB));
        let other_release = std::env::var_os("SNAPBLK_TEST_WORKER").map(PathBuf::from);
        let real_worker = other_release.unwrap_or_else(|| host.binaries.join("snapblk-backend"));
        fs::create_dir(host.path("bin")).unwrap();
        for name in ["snapblk", "snapblk-backend", "snapblk-snapshotter"] {
            // A file that this process had open for writing could not be run while another test forks.
            let mut copy = Command::new("cp");
            tool(copy.arg(host.binaries.join(name)).arg(host.path("bin")));
        }
        host.binaries = host.path("bin");
        let rig = Self {
            server: host.serve("disk"),
            host,
            real_worker,
        };
        rig.install("");
        rig
    }

    /// Installs a worker that first runs `prelude`, a shell command.
    fn install(&self, prelude: &str) {
        let script = format!(
            "#!/bin/sh\nPATH=/usr/bin:/bin\nworker={}\n{prelude}\nexec $worker \"$@\"\n",
            self.real_worker.display()
        );
        let staged = self.host.path("staged");
        fs::write(&staged, script).unwrap();
        fs::set_permissions(&staged, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(staged, self.host.path("bin/snapblk-backend")).unwrap();
    }

    /// In the next worker only, the `nth` such call of each thread fails.
    fn fail_once(&self, call: &str, nth: usize) {
        let trace = self.host.path("trace");
        if trace.exists() {
            fs::remove_file(trace).unwrap();
        }
        self.install(&format!(
            "[ -e trace ] || {}",
            under_strace(call, &nth.to_string())
        ));
    }

    /// In every worker from now on, this call fails.
    fn fail_always(&self, call: &str) {
        self.install(&under_strace(call, "1+"));
    }

    fn has_injected(&self) -> bool {
        fs::read_to_string(self.host.path("trace")).is_ok_and(|trace| trace.contains("INJECTED"))
    }

    /// Has each call of a worker's start fail in turn. `start` starts a worker, and checks that it serves.
    fn fail_each_call(&self, mut start: impl FnMut(u8)) {
        let mut faults = 0usize;
        for call in WORKER_CALLS {
            for nth in 1.. {
                println!("{call} number {nth}");
                self.fail_once(call, nth);
                start(faults.to_le_bytes()[0] | 1);
                if !self.has_injected() {
                    break;
                }
                faults += 1;
            }
        }
        assert!(
            faults > 2 * WORKER_CALLS.len(),
            "only {faults} calls failed"
        );
        let log = self.server.log();
        assert!(!log.contains("closing the VMM's connection"));
        let is_unconfined =
            |line: &str| line.contains("workers run without") && line.contains("memory");
        assert!(!log.lines().any(is_unconfined));
    }
}

fn under_strace(call: &str, when: &str) -> String {
    format!(
        "exec strace -Dfo trace -e {call} -e inject={call}:error=ENOMEM:when={when} $worker \"$@\""
    )
}

fn assert_serves(client: &mut Client, fill: u8) {
    client.write(0, &[fill; BLOCK]);
    assert_eq!(client.read(0, BLOCK), [fill; BLOCK]);
}

#[test]
fn the_installed_worker_takes_over_at_a_signal_and_confirms_a_snapshot() {
    let rig = Rig::new();
    let mut client = rig.server.connect();
    for fill in 1..4 {
        assert_serves(&mut client, fill);
        let old = rig.host.worker("disk");
        signal(rig.server.keeper, Signal::HUP);
        wait_until("the worker to be replaced", || !is_alive(old));
        assert_eq!(
            rig.host.ok(&format!("snapshot disk s{fill}"))["changed_bytes"],
            BLOCK
        );
        assert_eq!(client.read(0, BLOCK), [fill; BLOCK]);
    }
    assert_eq!(rig.host.status("disk")["worker_restarts"], 3);
}

#[test]
fn the_first_worker_is_tried_again_whichever_call_fails() {
    let rig = Rig::new();
    rig.fail_each_call(|fill| assert_serves(&mut rig.server.connect(), fill));
}

#[test]
fn a_dead_workers_successor_is_tried_again_whichever_call_fails() {
    let rig = Rig::new();
    let mut client = rig.server.connect();
    rig.fail_each_call(|fill| {
        let old = rig.host.worker("disk");
        signal(old, Signal::KILL);
        wait_until("the worker to die", || !is_alive(old));
        assert_serves(&mut client, fill);
    });
}

#[test]
fn an_upgrade_is_tried_again_whichever_call_fails() {
    let rig = Rig::new();
    let mut client = rig.server.connect();
    rig.fail_each_call(|fill| {
        let old = rig.host.worker("disk");
        signal(rig.server.keeper, Signal::HUP);
        wait_until("the worker to be replaced", || !is_alive(old));
        assert_serves(&mut client, fill);
    });
}

#[test]
fn the_old_worker_serves_for_as_long_as_the_new_one_cannot_start() {
    let rig = Rig::new();
    let mut client = rig.server.connect();
    assert_serves(&mut client, 1);
    let old = rig.host.worker("disk");
    rig.fail_always("accept4");
    signal(rig.server.keeper, Signal::HUP);
    wait_until("the upgrade to be given up", || {
        assert_serves(&mut client, 2);
        rig.server.log().contains("snapblk reload")
    });
    assert_eq!(rig.host.worker("disk"), old);
    assert_eq!(rig.host.ok("snapshot disk later")["changed_bytes"], BLOCK);

    rig.install("");
    signal(rig.server.keeper, Signal::HUP);
    wait_until("the worker to be replaced", || !is_alive(old));
    assert_eq!(client.read(0, BLOCK), [2; BLOCK]);
}

#[test]
fn while_no_worker_can_start_requests_wait_and_commands_are_answered() {
    let rig = Rig::new();
    let mut client = rig.server.connect();
    assert_serves(&mut client, 1);
    rig.fail_always("timerfd_create");
    signal(rig.host.worker("disk"), Signal::KILL);
    wait_until("the stall to be reported", || {
        rig.host.status("disk")["stalled"]
            .as_str()
            .is_some_and(|why| why.contains("Cannot allocate memory"))
    });
    client.offer_write(1, BLOCK, &[2; BLOCK]);
    client.publish();
    assert_eq!(
        rig.host.ok("snapshot disk meanwhile")["changed_bytes"],
        BLOCK
    );

    rig.install("");
    assert_eq!((client.reap(), client.status(1)), (1, OK));
    assert_eq!(client.read(0, 2 * BLOCK), [[1; BLOCK], [2; BLOCK]].concat());
    wait_until("the stall to end", || {
        rig.host.status("disk")["stalled"].is_null()
    });
}

#[test]
fn a_vmm_that_asks_for_acknowledgements_hears_of_no_passing_failure() {
    let rig = Rig::new();
    let memory = tempfile::tempfile().unwrap();
    memory.set_len(MIB as u64).unwrap();
    let region = VhostUserMemoryRegionInfo {
        memory_size: MIB as u64,
        mmap_handle: memory.as_raw_fd(),
        ..Default::default()
    };
    for nth in 1.. {
        rig.fail_once("mmap", nth);
        let mut frontend =
            Frontend::from_stream(UnixStream::connect(&rig.server.socket).unwrap(), 1);
        frontend.set_owner().unwrap();
        frontend.get_features().unwrap();
        frontend.get_protocol_features().unwrap();
        frontend
            .set_protocol_features(VhostUserProtocolFeatures::REPLY_ACK)
            .unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        // The more regions, the surer that one is mapped by a call that no other thread has got as far as.
        let regions: Vec<_> = (0..32u64)
            .map(|at| VhostUserMemoryRegionInfo {
                guest_phys_addr: at << 20,
                userspace_addr: at << 20,
                ..region
            })
            .collect();
        for _ in 0..4 {
            frontend.set_mem_table(&regions).unwrap();
        }
        let trace = fs::read_to_string(rig.host.path("trace")).unwrap();
        assert!(
            trace.contains("INJECTED"),
            "no mapping of the guest's memory failed"
        );
        if trace
            .lines()
            .any(|line| line.contains("INJECTED") && line.contains("MAP_SHARED|MAP_NORESERVE"))
        {
            break;
        }
    }
}

#[test]
fn a_keeper_whose_own_call_fails_as_it_starts_a_worker_tries_again() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let keeper = server.keeper.to_string();
    for call in [
        "accept4",
        "memfd_create",
        "pread64",
        "socketpair",
        "socket",
        "bind",
        "connect",
        "sendmsg",
    ] {
        let inject = format!("inject={call}:error=ENOMEM:when=1");
        let mut strace = Command::new("strace");
        strace.args(["-p", &keeper, "-e", call, "-e", &inject]);
        strace.stderr(File::create(host.path("trace")).unwrap());
        let _strace = Process::spawn(&mut strace);
        let has_said = |word| {
            fs::read_to_string(host.path("trace"))
                .unwrap()
                .contains(word)
        };
        wait_until("strace to attach", || has_said("attached"));
        assert_serves(&mut server.connect(), 1);
        assert!(has_said("INJECTED"), "{call}");
    }
}

#[test]
fn a_worker_that_is_replaced_early_in_the_handshake_still_acknowledges() {
    let rig = Rig::new();
    let mut frontend = Frontend::from_stream(UnixStream::connect(&rig.server.socket).unwrap(), 1);
    frontend.get_features().unwrap();
    frontend.get_protocol_features().unwrap();
    let first = rig.host.worker("disk");
    signal(rig.server.keeper, Signal::HUP);
    wait_until("another worker", || rig.host.worker("disk") != first);
    frontend
        .set_protocol_features(VhostUserProtocolFeatures::REPLY_ACK)
        .unwrap();
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let asking = std::thread::spawn(move || frontend.set_owner());
    wait_until("the acknowledgement", || asking.is_finished());
    asking.join().unwrap().unwrap();
}
