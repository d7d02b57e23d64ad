//! A VM keeps its state when it moves between hosts, forks, or fails to suspend.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use snapblk_cache::model::id::LayerId;
use snapblk_tests::MIB;
use snapblk_tests::guest;
use snapblk_tests::host::{list, number, text};
use snapblk_tests::process::{descendants, tool, wait_until};

use super::{ask, memory_hints, sql, with_firecracker};
use crate::exit::EXISTS;

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_process_the_uptime_and_an_unsynced_file_survive_five_moves_and_ten_forks_diverge() {
    with_firecracker(|new_host| {
        let (hosts, command) = (
            [new_host(), new_host()],
            "run box --from base --persist --suspendable --memory 192M -d",
        );
        assert_eq!(hosts[0].ok(command)["resumed"], false);
        ask(&hosts[0], "box", "exec 3>/root/open; count=0; echo ready");
        let mut uptime = 0.0;
        for round in 1..=5 {
            let (here, there) = (&hosts[(round + 1) % 2], &hosts[round % 2]);
            ask(
                here,
                "box",
                "count=$((count + 1)); printf $count >&3; echo counted",
            );
            let taken = here.ok(&format!("suspend box round-{round}"));
            assert!(
                round == 1 || number(&taken["memory_bytes"]) < 16 * MIB,
                "{taken}"
            );
            assert_eq!(there.ok(command)["resumed"], true);
            let said = ask(
                there,
                "box",
                "echo $count $(cat /root/open) $(cut -d' ' -f1 /proc/uptime)",
            );
            let (counted, now) = said.rsplit_once(' ').unwrap();
            assert_eq!(counted, format!("{round} {}", &"12345"[..round]));
            assert!(
                now.parse::<f64>().unwrap() > std::mem::replace(&mut uptime, now.parse().unwrap())
            );
        }
        hosts[1].ok("suspend box template --push --keep-running");
        assert_eq!(ask(&hosts[1], "box", "echo $count"), "5");
        hosts[1].ok("stop box");

        let (host, forks) = (new_host(), 0..10);
        let started = Vec::from_iter(
            forks
                .clone()
                .map(|n| host.ok(&format!("run fork-{n} --from template -d"))),
        );
        let diverge = |n| {
            ask(
                &host,
                &format!("fork-{n}"),
                &format!("printf {n} >&3; head -c 16 /dev/urandom | md5sum"),
            )
        };
        assert_eq!(BTreeSet::from_iter(forks.clone().map(diverge)).len(), 10);
        for n in forks.clone() {
            assert_eq!(
                ask(
                    &host,
                    &format!("fork-{n}"),
                    "echo $(hostname) $(cat /root/open)"
                ),
                format!("fork-{n} 12345{n}")
            );
        }
        // They share the pages of one mount, or of the plain copy that soon follows it.
        let mapped = |started: &Value| {
            let helpers = descendants(number(&started["pid"]).try_into().unwrap());
            let maps = String::from_iter(
                helpers
                    .iter()
                    .flat_map(|pid| fs::read_to_string(format!("/proc/{pid}/maps"))),
            );
            let is_memory = |line: &&str| {
                line.ends_with("/memory") || line.contains("rw-p") && line.ends_with("/data")
            };
            let words = Vec::from_iter(maps.lines().find(is_memory).unwrap().split_whitespace());
            (words[5].ends_with("/data"), words[3..5].join(" "))
        };
        let files = BTreeSet::from_iter(started.iter().map(mapped));
        assert_eq!(
            files.len(),
            BTreeSet::from_iter(files.iter().map(|file| file.0)).len(),
            "{files:?}"
        );
        host.ok("pull template");
        forks.for_each(|n| drop(host.ok(&format!("stop fork-{n}"))));
        wait_until("the memory to be unmounted", || {
            !fs::read_to_string("/proc/mounts")
                .unwrap()
                .contains(host.root.to_str().unwrap())
        });
        assert_eq!(guest::run(&host, "fork-3", "cat /root/open"), "123453");
        let runs_on_plain_copy = || {
            let (is_plain, _) = mapped(&host.ok("run late --from template -d"));
            assert_eq!(
                ask(&host, "late", "echo $count $(cat /root/open)"),
                "5 12345"
            );
            host.ok("stop late");
            host.ok("rm late");
            is_plain
        };
        if !runs_on_plain_copy() {
            // The copy is made at idle priority, so nothing else may keep the CPU busy.
            let template = host.ok("inspect template");
            let top = list(&template["vm"]["memory"]["layers"]).last().unwrap();
            let copy = text(top).parse::<LayerId>().unwrap().memory_image_id();
            let extents = host.root.join(format!("layers/{copy}/extents"));
            wait_until("the plain copy", || extents.exists());
            assert!(runs_on_plain_copy());
        }
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_failed_suspend_costs_nothing_and_a_vm_that_cannot_resume_says_why() {
    with_firecracker(|new_host| {
        let host = new_host();
        let script =
            "seq 1 30000; read -r word; echo $word >/dev/shm/word; echo ready; read -r _; exit 4";
        let (mut run, mut lines) =
            guest::start(&host, "box --from base --suspendable --memory 192M", script);
        // In the middle of its output, of which no line is lost.
        assert_eq!(lines.next().unwrap().unwrap(), "1");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(
                    lines
                        .by_ref()
                        .take(29999)
                        .map(|line| line.unwrap().parse::<u32>().unwrap())
                        .eq(2..=30000)
                )
            });
            host.ok("suspend box first --keep-running");
        });
        run.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"between\n")
            .unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        host.fails("suspend box first", EXISTS, "taken");
        // This one fails last of all, when Firecracker has long forgotten which pages had changed.
        sql(
            &host,
            "CREATE TRIGGER refuse BEFORE INSERT ON names BEGIN SELECT RAISE(ABORT, 'injected'); END",
        );
        host.fails("suspend box failed", (1, "failed"), "injected");
        sql(&host, "DROP TRIGGER refuse");
        host.ok("resize box 3G");
        let taken = host.ok("suspend box second");
        assert_eq!(list(&taken["vm"]["memory"]["layers"]).len(), 1);
        assert!(
            run.wait().success()
                && fs::read_to_string(host.path("run.log"))
                    .unwrap()
                    .ends_with("suspended as second\n")
        );

        let grown =
            "cat /dev/shm/word; until [ $(cat /sys/block/vda/size) = 8388608 ]; do sleep 0.1; done";
        host.ok("create fork --from second --size 4G");
        assert_eq!(guest::run(&host, "fork", grown), "between\n");
        assert_eq!(
            host.command("run box").output().unwrap().status.code(),
            Some(1),
            "its read meets the end of our input"
        );

        host.ok("create other --from second");
        let id = text(&host.ok("inspect other")["id"]).to_owned();
        let refusal = |arguments: &str| {
            String::from_utf8(host.command(arguments).output().unwrap().stderr).unwrap()
        };
        for (field, value, cause) in [
            ("vmm", "Firecracker 0.1", "Firecracker 0.1 suspended it"),
            ("cpu", "Z80", "on the CPU Z80"),
        ] {
            let vm = format!("json_set(vm, '$.{field}', '{value}', '$.vm_state.size_bytes', 99)");
            sql(
                &host,
                &format!("UPDATE records SET vm = {vm} WHERE id = x'{id}'"),
            );
            let said = refusal("run other");
            assert!(
                said.contains(cause) && said.contains("add --boot"),
                "{said}"
            );
        }
        assert_eq!(
            guest::run(
                &host,
                "other --boot --memory 192M",
                "ls /dev/shm; echo booted"
            ),
            "booted\n"
        );
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn a_fork_reaches_its_own_tap_device_in_its_own_network_namespace() {
    // The guest remembers the device's MAC address, so each has the same.
    const WITH_TAP: &str = r#"busybox tunctl -t "$0" >/dev/null; busybox ip addr add 10.0.0.1/24 dev "$0"
        busybox ip link set "$0" address 02:00:00:00:00:01 up; exec "$@""#;
    const PING: &str = "ping -c 1 -W 60 10.0.0.1 >/dev/null && echo reached";
    with_firecracker(|new_host| {
        let host = new_host();
        let run = |tap: &str, arguments: &str| {
            let config =
                json!({ "network-interfaces": [{ "iface_id": "eth0", "host_dev_name": tap }] });
            fs::write(host.path("vm.json"), config.to_string()).unwrap();
            let wrapper = ["unshare", "--net", "sh", "-ec", WITH_TAP, tap];
            host.wrapped(&wrapper, &format!("run --vm-config vm.json {arguments}"))
        };
        host.ok("pull base");
        tool(&mut run(
            "first",
            "box --from base --suspendable --memory 192M -d",
        ));
        let join = "ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up";
        assert_eq!(
            ask(&host, "box", &format!("{join}; {PING} || echo lost")).trim(),
            "reached"
        );
        // The trial that records these cannot have had the tap device, which the VM still had then.
        let template = host.ok("suspend box template");
        assert!(memory_hints(&host, &template).exists());
        assert_eq!(
            tool(run("second", "fork --from template -- sh -ec").arg(PING)),
            "reached\n"
        );
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn an_orchestrator_moves_its_own_vm_with_the_documented_commands() {
    const RESUME_AND_SUSPEND: &str = r#"snapblk=$0 from=$1 to=$2
        api() { curl -fsS --retry 99 --retry-all-errors --retry-delay 1 --unix-socket api -X "$1" "http://localhost$2" -d "$3"; }
        mounted() { mkfifo "$2.said"; $snapblk mount "$@" --until-unused >"$2.said" & read -r _ <"$2.said"; }
        $snapblk create web --from "$from"
        mounted web disk
        mounted "$from" pages --read-only --part memory
        $snapblk export "$from" state --part vm-state
        $FIRECRACKER --api-sock api <. >console & firecracker=$!
        trap 'kill $firecracker; wait' EXIT
        api PUT /snapshot/load '{"snapshot_path": "state", "resume_vm": true, "vsock_override": {"uds_path": "vsock"},
            "mem_backend": {"backend_type": "File", "backend_path": "pages"}}'
        while $snapblk stats web --json | grep -q '"flush":{"requests":[0-5],'; do sleep 1; done
        api PATCH /vm '{"state": "Paused"}'
        api PUT /snapshot/create '{"snapshot_path": "state", "mem_file_path": "memory"}'
        $snapblk snapshot web "$to" --memory memory --vm-state state --push"#;
    with_firecracker(|new_host| {
        let host = new_host();
        let ticks =
            "while :; do echo $((tick += 1)) >>/root/ticks; sync; echo $tick; sleep 1; done";
        guest::run(
            &host,
            "box --from base --suspendable --memory 192M -d",
            ticks,
        );
        ask(&host, "box", "");
        host.ok("suspend box step-0 --push");
        let counts = [("step-0", "step-1"), ("step-1", "step-2")].map(|(from, to)| {
            let next = new_host();
            tool(
                next.wrapped(&["sh", "-ec", RESUME_AND_SUSPEND], "")
                    .args([from, to]),
            );
            let ticks = guest::run(
                &host,
                &format!("{to}-disk --from {to} --boot --memory 192M"),
                "cat /root/ticks",
            );
            assert!(
                ticks
                    .lines()
                    .zip(1..)
                    .all(|(line, tick)| line == tick.to_string()),
                "{ticks}"
            );
            ticks.lines().count()
        });
        assert!(counts[0] < counts[1], "{counts:?}");
    });
}
