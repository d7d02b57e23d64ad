//! Suspending, resuming and resizing under a stock Firecracker that the user has started.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use snapblk_tests::guest::Tree;
use snapblk_tests::host::{Host, Server, files_in, list, number, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::own::{self, OwnVm, Site, with_own_guest};
use snapblk_tests::process::{Process, tool, wait_until};
use snapblk_tests::{MIB, noise, packaged};

use crate::exit::{BUSY, EXISTS, FAILED, NOT_FOUND, UNSUPPORTED, USAGE};
use crate::{memory, released, volumes};

/// More than a guest changes between two commands, and far less than it has used since its boot.
const FEW_PAGES_BYTES: usize = 12 * MIB;
const LOST_TRACK: &str = "lost track";
const ORCHESTRATOR: &str = include_str!("../../docs/orchestrator.py");
const FAILOVER: &str = include_str!("../../docs/failover.py");

/// A VM with the mount of its disk, which outlasts it.
struct Sandbox {
    vm: OwnVm,
    disk: String,
    _mount: Server,
}

impl Sandbox {
    /// Creates the disk, and starts a Firecracker that has no VM yet.
    fn start(host: &Host, site: &Site, disk: &str, from: &str) -> Self {
        host.ok(&format!("create {disk} --from {from}"));
        let mount = site.mount(host, disk, "disk");
        Self {
            vm: site.start(host),
            disk: disk.into(),
            _mount: mount,
        }
    }

    fn resume(host: &Host, site: &Site, disk: &str, from: &str) -> Self {
        let sandbox = Self::start(host, site, disk, from);
        host.ok(&sandbox.line("resume", ""));
        sandbox
    }

    fn line(&self, verb: &str, arguments: &str) -> String {
        format!("{verb} {} {arguments} {}", self.disk, self.vm.flags)
    }

    /// Returns the number of the memory's layers, the length of its new pages, and the notes.
    #[track_caller]
    fn suspend(&self, host: &Host, arguments: &str) -> (usize, usize, String) {
        let line = self.line("--json suspend", arguments);
        let output = host.command(&line).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        let taken: Value = serde_json::from_slice(&output.stdout).unwrap();
        let layers = list(&taken["vm"]["memory"]["layers"]).len();
        let notes = String::from_utf8(output.stderr).unwrap();
        (layers, number(&taken["memory_bytes"]), notes)
    }

    /// Has Firecracker write a snapshot of the paused VM to the file `dump`, behind snapblk's back.
    fn dump(&self, kind: &str) {
        let request =
            json!({ "snapshot_type": kind, "snapshot_path": "state", "mem_file_path": "dump" });
        self.vm.api("PUT", "/snapshot/create", request);
    }

    /// Checks that a snapshot has, bit for bit, the memory of the VM, which is still paused.
    #[track_caller]
    fn assert_memory_is(&self, host: &Host, snapshot: &str) {
        self.dump("Full");
        host.ok(&format!("export {snapshot} saved --part memory"));
        let (saved, dumped) = (host.path("saved"), self.vm.folder.join("dump"));
        assert!(fs::read(saved).unwrap() == fs::read(dumped).unwrap());
    }

    /// The device and the inode of the file that the guest's memory is mapped from.
    fn memory_file(&self) -> String {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.vm.process.id())).unwrap();
        let size_of = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
        };
        let line = maps
            .lines()
            .find(|line| size_of(line) == Some(own::MEMORY_MIB * MIB));
        Vec::from_iter(line.unwrap().split(' '))[3..5].join(" ")
    }
}

fn import_guest(host: &Host, guest: &Path) {
    let image = File::open(guest.join("base.vhs")).unwrap();
    tool(host.command("import - base").stdin(image));
}

