//! Real Linux guests, through `snapblk run`.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, binaries, files_in};
use snapblk_tests::process::{Process, descendants, is_alive, tool, wait_until};
use snapblk_tests::{MIB, assert_same, nested, noise};

fn host_with_busybox() -> Host {
    let host = Host::default();
    Tree::new(&host).install(&host);
    host
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_running_guests_files_are_found_in_a_guest_on_another_host() {
    let host = host_with_busybox();
    let script = "head -c 3000000 /dev/urandom >/root/data; sync /root/data /root; md5sum /root/data; read -r _; touch /root/later";
    let (mut first, mut lines) = guest::start(&host, "disk --cpus 2", script);
    let sum = lines.next().unwrap().unwrap();
    host.ok("snapshot disk live --no-sync --push");
    first.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(first.wait().success());

    let said = guest::run(
        &host.neighbour(),
        "copy --from live",
        "md5sum /root/data; ls /root; hostname",
    );
    assert_eq!(said, format!("{sum}\ndata\ncopy\n"));
    guest::check_filesystem(&host, "live", true);
    host.ok("snapshot disk stopped");
    guest::check_filesystem(&host, "stopped", false);
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn input_output_errors_and_the_exit_code_pass_through() {
    let (host, input) = (host_with_busybox(), noise(1, 2 * MIB));
    fs::write(host.path("input"), &input).unwrap();
    let mut command = guest::command(
        &host,
        "disk",
        "cat; printf '%s' \"$1\" >&2; sleep 999 & exit 42",
    );
    let output = command
        .args(["sh", "two  words; $HOME 'é'"])
        .stdin(fs::File::open(host.path("input")).unwrap())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert_same(&output.stdout, &input);
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(
        errors.contains("snapblk: running on ") && errors.ends_with("\ntwo  words; $HOME 'é'"),
        "{errors}"
    );

    let boot = files_in(guest::kernel_cache().join("kernel/boot"));
    let kernel = boot
        .iter()
        .find(|file| file.to_str().unwrap().contains("vmlinuz"))
        .unwrap();
    let output = host
        .command("run disk --kernel")
        .arg(kernel)
        .args(["--", "no-such-program"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(127), "{output:?}");
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn our_own_failures_exit_with_125_and_say_why() {
    let host = Host::with_disk(&noise(1, MIB));
    fs::write(host.path("vm.json"), "{}").unwrap();
    let fails = |arguments, cause: &str| {
        let output = guest::attempt(&host, arguments, "true");
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(125), &b""[..]),
            "{output:?}"
        );
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    };
    fails("disk", "no ext4 filesystem");
    fails("nope --json", "\"code\":\"not_found\"");
    fails("disk --memory 512", "at least 128M");
    fails("disk --vmm qemu --vm-config vm.json", "is for Firecracker");
    fails(
        "disk --vmm firecracker",
        "neither on PATH nor named by FIRECRACKER",
    );
    fails("disk --vmm qemu --kernel vm.json", "its console ends");
    let _server = host.serve("disk");
    fails("disk", "already serves it");
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn ctrl_c_leaves_a_clean_filesystem_and_even_kill_leaves_no_process() {
    let host = host_with_busybox();
    for signal in [Signal::INT, Signal::KILL] {
        let (mut run, mut lines) = guest::start(
            &host,
            "disk",
            "echo unsynced >/root/file; echo ready; sleep 999",
        );
        lines.next().unwrap().unwrap();
        let helpers = descendants(run.id());
        assert_eq!(helpers.len(), 3, "the keeper, its worker and the VMM");
        run.signal(signal);
        let status = run.wait();
        if signal == Signal::INT {
            assert_eq!(status.code(), Some(130));
            assert!(!helpers.iter().any(|&pid| is_alive(pid)));
            host.ok("snapshot disk interrupted");
            let image = guest::check_filesystem(&host, "interrupted", false);
            assert_eq!(
                tool(
                    Command::new("debugfs")
                        .args(["-R", "cat /root/file"])
                        .arg(image)
                ),
                "unsynced\n"
            );
        }
        wait_until("every process to exit", || {
            !helpers.iter().any(|&pid| is_alive(pid))
        });
    }
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_terminal_is_passed_on_with_its_size_and_its_ctrl_c() {
    let host = host_with_busybox();
    guest::share_kernel(&host);
    let on_terminal = [
        "sh",
        "-c",
        "TERM=xterm exec script -qec \"stty rows 33 cols 111; $0 $*\" /dev/null",
    ];
    let mut shell = Terminal::start(host.wrapped(&on_terminal, "run disk"));
    shell.answer(
        "# ",
        "sh -c 'echo $TERM $(tty) $(stty size); exec sleep 999'\r",
    );
    shell.answer("xterm /dev/pts/0 33 111", "\x03");
    shell.answer("# ", "exit 3\r");
    assert_eq!(shell.0.wait().code(), Some(3));

    // A detached one is left with Ctrl-], and is as it was at the next visit.
    assert!(
        Terminal::start(host.wrapped(&on_terminal, "run disk --detach"))
            .0
            .wait()
            .success()
    );
    let mut first = Terminal::start(host.wrapped(&on_terminal, "attach disk"));
    first.answer("# ", "code=$(stty size | cut -d' ' -f2); echo set-$code\r");
    first.answer("set-111", "\r\x1d");
    assert!(first.0.wait().success());
    let mut second = Terminal::start(host.wrapped(&on_terminal, "attach disk"));
    second.answer("running", "exit $code\r");
    assert_eq!(second.0.wait().code(), Some(111));
}

struct Terminal(Process);

impl Terminal {
    fn start(mut command: Command) -> Self {
        Self(Process::spawn(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()),
        ))
    }

    /// Waits for text on the screen, and then types.
    fn answer(&mut self, wanted: &str, keys: &str) {
        let (child, mut seen) = (&mut self.0.0, Vec::new());
        while !seen.ends_with(wanted.as_bytes()) {
            seen.push(0);
            let read = child
                .stdout
                .as_mut()
                .unwrap()
                .read(seen.last_chunk_mut::<1>().unwrap())
                .unwrap();
            assert_eq!(
                read,
                1,
                "no {wanted:?} in {}",
                String::from_utf8_lossy(&seen)
            );
        }
        child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
    }
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_running_guest_sees_its_disk_grow() {
    let host = host_with_busybox();
    let script = "echo up; while [ $(cat /sys/block/vda/size) != 6291456 ]; do sleep 0.1; done
        echo tail | dd of=/dev/vda bs=512 seek=6291455 conv=sync,fsync 2>/dev/null; echo grown";
    let (mut run, mut lines) = guest::start(&host, "disk", script);
    lines.next().unwrap().unwrap();
    host.ok("resize disk 3G");
    assert!(run.wait().success());
    assert_eq!(
        host.serve("disk").connect().read((3 << 30) - 512, 512)[..5],
        *b"tail\n"
    );
}

/// Runs a script where Firecracker works: here if KVM is usable, and otherwise inside an emulated guest.
/// It finds `snapblk`, `firecracker`, `jq`, and a root with the disk `disk`, made of `inner`.
pub fn with_firecracker(host: &Host, inner: Tree, script: &str) -> String {
    let firecracker = std::env::var_os("SNAPBLK_TEST_FIRECRACKER").unwrap();
    let script =
        format!("snapblk -q import inner.vhs base; snapblk -q create disk --from base; {script}");
    inner.install(host);
    host.ok("export base inner.vhs");
    host.ok("rm base disk");
    if !nested::is_needed() {
        guest::share_kernel(host);
        let mut path = binaries().into_os_string();
        path.extend([":".as_ref(), &*std::env::var_os("PATH").unwrap()]);
        return tool(
            host.wrapped(&["sh", "-ec", &script], "")
                .env("PATH", path)
                .env("FIRECRACKER", firecracker),
        );
    }
    fs::remove_dir_all(host.path("tree")).unwrap();
    let outer = nested::tree(host);
    outer.add_program("/usr/bin/jq", "jq");
    outer.copy(host.path("inner.vhs"), "inner.vhs");
    tool(&mut nested::command(host, "2G", &script))
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker)),
    ignore = "Firecracker is neither on PATH nor named by FIRECRACKER"
)]
fn stock_firecracker_boots_on_our_socket_and_its_guests_fsync_reaches_the_disk() {
    let script = r#"
        firecracker --version | head -n 1
        printf '\357\273\277{"boot-source": {"boot_args": "extra=1"}}\r\n' >vm.json
        mkfifo input output
        snapblk run disk --memory 256M --vm-config vm.json -- sh -ec '
            grep -o extra=1 /proc/cmdline; cat /sys/block/vda/queue/write_cache
            echo precious >/root/file; sync /root/file /root
            awk "{ print (\$16 > 0 ? \"flushed\" : \"never flushed\") }" /sys/block/vda/stat
            read -r line; echo "$line"
            while [ "$(cat /sys/block/vda/size)" != 6291456 ]; do sleep 0.1; done; echo grown; exit 9' <input >output 2>notes &
        exec 3>input 4<output
        for _ in 1 2 3; do read -r line <&4 || { cat notes >&2; exit 1; }; echo "$line"; done
        overlay=$(snapblk inspect disk --json | jq -r '.layers[-1]')
        tail -c +4097 "${SNAPBLK_ROOT:-/var/lib/snapblk}/layers/$overlay/map" | tr -d '\0' | grep -q . && echo durable
        snapblk -q snapshot disk live --push
        snapblk -q resize disk 3G
        echo bye >&3; cat <&4; wait $! || echo "exit $?"; grep -o 'running on Firecracker' notes
        snapblk -q rm disk live base
        snapblk -q run copy --from live --memory 256M -- cat /root/file
    "#;
    let host = Host::default();
    let said = with_firecracker(&host, Tree::new(&host), script);
    println!("{said}");
    let (version, rest) = said.split_once('\n').unwrap();
    assert!(version.starts_with("Firecracker v1."));
    assert_eq!(
        rest,
        "extra=1\nwrite back\nflushed\ndurable\nbye\ngrown\nexit 9\nrunning on Firecracker\nprecious\n"
    );
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_guest_that_floods_its_serial_console_takes_no_space_and_its_last_words_are_shown() {
    let host = host_with_busybox();
    let script =
        "echo up; read -r _; yes flood | head -c 600000 >/dev/console; echo done; read -r _
        echo last words >/dev/console; sleep 1; reboot -f";
    let (mut run, mut lines) = guest::start(&host, "disk", script);
    let mut input = run.0.stdin.take().unwrap();
    let used_bytes = || -> u64 {
        let files = files_in(host.root.join("run"));
        let sizes = files.iter().filter_map(|file| fs::metadata(file).ok());
        sizes.map(|file| file.len()).sum()
    };

    assert_eq!(lines.next().unwrap().unwrap(), "up");
    let before = used_bytes();
    input.write_all(b"\n").unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "done");
    assert!(used_bytes() < before + 100_000);

    input.write_all(b"\n").unwrap();
    assert_eq!(run.wait().code(), Some(125));
    let said = fs::read_to_string(host.path("run.log")).unwrap();
    assert!(said.contains("last words"), "{said}");
}
