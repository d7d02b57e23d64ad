//! One report on whatever this machine has: Firecracker on KVM, and the user's own bucket.

mod bucket;
mod guests;
mod store;

use std::fs;

use snapblk_tests::host::Host;
use snapblk_tests::nested;
use snapblk_tests::process::tool;

use crate::Options;
use crate::report::Report;

pub fn measure(options: &Options, report: &mut Report) {
    if nested::is_nested() {
        guests::measure_nested(options, report);
        return report.hand_out();
    }

    let guests = guests::measure(options, report);
    let store = store::measure(options, report);
    let host = Host::default();
    let facts = [
        ("snapblk", tool(&mut host.command("--version"))),
        (
            "CPU",
            host.shell("echo $(nproc) x $(lscpu | sed -n 's/^Model name: *//p')"),
        ),
        ("Kernel", host.shell("uname -r")),
        (
            "Filesystem",
            host.shell("findmnt --noheadings --output FSTYPE --target ."),
        ),
        ("Guests", guests),
        ("Store", store),
    ];

    let mut text = String::from("# snapblk on this machine\n\n");
    for (name, value) in facts {
        text += &format!("- {name}: {}\n", value.trim());
    }
    text += &report.markdown();
    let path = options.out.join("machine.md");
    fs::write(&path, text).expect("the output folder is writable");
    println!("\nThe report is {}.", path.display());
}
