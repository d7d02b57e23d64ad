//! fio on ext4 in a real guest: on our disk, and on a raw file that the VMM serves by itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use snapblk_tests::guest;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use crate::Options;
use crate::fio::{self, JOBS};
use crate::report::{Report, Samples};

pub fn measure(options: &Options, report: &mut Report) {
    let (mut host, debian) = (Host::default(), options.debian());
    tool(host.command("import").arg(debian).arg("base"));
    host.ok("create disk --from base");
    host.environment
        .extend(std::env::var_os("FIRECRACKER").map(|path| ("FIRECRACKER", path)));
    let raw = host.path("raw.img");
    tool(Command::new("cp").arg(debian).arg(&raw));

    let said = String::from_utf8_lossy(&guest::attempt(&host, "disk", "true").stderr).into_owned();
    let vmm = said
        .lines()
        .find_map(|line| line.strip_prefix("snapblk: running on "))
        .expect("run says which VMM");
    let arguments = if vmm.starts_with("Firecracker") {
        fio::firecracker_drive(&host, &raw)
    } else {
        // `run` takes no options for QEMU, so it finds one that adds the drive.
        let (name, path) = (
            format!("qemu-system-{}", std::env::consts::ARCH),
            std::env::var("PATH").expect("PATH is text"),
        );
        let script = format!(
            "#!/bin/sh\nPATH=${{PATH#*:}} exec {name} \"$@\" -drive file=raw.img,format=raw,if=none,id=raw -device virtio-blk-pci,drive=raw\n"
        );
        fs::write(host.path(&name), script)
            .and_then(|()| fs::set_permissions(host.path(&name), fs::Permissions::from_mode(0o755)))
            .expect("there is room");
        host.environment
            .push(("PATH", format!("{}:{path}", host.path("").display()).into()));
        ""
    };

    let mut script = String::from("mount /dev/vdb /mnt\n");
    for (_, job) in JOBS.iter().cycle().take(JOBS.len() * options.rounds) {
        for folder in ["/root", "/mnt/root"] {
            script += &fio::line(job, folder, 128, 2);
        }
    }
    let speeds = fio::speeds(&guest::run(
        &host,
        &format!("disk --memory 1G {arguments}"),
        &script,
    ));
    let median = |first| {
        speeds
            .iter()
            .copied()
            .skip(first)
            .step_by(2 * JOBS.len())
            .collect::<Samples>()
            .median()
    };
    let rows = JOBS.iter().zip((0..).step_by(2)).map(|(job, at)| {
        (
            job.0.into(),
            vec![median(at), median(at + 1), median(at) / median(at + 1)],
        )
    });
    let caveat = if vmm.contains("TCG") {
        ". These figures measure the emulator, not the disks"
    } else {
        ""
    };
    report.table(
        &format!("fio's requests a second on {vmm}{caveat}"),
        &["snapblk", "the VMM's raw drive", "ratio"],
        &rows.collect::<Vec<_>>(),
    );
}
