//! As an operator runs it: confined, as an ordinary user, and under systemd.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use snapblk_tests::client::Client;
use snapblk_tests::host::{Host, binaries, files_in, list, text};
use snapblk_tests::process::{Process, descendants, tool, wait_until};
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::lazy::cold;

const NOBODY: u32 = 65534;

fn status(pid: u32, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(key))
        .unwrap()
        .trim()
        .into()
}

#[test]
fn a_worker_is_confined_holds_no_keys_and_can_write_only_its_overlay() {
    let mut host = Host::with_disk(&noise(1, MIB));
    host.ok("create other --from base");
    host.environment
        .push(("AWS_SECRET_ACCESS_KEY", "precious".into()));
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &[1; BLOCK]);
    host.ok("snapshot disk later");
    client.read_all();
    let (worker, filters) = (host.worker("disk"), |pid| {
        status(pid, "Seccomp_filters:").parse::<u32>().unwrap()
    });
    for thread in fs::read_dir(format!("/proc/{worker}/task")).unwrap() {
        let thread = thread
            .unwrap()
            .file_name()
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!(
            (
                filters(thread) - filters(server.keeper),
                status(thread, "NoNewPrivs:")
            ),
            (1, "1".into())
        );
    }
    let environment = fs::read(format!("/proc/{worker}/environ")).unwrap();
    assert_eq!(environment, b"SNAPBLK_KEEPER_REVISION=1\0");

    let writable_layers = || {
        let open = fs::read_dir(format!("/proc/{worker}/fd"))
            .unwrap()
            .flatten();
        let writable =
            open.filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
        let mut folders: Vec<_> = writable
            .filter_map(|link| Some(fs::read_link(link.path()).ok()?.parent()?.to_owned()))
            .collect();
        folders.retain(|folder| folder.starts_with(host.root.join("layers")));
        folders.sort();
        folders.dedup();
        folders
    };
    wait_until("it to hold only its overlay", || {
        writable_layers() == [host.layers("disk").pop().unwrap()]
    });

    let unconfined = host.serve("other --unconfined");
    let _client = unconfined.connect();
    assert_eq!(filters(host.worker("other")), filters(unconfined.keeper));
}

