//! fio in Firecracker's guests: over vhost-user, on a mounted file, and on Firecracker's own drive.

use std::path::Path;
use std::process::Command;

use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::Host;
use snapblk_tests::nested;
use snapblk_tests::process::tool;

use crate::Options;
use crate::fio::{self, JOBS};
use crate::report::{Report, Samples};
use crate::template::{caveat, equipped, relay_nested};

const COLUMNS: [&str; 5] = [
    "vhost-user",
    "mount",
    "Firecracker's drive",
    "vhost-user ÷ that",
    "mount ÷ that",
];
/// An emulated CPU can report a cache line that is no power of two, and fio aborts on that.
const HIDE_CACHES: &str = "mount -t tmpfs none /sys/devices/system/cpu/cpu0\n";

/// Returns what the guests have run on.
pub fn measure(options: &Options, report: &mut Report) -> String {
    let Some(firecracker) =
        std::env::var_os("SNAPBLK_TEST_FIRECRACKER").filter(|path| !path.is_empty())
    else {
        return "skipped, since Firecracker is neither on PATH nor named by FIRECRACKER".into();
    };
    let version = tool(Command::new(firecracker).arg("--version"));
    let version = version.lines().next().unwrap_or_default();

    let maker = Host::default();
    Tree::new(&maker).add_program("/usr/bin/fio", "fio");
    maker.ok("import tree base --size 2G");
    maker.ok("export base base.vhs");
    let image = maker.path("base.vhs");

    if !nested::is_needed() {
        compare(options, report, &image, 512, 10);
        return format!("{version} on KVM");
    }
    let outer = Host::default();
    nested::tree_for_again(&outer, &[], &[image]);
    let rounds = options.rounds.to_string();
    let arguments = ["machine", "--out", "/tmp", "--rounds", &rounds];
    relay_nested(&mut nested::run_again(&outer, &arguments), report);
    format!(
        "{version} inside an emulator, since KVM is not usable. Those figures measure the emulator."
    )
}

pub fn measure_nested(options: &Options, report: &mut Report) {
    compare(options, report, Path::new("/base.vhs"), 16, 2);
}

fn compare(options: &Options, report: &mut Report, image: &Path, file_mib: usize, seconds: usize) {
    let host = equipped(Host::default());
    tool(host.command("import").arg(image).arg("base"));
    host.ok("export base raw.img");
    let own_drive = fio::firecracker_drive(&host, &host.path("raw.img"));
    let jobs_in =
        |folder| String::from_iter(JOBS.map(|(_, job)| fio::line(job, folder, file_mib, seconds)));

    // Each round has the speeds of all jobs on one front end, and then those on the next.
    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        let mut speeds = Vec::new();
        for (disk, flags, script) in [
            ("served", "", jobs_in("/root")),
            // A VM that can be suspended may have no other writable drive, so each has a boot of its own.
            ("mounted", "--suspendable", jobs_in("/root")),
            (
                "beside",
                own_drive,
                format!("mount /dev/vdb /tmp\n{}", jobs_in("/tmp/root")),
            ),
        ] {
            let arguments = format!("{disk} --from base --vmm firecracker --memory 512M {flags}");
            speeds.extend(fio::speeds(&guest::run(
                &host,
                &arguments,
                &format!("{HIDE_CACHES}{script}"),
            )));
            host.ok(&format!("rm {disk}"));
        }
        rounds.push(speeds);
    }

    let mut rows = Vec::new();
    for (job, (title, _)) in JOBS.iter().enumerate() {
        let [served, mounted, own] = [0, 1, 2].map(|front_end| {
            let speeds = rounds
                .iter()
                .map(|round| round[front_end * JOBS.len() + job]);
            speeds.collect::<Samples>().median()
        });
        rows.push((
            title.to_string(),
            vec![served, mounted, own, served / own, mounted / own],
        ));
    }
    report.table(
        &format!("fio's requests a second{}", caveat()),
        &COLUMNS,
        &rows,
    );
}
