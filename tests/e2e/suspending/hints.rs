//! The trial run that records a template's working set, and the forks that start from its hints.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::host::{list, number};
use snapblk_tests::process::signal;

use super::{ask, memory_hints, replace_firecracker, with_firecracker};

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_new_template_has_hints_and_its_forks_see_only_pauses_while_their_workers_are_killed() {
    /// Checks data that the template has only in memory, and writes and checks data on the disk.
    const CHECK: &str = "check() { md5sum -cs /dev/shm/sum && head -c 262144 /dev/urandom | tee /root/new | \
        md5sum >/dev/shm/new && sync && echo 1 >/proc/sys/vm/drop_caches && md5sum </root/new | cmp - /dev/shm/new; }";
    const ROUNDS: usize = 10;
    with_firecracker(|new_host| {
        let host = new_host();
        host.ok("run maker --from base --suspendable --memory 192M -d");
        let fill =
            "head -c 8388608 /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/dev/shm/sum";
        ask(&host, "maker", &format!("{fill}; {CHECK}; echo ready"));
        let template = host.ok("suspend maker template --push");
        assert_eq!(host.names(""), ["base@1", "maker", "template"]);

        // These forks read their memory through a mount, since it is still in the store.
        let other = new_host();
        other.ok("create one --from template");
        assert!(memory_hints(&other, &template).exists());
        other.ok("run one --prefetch hints -d");
        other.ok("run two --from template --prefetch hints -d");
        let forks = ["one", "two"];
        for fork in forks {
            let background = "(until [ -e /dev/shm/stop ]; do check || echo bad; echo checked; done \
                >/dev/shm/log 2>&1) & echo started";
            ask(&other, fork, background);
        }

        for _ in 0..ROUNDS {
            let reloaded = other.ok("reload");
            assert_eq!(
                list(&reloaded["reloaded"]).len(),
                3,
                "two disks and a memory"
            );
            std::thread::sleep(Duration::from_millis(500));
            for server in list(&reloaded["reloaded"]) {
                let worker = number(&server["server"]["worker_pid"]);
                signal(worker.try_into().unwrap(), Signal::KILL);
            }
            std::thread::sleep(Duration::from_secs(1));
        }

        for fork in forks {
            let verdict = "touch /dev/shm/stop; wait; echo $(sort -u /dev/shm/log) $(dmesg | grep -ci 'i/o error')";
            assert_eq!(ask(&other, fork, verdict), "checked 0");
            assert!(number(&other.status(fork)["worker_restarts"]) >= 2 * ROUNDS);
            other.ok(&format!("stop {fork}"));
        }
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_trial_that_fails_costs_only_the_hints_and_is_not_repeated() {
    with_firecracker(|new_host| {
        let mut host = new_host();
        let real = std::env::var("SNAPBLK_TEST_FIRECRACKER").unwrap();
        let trials = host.path("trials");
        let script = format!(
            "case \"$*\" in *self/fd/0*) echo >>{}; exit 1;; esac; exec {real} \"$@\"",
            trials.display()
        );
        replace_firecracker(&mut host, &script);
        host.ok("run box --from base --suspendable --memory 192M -d");
        for name in ["first", "second"] {
            let snapshot = host.ok(&format!("suspend box {name} --keep-running"));
            assert!(!memory_hints(&host, &snapshot).exists());
            assert_eq!(ask(&host, "box", "echo alive"), "alive");
        }
        assert_eq!(fs::read_to_string(trials).unwrap(), "\n");
        host.ok("stop box");
    });
}