#[test]
fn a_kernel_without_landlock_or_seccomp_is_named_once_and_the_disk_is_served() {
    let host = Host::with_disk(&noise(1, MIB));
    let without = [
        "strace",
        "-fo",
        "/dev/null",
        "-e",
        "inject=landlock_create_ruleset,seccomp:error=ENOSYS",
    ];
    let server = host.serve_wrapped(&without, "disk");
    (0..2).for_each(|_| assert_same(&server.connect().read_all(), &noise(1, MIB)));
    assert_eq!(
        ["without Landlock", "without seccomp"].map(|lack| server.log().matches(lack).count()),
        [1, 1]
    );
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn everything_works_as_an_ordinary_user_and_root_becomes_that_user() {
    let (mut host, image) = (Host::default(), noise(1, 2 * MIB));
    // The build folder may be out of an ordinary user's reach.
    let copies = host.path("bin");
    fs::create_dir(&copies).unwrap();
    for name in ["snapblk", "snapblk-backend", "snapblk-snapshotter"] {
        tool(Command::new("cp").arg(binaries().join(name)).arg(&copies));
    }
    fs::write(host.path("image"), &image).unwrap();
    fs::set_permissions(host.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    chown(host.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    let script = "cd \"$HOME\"; PATH=$HOME/bin; snapblk doctor; snapblk import image base; snapblk push base
        snapblk cache prune --max-bytes 0; snapblk create team/disk --from base --persist; snapblk limit team/disk --max-overlay-bytes 1G";
    tool(&mut host.wrapped(
        &[
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "sh",
            "-ec",
            script,
        ],
        "",
    ));

    // Root binds the socket, deep in a jail that only it can write to, over one that was left there.
    let jail = Host::default();
    let folder = jail.path(["a-long-way-down"; 10].join("/"));
    fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(&folder, jail.path("short")).unwrap();
    drop(std::os::unix::net::UnixListener::bind(jail.path("short/disk.sock")).unwrap());
    host.environment.push(("PATH", "/usr/bin:/bin".into()));
    let line = format!(
        "serve team/disk --once --socket {}/disk.sock --socket-owner 61000:61001",
        folder.display()
    );
    let mut server = Process::spawn(
        host.wrapped(&["sh", "-c", "exec bin/snapblk \"$@\""], &line)
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    let mut client = Client::connect(&jail.path("short/disk.sock"));
    assert_same(&client.read_all(), &image);
    client.write(0, &[1; BLOCK]);
    let socket = fs::metadata(folder.join("disk.sock")).unwrap();
    assert_eq!((socket.uid(), socket.gid()), (61000, 61001));
    assert!(
        descendants(server.id())
            .into_iter()
            .chain([server.id()])
            .all(|pid| status(pid, "Uid:").starts_with("65534\t65534"))
    );
    drop(client);
    assert!(server.wait().success());
    assert!(
        files_in(&host.root)
            .iter()
            .all(|file| fs::metadata(file).map_or(true, |file| file.uid() == NOBODY))
    );
    assert_eq!(host.neighbour().export("team/disk")[0], 1);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn the_doctor_tries_a_mount_and_leaves_none_behind() {
    let host = Host::default();
    let check_of_fuse = |wrapper: &[&str]| {
        let output = host.wrapped(wrapper, "--json doctor").output().unwrap();
        let diagnosis: Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut checks = list(&diagnosis["checks"]).iter();
        checks
            .find(|check| check["name"] == "fuse")
            .unwrap()
            .clone()
    };
    assert_eq!(check_of_fuse(&[])["status"], "ok");

    // A security module refuses the call in this way, to us and to `fusermount3`.
    let refused = check_of_fuse(&["strace", "-fo", "trace", "-e", "inject=mount:error=EACCES"]);
    assert_eq!(refused["status"], "warning");
    assert!(text(&refused["detail"]).contains("Permission denied"));
    assert!(text(&refused["remedy"]).contains("AppArmor"));

    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    assert!(!mounts.contains(host.root.to_str().unwrap()));
    assert_eq!(host.shell("find root/run -name 'vm-*'"), "");
}

#[test]
fn the_fill_daemon_is_socket_activated() {
    let image = noise(1, MIB);
    let (_source, host) = cold(&image);
    let socket = host.root.join("run/snapshotter.sock");
    let activate = [
        "systemd-socket-activate",
        "-E",
        "SNAPBLK_ROOT",
        "-l",
        socket.to_str().unwrap(),
    ];
    let daemon = Process::spawn(host.wrapped(&activate, "daemon").stderr(Stdio::null()));
    wait_until("the socket", || socket.exists());
    let server = host.serve("disk");
    let mut client = server.connect();
    assert_same(&client.read_all(), &image);
    assert!(
        status(daemon.id(), "Name:").starts_with("snapblk-snap")
            && descendants(server.keeper).len() == 1
    );
}

#[test]
fn systemd_accepts_the_units_and_unescapes_a_name_with_slashes_and_dashes() {
    let (host, shipped) = (
        Host::default(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../launcher/systemd"),
    );
    let common = fs::read_to_string(shipped.join("common.conf")).unwrap();
    let mut verify = Command::new("systemd-analyze");
    verify
        .args(["verify", "--man=no"])
        .current_dir(host.path(""));
    let instance = tool(Command::new("systemd-escape").arg("team/web-1"));
    for unit in files_in(shipped)
        .iter()
        .filter(|file| !file.ends_with("common.conf"))
    {
        let name = unit.file_name().unwrap().to_str().unwrap();
        let text = fs::read_to_string(unit)
            .unwrap()
            .replace("/usr/bin", binaries().to_str().unwrap());
        fs::write(
            host.path(name),
            text + if name.ends_with(".service") {
                &common
            } else {
                ""
            },
        )
        .unwrap();
        verify.arg(format!(
            "./{}",
            name.replace('@', &format!("@{}", instance.trim()))
        ));
    }
    let output = verify.output().unwrap();
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("snapblk"),
        "{output:?}"
    );
    let dump = tool(verify.env("SYSTEMD_LOG_LEVEL", "debug"));
    assert!(dump.contains("/run/snapblk/team/web-1.sock"), "{dump}");
}
