//! fio on ext4 in a real guest: on our disk, and on a raw file that the VMM serves by itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use snapblk_tests::guest;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use crate::Options;
use crate::report::{Report, Samples};

const JOBS: [(&str, &str); 3] = [
    (
        "4 KiB random read, depth 64",
        "--rw=randread --bs=4k --iodepth=64",
    ),
    (
        "4 KiB random write, depth 64",
        "--rw=randwrite --bs=4k --iodepth=64",
    ),
    (
        "1 MiB sequential write, depth 8",
        "--rw=write --bs=1M --iodepth=8",
    ),
];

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
        let drive = json!({ "drive_id": "raw", "path_on_host": raw, "is_root_device": false, "is_read_only": false, "cache_type": "Writeback" });
        fs::write(
            host.path("vm.json"),
            json!({ "drives": [drive] }).to_string(),
        )
        .expect("there is room");
        "disk --memory 1G --vm-config vm.json"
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
        "disk --memory 1G"
    };

    let mut script = String::from("mount /dev/vdb /mnt\n");
    for (_, job) in JOBS.iter().cycle().take(JOBS.len() * options.rounds) {
        for folder in ["/root", "/mnt/root"] {
            script += &format!(
                "fio --name=job --directory={folder} --size=128M --direct=1 --ioengine=libaio --time_based --runtime=2 --output-format=json {job}\n"
            );
        }
    }
    let output = guest::run(&host, arguments, &script);
    let speed = |result: Value| {
        ["read", "write"]
            .iter()
            .filter_map(|way| result["jobs"][0][way]["iops"].as_f64())
            .sum::<f64>()
    };
    let speeds: Vec<f64> = serde_json::Deserializer::from_str(&output)
        .into_iter()
        .map(|result| speed(result.expect("fio prints JSON")))
        .collect();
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
