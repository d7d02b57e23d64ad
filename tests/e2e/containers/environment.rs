//! What a program finds around it in a guest, beside what it finds under runc.

use serde_json::Value;
use snapblk_tests::host::Host;
use snapblk_tests::{MIB, guest};
use tar::EntryType;

use super::images::{Layer, build, busybox_layer};

/// Prints only what does not depend on the machine.
const PROBE: &str = r#"
    umask; id; pwd; echo "$HOME $PATH $GREETING"
    stat -c '%n %a %u %F' / /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/shm /dev/mqueue
    for link in fd stdin stdout stderr; do readlink /dev/$link; done
    for folder in /proc /sys /dev/pts /dev/shm /dev/mqueue; do grep -c " $folder " /proc/mounts; done
    echo piped | cat /dev/stdin
    ip -o -4 address show lo | grep -c 127.0.0.1
"#;

/// Busybox, under a layer whose `/` is as `mktemp -d` leaves it.
fn build_image(host: &Host) {
    let private_root = Layer::new()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        .entry(EntryType::Directory, "./", b"", |header| {
            header.set_mode(0o700)
        })
        .bytes();
    let layers = [busybox_layer(host, &[]), private_root];
    build(
        host,
        "image",
        &layers,
        &["--config.env=GREETING=hello", "--config.workingdir=/work"],
    );
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_mounts)),
    ignore = "it needs QEMU, busybox-static, and root for runc"
)]
fn a_guest_shows_a_program_what_runc_shows_it() {
    let host = Host::default();
    build_image(&host);
    // umoci gives `/` the mode in the layer, which Docker ignores.
    host.shell("umoci unpack --image layout:image bundle; chmod 755 bundle/rootfs");
    let config = host.path("bundle/config.json");
    let mut spec: Value = serde_json::from_slice(&std::fs::read(&config).unwrap()).unwrap();
    spec["process"]["terminal"] = false.into();
    spec["process"]["args"] = ["sh", "-ec", PROBE].into_iter().collect();
    // Docker also makes the primary group a supplementary one, which umoci does not.
    spec["process"]["user"]["additionalGids"] = [0].into_iter().collect();
    std::fs::write(config, spec.to_string()).unwrap();

    let under_runc = host.shell("runc --root runc run --bundle bundle snapblk-test-$$");
    assert_eq!(
        guest::run(&host, "box --from oci:layout:image", PROBE),
        under_runc
    );
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_guest_knows_its_names_has_dockers_limits_and_fills_its_disk() {
    let host = Host::default();
    build_image(&host);
    let script = "
        for name in localhost $(hostname); do ping -c 1 $name | grep -c 'bytes from 127'; done
        ulimit -Sn; ulimit -Hn
        df -Pm / | awk 'NR == 2 { print int($2 / 1024 + 0.5) }'";
    let said = guest::run(&host, "box --from oci:layout:image --size 8G", script);
    assert_eq!(said, "1\n1\n1048576\n1048576\n8\n");

    host.ok("snapshot box grown");
    let image = guest::check_filesystem(&host, "grown", false);
    assert_eq!(super::debugfs(&image, "cat /etc/hosts"), "");
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn a_system_keeps_its_own_hosts_file_and_the_data_past_its_filesystem() {
    let host = Host::default();
    guest::Tree::new(&host);
    host.shell("mkdir tree/etc; echo '127.0.0.1 localhost' > tree/etc/hosts");
    host.ok("import tree base --size 32M");
    host.ok("create disk --from base --size 128M");
    host.write_block("disk", 64 * MIB / 4096, 7);

    let script =
        "sed -i s/localhost/edited/ /etc/hosts; df -Pm / | awk 'NR == 2 { print ($2 <= 32) }'";
    assert_eq!(guest::run(&host, "disk", script), "1\n");
    host.ok("snapshot disk after");
    let image = guest::check_filesystem(&host, "after", false);
    assert_eq!(
        super::debugfs(&image, "cat /etc/hosts"),
        "127.0.0.1 edited\n"
    );
    assert_eq!(std::fs::read(image).unwrap()[64 * MIB], 7);
}