/// Kills a suspend once Firecracker has written its diff, by keeping it from the catalog until then.
fn kill_suspend_in_the_pause(host: &Host, sandbox: &Sandbox) {
    let mut sqlite = Command::new("sqlite3");
    sqlite
        .args(["-cmd", ".timeout 60000"])
        .arg(host.root.join("catalog.db"));
    let mut sqlite = Process::spawn(sqlite.stdin(Stdio::piped()).stdout(Stdio::piped()));
    writeln!(
        sqlite.0.stdin.as_mut().unwrap(),
        "BEGIN IMMEDIATE; SELECT 1;"
    )
    .unwrap();
    BufReader::new(sqlite.0.stdout.as_mut().unwrap())
        .lines()
        .next();

    let layers = || fs::read_dir(host.root.join("layers")).unwrap().count();
    let before = layers();
    let suspend = Process::spawn(&mut host.command(&sandbox.line("suspend", "killed")));
    wait_until("a layer of pages and a new overlay", || {
        layers() == before + 2
    });
    assert_eq!(sandbox.vm.state(), "Paused");
    suspend.signal(Signal::KILL);
    wait_until("the VM to run again", || sandbox.vm.state() == "Running");
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn a_jailed_vm_is_saved_whole_whatever_befalls_a_suspend_and_its_forks_share_one_file() {
    with_own_guest(
        |_| {},
        |guest| {
            let host = packaged::host();
            import_guest(&host, guest);
            let site = Site::jail(&host, 61000);
            let mut first = Sandbox::start(&host, &site, "first", "base");
            first.vm.add_drive("disk");
            first.vm.boot(guest);

            first.vm.shell("word=one");
            let (layers, _, notes) = first.suspend(&host, "one --keep-running");
            assert_eq!((layers, notes.contains(LOST_TRACK)), (1, false));
            host.fails(&first.line("suspend", "one"), EXISTS, "taken");
            first.vm.shell("word=two");
            let (layers, bytes, _) = first.suspend(&host, "two --keep-running");
            assert!(layers == 2 && bytes < FEW_PAGES_BYTES, "{layers} {bytes}");

            first.vm.shell("word=three");
            kill_suspend_in_the_pause(&host, &first);
            assert_eq!(first.suspend(&host, "three --keep-running").0, 1);

            let sectors = "blockdev --getsz /dev/vda";
            assert_eq!(host.ok(&first.line("resize", "3G"))["guest_told"], true);
            wait_until("the guest to grow", || first.vm.shell(sectors) == "6291456");
            first.vm.shell("word=four; echo unsynced >/file");
            assert_eq!(first.suspend(&host, "four").0, 2);
            assert_eq!(first.vm.state(), "Paused");
            first.assert_memory_is(&host, "four");
            let leftovers = fs::read_dir(&site.folder).unwrap().flatten();
            assert!(
                !leftovers
                    .into_iter()
                    .any(|file| file.file_name().to_string_lossy().starts_with('.'))
            );

            // The first Firecracker still has its disk open, and no other disk.
            let spare = Site::jail(&host, 61001).start(&host);
            host.fails(
                &format!("resume first {}", spare.flags),
                BUSY,
                "has the disk open",
            );
            let mut left = Sandbox::resume(&host, &Site::jail(&host, 61002), "left", "four");
            host.fails(
                &format!("suspend left wrong {}", first.vm.flags),
                USAGE,
                "none of this Firecracker's drives",
            );
            host.fails(&left.line("resume", ""), BUSY, "has a VM already");
            drop((first, spare));

            let mut right =
                Sandbox::resume(&host, &Site::jail(&host, 61003), "right", "four --size 4G");
            assert_eq!(left.memory_file(), right.memory_file());
            assert_eq!(
                left.vm.shell("echo left >>/file; echo $word $(cat /file)"),
                "four unsynced left"
            );
            assert_eq!(
                right.vm.shell("word=five; echo $word $(cat /file)"),
                "five unsynced"
            );
            wait_until("the guest to grow", || right.vm.shell(sectors) == "8388608");

            let (layers, bytes, _) = left.suspend(&host, "left-1");
            assert!(layers == 3 && bytes < FEW_PAGES_BYTES, "{layers} {bytes}");
            left.assert_memory_is(&host, "left-1");
            // Whoever has paused a VM may have taken a snapshot, as we just have.
            assert_eq!(left.suspend(&host, "left-2").0, 1);

            right.vm.api("PATCH", "/vm", json!({ "state": "Paused" }));
            right.dump("Diff");
            right.vm.api("PATCH", "/vm", json!({ "state": "Resumed" }));
            let (layers, _, notes) = right.suspend(&host, "right-1");
            assert_eq!((layers, notes.contains(LOST_TRACK)), (1, true));
            right.assert_memory_is(&host, "right-1");
            drop((left, right));

            // Memory in one layer is mapped from that layer's file, which stays locked until the end.
            let mut plain = Sandbox::resume(&host, &Site::jail(&host, 61004), "plain", "right-1");
            assert_eq!(plain.vm.shell("echo $word"), "five");
            let layer = host.ok("inspect right-1")["vm"]["memory"]["layers"][0].take();
            let folder = File::open(host.root.join("layers").join(text(&layer))).unwrap();
            assert!(folder.try_lock().is_err());
            plain.vm.process.signal(Signal::KILL);
            wait_until("the layer to be let go", || folder.try_lock().is_ok());
        },
    );
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn resize_tells_the_guest_in_a_jail_of_its_vhost_user_drive() {
    with_own_guest(
        |_| {},
        |guest| {
            let host = packaged::host();
            import_guest(&host, guest);
            host.ok("create disk --from base");
            let site = Site::jail(&host, 61000);
            let jail = site.folder.display();
            let line = format!(
                "serve disk --once --socket {jail}/socket --socket-owner {} --firecracker-api {jail}/api --drive-id root",
                site.owner()
            );
            let mut server = Process::spawn(host.command(&line).stdout(Stdio::piped()));
            BufReader::new(server.0.stdout.as_mut().unwrap())
                .lines()
                .next();

            let mut vm = site.start(&host);
            let drive = json!({ "drive_id": "root", "is_root_device": true, "socket": "socket" });
            vm.api("PUT", "/drives/root", drive);
            host.fails("resize disk 3G", BUSY, "has not started");
            vm.boot(guest);
            assert_eq!(host.ok("resize disk 3G")["guest_told"], true);
            wait_until("the guest to grow", || {
                vm.shell("blockdev --getsz /dev/vda") == "6291456"
            });

            host.fails(
                &format!("suspend disk saved {}", vm.flags),
                USAGE,
                "is not mounted",
            );
            fs::remove_file(site.folder.join("api")).unwrap();
            host.fails("resize disk 4G", FAILED, "its guest was not told");
            drop(vm);
            assert!(server.wait().success());
        },
    );
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn a_vm_in_no_jail_takes_its_volume_along_and_never_runs_on_another_disk() {
    with_own_guest(
        |_| {},
        |guest| {
            // This Firecracker runs as the owner of the root, and so needs no helper.
            let host = Host::with_outside_store();
            import_guest(&host, guest);
            host.ok("create data --size 1M");
            let site = Site::open(&host, "first");
            let _volume = site.mount(&host, "data", "volume");
            let mut first = Sandbox::start(&host, &site, "first", "base");
            first.vm.add_drive("disk");
            first.vm.add_drive("volume");
            first.vm.boot(guest);
            first.vm.shell("word=kept; echo written >/dev/vdb");

            host.fails(
                &first.line("suspend", "vm"),
                UNSUPPORTED,
                "drive \"volume\"",
            );
            assert_eq!(first.vm.state(), "Running");
            first.suspend(&host, "vm --with data=data-1 --push");
            drop(first);

            // These run as another user than that, and their memory is still in the store.
            let mut other = packaged::host();
            other.environment.clone_from(&host.environment);
            tool(
                Command::new("chmod")
                    .args(["-R", "a+rwX"])
                    .arg(host.path("store")),
            );
            tool(Command::new("chmod").arg("a+x").arg(host.path("")));

            let site = Site::open(&other, "wrong");
            let wrong = Sandbox::start(&other, &site, "wrong", "vm");
            other.fails(&wrong.line("resume", ""), USAGE, "its volume \"data\"");

            // A sound copy of the volume is mounted now, but not where the wrong VM looks for it.
            other.ok("create copy --from data-1");
            let site_of_fork = Site::open(&other, "fork");
            let _copy = site_of_fork.mount(&other, "copy", "volume");
            fs::write(site.folder.join("volume"), vec![0; MIB]).unwrap();
            other.fails(&wrong.line("resume", ""), USAGE, "must be ended");
            assert_eq!(wrong.vm.state(), "Paused");

            // Another fork's copy is on its way out, which is no concern of this one.
            other.ok("create leaving --from data-1");
            let leaving = other.mount("leaving leaving --owner 0:0");
            let _user = File::open(other.path("leaving")).unwrap();
            leaving.process.signal(Signal::TERM);

            let mut fork = Sandbox::resume(&other, &site_of_fork, "fork", "vm");
            assert_eq!(
                fork.vm.shell("echo $word $(head -c 7 /dev/vdb)"),
                "kept written"
            );
            assert_eq!(fork.suspend(&other, "fork-1 --with copy=copy-1").0, 2);
            fork.assert_memory_is(&other, "fork-1");
        },
    );
}

/// Adds Debian's Python, without the large parts of its library that the example has no use for.
fn add_python(tree: &Tree) {
    tree.add_program("/usr/bin/python3", "python3");
    let ask = "import sysconfig; print(sysconfig.get_path('stdlib'))";
    let library = tool(Command::new("/usr/bin/python3").args(["-c", ask]));
    for file in files_in(library.trim()) {
        if file
            .extension()
            .is_some_and(|ending| ending == "py" || ending == "so")
        {
            tree.copy(&file, file.strip_prefix("/").unwrap());
        }
    }
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn the_orchestrator_in_the_manual_forks_and_moves_a_sandbox_under_the_real_jailer() {
    assert!(ORCHESTRATOR.lines().count() < 150);
    with_own_guest(add_python, |guest| {
        let mut host = packaged::host();
        let second_root = packaged::private_folder(&host, "second", packaged::SERVICE_USER);
        let store = packaged::private_folder(&host, "store", packaged::SERVICE_USER);
        host.environment.push(("SNAPBLK_STORE", store.into()));
        import_guest(&host, guest);

        let said = run_example(&host, guest, &second_root, "orchestrator.py");
        let expected = "fork: in-memory on-disk 61001\nfork: in-memory on-disk 61002\nmoved: in-memory on-disk\n";
        assert_eq!(said, expected);
        assert_eq!(host.names("demo/check"), ["demo/checkpoint"]);
        assert!(files_in(host.path("jails")).is_empty());
    });
}

/// Runs one of the manual's examples on two roots, and returns what it has printed.
fn run_example(host: &Host, guest: &Path, second_root: &Path, example: &str) -> String {
    fs::write(host.path("orchestrator.py"), ORCHESTRATOR).unwrap();
    fs::write(host.path("failover.py"), FAILOVER).unwrap();
    let folders = [
        host.binaries.clone(),
        own::tools(host),
        "/usr/bin".into(),
        "/bin".into(),
    ];
    tool(
        Command::new("/usr/bin/python3")
            .args([host.path(example), "base".into(), guest.join("kernel")])
            .args([&host.root, second_root])
            .args(["--initrd".into(), guest.join("initrd")])
            .args(["--jails".into(), host.path("jails")])
            .env_clear()
            .env("PATH", std::env::join_paths(folders).unwrap())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .envs(host.environment.iter().cloned()),
    )
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_minio, has_mounts)),
    ignore = "it needs Firecracker, its jailer, MinIO and root"
)]
fn the_example_in_the_manual_fails_over_and_drains_a_host() {
    let equip = |tree: &Tree| {
        add_python(tree);
        snapblk_tests::nested::add_minio(tree);
    };
    with_own_guest(equip, |guest| {
        let minio = Minio::start();
        let mut host = packaged::host();
        host.environment.extend(minio.host().environment);
        let second_root = packaged::private_folder(&host, "second", packaged::SERVICE_USER);
        import_guest(&host, guest);

        let said = run_example(&host, guest, &second_root, "failover.py");
        let expected = [
            "resumed: True",
            "refused: busy",
            "failed over: pushed",
            "saved: pushed unpushed",
            "events: diverged",
            "drained: []",
            "moved back: pushed later",
        ];
        assert_eq!(Vec::from_iter(said.lines()), expected);
        assert!(files_in(host.path("jails")).is_empty());
    });
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn the_orchestrator_pushes_a_guest_that_powers_off_and_follows_a_link_to_firecracker() {
    const POWER_OFF: &str = r#"
import signal, sys
from orchestrator import *
host = Host(*map(Path, sys.argv[1:]))
host.snapblk("create", "box", "--from", "base", "--persist")
try:
    with start(host, "box", uid=61000) as box:
        print(box.jail.parts[-3])
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("it hangs"))
        signal.alarm(60)
        box.shell("echo kept >/note; sync; poweroff -f")
except RuntimeError as error:
    print(str(error).split(":")[0])
"#;
    with_own_guest(add_python, |guest| {
        let host = packaged::host();
        import_guest(&host, guest);
        fs::write(host.path("orchestrator.py"), ORCHESTRATOR).unwrap();
        let tools = own::tools(&host);
        host.shell("cd tools; cp firecracker firecracker-v1; ln -sf firecracker-v1 firecracker");

        let folders = [
            &*host.binaries,
            &tools,
            "/usr/bin".as_ref(),
            "/bin".as_ref(),
        ];
        let said = tool(
            Command::new("/usr/bin/python3")
                .args(["-c", POWER_OFF])
                .args([&host.root, &host.path("jails")])
                .args([guest.join("kernel"), guest.join("initrd")])
                .current_dir(host.path(""))
                .env_clear()
                .env("PATH", std::env::join_paths(folders).unwrap()),
        );
        assert_eq!(said, "firecracker-v1\nthe VM has ended\n");
        assert_eq!(host.names("--remote"), ["box@1"]);
    });
}

#[test]
#[cfg_attr(
    not(all(has_jailer, has_mounts)),
    ignore = "it needs Firecracker, its jailer and root"
)]
fn what_cannot_be_suspended_or_resumed_is_refused_before_firecracker_is_touched() {
    let host = packaged::host();
    host.add_disk(&[1; 512]);
    host.fails(
        "suspend disk new --firecracker-api absent",
        NOT_FOUND,
        "nothing listens",
    );
    host.fails("suspend disk new --jail .", USAGE, "--firecracker-api");

    let site = Site::jail(&host, 61000);
    let vm = site.start(&host);
    assert_eq!(vm.state(), "Not started");
    let api = format!("--firecracker-api {}/api", site.folder.display());
    host.fails(&format!("resume disk {api}"), USAGE, "give --jail");
    host.fails(
        &format!("resume disk {api} --jail bin"),
        USAGE,
        "is not its jail",
    );

    host.fails(
        &format!("suspend disk new {}", vm.flags),
        USAGE,
        "has no VM",
    );
    let resume = format!("resume disk {}", vm.flags);
    host.fails(&resume, NOT_FOUND, "no suspended VM");
    memory::attach(&host, "disk saved", &[1; 8192]);
    host.fails(&resume, USAGE, "is not mounted");
    host.fails(
        &format!("resize disk 1M {}", vm.flags),
        USAGE,
        "is not mounted",
    );
    assert_eq!(host.ok("inspect disk")["size_bytes"], 512);

    let _mount = site.mount(&host, "disk", "disk");
    File::options()
        .write(true)
        .open(site.folder.join("disk"))
        .unwrap()
        .write_all(&[2])
        .unwrap();
    host.fails(&resume, NOT_FOUND, "has been written to");
    assert_eq!(vm.state(), "Not started");

    // What is known of a Firecracker goes once that has gone.
    let history = host
        .root
        .join(format!("run/firecracker-{}", vm.process.id()));
    host.ok("gc");
    assert!(history.exists());
    drop(vm);
    wait_until("gc to delete it", || {
        host.ok("gc").is_object() && !history.exists()
    });
}

#[test]
#[cfg_attr(
    not(all(has_firecracker, has_mounts, has_release)),
    ignore = "it needs Firecracker, root and the first release"
)]
fn a_vm_is_not_resumed_on_a_volume_that_is_open_through_a_mount_of_the_first_release() {
    let mut host = Host::with_disk(&noise(1, MIB));
    volumes::add_vm_with_volumes(&host);
    let _mounts = ["disk disk", "logs logs"].map(|line| host.mount(line));
    let todays = std::mem::replace(&mut host.binaries, released::release());
    let _old_mount = host.mount("data data");
    host.binaries = todays;
    let _user = File::open(host.path("data")).unwrap();

    let vm = Site::open(&host, "vm").start(&host);
    let resume = format!("resume disk {}", vm.flags);
    host.fails(&resume, USAGE, "its volume \"data\"");
    assert_eq!(vm.state(), "Not started");
}
