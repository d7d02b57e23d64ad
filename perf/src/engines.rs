//! What a guest's cold miss does to its other devices, with each of Firecracker's engines for a file.

use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::json;
use snapblk_tests::MIB;
use snapblk_tests::host::Host;
use snapblk_tests::link::Link;
use snapblk_tests::minio::host_at;

use crate::Options;
use crate::report::{Report, Samples, time_ms};
use crate::template::{Console, PING, Template, caveat, equipped};

/// A miss must take far longer than an emulated guest needs for an answer.
const STORE_DELAY: Duration = Duration::from_secs(1);
const PINGS: usize = 20;
const CACHED_READS: u32 = 2000;
/// The data that the guest misses. It lies at the end of a disk of this size, beyond the filesystem.
const COLD_MIB: usize = 256;
const DISK_MIB: usize = 4096;

pub fn measure(options: &Options, report: &mut Report) {
    Template::with(options, report, "engines", |template, report| {
        push_with_cold_data(template);
        let link = Link::with_delay(template.distant.minio.address, STORE_DELAY);
        let mut host = equipped(host_at(link.address));
        host.root.clone_from(&template.host.root);

        let mut rows = Vec::new();
        let mut first_cold_mib = DISK_MIB - COLD_MIB;
        for engine in ["Sync", "Async"] {
            rows.push((engine.to_owned(), try_engine(&host, engine, first_cold_mib)));
            first_cold_mib += COLD_MIB / 2;
        }
        report.table(
            &format!("Answers over vsock while each miss takes 1 s{}", caveat()),
            &[
                "idle, median ms",
                "beside misses, median ms",
                "beside misses, longest ms",
                "cached 4 KiB reads a second",
            ],
            &rows,
        );
    });
}

fn try_engine(host: &Host, engine: &str, first_cold_mib: usize) -> Vec<f64> {
    // This takes the place of the drive that `run` configures.
    let drive = json!({
        "drive_id": "snapblk", "path_on_host": "/proc/self/fd/0/disk", "is_root_device": true,
        "is_read_only": false, "cache_type": "Writeback", "io_engine": engine,
    });
    let config = json!({ "drives": [drive] }).to_string();
    fs::write(host.path("vm.json"), config).expect("there is room");
    let flags = "--from cold --suspendable --prefetch none --vm-config vm.json";
    let mut console = Console::start(host, &format!("{engine} {flags}"));

    let read = "dd if=/dev/vda of=/dev/null bs=4k iflag=direct status=none";
    let read_cached = format!("{read} count={CACHED_READS}; echo");
    console.answer_to(&read_cached);
    let cached_ms = time_ms(|| console.answer_to(&read_cached));
    let idle = ping(&mut console);

    console.answer_to(&format!(
        "mib={first_cold_mib}; while {read} count=1 skip=$((mib * 256)); do ((mib++)); done & echo"
    ));
    let beside_misses = ping(&mut console);
    vec![
        idle.median(),
        beside_misses.median(),
        beside_misses.quantile(1.0),
        f64::from(CACHED_READS) / cached_ms * 1e3,
    ]
}

/// The pauses are random, so that the pings do not fall into step with the misses.
fn ping(console: &mut Console) -> Samples {
    let one = |_| {
        thread::sleep(STORE_DELAY.mul_f64(fastrand::f64()));
        time_ms(|| console.answer_to(PING))
    };
    (0..PINGS).map(one).collect()
}

/// Pushes `cold`, which has one more layer than `debian`, and leaves only the store with that layer.
fn push_with_cold_data(template: &Template) {
    let host = &template.host;
    host.ok(&format!("create writer --from debian --size {DISK_MIB}M"));
    let server = host.serve("writer");
    let mut client = server.connect();
    let data = vec![1; MIB];
    for mib in DISK_MIB - COLD_MIB..DISK_MIB {
        client.write(mib * MIB, &data);
    }
    drop(client);
    server.stop();
    host.ok("snapshot writer cold --push");
    host.ok("rm writer cold");
}
