//! Promise 2: killing any of our processes loses no completed write and tears no sector. If only the
//! worker dies, the guest does not notice.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::Signal;
use snapblk_tests::client::{Client, Manner, OK, UNANSWERED};
use snapblk_tests::host::{Host, number};
use snapblk_tests::process::{is_alive, signal, tool, wait_for, wait_until};
use snapblk_tests::stamps::{SPAN_BYTES, Stamper, assert_has_all_up_to, instant_of};
use snapblk_tests::{BLOCK, MIB, guest, noise};
use virtio_bindings::virtio_blk::*;

use crate::guests::with_firecracker;

/// How often a test repeats its fault. `SNAPBLK_TEST_ROUNDS` makes a long run of it.
pub fn rounds(usual: usize) -> usize {
    std::env::var("SNAPBLK_TEST_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

/// Kills the worker, or has it replaced, and waits for its successor.
fn replace_worker(host: &Host, round: usize) {
    let worker = host.worker("disk");
    if round.is_multiple_of(3) {
        signal(
            number(&host.status("disk")["pid"]).try_into().unwrap(),
            Signal::HUP,
        );
    } else {
        signal(worker, Signal::KILL);
    }
    wait_until("another worker", || host.worker("disk") != worker);
    std::thread::sleep(Duration::from_micros(20_000 + fastrand::u64(..10_000)));
}

/// Offers a flush, which ends late, ahead of writes, which overtake it.
fn offer_batch(client: &mut Client, fill: u8) {
    client.offer(0, VIRTIO_BLK_T_FLUSH, 0, 0);
    (1..40)
        .for_each(|slot| client.offer_write(slot, usize::from(slot) * 2 * BLOCK, &[fill; BLOCK]));
    client.publish();
}

/// Each request of the batch that has not been answered yet must be, and only once.
fn reap_batch(client: &mut Client, mut answered: Vec<u16>) {
    answered.extend((answered.len()..40).map(|_| client.reap()));
    answered.sort_unstable();
    assert_eq!(answered, Vec::from_iter(0..40));
    assert!((0..40).all(|slot| client.status(slot) == OK) && client.ring.take_used().is_none());
}

#[test]
fn each_request_completes_once_while_workers_are_killed_and_upgraded() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    std::thread::scope(|scope| {
        let killer = scope.spawn(|| (0..rounds(30)).for_each(|round| replace_worker(&host, round)));
        for fill in (1..=255).cycle().take_while(|_| !killer.is_finished()) {
            offer_batch(&mut client, fill);
            reap_batch(&mut client, Vec::new());
            assert_eq!(client.read(2 * BLOCK, BLOCK), [fill; BLOCK]);
        }
    });
    assert_eq!(host.status("disk")["worker_restarts"], rounds(30));
}

#[test]
fn killing_everything_loses_no_completed_write_and_tears_no_sector() {
    let (host, stamper) = (Host::with_disk(&vec![0; SPAN_BYTES]), Stamper::default());
    for _ in 0..rounds(20) {
        let server = host.serve("disk");
        let (mut client, before) = (server.connect(), stamper.completed.load(SeqCst));
        assert!(assert_has_all_up_to(&client.read_all(), before) <= before + 1);
        let ((), status) = stamper.beside(&mut client, usize::MAX, || {
            // By then each block is written for the second time, and so through its mapping.
            wait_until("enough writes", || {
                stamper.completed.load(SeqCst) > before + 600
            });
            drop(server);
        });
        assert!([OK, UNANSWERED].contains(&status));
    }
    host.ok("snapshot disk last");
    assert!(instant_of(&host.export("last")) >= stamper.completed.load(SeqCst));
}

#[test]
fn a_front_end_that_reconnects_after_both_have_died_loses_and_repeats_nothing() {
    let host = Host::with_disk(&noise(1, MIB));
    let mut server = host.serve("disk");
    let mut client = Client::connect_with(
        &server.socket,
        Manner {
            like_qemu: true,
            ..Manner::default()
        },
    );
    for round in 0..rounds(20) {
        let (worker, fill) = (host.worker("disk"), round.to_le_bytes()[0] | 1);
        client.write(0, &[fill; BLOCK]);
        // On even rounds the requests are never taken, and nothing kicks for them again.
        if round % 2 == 0 {
            signal(worker, Signal::STOP);
        }
        offer_batch(&mut client, fill);
        let answered = Vec::from_iter((round % 2 == 1).then(|| client.reap()));
        signal(server.keeper, Signal::STOP);
        signal(worker, Signal::KILL);
        drop(server);
        wait_until("the worker to die", || !is_alive(worker));
        server = host.serve("disk");
        client.reconnect(&server.socket);
        reap_batch(&mut client, answered);
        assert_eq!(client.read(78 * BLOCK, BLOCK), [fill; BLOCK]);
    }
}

/// Writes and verifies until its input ends, and then prints how that went.
const FIO: &str = "echo up; exec 3<&0; { read -r _ || touch /dev/shm/stop; } <&3 &
    until [ -e /dev/shm/stop ]; do
        fio --name=v --filename=/root/f --size=4M --rw=randwrite --bs=4k --iodepth=32 --ioengine=libaio --direct=1 \
            --fsync=64 --verify=crc32c --verify_fatal=1 --randrepeat=0 >/dev/shm/log
    done; dmesg | grep -i 'I/O error' || echo verified";

fn tree_with_fio(host: &Host) -> guest::Tree {
    let tree = guest::Tree::new(host);
    tree.add_program("/usr/bin/fio", "fio");
    tree
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn fio_in_a_guest_finds_no_error_while_its_worker_is_killed_and_replaced() {
    let host = Host::default();
    tree_with_fio(&host).install(&host);
    let (mut run, mut lines) = guest::start(&host, "disk", FIO);
    lines.next().unwrap().unwrap();
    wait_until("fio to write", || {
        number(&host.ok("inspect disk")["exclusive_bytes"]) > MIB
    });
    (0..rounds(60)).for_each(|round| replace_worker(&host, round));
    drop(run.0.stdin.take());
    assert_eq!(lines.next().unwrap().unwrap(), "verified");
    assert!(run.wait().success());
}

/// Waits until a worker has served fio for a while, and returns it. That need not be the first one,
/// which is replaced when QEMU hands over its record of the requests in flight.
fn busy_worker(host: &Host) -> u32 {
    wait_for("a worker to write", || {
        let worker = host.worker("disk");
        let counters = fs::read_to_string(format!("/proc/{worker}/io")).ok()?;
        let written = counters
            .lines()
            .find_map(|line| line.strip_prefix("wchar: "))?;
        (written.parse::<usize>().unwrap() > MIB).then_some(worker)
    })
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn qemu_reconnects_after_both_have_died_and_fio_finds_no_error() {
    let mut host = Host::default();
    tree_with_fio(&host).install(&host);
    host.ok("create unused --from base");
    // `run` boots the guest, and a wrapper points its QEMU at a server that this test can replace.
    let (qemu, socket) = (
        format!("qemu-system-{}", std::env::consts::ARCH),
        host.path("disk.sock"),
    );
    let real = tool(std::process::Command::new("sh").args(["-c", &format!("command -v {qemu}")]));
    let wrapper = format!(
        "#!/bin/bash\nexec {} \"${{@/#socket,id=snapblk,*/socket,id=snapblk,reconnect=1,path={}}}\"\n",
        real.trim(),
        socket.display()
    );
    fs::write(host.path(&qemu), wrapper).unwrap();
    fs::set_permissions(host.path(&qemu), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}",
        host.path("").display(),
        std::env::var("PATH").unwrap()
    );
    host.environment.push(("PATH", path.into()));
    let serve = || {
        let (server, _) = (host.serve("disk"), fs::remove_file(&socket));
        symlink(&server.socket, &socket).unwrap();
        server
    };

    let mut server = serve();
    let (mut run, mut lines) = guest::start(&host, "unused --vmm qemu", FIO);
    lines.next().unwrap().unwrap();
    for _ in 0..rounds(4) {
        let worker = busy_worker(&host);
        drop(server);
        wait_until("the worker to die", || !is_alive(worker));
        server = serve();
    }
    busy_worker(&host);
    drop(run.0.stdin.take());
    assert_eq!(lines.next().unwrap().unwrap(), "verified");
    assert!(run.wait().success());
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker)),
    ignore = "Firecracker is neither on PATH nor named by FIRECRACKER"
)]
fn fio_in_stock_firecracker_finds_no_error_while_its_worker_is_killed_and_replaced() {
    let script = r#"
        mkfifo input output
        snapblk run disk --memory 256M -- sh -e /root/verify <input >output 2>notes &
        exec 3>input 4<output
        read -r _ <&4 || { cat notes >&2; exit 1; }
        status() { snapblk inspect disk --json | grep -o "\"$1\": *[0-9]*" | tail -n 1 | tr -dc 0-9; }
        keeper=$(status pid)
        for round in $(seq ROUNDS); do
            worker=$(status worker_pid)
            [ -n "$worker" ] || { cat notes >&2; exit 1; }
            while written=$(awk '/^wchar/ { print $2 }' "/proc/$worker/io"); [ "$written" -lt 200000 ]; do sleep 0.05; done
            if [ $((round % 3)) = 0 ]; then kill -HUP "$keeper"; else kill -KILL "$worker"; fi
            while [ -e "/proc/$worker" ]; do sleep 0.05; done
        done
        echo "$(status worker_restarts) restarts"
        exec 3>&-; cat <&4; wait $!; grep -o 'running on Firecracker' notes
    "#;
    let host = Host::default();
    let tree = tree_with_fio(&host);
    // Under emulation the guest is told of a cache line that is no power of two, and fio aborts on that.
    let hide_caches = "mount -t tmpfs none /sys/devices/system/cpu/cpu0";
    fs::write(
        tree.0.join("root/verify"),
        format!("{hide_caches}\n{}", FIO.replace("4M", "1M")),
    )
    .unwrap();
    let said = with_firecracker(
        &host,
        tree,
        &script.replace("ROUNDS", &rounds(3).to_string()),
    );
    assert_eq!(
        said,
        format!("{} restarts\nverified\nrunning on Firecracker\n", rounds(3))
    );
}
