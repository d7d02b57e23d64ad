//! The life of `serve`: sockets, locks and signals.

use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use rustix::process::Signal;
use snapblk_tests::client::Client;
use snapblk_tests::host::Host;
use snapblk_tests::process::{PATIENCE, Process, is_alive, wait_until};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::exit::*;

#[test]
fn a_second_server_is_refused_and_told_who_has_the_disk() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let cause = format!("process {} already serves it", server.keeper);
    host.fails(
        &format!("serve disk --socket {}", server.socket.display()),
        BUSY,
        &cause,
    );
    host.fails("rm base disk", BUSY, &cause);
    assert_eq!(host.names(""), ["base", "disk"]);
    server.connect().read(0, BLOCK);
}

#[test]
fn one_vmm_follows_another_and_once_means_once() {
    let host = Host::with_disk(&noise(1, MIB));
    let server = host.serve("disk");
    server.connect().write(0, &[1; BLOCK]);
    UnixStream::connect(&server.socket)
        .unwrap()
        .write_all(b"GET / HTTP/1.1\r\n\r\n")
        .unwrap();
    assert_eq!(server.connect().read(0, BLOCK), [1; BLOCK]);
    server.stop();

    let mut server = host.serve("disk --once");
    assert_eq!(server.connect().read(0, BLOCK), [1; BLOCK]);
    assert!(server.process.wait().success());
    assert!(!server.socket.exists());
}

#[test]
fn sigterm_waits_for_the_vmm_and_a_second_one_does_not() {
    let host = Host::with_disk(&noise(1, MIB));
    for second_signal in [false, true] {
        let mut server = host.serve("disk");
        let mut client = Some(server.connect());
        let worker = host.worker("disk");
        server.process.signal(Signal::TERM);
        wait_until("the first signal to be heard", || {
            server.log().contains("waiting for the VMM")
        });
        client.as_mut().unwrap().write(0, &[2; BLOCK]);
        if second_signal {
            server.process.signal(Signal::TERM)
        } else {
            drop(client.take())
        }
        assert!(server.process.wait().success());
        assert!(!is_alive(worker));
    }
}

#[test]
fn a_stale_socket_is_replaced_and_readiness_goes_to_systemd() {
    let host = Host::with_disk(&noise(1, MIB));
    drop(UnixListener::bind(host.path("stale")).unwrap());
    let manager = UnixDatagram::bind(host.path("notify")).unwrap();
    let _server = Process::spawn(
        host.command("serve disk --quiet --socket stale")
            .env("NOTIFY_SOCKET", host.path("notify")),
    );
    let mut message = [0; 64];
    manager
        .set_read_timeout(Some(snapblk_tests::process::PATIENCE))
        .unwrap();
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(message[..length].trim_ascii(), b"READY=1");
    assert_eq!(Client::connect(&host.path("stale")).capacity, MIB);
}

#[test]
fn an_inherited_socket_is_served() {
    let host = Host::with_disk(&noise(1, MIB));
    let listener = UnixListener::bind(host.path("inherited")).unwrap();
    let activate = [
        "sh",
        "-c",
        "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" \"$@\" 3<&0 </dev/null",
    ];
    let mut server = Process::spawn(
        host.wrapped(&activate, "serve disk --once --quiet")
            .stdin(std::os::fd::OwnedFd::from(listener)),
    );
    assert_eq!(
        Client::connect(&host.path("inherited")).read(0, BLOCK),
        noise(1, BLOCK)
    );
    assert!(server.wait().success());
}

#[test]
fn a_root_too_deep_for_a_socket_address_works() {
    let outer = Host::default();
    let host = Host::with_root(outer.path("déjà vu, ".repeat(20)));
    host.add_disk(&noise(1, MIB));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[3; BLOCK]);
    assert_eq!(host.ok("snapshot disk live")["changed_bytes"], BLOCK);
}

#[test]
fn a_health_check_is_no_vmm_and_a_second_vmm_is_refused() {
    let host = Host::with_disk(&noise(1, MIB));
    let mut server = host.serve("disk --once");
    drop(UnixStream::connect(&server.socket).unwrap());
    let _silent = UnixStream::connect(&server.socket).unwrap();
    let mut client = server.connect();

    let mut second = UnixStream::connect(&server.socket).unwrap();
    second.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
    assert_eq!(client.read_all(), noise(1, MIB));
    drop(client);
    assert!(server.process.wait().success());
}

#[test]
fn a_root_that_is_too_long_for_its_socket_or_its_catalog_is_refused_with_the_limit() {
    let mut host = Host::default();
    let top = host.path("d".repeat(200)).join("d".repeat(200));
    let rest_bytes = 493 - top.as_os_str().len() - 1;
    host.root = top.join("d".repeat(rest_bytes));
    host.ok("create disk --size 1M");
    host.fails("serve disk", USAGE, "107 bytes");
    host.serve("disk").connect().flush();

    host.root = top.join("d".repeat(rest_bytes + 1));
    host.fails("ls", USAGE, "493 bytes");
}
